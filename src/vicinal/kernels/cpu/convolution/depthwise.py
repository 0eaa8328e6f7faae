"""Depthwise convolution and its filter gradient. The weights are a `[tap, channel]` matrix."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer, inline
from vicinal.kernels.cpu.compiler.simd import (
    Tile,
    full,
    get_row_pointers,
    get_tile_height,
    get_tile_width,
    load,
    prefetch,
    push_row,
    store,
)
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.epilogue import Epilogue, activate_tile
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, expand_to_4d
from vicinal.kernels.cpu.primitives.stencil import PIXEL_SEGMENTS, Stencil, plan_stencil
from vicinal.kernels.cpu.primitives.stencil_loops import (
    Scratch,
    Task,
    TilePosition,
    add_to_table,
    load_weights,
    make_task,
    pack_weights,
    run_task,
)
from vicinal.ops.window import Axes

_MIN_SLIDING_TAPS = 3  # the window height from which loads would limit the speed


class _Operands(NamedTuple):
    x: Pointer
    weights: Pointer
    bias: Pointer
    y: Pointer


class _Correlation(NamedTuple):
    axes: Axes  # depth, height and width
    epilogue: Epilogue


class _Context(NamedTuple):
    correlation: _Correlation
    bias_row: Pointer  # in the format of a row of the tap table
    is_planar: bool
    is_sliding: bool


def prepare_correlation(
    x: ArrayLayout, weights: ArrayLayout, y: ArrayLayout, axes: Axes, epilogue: Epilogue
) -> KernelLaunch:
    """The launch takes (x, weights, bias, y)."""
    axes = expand_to_4d(x.shape[0], axes)[1:]
    height, itemsize = axes[1], x.dtype.itemsize
    is_sliding = height.taps >= _MIN_SLIDING_TAPS and height.out > 4 and height.stride == height.dilation == 1
    plan = plan_stencil(x, y, axes, (weights.grid_strides[0], weights.channel_stride), has_tall_tile=is_sliding)
    stencil, (packed_bytes, *scratch_sizes) = plan.stencil, plan.scratch_sizes
    if is_sliding:  # a tile reads past the block's last row
        packed_bytes += plan.shape.rows * stencil.packing.output_strides[2] * itemsize
    return KernelLaunch(
        _correlate,
        x.dtype,
        task_count=plan.task_count,
        cost=plan.cost,
        scratch_sizes=(packed_bytes, *scratch_sizes, (stencil.table_stride + stencil.tile_width) * itemsize),
        stencil=stencil,
        correlation=_Correlation(axes, epilogue),
        shape=plan.shape,
        is_planar=plan.is_planar,
        is_sliding=is_sliding,
    )


def _correlate(
    task_index: int,
    operands: _Operands,
    scratch: Scratch,
    bias_row: Pointer,
    stencil: Stencil,
    correlation: _Correlation,
    shape: TileShape,
    is_planar: bool,
    is_sliding: bool,
) -> None:
    task = make_task(task_index, stencil, scratch)
    pack_weights(task, operands.weights)
    for column in range(stencil.table_stride):
        channel = task.first_channel + column % task.channel_count
        bias_row[column] = operands.bias[channel] if correlation.epilogue.has_bias else 0
    context = _Context(correlation, bias_row, is_planar, is_sliding)
    run_task(task, operands.x, operands.y, shape, context, _correlate_tile, has_adjacent_rows=is_sliding)


@inline
def _correlate_tile(task: Task, tile: TilePosition, context: _Context) -> None:
    stencil, shape, correlation = task.stencil, tile.shape, context.correlation
    total = full(tile.src, shape, load_weights(context.bias_row, tile.table_column, shape, context.is_planar))
    if context.is_sliding:
        total = _accumulate_sliding(total, task, tile, context)
    else:
        for tap in range(stencil.packing.tap_count):
            table_offset = tap * stencil.table_stride + tile.table_column
            weight = load_weights(task.scratch.tap_table, table_offset, shape, context.is_planar)
            total += load(tile.src, tile.src_offset + stencil.packing.taps[tap], shape) * weight
    store(tile.dst, tile.dst_offset, activate_tile(total, correlation.epilogue), tile.element_count)


@inline
def _accumulate_sliding(total: Tile, task: Task, tile: TilePosition, context: _Context) -> Tile:
    """Move down each column of the window, keeping the tile's input rows in registers and skipping the padding."""
    stencil, shape, (depth, height, width) = task.stencil, tile.shape, context.correlation.axes
    tile_height, row_stride = get_tile_height(shape), stencil.packing.output_strides[2]
    row = tile.block.origin[2] + tile.first_row
    top, bottom = max(0, height.before - row - tile_height + 1), min(height.taps, height.size + height.before - row)
    left, right = 0, width.taps
    if stencil.segment_kind == PIXEL_SEGMENTS and width.dilation == 1:  # the tile is in one column
        start = (tile.block.origin[3] + tile.segment) * width.stride - width.before
        left, right = max(0, -start), min(width.taps, width.size - start)
    pixels, weights = tile.src[0] + tile.src_offset, task.scratch.tap_table + tile.table_column
    for tap_plane in range(depth.taps if top < bottom else 0):
        for tap_column in range(left, right):
            tap = (tap_plane * height.taps + top) * width.taps + tap_column
            src, weight = pixels + stencil.packing.taps[tap], weights + tap * stencil.table_stride
            rows = load(get_row_pointers(src, row_stride, tile_height, shape), 0, shape)
            src = src + tile_height * row_stride
            for _ in range(bottom - top):
                total += rows * load_weights(weight, 0, shape, context.is_planar)
                rows = push_row(rows, load(src, 0, shape))
                src, weight = src + row_stride, weight + width.taps * stencil.table_stride
    return total


def prepare_filter_gradient(x: ArrayLayout, dy: ArrayLayout, axes: Axes) -> tuple[KernelLaunch, int]:
    """A launch that takes (x, dy, sums), and `split_count`. It adds to the float64 `[split, tap, channel]` sums."""
    plan = plan_stencil(x, dy, axes, None, is_y_input=True)
    launch = KernelLaunch(
        _compute_filter_gradient,
        *(x.dtype, x.dtype, np.float64, x.dtype),
        task_count=plan.task_count,
        cost=plan.cost,
        scratch_sizes=plan.scratch_sizes,
        stencil=plan.stencil,
        shape=plan.shape,
    )
    return launch, plan.split_count


def _compute_filter_gradient(
    task_index: int, x: Pointer, dy: Pointer, sums: Pointer, scratch: Scratch, stencil: Stencil, shape: TileShape
) -> None:
    run_task(make_task(task_index, stencil, scratch), x, dy, shape, None, _add_tile_gradient, sums=sums, has_sums=True)


@inline
def _add_tile_gradient(task: Task, tile: TilePosition, context: None) -> None:
    packing, shape = task.stencil.packing, tile.shape
    dy = load(tile.dst, tile.dst_offset, shape, tile.element_count)
    prefetch(tile.dst, tile.dst_offset + 8 * get_tile_width(tile.dst, shape), shape)
    for tap in range(packing.tap_count):
        add_to_table(task, tile, tap, load(tile.src, tile.src_offset + packing.taps[tap], shape) * dy)
