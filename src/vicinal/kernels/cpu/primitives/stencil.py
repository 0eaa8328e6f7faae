"""Plans a stencil: a window that does not mix channels, as in weighted morphology and depthwise convolution.

Vectors run along the contiguous axis of the output. A *line* is one row of a block, and a *segment* is a contiguous
part of a line, of one of three kinds:
- CHANNEL_SEGMENTS: planar, with one segment per channel, whose weight is broadcast;
- LINE_SEGMENTS: interleaved, with the line as one segment. The weights repeat with the channels, so 3 channels fill
  a vector as well as 64 do;
- PIXEL_SEGMENTS: interleaved, with one segment per pixel, if only some channels fit the cache or pixels are strided.

The *tap table* has a row for each tap, which holds either the weights of a task's channels or their running sums.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4
from vicinal.kernels.cpu.compiler.target import TARGET, TileShape, get_lane_count
from vicinal.kernels.cpu.primitives.blocking import Blocks, bind_offset_table, choose_blocks, make_blocks
from vicinal.kernels.cpu.primitives.copy_loops import bind_copy
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, compute_dense_strides, expand_to_4d, get_even_part_size
from vicinal.kernels.cpu.primitives.packing import InputPacking, bind_unpack, plan_input_packing
from vicinal.kernels.cpu.primitives.precision import MAX_SEQUENTIAL_TERMS
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import Axes, count_taps

_MAX_BLOCK_BYTES = 320 << 10
_MAX_WEIGHT_BYTES = 16 << 10  # per task, so that a window stays in the L1 cache
# In nanoseconds. The first sets the number of partial sums, and so their rounding; the second bounds a Ctrl-C's delay.
_MIN_TASK_COST, _MAX_TASK_COST = 15_000, 100_000_000
_PREFERRED_TASK_COUNT = 32
_ROW_COST = 1024  # in elements: short rows interrupt the processor's prefetch streams
_MAX_PLANAR_OUTPUTS, _MAX_PLANAR_WEIGHTS = 4096, 256  # up to which small planes share a block
CHANNEL_SEGMENTS, LINE_SEGMENTS, PIXEL_SEGMENTS = range(3)


class SegmentStrides(NamedTuple):
    """From one segment to the next, in elements."""

    src: int  # in the packed input
    dst: int  # in the output buffer if there is one, or else in y
    table: int
    x: int


class Stencil(NamedTuple):
    """The constants of the loop nest in `stencil_loops`."""

    blocks: Blocks
    packing: InputPacking
    fill_src_offsets: CompiledFunction
    fill_dst_offsets: CompiledFunction
    fill_x_offsets: CompiledFunction
    copy_weights: CompiledFunction
    copy_output: CompiledFunction  # between the output buffer and y
    has_output_buffer: int  # because vectors cannot run along y
    is_y_input: int
    y_strides: Int4
    y_channel_stride: int
    segment_kind: int
    channel_count: int
    channels_per_task: int
    blocks_per_task: int
    x_channel_stride: int
    weight_channel_stride: int
    segment_strides: SegmentStrides
    tile_width: int
    table_period: int  # the number of columns after which the tap table repeats
    table_shift: int  # the change of the table's column from one tile to the next
    table_stride: int  # from one tap's row to the next
    flush_interval: int  # the number of tiles after which the table's sums move to float64


class ScratchSizes(NamedTuple):
    """In bytes, for each member of `stencil_loops.Scratch`."""

    packed_input: int
    output_buffer: int
    tap_table: int
    line_offsets: int


class StencilPlan(NamedTuple):
    stencil: Stencil
    shape: TileShape
    is_planar: bool
    split_count: int  # the number of ranges of blocks; each has a task per group of channels
    task_count: int
    cost: float
    dst_strides: tuple[Int4, int]  # of the grid axes and the channels
    scratch_sizes: ScratchSizes


def plan_stencil(
    x: ArrayLayout,
    y: ArrayLayout,
    axes: Axes,
    weight_strides: tuple[int, int] | None,
    padding: float = 0.0,
    *,
    is_y_input: bool = False,
    has_tall_tile: bool = False,
) -> StencilPlan:
    """`weight_strides` are those of a `[tap, channel]` matrix. If they are None, the tap table holds sums.

    If `is_y_input`, the output buffer is filled from y instead of copied to it. A tall tile is one vector wide.
    """
    axes = expand_to_4d(x.shape[0], axes)
    channel_count, itemsize, lane_count = y.channels, y.dtype.itemsize, get_lane_count(y.dtype)
    tap_count, column_count, output_count = count_taps(axes), axes[3].out, math.prod(y.shape)
    kind, group_size, has_output_buffer = _choose_segments(y, axes)
    is_planar = kind == CHANNEL_SEGMENTS
    pixel_size = 1 if is_planar else group_size
    segment_size = group_size if kind == PIXEL_SEGMENTS else column_count * pixel_size
    shape = (
        TileShape(TARGET.window_vectors, 1)
        if has_tall_tile
        else _choose_tile_shape(output_count // (column_count * channel_count), ceil_div(segment_size, lane_count))
    )
    tile_width, group_count = shape.vectors * lane_count, ceil_div(channel_count, group_size)

    cost = estimate_stencil_cost(output_count, tap_count, y.dtype)
    requested_task_count = int(max(1, min(_PREFERRED_TASK_COUNT, cost // _MIN_TASK_COST), cost // _MAX_TASK_COST))

    def is_too_large(pixel_count: int, packed_pixel_count: int) -> bool:
        exceeds_cache = packed_pixel_count * group_size * itemsize > _MAX_BLOCK_BYTES
        return exceeds_cache or pixel_count * group_size * min(requested_task_count, 8) > output_count

    column_multiple = 1 if kind == PIXEL_SEGMENTS else tile_width // math.gcd(tile_width, pixel_size)
    blocks = choose_blocks(axes, is_too_large, (1, 1, shape.rows, column_multiple), _ROW_COST / pixel_size)
    block_cost = estimate_stencil_cost(math.prod(blocks.block) * group_size, tap_count, y.dtype)
    if block_cost > 2 * _MAX_TASK_COST:  # the halo of a huge window keeps a block large
        *outer_sizes, height, width = blocks.block
        height = min(height, round_up(math.ceil(height * 2 * _MAX_TASK_COST / block_cost), shape.rows))
        blocks = make_blocks(blocks.out, (*outer_sizes, height, width))
    blocks_per_task = ceil_div(blocks.total, ceil_div(requested_task_count, group_count))
    split_count = ceil_div(blocks.total, blocks_per_task)

    packing = plan_input_packing(x, axes, blocks.block, group_size, padding=padding, planar=is_planar)
    dst_strides, dst_channel_stride, block_pixel_count = y.grid_strides, y.channel_stride, math.prod(blocks.block)
    if has_output_buffer:
        dst_strides = compute_dense_strides(blocks.block, pixel_size)
        dst_channel_stride = block_pixel_count if is_planar else 1
    if is_planar:
        entry_size = 1 if weight_strides else tile_width
        table_stride, table_period = group_size * entry_size, 1
        segment_strides = SegmentStrides(packing.channel_stride, dst_channel_stride, entry_size, x.channel_stride)
    else:
        is_wrapping = kind == LINE_SEGMENTS and group_size % tile_width != 0
        table_stride = round_up(group_size, tile_width) + (tile_width if is_wrapping else 0)
        table_period = group_size if kind == LINE_SEGMENTS else table_stride
        segment_strides = SegmentStrides(group_size, dst_strides[3], 0, x.grid_strides[3] * axes[3].stride)
    stencil = Stencil(
        blocks=blocks,
        packing=packing,
        fill_src_offsets=bind_offset_table(packing.output_strides),
        fill_dst_offsets=bind_offset_table(dst_strides),
        fill_x_offsets=bind_offset_table(packing.source_strides),
        copy_weights=bind_copy(
            y.dtype, (0, table_stride, 1), (0, *(weight_strides or (group_size, 1))), (1, tap_count, group_size)
        ),
        copy_output=bind_unpack(y, blocks.block, group_size, dst_strides, dst_channel_stride, is_y_input),
        has_output_buffer=has_output_buffer,
        is_y_input=is_y_input,
        y_strides=y.grid_strides,
        y_channel_stride=y.channel_stride,
        segment_kind=kind,
        channel_count=channel_count,
        channels_per_task=group_size,
        blocks_per_task=blocks_per_task,
        x_channel_stride=x.channel_stride,
        weight_channel_stride=weight_strides[1] if weight_strides else 0,
        segment_strides=segment_strides,
        tile_width=tile_width,
        table_period=table_period,
        table_shift=tile_width % table_period,
        table_stride=table_stride,
        flush_interval=MAX_SEQUENTIAL_TERMS // 4 * (1 if is_planar else table_stride // tile_width),
    )
    scratch_sizes = ScratchSizes(
        packed_input=(packing.size + tile_width) * itemsize,
        output_buffer=block_pixel_count * group_size * itemsize if has_output_buffer else 0,
        tap_table=(tap_count * table_stride + tile_width) * itemsize,
        line_offsets=3 * 8 * math.prod(blocks.block[:3]),
    )
    task_count, strides = split_count * group_count, (dst_strides, dst_channel_stride)
    return StencilPlan(stencil, shape, is_planar, split_count, task_count, cost, strides, scratch_sizes)


def estimate_stencil_cost(output_count: int, tap_count: int, dtype: np.dtype) -> float:
    """In nanoseconds."""
    return output_count * (tap_count + 6) * 0.25 / get_lane_count(dtype)


def _choose_segments(y: ArrayLayout, axes: Axes) -> tuple[int, int, bool]:
    """The kind of segment, the number of channels per task, and whether y needs an output buffer."""
    channel_count, column_stride, lane_count = y.channels, y.grid_strides[3], get_lane_count(y.dtype)
    tap_count, column_count = count_taps(axes), axes[3].out
    # Short planar rows are transposed to fill the vectors. The threshold is higher if they need a buffer either way.
    is_row_long = (3 if column_stride == 1 else 1) * column_count > min(lane_count, channel_count)
    if channel_count == 1 or (y.has_planar_rows and is_row_long):
        max_group_size = min(_MAX_PLANAR_OUTPUTS // math.prod(y.shape[1:-1]), _MAX_PLANAR_WEIGHTS // tap_count)
        group_size = get_even_part_size(channel_count, max(1, max_group_size))
        return CHANNEL_SEGMENTS, group_size, column_stride != 1 and column_count > 1

    needs_buffer = y.channel_stride != 1 or (column_stride != channel_count and 2 * channel_count < lane_count)
    multiple = 2 * lane_count
    max_group_size = max(1, _MAX_WEIGHT_BYTES // (tap_count * y.dtype.itemsize * multiple)) * multiple
    group_size = channel_count
    if channel_count > max_group_size + lane_count:
        group_size = get_even_part_size(channel_count, max_group_size, multiple)
    is_contiguous = group_size == channel_count and (
        needs_buffer or column_stride == channel_count or column_count == 1
    )
    return LINE_SEGMENTS if is_contiguous else PIXEL_SEGMENTS, group_size, needs_buffer


def _choose_tile_shape(line_count: int, segment_vector_count: int) -> TileShape:
    """The rows of a tile share each load of a weight, so a tile has several rows if there are enough lines."""
    register_count = TARGET.window_vectors
    if line_count < 3:
        return TileShape(1, 4)
    is_short_and_odd = segment_vector_count < 8 and segment_vector_count % 2 == 1
    return TileShape(register_count, 1) if is_short_and_odd else TileShape(register_count // 2, 2)
