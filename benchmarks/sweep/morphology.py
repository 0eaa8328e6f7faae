"""Morphology, against OpenCV, SciPy, scikit-image, TensorFlow and PyTorch."""

import functools

import cv2
import numpy as np
import skimage.morphology
import tensorflow as tf
import torch
from scipy import ndimage
from torch.nn import functional

import vicinal as vc
from benchmarks.harness import format_shape
from benchmarks.sweep.cases import SweepCase, adapt_layout, make_forward_peer, make_torch_peer, register_sampler

_OPENCV = {
    "dilation2d": cv2.MORPH_DILATE,
    "erosion2d": cv2.MORPH_ERODE,
    "opening": cv2.MORPH_OPEN,
    "closing": cv2.MORPH_CLOSE,
    "morphological_gradient": cv2.MORPH_GRADIENT,
    "top_hat": cv2.MORPH_TOPHAT,
    "black_hat": cv2.MORPH_BLACKHAT,
}


def _compose_operator(name, dilate, erode):
    return {
        "dilation": dilate,
        "erosion": erode,
        "opening": lambda x: dilate(erode(x)),
        "closing": lambda x: erode(dilate(x)),
        "morphological_gradient": lambda x: dilate(x) - erode(x),
        "top_hat": lambda x: x - dilate(erode(x)),
        "black_hat": lambda x: erode(dilate(x)) - x,
    }[name.removesuffix("2d").removesuffix("3d")]


def _make_pooling_pair(window):
    """Return dilation and erosion by a box of odd sizes, implemented with max pooling."""

    def dilate(x):
        return getattr(functional, f"max_pool{len(window)}d")(x, window, 1, [size // 2 for size in window])

    return dilate, lambda x: -dilate(-x)


@register_sampler("morphology", *_OPENCV, "dilation3d", "erosion3d")
def sample_morphology(sampler, name):
    if name[-2:] == "2d" and sampler.choose(False, True):
        return _sample_weighted(sampler, name)
    dims, dtype = 3 if "3d" in name else 2, sampler.choose("uint8", "uint8", "uint16", "float32", "float32", "float64")
    radius, is_box = sampler.sample_log_uniform(1, 15 if dims == 2 else 3), sampler.choose(False, True)
    footprint = vc.box(*[2 * radius + 1] * dims) if is_box else (vc.disk if dims == 2 else vc.ball)(radius)
    pixel_count = min(sampler.sample_log_uniform(4e3, 4e6), 1e8 / footprint.size)
    sizes = sampler.sample_grid(dims, pixel_count, 2 * radius + 1)[1]
    channels = sampler.choose(1, 1, 3) if dims == 2 else 1
    x = sampler.sample_array((1, *sizes, channels), dtype)
    if dims == 2:
        element = footprint.astype(np.uint8)
        peers = {"opencv": make_forward_peer(lambda: cv2.morphologyEx(x[0], _OPENCV[name], element).reshape(x.shape))}
    else:
        filter = ndimage.maximum_filter if name[0] == "d" else ndimage.minimum_filter
        peers = {
            "scipy": make_forward_peer(
                lambda: filter(x[0, ..., 0], footprint=footprint, mode="nearest")[None, ..., None]
            )
        }
    if grad_count := int(is_box and "float" in dtype):
        peers["torch"] = make_torch_peer(
            adapt_layout(_compose_operator(name, *_make_pooling_pair(footprint.shape)), "channels_last"), [x], 1
        )
    ours = functools.partial(getattr(vc, name), footprint=footprint, data_format="channels_last")
    return SweepCase(
        f"{format_shape(x.shape)} {dtype} {'box' if is_box else 'round'} r={radius}", ours, [x], grad_count, peers
    )


@register_sampler("morphology", "dilation2d_backprop_input", "dilation2d_backprop_filter")
def _sample_weighted(sampler, name):
    channels, size, stride = sampler.sample_channel_count(), sampler.choose(2, 3, 3, 5, 7), sampler.choose(1, 1, 1, 2)
    dtype = sampler.choose("float32", "float32", "float64")
    x, layout, label = sampler.sample_image(
        *sampler.sample_grid(2, sampler.sample_log_uniform(1e4, 2e7) / channels / size**2), channels, dtype
    )
    arrays, is_channels_first = [x, sampler.sample_array((size, size, channels), dtype)], layout == "channels_first"
    ours = functools.partial(getattr(vc, name), strides=stride, data_format=layout)
    tensors = tf.constant(np.moveaxis(x, 1, -1) if is_channels_first else x), tf.constant(arrays[1])
    window = {"strides": [1, stride, stride, 1], "padding": "SAME"}
    if "backprop" in name:
        arrays.append(vc.dilation2d(*arrays, **ours.keywords))
        dy = tf.constant(np.moveaxis(arrays[2], 1, -1) if is_channels_first else arrays[2])
        raw_op = tf.raw_ops.Dilation2DBackpropInput if "input" in name else tf.raw_ops.Dilation2DBackpropFilter

    def to_case_layout(tensor):
        return np.moveaxis(np.asarray(tensor), -1, 1) if is_channels_first and tensor.ndim == 4 else np.asarray(tensor)

    def run_forward():
        if "backprop" in name:
            return raw_op(input=tensors[0], filter=tensors[1], out_backprop=dy, rates=[1] * 4, **window)
        return getattr(tf.nn, name)(*tensors, data_format="NHWC", dilations=[1] * 4, **window)

    def compute_gradients():
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            y = run_forward()
        return [to_case_layout(gradient) for gradient in tape.gradient(y, tensors)]

    peers = {
        "tensorflow": lambda needs_grad: compute_gradients if needs_grad else lambda: to_case_layout(run_forward())
    }
    return SweepCase(f"{label} k={size} s={stride}", ours, arrays, 0 if "backprop" in name else 2, peers)


@register_sampler("morphology", "reconstruction")
def sample_reconstruction(sampler, name):
    dims, dtype = sampler.choose(2, 2, 3), sampler.choose("uint8", "float32", "float64")
    mask = ndimage.uniform_filter(
        sampler.sample_array(sampler.sample_grid(dims, sampler.sample_log_uniform(1e3, 3e5), 3)[1], dtype),
        sampler.choose(1, 5),
    )
    marker, box = np.minimum(mask, sampler.rng.permuted(mask)), vc.box(*[3] * dims)
    peers = {"skimage": make_forward_peer(lambda: skimage.morphology.reconstruction(marker, mask, footprint=box))}
    return SweepCase(
        f"{mask.shape} {dtype}", functools.partial(vc.reconstruction, footprint=box), [marker, mask], 0, peers
    )


@register_sampler("morphology", "soft_skeleton")
def sample_soft_skeleton(sampler, name):
    dims, iterations = sampler.choose(2, 2, 3), sampler.sample_log_uniform(2, 10)
    batch, sizes = sampler.sample_grid(dims, sampler.sample_log_uniform(1e3, 3e5), 3)
    x = sampler.rng.random((batch, 1, *sizes), np.float32)
    axis_erosions = [_make_pooling_pair([1 + 2 * (axis == other) for other in range(dims)])[1] for axis in range(dims)]

    def run_peer(x):
        skeleton = torch.zeros_like(x)
        for _ in range(iterations + 1):
            eroded = functools.reduce(torch.minimum, (erode(x) for erode in axis_erosions))
            ridge = (x - _make_pooling_pair([3] * dims)[0](eroded)).relu()
            x, skeleton = eroded, skeleton + (ridge - skeleton * ridge).relu()
        return skeleton

    ours = functools.partial(vc.soft_skeleton, iterations=iterations, spatial_dims=dims, data_format="channels_first")
    return SweepCase(f"{x.shape} n={iterations}", ours, [x], 1, {"torch": make_torch_peer(run_peer, [x], 1)})
