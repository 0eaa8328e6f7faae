"""Learnable dilation against TensorFlow and an unrolled `jax.jit`, which always get their preferred layout."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch

import vicinal as vc
from benchmarks.harness import BenchmarkCase, PostprocessedCall, format_shape, make_random_array

WORKLOADS = [  # (batch, height, width, channels), kernel size
    ((8, 56, 56, 64), 3),
    ((8, 56, 56, 64), 7),
    ((4, 256, 256, 3), 5),
    ((1, 1024, 1024, 1), 11),
    ((2, 301, 417, 1), 3),
    ((3, 199, 233, 3), 3),
    ((5, 45, 61, 37), 5),
    ((16, 14, 14, 200), 3),
]


@jax.jit
def dilate_unrolled(x, heights):
    kernel_size, (_, row_count, column_count, _) = len(heights), x.shape
    pads = ((kernel_size - 1) // 2, kernel_size // 2)
    padded = jnp.pad(x, ((0, 0), pads, pads, (0, 0)), constant_values=-jnp.inf)
    taps = itertools.product(range(kernel_size), repeat=2)
    return functools.reduce(
        jnp.maximum, (padded[:, a : a + row_count, b : b + column_count] + heights[a, b] for a, b in taps)
    )


def generate_cases():
    for shape, kernel_size in WORKLOADS:
        for layout in ("NHWC", "NCHW") if shape[-1] > 1 else ("NHWC",):
            yield from _generate_layout_cases(shape, kernel_size, layout)


def _generate_layout_cases(shape, kernel_size, layout):
    x, heights, dy = (
        make_random_array(*shape),
        make_random_array(kernel_size, kernel_size, shape[-1]),
        make_random_array(*shape),
    )
    tf_x, tf_heights, tf_dy = map(tf.constant, (x, heights, dy))
    jax_x, jax_heights = jnp.asarray(x), jnp.asarray(heights)
    if layout == "NCHW":
        x, dy = (np.ascontiguousarray(array.transpose(0, 3, 1, 2)) for array in (x, dy))
    torch_x, torch_heights, torch_dy = map(torch.tensor, (x, heights, dy))
    leaves = [tensor.clone().requires_grad_() for tensor in (torch_x, torch_heights)]
    dilate = functools.partial(vc.dilation2d, data_format=layout)

    def wrap_calls(**calls):
        def to_channels_last(*arrays):
            return [a.transpose(0, 2, 3, 1) if a.ndim == 4 and layout == "NCHW" else a for a in arrays]

        return {name: PostprocessedCall(call, to_channels_last) for name, call in calls.items()}

    def dilate_with_tensorflow():
        return tf.nn.dilation2d(tf_x, tf_heights, [1] * 4, "SAME", "NHWC", [1] * 4)

    def differentiate_with_tensorflow():
        with tf.GradientTape() as tape:
            tape.watch([tf_x, tf_heights])
            y = dilate_with_tensorflow()
        return tape.gradient(y, [tf_x, tf_heights], tf_dy)

    label = f"{format_shape(shape)} k={kernel_size} {layout}"
    forward = wrap_calls(numpy=lambda: dilate(x, heights), torch=lambda: dilate(torch_x, torch_heights))
    gradients = wrap_calls(
        numpy=lambda: vc.grads(dilate)([x, heights], dy),
        torch=lambda: torch.autograd.grad(dilate(*leaves), leaves, torch_dy),
    )
    yield BenchmarkCase("dilation forward", label, forward, {"tensorflow": dilate_with_tensorflow})
    yield BenchmarkCase(
        "dilation forward (jax)",
        label,
        forward,
        {"jax": lambda: dilate_unrolled(jax_x, jax_heights).block_until_ready()},
    )
    yield BenchmarkCase("dilation with gradients", label, gradients, {"tensorflow": differentiate_with_tensorflow})
