"""Dilation of integers and booleans by any heights: in floating point where that is exact, or else in int64."""

import math
from collections.abc import Callable

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4, Pointer
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, get_cached_launch
from vicinal.kernels.cpu.primitives.layout import expand_to_4d, get_layout
from vicinal.ops.morphology import get_value_range
from vicinal.ops.op import Plan
from vicinal.ops.window import Axes

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1


def dilate(
    dilate_floats: Callable[..., None],
    plan: Plan,
    x: np.ndarray,
    heights: np.ndarray,
    y: np.ndarray,
    argmax: np.ndarray,
) -> None:
    """Reads values in Python, so it cannot be recorded."""
    dtype_min, dtype_max = get_value_range(x.dtype)
    max_magnitude = max(-int(x.min()), int(x.max())) if x.itemsize > 2 else 2**16
    max_magnitude += int(abs(heights).max(initial=0, where=heights != -math.inf))
    if max_magnitude > 2**53:
        return _dilate_as_int64(plan, x, heights, y, argmax)
    dtype = np.float32 if max_magnitude <= 2**24 else np.float64
    float_y = np.empty_like(y, dtype)
    dilate_floats(plan, x.astype(dtype), heights.astype(dtype), float_y, argmax)
    # The +∞ of an empty window must become `dtype_max`, which for a wide type no float represents.
    np.clip(float_y, dtype_min, min(dtype_max, max_magnitude), out=y, casting="unsafe", dtype=np.float64)
    if plan.attrs.erode and dtype_max > max_magnitude:
        y[float_y == math.inf] = dtype_max


def _dilate_as_int64(plan: Plan, x: np.ndarray, heights: np.ndarray, y: np.ndarray, argmax: np.ndarray) -> None:
    """A scalar loop over int64 keys, whose maximum is the dilation or the erosion."""
    is_erosion, channel_count = plan.attrs.erode, y.shape[-1]
    wide_dtype = np.dtype(np.uint64 if x.dtype == np.uint64 else np.int64)
    xor_mask = (_INT64_MIN if wide_dtype.kind == "u" else 0) ^ (-1 if is_erosion else 0)
    keys = (x.astype(wide_dtype).view(np.int64) ^ xor_mask).copy()
    heights = np.broadcast_to(heights, (*heights.shape[:-1], channel_count)).reshape(-1, channel_count)
    max_keys, max_taps = np.empty(y.shape, np.int64), np.empty(y.shape, np.int64)
    launch = get_cached_launch(
        _dilate_row,
        np.float64,
        np.int64,
        task_count=math.prod(y.shape[:-2]),
        cost=y.size * len(heights),
        axes=expand_to_4d(len(x), plan.axes),
        strides=get_layout(keys).grid_strides,
        channel_count=channel_count,
    )
    launch(np.array(heights[::-1] if is_erosion else heights, np.float64, order="C"), keys, max_keys, max_taps)
    y[...] = (max_keys ^ xor_mask).view(wide_dtype).clip(*get_value_range(y.dtype))
    if argmax is not NULL_ARRAY:
        argmax[...] = max_taps


def _dilate_row(
    row: int,
    heights: Pointer,
    keys: Pointer,
    max_keys: Pointer,
    argmax: Pointer,
    axes: Axes,
    strides: Int4,
    channel_count: int,
) -> None:
    invalid_index = tap_count = axes[1].taps * axes[2].taps * axes[3].taps
    for dst_offset in range(row * axes[3].out * channel_count, (row + 1) * axes[3].out * channel_count):
        max_keys[dst_offset], argmax[dst_offset] = _INT64_MIN, invalid_index
        for tap in range(tap_count):
            outer_output, channel = divmod(dst_offset, channel_count)
            height, outer_tap, src_offset = heights[tap * channel_count + channel], tap, channel
            is_valid = height != -np.inf
            for axis_index in range(3, -1, -1):
                axis = axes[axis_index]
                outer_output, axis_output = divmod(outer_output, axis.out)
                outer_tap, axis_tap = divmod(outer_tap, axis.taps)
                position = axis_output * axis.stride - axis.before + axis_tap * axis.dilation
                src_offset += position * strides[axis_index]
                is_valid = is_valid and 0 <= position < axis.size
            if is_valid:
                addend = int(height)  # the sum saturates
                value = min(max(keys[src_offset], _INT64_MIN - min(addend, 0)), _INT64_MAX - max(addend, 0)) + addend
                if value > max_keys[dst_offset] or argmax[dst_offset] == invalid_index:
                    max_keys[dst_offset], argmax[dst_offset] = value, tap
