"""The Winograd filter gradient: the convolution's products with dy as the filter, summed over all tiles."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4, Offsets, Pointer, call, inline
from vicinal.kernels.cpu.compiler.simd import get_tile_width
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution.channels import Channels, get_chunk_size, plan_channels
from vicinal.kernels.cpu.convolution.cost_model import choose_blocks_per_split, reduce_chunk_size
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.convolution.winograd import matrices, tiles, transforms
from vicinal.kernels.cpu.convolution.winograd.tiles import Tiling, count_tiles, locate_panel
from vicinal.kernels.cpu.convolution.winograd.transforms import PointStrides
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.blocking import Blocks, locate_block
from vicinal.kernels.cpu.primitives.gemm import bind_gemm
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, pad_to_odd_vectors
from vicinal.kernels.cpu.primitives.packing import InputPacking, plan_input_packing
from vicinal.ops.layout import Shape
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import Axes

_MAX_BLOCK_POINTS = 64 * matrices.MAX_POINTS
_TOLERANCE = 10  # higher than the convolution's, because a false positive costs more


class _OperandPlan(NamedTuple):
    """For x or dy, which is transformed to `[point, tile, channel]`."""

    packing: InputPacking
    fill_tile_offsets: CompiledFunction
    transform: CompiledFunction
    row_offsets: Offsets
    point_stride: int


class _Plan(NamedTuple):
    """The products are `[point, input, output]`."""

    channels: Channels
    tiling: Tiling
    blocks: Blocks
    blocks_per_split: int
    x: _OperandPlan
    dy: _OperandPlan
    multiply: CompiledFunction
    transform_output: CompiledFunction
    input_indices: Offsets
    product_rows: Offsets
    product_point_stride: int
    tile_table: Offsets  # for the output transform, to which each input's window is a tile


class _Scratch(NamedTuple):
    packed: Pointer
    transformed_x: Pointer
    transformed_dy: Pointer
    products: Pointer
    accumulators: Pointer
    tile_offsets: Offsets
    failed_inputs: Offsets


def prepare_filter_gradient(problem: ConvolutionProblem, thread_count: int) -> tuple[KernelLaunch, int, Shape]:
    """The launch (x, dy, partial_sums, error_floors), the number of partial sums, and the shape of `error_floors`.

    `error_floors` must be zero. It has a column for each input, and a row for each split, group, layer and panel. If a
    partial sum fails the accuracy check, its entry gets the minimum magnitude at which its errors are acceptable.
    """
    dtype, tiling = problem.dtype, tiles.plan_tiling(problem)
    channels, cost = plan_channels(problem, tiling.chunk_size, tiling.panel_width), problem.group_count * tiling.cost
    blocks, tile_count = tiles.choose_tile_blocks(problem.grid_axes, tiling, _MAX_BLOCK_POINTS // tiling.point_count)
    floor_rows_per_split = channels.group_count * tiling.layer_count * tiling.panel_count
    tasks_per_split = floor_rows_per_split * channels.chunk_count
    blocks_per_split = choose_blocks_per_split(blocks.total, cost, tasks_per_split, channels.filter_size)
    split_count, panel_width, lane_count = (
        ceil_div(blocks.total, blocks_per_split),
        tiling.panel_width,
        get_lane_count(dtype),
    )
    chunk_size = reduce_chunk_size(tiling.chunk_size, split_count * tasks_per_split, cost, thread_count, dtype)
    channels = plan_channels(problem, chunk_size, panel_width)

    def plan_operand(array: ArrayLayout, axes: Axes, channel_count: int, transform: matrices.Transform) -> _OperandPlan:
        packing = plan_input_packing(array, axes, blocks.block, channel_count, dense=True)
        row_stride = pad_to_odd_vectors(channel_count, lane_count)
        strides = PointStrides(pad_to_odd_vectors(tile_count * row_stride, lane_count), row_stride)
        return _OperandPlan(
            packing=packing,
            fill_tile_offsets=tiles.bind_tile_offsets(packing.output_strides, tiling),
            transform=transforms.bind_input_transform(dtype, transform, strides),
            row_offsets=np.arange(tile_count) * row_stride,
            point_stride=strides.point,
        )

    product_strides = PointStrides(pad_to_odd_vectors(chunk_size * panel_width, lane_count), panel_width)
    tap_stride = channels.input_count * channels.input_stride
    tap_strides = tiling.window_shape[1] * tap_stride, tap_stride
    plan = _Plan(
        channels=channels,
        tiling=tiling,
        blocks=blocks,
        blocks_per_split=blocks_per_split,
        x=plan_operand(problem.x, problem.grid_axes, chunk_size, matrices.make_data_transform(tiling.window_shape)),
        dy=plan_operand(
            problem.y, problem.output_axes, panel_width, matrices.make_evaluation_transform(tiling.tile_shape)
        ),
        multiply=bind_gemm(dtype, channels.output_count),
        transform_output=transforms.bind_output_transform(
            dtype, tiling.window_shape, product_strides, tap_strides, _TOLERANCE
        ),
        input_indices=np.arange(chunk_size),
        product_rows=np.arange(chunk_size) * panel_width,
        product_point_stride=product_strides.point,
        tile_table=np.array(
            [(row * channels.input_stride, *tiling.window_shape) for row in range(chunk_size)], np.int64
        ),
    )
    task_count, scratch_sizes = (
        split_count * floor_rows_per_split * channels.chunk_count,
        _compute_scratch_sizes(plan, dtype),
    )
    launch = KernelLaunch(_sum_split, dtype, task_count=task_count, cost=cost, scratch_sizes=scratch_sizes, plan=plan)
    return launch, split_count, (split_count * floor_rows_per_split, channels.input_count)


def _compute_scratch_sizes(plan: _Plan, dtype: np.dtype) -> _Scratch:
    return _Scratch(
        packed=dtype.itemsize * max(plan.x.packing.size, plan.dy.packing.size),
        transformed_x=dtype.itemsize * plan.tiling.point_count * plan.x.point_stride,
        transformed_dy=dtype.itemsize * plan.tiling.point_count * plan.dy.point_stride,
        products=dtype.itemsize * plan.tiling.point_count * plan.product_point_stride,
        accumulators=transforms.get_accumulator_bytes(dtype),
        tile_offsets=8 * len(plan.x.row_offsets),
        failed_inputs=8 * (plan.channels.chunk_size + 1),
    )


@np.errstate(all="ignore")
def find_inaccurate_inputs(dfilter: np.ndarray, error_floors: np.ndarray) -> np.ndarray:
    """The inputs whose total is below its error floor. A partial sum may be small by chance, as when dy is constant."""
    inputs = np.flatnonzero(error_floors.any(0))
    magnitudes = abs(dfilter[..., inputs, :, :]).mean(-1).min(-1).reshape(-1, len(inputs))
    return inputs[~((np.hypot.reduce(error_floors[:, inputs]) <= magnitudes) & (magnitudes < np.inf)).all(0)]


def _sum_split(
    task: int, x: Pointer, dy: Pointer, partial_sums: Pointer, error_floors: Pointer, scratch: _Scratch, plan: _Plan
) -> None:
    channels, tiling, products = plan.channels, plan.tiling, scratch.products
    task, panel = divmod(task, tiling.panel_count)
    layer_index, chunk = divmod(task, channels.chunk_count)
    group_index, layer = divmod(layer_index, tiling.layer_count)
    split, group = divmod(group_index, channels.group_count)
    first_input, (first_output, width) = chunk * channels.chunk_size, locate_panel(panel, tiling)
    input_count, first_channel = get_chunk_size(channels, first_input), group * channels.output_count + first_output
    x = x + (group * channels.input_count + first_input) * channels.x_stride
    dy = dy + first_channel * channels.y_stride
    first_tap, first_block = layer * tiling.window_shape[0] * tiling.window_shape[1], split * plan.blocks_per_split
    for block_index in range(first_block, min(first_block + plan.blocks_per_split, plan.blocks.total)):
        origin, extent = locate_block(block_index, plan.blocks)
        _transform_operand(scratch.transformed_x, x, origin, extent, first_tap, input_count, scratch, plan.x, tiling)
        _transform_operand(scratch.transformed_dy, dy, origin, extent, 0, width, scratch, plan.dy, tiling)
        sizes = input_count, count_tiles(extent, tiling)[1], round_up(width, get_tile_width(dy))
        for point in range(tiling.point_count):
            left = scratch.transformed_x + point * plan.x.point_stride, plan.input_indices, plan.x.row_offsets
            right = scratch.transformed_dy + point * plan.dy.point_stride, plan.dy.row_offsets
            result = products + point * plan.product_point_stride, plan.product_rows
            call(plan.multiply, left, right, result, sizes, block_index - first_block)

    offset = channels.tap_offsets[first_tap] + first_input * channels.input_stride + first_channel
    call(
        plan.transform_output,
        partial_sums + (split * channels.filter_size + offset),
        products,
        products,  # the bias and the channel weights are not read
        products,
        plan.tile_table,
        input_count,
        width,
        scratch.accumulators,
        scratch.failed_inputs,
    )
    floor_row = error_floors + ((layer_index * tiling.panel_count + panel) * channels.input_count + first_input)
    for index in range(scratch.failed_inputs[0]):
        input = scratch.failed_inputs[1 + index]
        floor_row[input] = products[plan.product_rows[input]]


@inline
def _transform_operand(
    dst: Pointer,
    src: Pointer,
    origin: Int4,
    extent: Int4,
    first_tap: int,
    channel_count: int,
    scratch: _Scratch,
    plan: _OperandPlan,
    tiling: Tiling,
) -> None:
    tile_counts, tile_count = count_tiles(extent, tiling)
    call(plan.packing.pack, scratch.packed, src, origin, channel_count)
    call(plan.fill_tile_offsets, scratch.tile_offsets, tile_counts)
    layer, strides = scratch.packed + plan.packing.taps[first_tap], plan.packing.output_strides[2:]
    call(plan.transform, dst, layer, strides, scratch.tile_offsets, tile_count, channel_count)
