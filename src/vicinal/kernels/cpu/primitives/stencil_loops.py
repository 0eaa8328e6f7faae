"""The loop nest of every stencil kernel: over blocks, lines, segments and tiles. See `stencil` for the terms.

A kernel passes `run_task` the function that computes one tile. All of it is inlined into the kernel, so the kernel's
bool parameters stay compile-time constants, even inside a record.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4, Offsets, Pointer, call, inline
from vicinal.kernels.cpu.compiler.simd import (
    Tile,
    broadcast,
    full,
    get_row_offsets,
    get_row_pointers,
    get_tile_height,
    get_tile_width,
    load,
    mask_first_lanes,
    prefetch,
    select,
    store,
    sum_rows,
)
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.kernels.cpu.primitives.blocking import locate_block
from vicinal.kernels.cpu.primitives.copy_loops import fill
from vicinal.kernels.cpu.primitives.layout import dot
from vicinal.kernels.cpu.primitives.stencil import CHANNEL_SEGMENTS, LINE_SEGMENTS, PIXEL_SEGMENTS, Stencil
from vicinal.ops.rounding import ceil_div

C = TypeVar("C")


class Scratch(NamedTuple):
    packed_input: Pointer
    output_buffer: Pointer
    tap_table: Pointer
    line_offsets: Offsets  # of each line of a block: in the packed input, then in the output, then in x


class Task(NamedTuple):
    stencil: Stencil
    scratch: Scratch
    split: int
    first_block: int
    stop_block: int
    first_channel: int
    channel_count: int


class Block(NamedTuple):
    origin: Int4
    extent: Int4
    y_offset: int  # of the first output
    next_x_offset: int  # of the next block, which is prefetched
    line_count: int
    segment_count: int
    segment_size: int


class TilePosition(NamedTuple):
    """Row `i` of the tile starts at `src_rows[i] + src_offset` in the packed input, and likewise in the output."""

    shape: TileShape
    block: Block
    src: Pointer  # the packed input plus `src_rows`
    dst: Pointer  # `get_output_pointer` plus `dst_rows`
    src_rows: tuple[int, ...]
    dst_rows: tuple[int, ...]
    src_offset: int
    dst_offset: int
    table_column: int
    row_count: int  # this and `element_count` count what remains, so they may exceed the tile's size
    element_count: int
    first_row: int  # in the block's plane, if `has_adjacent_rows`
    segment: int


@inline
def make_task(task_index: int, stencil: Stencil, scratch: Scratch) -> Task:
    split, group = divmod(task_index, ceil_div(stencil.channel_count, stencil.channels_per_task))
    first_block, first_channel = split * stencil.blocks_per_task, group * stencil.channels_per_task
    stop_block = min(first_block + stencil.blocks_per_task, stencil.blocks.total)
    channel_count = min(stencil.channels_per_task, stencil.channel_count - first_channel)
    return Task(stencil, scratch, split, first_block, stop_block, first_channel, channel_count)


@inline
def run_task(
    task: Task,
    x: Pointer,
    y: Pointer,
    shape: TileShape,
    context: C,
    compute_tile: Callable[[Task, TilePosition, C], None],
    begin_block: Callable[[Task, Block, C], bool] | None = None,
    end_block: Callable[[Task, Block, C], None] | None = None,
    sums: Pointer = None,
    has_sums: bool = False,
    has_adjacent_rows: bool = False,
) -> None:
    """Call `compute_tile` for each tile of the task. The task stops if `begin_block` returns False.

    If `has_sums`, what the tiles add to the tap table is added to `sums`, a float64 `[split, tap, channel]` array.
    If `has_adjacent_rows`, no tile spans two planes of a block.
    """
    stencil, scratch, strides, tile_count = task.stencil, task.scratch, task.stencil.segment_strides, 0
    if has_sums:
        _clear_table(task)
    for block_index in range(task.first_block, task.stop_block):
        block = _pack_block(task, block_index, x)
        if begin_block is not None and not begin_block(task, block, context):
            return
        if stencil.is_y_input:
            copy_output_buffer(task, block, stencil.copy_output, y, scratch.output_buffer)
        output, line = get_output_pointer(task, block, y, scratch.output_buffer), 0
        while line < block.line_count:
            first_row = line % block.extent[2] if has_adjacent_rows else 0
            row_count = block.extent[2] - first_row if has_adjacent_rows else block.line_count - line
            offsets = scratch.line_offsets + line
            src_rows = get_row_offsets(offsets, row_count, shape)
            dst_rows = get_row_offsets(offsets + block.line_count, row_count, shape)
            src, dst = scratch.packed_input + src_rows, output + dst_rows
            next_x = get_row_pointers(x + block.next_x_offset, offsets + 2 * block.line_count, row_count, shape)
            for segment in range(block.segment_count):
                phase = 0
                for offset in range(0, block.segment_size, get_tile_width(y, shape)):
                    prefetch(next_x, segment * strides.x + offset, shape)
                    tile = TilePosition(
                        shape=shape,
                        block=block,
                        src=src,
                        dst=dst,
                        src_rows=src_rows,
                        dst_rows=dst_rows,
                        src_offset=segment * strides.src + offset,
                        dst_offset=segment * strides.dst + offset,
                        table_column=segment * strides.table + phase,
                        row_count=row_count,
                        element_count=block.segment_size - offset,
                        first_row=first_row,
                        segment=segment,
                    )
                    compute_tile(task, tile, context)
                    phase += stencil.table_shift
                    phase -= stencil.table_period if phase >= stencil.table_period else 0
                    tile_count += 1
                    if sums is not None and has_sums and tile_count > stencil.flush_interval:
                        _flush_table(task, sums)  # before the rounding errors grow
                        tile_count = 0
            line += min(row_count, get_tile_height(shape))
        if not stencil.is_y_input:
            copy_output_buffer(task, block, stencil.copy_output, y, scratch.output_buffer)
        if end_block is not None:
            end_block(task, block, context)
    if sums is not None and has_sums:
        _flush_table(task, sums)


@inline
def _pack_block(task: Task, block_index: int, x: Pointer) -> Block:
    """Fill the scratch's `packed_input` and `line_offsets`."""
    stencil, line_offsets = task.stencil, task.scratch.line_offsets
    origin, extent = locate_block(block_index, stencil.blocks)
    image_count, plane_count, row_count, column_count = extent
    x_offset, line_count = task.first_channel * stencil.x_channel_stride, image_count * plane_count * row_count
    call(stencil.packing.pack, task.scratch.packed_input, x + x_offset, origin, task.channel_count)
    first_column = image_count, plane_count, row_count, 1
    call(stencil.fill_src_offsets, line_offsets, first_column)
    call(stencil.fill_dst_offsets, line_offsets + line_count, first_column)
    call(stencil.fill_x_offsets, line_offsets + 2 * line_count, first_column)
    segment_count, segment_size = task.channel_count, column_count
    if stencil.segment_kind == PIXEL_SEGMENTS:
        segment_count, segment_size = column_count, task.channel_count
    elif stencil.segment_kind == LINE_SEGMENTS:
        segment_count, segment_size = 1, column_count * task.channel_count
    y_offset = dot(origin, stencil.y_strides) + task.first_channel * stencil.y_channel_stride
    next_origin, _ = locate_block(min(block_index + 1, task.stop_block - 1), stencil.blocks)
    next_x_offset = x_offset + dot(next_origin, stencil.packing.source_strides)
    return Block(origin, extent, y_offset, next_x_offset, line_count, segment_count, segment_size)


@inline
def get_output_pointer(task: Task, block: Block, array: Pointer, buffer: Pointer) -> Pointer:
    """The address of the block's first output, for an `array` that has y's layout."""
    return buffer if task.stencil.has_output_buffer else array + block.y_offset


@inline
def copy_output_buffer(task: Task, block: Block, copy: CompiledFunction, array: Pointer, buffer: Pointer) -> None:
    if task.stencil.has_output_buffer:
        call(copy, array + block.y_offset, buffer, block.extent, task.channel_count)


@inline
def pack_weights(task: Task, weights: Pointer) -> None:
    """Fill each row of the tap table with the weights of the task's channels, repeated to the end of the row."""
    stencil, table = task.stencil, task.scratch.tap_table
    src = weights + task.first_channel * stencil.weight_channel_stride
    call(stencil.copy_weights, table, src, 1, stencil.packing.tap_count, task.channel_count)
    for tap in range(stencil.packing.tap_count):
        row = table + tap * stencil.table_stride
        for column in range(task.channel_count, stencil.table_stride):
            row[column] = row[column - task.channel_count]


@inline
def load_weights(table: Pointer, offset: int, shape: TileShape, is_planar: bool) -> Tile:
    return full(table, shape, broadcast(table, offset)) if is_planar else load(table, offset, shape)


@inline
def add_to_table(task: Task, tile: TilePosition, tap: int, terms: Tile) -> None:
    table, offset = task.scratch.tap_table, tap * task.stencil.table_stride + tile.table_column
    sums, previous = sum_rows(terms, tile.row_count), load(table, offset, tile.shape)
    store(table, offset, select(mask_first_lanes(sums, tile.element_count), previous + sums, previous))


@inline
def _clear_table(task: Task) -> None:
    fill(task.scratch.tap_table, task.stencil.packing.tap_count * task.stencil.table_stride, 0.0)


@inline
def _flush_table(task: Task, sums: Pointer) -> None:
    """Add the tap table's entries for each channel to the task's part of `sums`, and clear the table."""
    stencil, table, tap_count = task.stencil, task.scratch.tap_table, task.stencil.packing.tap_count
    is_planar = stencil.segment_kind == CHANNEL_SEGMENTS
    channel_stride, entry_stride = (stencil.tile_width, 1) if is_planar else (1, stencil.table_period)
    for tap in range(tap_count):
        row = sums + ((task.split * tap_count + tap) * stencil.channel_count + task.first_channel)
        for channel in range(task.channel_count):
            total, start = 0.0, channel * channel_stride
            for column in range(start, start + stencil.tile_width if is_planar else stencil.table_stride, entry_stride):
                total += table[tap * stencil.table_stride + column]
            row[channel] += total
    _clear_table(task)
