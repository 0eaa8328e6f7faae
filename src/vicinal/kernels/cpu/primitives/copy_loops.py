"""The compiled loops that fill memory and copy a box of three axes between strides."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Pointer, bind, inline
from vicinal.kernels.cpu.compiler.simd import (
    deinterleave,
    full,
    get_row_pointers,
    get_tile_width,
    load,
    store,
    transpose,
)
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.ops.layout import Shape


class _LoopNest(NamedTuple):
    """The axes from the outermost loop to the innermost, with their strides in elements."""

    order: Shape
    dst_strides: Shape
    src_strides: Shape


@inline
def fill(dst: Pointer, count: int, value: float) -> None:
    values = full(dst, None, value)
    for offset in range(0, count, get_tile_width(dst)):
        store(dst, offset, values, count - offset)


def bind_copy(dtype: np.dtype, dst_strides: Shape, src_strides: Shape, sizes: Shape) -> CompiledFunction:
    """The function (dst, src, size0, size1, size2) that is fastest for boxes of about `sizes`."""
    # Loops nest in the order of dst's memory, but an axis of a few elements makes a slow inner loop.
    order = sorted(range(3), key=lambda axis: (sizes[axis] > 1, -abs(dst_strides[axis])))
    inner = order[-1]
    constants: dict[str, object] = {}
    function: Callable[..., None]
    contiguous_axes = [axis for axis in order[:-1] if src_strides[axis] == 1 and sizes[axis] > 2]
    if dst_strides[inner] == src_strides[inner] == 1:
        function = _copy_rows
    elif dst_strides[inner] == 1 and 2 <= src_strides[inner] <= 8 and sizes[inner] >= 8:
        function, constants = _copy_deinterleaved, {"shape": TileShape(1, src_strides[inner])}
    elif dst_strides[inner] == 1 and sizes[inner] > 2 and contiguous_axes:
        function, order = _copy_transposed, [3 - contiguous_axes[0] - inner, contiguous_axes[0], inner]
    else:
        function = _copy_elements
        order = order if sizes[inner] >= 8 else sorted(order, key=sizes.__getitem__)
    nest = _LoopNest(tuple(order), *(tuple(side[axis] for axis in order) for side in (dst_strides, src_strides)))
    return bind(function, dtype, nest=nest, **constants)


@inline
def _get_loop_counts(size0: int, size1: int, size2: int, nest: _LoopNest) -> Shape:
    sizes = size0, size1, size2
    return sizes[nest.order[0]], sizes[nest.order[1]], sizes[nest.order[2]]


@inline
def _get_row(dst: Pointer, src: Pointer, layer: int, row: int, nest: _LoopNest) -> tuple[Pointer, Pointer]:
    dst_offset = layer * nest.dst_strides[0] + row * nest.dst_strides[1]
    return dst + dst_offset, src + (layer * nest.src_strides[0] + row * nest.src_strides[1])


def _copy_rows(dst: Pointer, src: Pointer, size0: int, size1: int, size2: int, nest: _LoopNest) -> None:
    layer_count, row_count, column_count = _get_loop_counts(size0, size1, size2, nest)
    if nest.dst_strides[1] == nest.src_strides[1] == column_count:
        row_count, column_count = 1, row_count * column_count
    tail_size = column_count % get_tile_width(dst)
    tail_start = column_count - tail_size
    for layer in range(layer_count):
        dst_row, src_row = _get_row(dst, src, layer, 0, nest)
        for _ in range(row_count):
            for column in range(0, tail_start, get_tile_width(dst)):
                store(dst_row, column, load(src_row, column))
            if tail_size:
                store(dst_row, tail_start, load(src_row, tail_start, None, tail_size), tail_size)
            dst_row, src_row = dst_row + nest.dst_strides[1], src_row + nest.src_strides[1]


def _copy_deinterleaved(
    dst: Pointer, src: Pointer, size0: int, size1: int, size2: int, nest: _LoopNest, shape: TileShape
) -> None:
    (layer_count, row_count, column_count), stride = _get_loop_counts(size0, size1, size2, nest), nest.src_strides[2]
    for layer in range(layer_count):
        for row in range(row_count):
            dst_row, src_row = _get_row(dst, src, layer, row, nest)
            for column in range(0, column_count, get_tile_width(dst)):
                values = load(src_row, column * stride, shape, (column_count - column - 1) * stride + 1)
                store(dst_row, column, deinterleave(values), column_count - column)


def _copy_transposed(dst: Pointer, src: Pointer, size0: int, size1: int, size2: int, nest: _LoopNest) -> None:
    layer_count, row_count, column_count = _get_loop_counts(size0, size1, size2, nest)
    side, dst_stride, src_stride = get_tile_width(dst), nest.dst_strides[1], nest.src_strides[2]
    for layer in range(layer_count):
        dst_layer, src_layer = _get_row(dst, src, layer, 0, nest)
        for column in range(0, column_count, side):
            src_rows = get_row_pointers(src_layer + column * src_stride, src_stride, column_count - column)
            for row in range(0, row_count, side):
                square = transpose(load(src_rows, row, None, row_count - row))
                dst_rows = get_row_pointers(dst_layer + row * dst_stride, dst_stride, row_count - row)
                store(dst_rows, column, square, column_count - column)


def _copy_elements(dst: Pointer, src: Pointer, size0: int, size1: int, size2: int, nest: _LoopNest) -> None:
    layer_count, row_count, column_count = _get_loop_counts(size0, size1, size2, nest)
    for layer in range(layer_count):
        for row in range(row_count):
            dst_row, src_row = _get_row(dst, src, layer, row, nest)
            for column in range(column_count):
                dst_row[column * nest.dst_strides[2]] = src_row[column * nest.src_strides[2]]
