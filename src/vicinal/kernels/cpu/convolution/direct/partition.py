"""Chooses the axis along which the direct convolution is vectorized, and splits its output into tasks."""

import math
from typing import NamedTuple

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution import cost_model
from vicinal.kernels.cpu.convolution.direct import clipping
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.parallel.partition import count_tasks
from vicinal.kernels.cpu.primitives.blocking import Blocks, choose_blocks
from vicinal.kernels.cpu.primitives.gemm import choose_tile, get_panel_width
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_even_part_size
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import count_taps

_MIN_PIXELS_PER_PACKING = 256  # that amortize packing the filter
_MIN_SHARED_FILTER_PIXELS = 512
_MIN_BLOCK_PIXELS = 64  # that amortize loading a packed panel
_MAX_SMALL_BLOCK_BYTES = 128 << 10
_MAX_TASK_OUTPUTS = 1024
_MAX_UNPACKED_PLANE_COUNT = 4  # each plane is a stream of its own through the cache
_MAX_UNPACKED_WORK_FRACTION = 1.15
_TASKS_PER_THREAD = 6
_COPY_CYCLES = 4  # per vector of a short row


class Vectorization(NamedTuple):
    """What the columns of the matrix product are: output channels, or a run of pixels."""

    is_along_pixels: bool
    merges_rows: bool  # whether a run spans all rows of a plane. The halos between them are computed and discarded.
    column_count: int


class Partition(NamedTuple):
    """A task computes one block of pixels for `outputs_per_task` outputs of one group."""

    vectorization: Vectorization
    regions: clipping.Regions
    blocks: Blocks
    outputs_per_task: int
    chunk_size: int
    cost: float  # nanoseconds, of all tasks
    packs_input: bool
    shares_filter: bool  # whether the filter is packed once, instead of by each task


def choose_partition(problem: ConvolutionProblem, thread_count: int) -> Partition:
    axes = problem.grid_axes
    chunk_size = cost_model.choose_chunk_size(problem.input_count, count_taps(axes), problem.dtype)
    regions = clipping.choose_regions(axes, chunk_size)
    vectorization = _choose_vectorization(problem, regions.work_fraction)
    cost = _estimate_cost(problem, vectorization)
    task_count, packs_input, shares_filter = count_tasks(cost, thread_count, _TASKS_PER_THREAD), True, False
    if not vectorization.is_along_pixels:
        vectorization = vectorization._replace(column_count=_limit_columns(problem, min(task_count, thread_count)))
        shares_filter = problem.is_frozen or problem.pixel_count >= _MIN_SHARED_FILTER_PIXELS
        if exact_regions := _plan_unpacked_regions(problem, chunk_size):
            regions, packs_input = exact_regions, False
    if shares_filter:
        blocks, outputs_per_task = _split_by_pixels(problem, vectorization, chunk_size, task_count)
    else:
        outputs_per_task = _choose_outputs_per_task(problem, vectorization, task_count)
        blocks = _choose_pixel_blocks(problem, vectorization, outputs_per_task, chunk_size, task_count)
    return Partition(vectorization, regions, blocks, outputs_per_task, chunk_size, cost, packs_input, shares_filter)


def _plan_unpacked_regions(problem: ConvolutionProblem, chunk_size: int) -> clipping.Regions | None:
    """The regions that skip all padding, unless packing the input is faster."""
    if problem.x.channel_stride != 1 and problem.input_count > _MAX_UNPACKED_PLANE_COUNT:
        return None
    regions = clipping.plan_regions(problem.grid_axes, list(map(clipping.has_padding, problem.grid_axes[1:])))
    if regions.region_count > 1 and problem.group_count > 1:
        return None
    is_cheap = regions.region_count == 1 or regions.work_fraction <= _MAX_UNPACKED_WORK_FRACTION
    return regions if is_cheap and clipping.has_small_tables(regions, chunk_size) else None


def _split_by_pixels(
    problem: ConvolutionProblem, vectorization: Vectorization, chunk_size: int, task_count: int
) -> tuple[Blocks, int]:
    """Small blocks with many outputs: x and y are accessed in memory order, and a core keeps its part of a layer."""
    axes, dtype, output_count = problem.grid_axes, problem.dtype, problem.output_count
    tile_height = choose_tile(dtype, vectorization.column_count).rows
    panel_width = get_panel_width(dtype, vectorization.column_count)
    outputs_per_task = get_even_part_size(output_count, _MAX_TASK_OUTPUTS, panel_width)
    input_size = max(chunk_size, problem.x.channels / 4 * (problem.group_count > 1)) * min(
        count_taps(axes), math.prod(axis.stride for axis in axes)
    )
    max_size = _MAX_SMALL_BLOCK_BYTES / dtype.itemsize
    pixel_limits = (
        max_size / input_size,
        2 * max_size / outputs_per_task,
        problem.pixel_count * problem.group_count / task_count,
    )
    max_pixel_count = max(_MIN_BLOCK_PIXELS, min(pixel_limits))
    multiples = 1, 1, 1, tile_height if axes[3].out > 2 * max_pixel_count or axes[2].out == 1 else 1
    blocks = choose_blocks(axes, lambda pixel_count, _: pixel_count > max_pixel_count, multiples, 8)
    part_count = ceil_div(task_count, blocks.total * problem.group_count)
    return blocks, min(outputs_per_task, round_up(ceil_div(output_count, part_count), panel_width))


def _choose_vectorization(problem: ConvolutionProblem, work_fraction: float) -> Vectorization:
    """The costs are in cycles per pixel."""
    (x, filter, y, *_), (height, width) = problem, problem.grid_axes[2:]
    input_count, output_count, lane_count = problem.input_count, problem.output_count, get_lane_count(problem.dtype)
    tap_count, along_channels = count_taps(problem.axes), Vectorization(False, False, output_count)
    if problem.accumulates:
        return along_channels

    def estimate_transpose(channel_count: int) -> float:
        return min(channel_count, 0.4 * round_up(channel_count, lane_count))

    packing_cost = tap_count * input_count * _estimate_packing_cycles(filter)
    packing_cost /= min(problem.pixel_count, _MIN_PIXELS_PER_PACKING)
    x_transpose_cost = estimate_transpose(input_count) * min(tap_count, math.prod(x.shape[:-1]) / problem.pixel_count)
    # Reading an unpacked filter costs as much as packing it, unless each output's weights are stored in term order.
    is_in_term_order = filter.strides[-3] == tap_count * filter.dtype.itemsize

    def estimate_along_pixels(row_count: int, run_length: int) -> float:
        cost = 0.55 * (tap_count * input_count + 4) * max(2, output_count) * ceil_div(run_length, lane_count)
        cost /= row_count * width.out
        cost += (not x.has_planar_rows) * x_transpose_cost * max(1, lane_count / x.shape[-2])
        copy_cost = (row_count > 1) * _COPY_CYCLES * output_count * ceil_div(width.out, lane_count) / width.out
        cost += copy_cost if y.grid_strides[3] == 1 else estimate_transpose(output_count)
        return cost + (not is_in_term_order) * packing_cost

    channels_cost = 0.5 * (work_fraction * tap_count * input_count + 4) * ceil_div(output_count, lane_count)
    channels_cost += x.has_planar_rows * x_transpose_cost + (y.channel_stride != 1) * estimate_transpose(output_count)
    costs = {
        along_channels: channels_cost + (not problem.is_frozen) * packing_cost,
        Vectorization(True, False, width.out): estimate_along_pixels(1, width.out),
    }
    if height.out > 1 and height.stride == width.stride == 1:
        halo = width.extent - 1
        plane_size = height.out * (width.out + halo)
        costs[Vectorization(True, True, plane_size)] = estimate_along_pixels(height.out, plane_size - halo)
    return min(costs, key=costs.__getitem__)


def _estimate_packing_cycles(filter: ArrayLayout) -> float:
    """For all outputs of one tap and one input."""
    return filter.channels * (0.25 if filter.channel_stride == 1 else 0.8)


def _estimate_cost(problem: ConvolutionProblem, vectorization: Vectorization) -> float:
    term_count, column_count = count_taps(problem.axes) * problem.input_count, vectorization.column_count
    multiplication_count = problem.pixel_count * problem.group_count * (term_count + 16) * max(problem.output_count, 4)
    lanes_per_column = round_up(column_count, get_lane_count(problem.dtype)) / column_count
    cost = cost_model.estimate_nanoseconds(multiplication_count * lanes_per_column, problem.dtype)
    if vectorization.is_along_pixels:
        return cost
    return cost + problem.group_count * term_count * _estimate_packing_cycles(problem.filter) / 4


def _limit_columns(problem: ConvolutionProblem, min_task_count: int) -> int:
    """With few pixels only panels run in parallel, so they must be narrow enough to give `min_task_count` tasks."""
    output_count = problem.output_count
    panel_count = problem.group_count * ceil_div(output_count, get_panel_width(problem.dtype, output_count))
    if problem.pixel_count >= _MIN_PIXELS_PER_PACKING or panel_count >= min_task_count:
        return output_count
    return get_even_part_size(output_count, ceil_div(output_count, min_task_count), get_lane_count(problem.dtype))


def _choose_outputs_per_task(problem: ConvolutionProblem, vectorization: Vectorization, task_count: int) -> int:
    """Each block repacks the filter and each range of outputs repacks the input, so few pixels favor small ranges."""
    dtype, column_count, output_count = problem.dtype, vectorization.column_count, problem.output_count
    panel_width = get_panel_width(dtype, column_count)
    multiple = choose_tile(dtype, column_count).rows if vectorization.is_along_pixels else panel_width
    size = get_even_part_size(output_count, 4 * panel_width, multiple)
    min_part_count = ceil_div(_MIN_PIXELS_PER_PACKING * task_count, problem.pixel_count * problem.group_count)
    while size > max(multiple, 16) and ceil_div(output_count, size) < min_part_count:
        size = round_up(size // 2, multiple)
    return size


def _choose_pixel_blocks(
    problem: ConvolutionProblem, vectorization: Vectorization, outputs_per_task: int, chunk_size: int, task_count: int
) -> Blocks:
    x, y, axes = problem.x, problem.y, problem.grid_axes
    max_elements = cost_model.MAX_BLOCK_BYTES / problem.dtype.itemsize
    if problem.group_count > 1 and not y.has_planar_rows and 2 * problem.output_count <= get_lane_count(problem.dtype):
        # These groups share cache lines, so all of them must run on a block while it is cached.
        pixels_per_task = min(max_elements / (x.channels + y.channels), problem.pixel_count / task_count)
    else:
        tasks_per_block = problem.group_count * ceil_div(problem.output_count, outputs_per_task)
        pixels_per_task = problem.pixel_count * tasks_per_block / task_count
    if vectorization.merges_rows:
        pixels_per_task = max(pixels_per_task, min(_MIN_PIXELS_PER_PACKING, axes[2].out * axes[3].out))
        width_multiple = axes[3].out
    else:
        width_multiple = get_panel_width(x.dtype, vectorization.column_count) if vectorization.is_along_pixels else 1
    max_pixel_count = min(max_elements / outputs_per_task, max(48, pixels_per_task))
    return choose_blocks(
        axes,
        lambda pixel_count, packed_count: pixel_count > max_pixel_count or packed_count * chunk_size > max_elements,
        (1, 1, 1, width_multiple),
        64 / (chunk_size if x.channel_stride == 1 and not vectorization.is_along_pixels else 1),
    )
