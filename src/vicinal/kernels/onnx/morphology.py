"""Dilation, erosion and the saturating difference. Integers run as floats, for which runtimes have more kernels."""

import math

import torch
from torch import Tensor

from vicinal.kernels.onnx.namespace import OnnxNamespace
from vicinal.kernels.onnx.nodes import (
    add_constant,
    add_node,
    add_pooling,
    compute_pads,
    get_padding_attributes,
    pad_spatial,
    slice_tap,
)
from vicinal.kernels.reference import elementwise
from vicinal.kernels.reference.morphology import dilation as reference
from vicinal.ops.morphology import get_value_range
from vicinal.ops.op import Array, Arrays, Plan
from vicinal.ops.window import count_taps


def dilation(xp: OnnxNamespace, plan: Plan, x: Array, heights: Array) -> Arrays:
    if not _fits_float(x):
        return reference.dilation(xp, plan, x, heights)
    image = _convert_to_float(x.movedim(-1, 1))
    image = -image if plan.attrs.erode else image
    y = _dilate_by_box(plan, image) if plan.attrs.box else _dilate_by_heights(xp, plan, image, heights.to(image.dtype))
    return (_saturate(plan, -y if plan.attrs.erode else y, x.dtype).movedim(1, -1),)


def compute_difference(xp: OnnxNamespace, plan: Plan, a: Array, b: Array) -> Arrays:
    if not _fits_float(a):
        return elementwise.compute_difference(xp, plan, a, b)
    return (_saturate(plan, _convert_to_float(a) - _convert_to_float(b), a.dtype),)


def _dilate_by_box(plan: Plan, image: Tensor) -> Tensor:
    if (padding := get_padding_attributes(plan.axes, plan.attrs.window, is_pooling=True)) is None:
        image, padding = _pad_with_identity(plan, image), {}
    return add_pooling("MaxPool", image, plan.axes, padding)


def _dilate_by_heights(xp: OnnxNamespace, plan: Plan, image: Tensor, heights: Tensor) -> Tensor:
    """A maximum of strided slices, which are faster than the reference implementation's gathers and masks."""
    axes, tap_count, padded = plan.axes, count_taps(plan.axes), _pad_with_identity(plan, image)
    heights = heights.reshape(tap_count, heights.shape[-1], *(1,) * len(axes))

    def update_maximum(maximum: Array, tap: int) -> Array:
        pixels = slice_tap(padded, axes, tap)
        height = heights[reference.get_filter_index(axes, tap, plan.attrs.erode)]
        value = torch.where(height == -math.inf, height, pixels + height)
        return value if maximum is None else torch.maximum(maximum, value)

    return xp.fold(tap_count, update_maximum, None)


def _pad_with_identity(plan: Plan, image: Tensor) -> Tensor:
    return pad_spatial(image, compute_pads(plan.axes, plan.attrs.window), -math.inf)


def _fits_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.itemsize <= 4


def _convert_to_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.float32 if x.itemsize <= 2 else torch.float64)


def _saturate(plan: Plan, y: Tensor, dtype: torch.dtype) -> Tensor:
    if y.dtype == dtype:
        return y
    # The exporter would round the scalars of `clamp` to float32.
    limits = (add_constant(limit).to(y.dtype) for limit in get_value_range(plan.inputs[0].dtype))
    return add_node("Clip", [y, *limits], y.shape).to(dtype)
