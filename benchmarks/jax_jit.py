"""A value and both gradients under `jax.jit`, against JAX's built-in operations."""

import jax
import jax.numpy as jnp

import vicinal as vc
from benchmarks.harness import BenchmarkCase, format_shape, make_random_array
from benchmarks.morphology import dilate_unrolled

DILATIONS = [((8, 56, 56, 64), 3), ((4, 256, 256, 3), 5), ((5, 45, 61, 37), 5), ((2, 28, 28, 64), 7)]
DEPTHWISE = [((8, 56, 56, 144), 3), ((2, 56, 56, 96), 7), ((3, 37, 41, 50), 5)]
DENSE = [((8, 56, 56, 64), 3), ((8, 28, 28, 128), 3), ((8, 14, 14, 256), 3), ((8, 7, 7, 512), 3), ((3, 45, 61, 72), 3)]


def _convolve_with_lax(x, filter):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": x.shape[3] // filter.shape[2]}
    return jax.lax.conv_general_dilated(x, filter, (1, 1), "SAME", **options)


def _convolve(x, filter):
    return vc.conv2d(x, filter, 1, "same")


def _make_gradient_call(function, x, weight, dy):
    @jax.jit
    def compute_gradients(x, weight, dy):
        y, vjp = jax.vjp(function, x, weight)
        return y, *vjp(dy)

    return lambda: jax.block_until_ready(compute_gradients(x, weight, dy))


def generate_cases():
    for group, workloads, ours, peer, get_channel_sizes, tolerance in (
        # jnp.maximum splits the gradient among tied maxima; vicinal gives it to the first tap.
        ("dilation under jit", DILATIONS, vc.dilation2d, dilate_unrolled, lambda count: (count,), 1e-2),
        ("depthwise under jit", DEPTHWISE, _convolve, _convolve_with_lax, lambda count: (1, count), 1e-4),
        ("dense 3x3 under jit", DENSE, _convolve, _convolve_with_lax, lambda count: (count, count), 1e-4),
    ):
        for shape, kernel_size in workloads:
            arrays = [
                jnp.asarray(make_random_array(*array_shape))
                for array_shape in (shape, (kernel_size, kernel_size, *get_channel_sizes(shape[3])), shape)
            ]
            label = f"{format_shape(shape)} k={kernel_size}"
            yield BenchmarkCase(
                group,
                label,
                {"jax": _make_gradient_call(ours, *arrays)},
                {"jax's own": _make_gradient_call(peer, *arrays)},
                tolerance,
            )
