"""The launches that normalize an average: by the size of the image, and by the in-bounds taps at its borders."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.jit import Pointer
from vicinal.kernels.cpu.compiler.simd import TileType, full, get_tile_width, load, store
from vicinal.kernels.cpu.parallel.launch import KernelLaunch, get_elementwise_launch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS, get_element_range
from vicinal.kernels.cpu.primitives.copy import make_dense
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis
from vicinal.runtime.allocator import empty
from vicinal.runtime.plan_cache import cache_plans

_MIN_VECTORIZED_SLICE_SIZE = 4


class _Border(NamedTuple):
    """The border of the middle axis of a dense `[outer_size, axis_size, slice_size]` array."""

    outer_size: int
    axis_size: int
    slice_size: int
    outer_size_per_task: int
    index_count: int
    indices: np.ndarray
    factors: np.ndarray


def divide_by_scalar(array: np.ndarray, divisor: int) -> np.ndarray:
    quotients = empty(array.shape, array.dtype)
    get_elementwise_launch(_divide, array.size, 1 / 4, array.dtype, divisor=divisor)(make_dense(array), quotients)
    return quotients


def _divide(task: int, src: Pointer, dst: Pointer, size: int, divisor: int) -> None:
    for offset in get_element_range(task, size, get_tile_width(src)):
        values = load(src, offset, None, size - offset)
        store(dst, offset, _divide_tiles(values, full(src, None, divisor)), size - offset)


@intrinsic
def _divide_tiles(typing_context: TypingContext, dividend: TileType, divisor: TileType) -> Intrinsic:
    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        dividends, divisors = (cgutils.unpack_tuple(builder, tile) for tile in values)
        return cgutils.pack_array(builder, list(map(builder.fdiv, dividends, divisors)))

    return dividend(dividend, divisor), emit


def has_border(axis: Axis) -> bool:
    """Whether any window overlaps the padding."""
    return axis.get_interior() != (0, axis.out)


def rescale_borders(y: np.ndarray, axes: Axes) -> None:
    """Convert a mean over all taps to one over the in-bounds taps, whose count factors by axis.

    `y` is dense in some order of its axes.
    """
    for launch in _plan_border_launches(axes, get_layout(y)):
        launch(y)


@cache_plans
def _plan_border_launches(axes: Axes, y: ArrayLayout) -> list[KernelLaunch]:
    return [_plan_border_launch(axis, stride, y) for axis, stride in zip(axes, y.strides[1:]) if has_border(axis)]


def _plan_border_launch(axis: Axis, byte_stride: int, y: ArrayLayout) -> KernelLaunch:
    start, stop = axis.get_interior()
    ranges = list(filter(None, (range(start), range(stop, axis.out)) if start < stop else (range(axis.out),)))
    indices = np.concatenate([np.arange(outputs.start, outputs.stop, dtype=np.int64) for outputs in ranges])
    tap_counts = np.concatenate([axis.count_in_bounds_taps(outputs) for outputs in ranges])
    factors = (axis.taps / np.maximum(tap_counts, 1)).astype(y.dtype)
    slice_size = byte_stride // y.dtype.itemsize if axis.out > 1 else math.prod(y.shape)
    outer_size = math.prod(y.shape) // (axis.out * slice_size)
    outer_size_per_task = ceil_div(TASK_ELEMENTS, len(indices) * slice_size)
    return KernelLaunch(
        _rescale_border,
        y.dtype,
        task_count=ceil_div(outer_size, outer_size_per_task),
        cost=outer_size * len(indices) * (1 + slice_size / 8),
        border=_Border(outer_size, axis.out, slice_size, outer_size_per_task, len(indices), indices, factors),
    )


def _rescale_border(task: int, y: Pointer, border: _Border) -> None:
    outer_size, axis_size, slice_size, outer_size_per_task, index_count, indices, factors = border
    for outer in range(task * outer_size_per_task, min(outer_size, (task + 1) * outer_size_per_task)):
        for entry in range(index_count):
            values, factor = y + (outer * axis_size + indices[entry]) * slice_size, factors[entry]
            if slice_size < _MIN_VECTORIZED_SLICE_SIZE:
                for offset in range(slice_size):
                    values[offset] *= factor
            else:
                for offset in range(0, slice_size, get_tile_width(y)):
                    store(values, offset, load(values, offset, None, slice_size - offset) * factor, slice_size - offset)
