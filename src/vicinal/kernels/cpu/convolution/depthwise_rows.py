"""Depthwise convolution on interleaved channels, without packing. A tile is a few adjacent pixels of one row.

Each input vector is loaded once per row of the window, and is multiplied by every tap that reads it.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.simd import (
    CONTRACT_FLAGS,
    StaticType,
    TileType,
    full,
    get_row_offsets,
    get_row_pointers,
    get_tile_height,
    get_tile_width,
    load,
    prefetch,
    store,
)
from vicinal.kernels.cpu.compiler.simd.tiles import I32, I64, emit_splat
from vicinal.kernels.cpu.compiler.target import TileShape, get_lane_count
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import count_tasks
from vicinal.kernels.cpu.primitives.blocking import Blocks, locate_block, make_blocks
from vicinal.kernels.cpu.primitives.epilogue import Epilogue, activate_tile
from vicinal.kernels.cpu.primitives.layout import dot, get_even_part_size
from vicinal.kernels.cpu.primitives.window_ranges import get_input_range
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import Axes, count_taps, get_output_shape

_TAP_COUNTS, _STRIDES, _TILE_WIDTHS = (3, 5, 7), (1, 2), (8, 7)  # each combination is a specialisation
_MAX_SMALL_PIXEL_COUNT = 64
_MAX_BLOCK_ROWS = 8
_MAX_CACHED_BYTES = 400 << 10


class _Row(NamedTuple):
    """One row of the window."""

    tap_count: int
    stride: int

    def compiled_in(self) -> None: ...


class _Plan(NamedTuple):
    axes: Axes
    blocks: Blocks
    channel_count: int
    channels_per_task: int
    is_channel_major: bool  # the order of the tasks
    prefetches: bool
    x_strides: Int4
    y_strides: Int4
    input_offsets: Offsets  # for each tile of a row and each input that it reads: of the nearest pixel, in x
    masks: Pointer  # for the same inputs: -1, or 0 in the padding
    epilogue: Epilogue
    row: _Row
    shape: TileShape
    input_shape: TileShape
    prefetch_shape: TileShape  # a tile's size as one run


def is_applicable(problem: ConvolutionProblem) -> bool:
    width = problem.axes[-1]
    return (
        problem.is_depthwise
        and problem.x.channel_stride == problem.y.channel_stride == 1
        and problem.group_count >= get_lane_count(problem.dtype)
        and width.taps in _TAP_COUNTS
        and width.stride in _STRIDES
        and width.out >= min(_TILE_WIDTHS)
        and max(width.before, width.after) <= width.taps // 2
        and all(axis.dilation == 1 for axis in problem.axes)
    )


def prepare_correlation(problem: ConvolutionProblem, thread_count: int) -> KernelLaunch:
    """The launch takes (x, weights, bias, y), where the weights are a dense `[tap, channel]` matrix."""
    axes, channel_count, lane_count = problem.grid_axes, problem.group_count, get_lane_count(problem.dtype)
    width, cost = axes[3], problem.pixel_count * channel_count * (count_taps(axes) + 8) / (4 * lane_count)
    tile_width = min((size for size in _TILE_WIDTHS if size <= width.out), key=lambda size: round_up(width.out, size))
    inputs = np.arange((tile_width - 1) * width.stride + width.taps)
    first_outputs = np.arange(0, width.out, tile_width).clip(0, width.out - tile_width)  # the last tile overlaps
    columns = first_outputs[:, None] * width.stride - width.before + inputs
    blocks, channels_per_task = _partition_tasks(problem, tile_width, count_tasks(cost, thread_count, 4))
    plan = _Plan(
        axes=axes,
        blocks=blocks,
        channel_count=channel_count,
        channels_per_task=channels_per_task,
        is_channel_major=problem.pixel_count <= _MAX_SMALL_PIXEL_COUNT,
        prefetches=math.prod(problem.x.shape) * problem.dtype.itemsize > _MAX_CACHED_BYTES,
        x_strides=problem.x.grid_strides,
        y_strides=problem.y.grid_strides,
        input_offsets=columns.clip(0, width.size - 1) * problem.x.grid_strides[3],
        masks=-((columns >= 0) & (columns < width.size)).astype(np.int32),
        epilogue=problem.epilogue,
        row=_Row(width.taps, width.stride),
        shape=TileShape(tile_width, 1),
        input_shape=TileShape(len(inputs), 1),
        prefetch_shape=TileShape(1, tile_width),
    )
    task_count = blocks.total * ceil_div(channel_count, channels_per_task)
    return KernelLaunch(_correlate, problem.dtype, task_count=task_count, cost=cost, plan=plan)


def _partition_tasks(problem: ConvolutionProblem, tile_width: int, task_count: int) -> tuple[Blocks, int]:
    """Like the pointwise layers around it, it splits a large image by pixels and a small one by channels."""
    shape, channel_count = get_output_shape(problem.grid_axes), problem.group_count
    is_small = problem.pixel_count <= _MAX_SMALL_PIXEL_COUNT
    row_count = get_even_part_size(
        shape[2], shape[2] if is_small else max(1, min(_MAX_BLOCK_ROWS, math.prod(shape[:3]) // task_count))
    )
    blocks = make_blocks(shape, (1, 1, row_count, get_even_part_size(shape[3], 64 * tile_width, tile_width)))
    size = ceil_div(channel_count, ceil_div(task_count, blocks.total))
    return blocks, get_even_part_size(channel_count, size, 2 * get_lane_count(problem.dtype))


def _correlate(task: int, x: Pointer, weights: Pointer, bias: Pointer, y: Pointer, plan: _Plan) -> None:
    block_index, part = divmod(task, ceil_div(plan.channel_count, plan.channels_per_task))
    if plan.is_channel_major:
        part, block_index = divmod(task, plan.blocks.total)
    (n, z, top, left), extent = locate_block(block_index, plan.blocks)
    (_, depth, height, width), tile_width = plan.axes, get_tile_height(plan.shape)
    channels = part * plan.channels_per_task, min(plan.channel_count, (part + 1) * plan.channels_per_task)
    front, back = get_input_range(depth, z)
    for column in range(left, left + extent[3], tile_width):
        for row in range(top, top + extent[2]):
            first_row, stop_row = get_input_range(height, row)
            first_plane_tap = front + depth.before - z * depth.stride
            tap_row = first_plane_tap * height.taps + first_row + height.before - row * height.stride
            src = x + dot((n, front, first_row, 0), plan.x_strides)
            dst = y + dot((n, z, row, min(column, width.out - tile_width)), plan.y_strides)
            operands = src, weights + tap_row * width.taps * plan.channel_count, bias, dst
            _correlate_tile(operands, column // tile_width, (back - front, stop_row - first_row), channels, plan)


@inline
def _correlate_tile(
    operands: tuple[Pointer, ...], tile: int, window: tuple[int, int], channels: tuple[int, int], plan: _Plan
) -> None:
    """`window` counts the planes and the rows that are in bounds; `operands` start at the first of them."""
    (src, weights, bias, dst), (_, _, height, width), tile_width = operands, plan.axes, get_tile_height(plan.shape)
    input_count, row_size = get_tile_height(plan.input_shape), width.taps * plan.channel_count
    offsets = get_row_offsets(plan.input_offsets + tile * input_count, input_count, plan.input_shape)
    masks, pixels = plan.masks + tile * input_count, get_row_pointers(dst, plan.y_strides[3], tile_width, plan.shape)
    for start in range(channels[0], channels[1], get_tile_width(src)):
        channel = min(start, plan.channel_count - get_tile_width(src))  # the last vector overlaps
        if plan.prefetches:  # the next tile down, in memory order
            prefetch(dst, plan.y_strides[2] + channel * tile_width, plan.prefetch_shape)
            for index in range(1 if width.stride == 1 else 4):  # at a stride of 2, two rows of twice the length
                start_in_row = (channel * width.stride + index // 2 * get_tile_width(src)) * tile_width
                next_row = src + (window[1] + index % 2) * plan.x_strides[2]
                prefetch(next_row, offsets[0] + start_in_row, plan.prefetch_shape)
        total = full(pixels, plan.shape, load(bias, channel) if plan.epilogue.has_bias else full(dst, None, 0.0))
        for plane in range(window[0]):
            row = src + (plane * plan.x_strides[1] + channel)
            taps = weights + (plane * height.taps * row_size + channel)
            for _ in range(window[1]):
                total = _add_row(total, row, offsets, masks, taps, plan.channel_count, plan.row)
                row, taps = row + plan.x_strides[2], taps + row_size
        store(pixels, channel, activate_tile(total, plan.epilogue))


@intrinsic
def _add_row(
    typing_context: TypingContext,
    total: TileType,
    src: types.CPointer,
    offsets: types.UniTuple,
    masks: types.CPointer,
    weights: types.CPointer,
    tap_stride: types.Integer,
    row: StaticType,
) -> Intrinsic:
    """`total` plus one row of the window. The outermost inputs may be padding, which `masks` clears."""
    tap_count, stride = row.value

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        sums = cgutils.unpack_tuple(builder, values[0])
        vector_type = sums[0].type
        bits_type = ir.VectorType(I32, total.lanes * total.dtype.bitwidth // 32)

        def emit_load(pointer: ir.Value, offset: ir.Value) -> ir.Value:
            return builder.load(builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer()), align=1)

        taps = [emit_load(values[4], builder.mul(values[5], I64(tap))) for tap in range(tap_count)]
        for index in range(offsets.count):
            vector = emit_load(values[1], builder.extract_value(values[2], index))
            if min(index, offsets.count - 1 - index) < tap_count // 2:
                mask = emit_splat(builder, builder.load(builder.gep(values[3], [I64(index)])), bits_type.count)
                vector = builder.bitcast(builder.and_(builder.bitcast(vector, bits_type), mask), vector_type)
            for pixel in range(total.rows):
                if 0 <= (tap := index - pixel * stride) < tap_count:
                    product = builder.fmul(vector, taps[tap], flags=CONTRACT_FLAGS)
                    sums[pixel] = builder.fadd(sums[pixel], product, flags=CONTRACT_FLAGS)
        return cgutils.pack_array(builder, sums)

    return total(total, src, offsets, masks, weights, types.int64, row), emit
