"""The direct filter gradient: a matrix product with one row for each tap and input, whose sum runs over pixels."""

import math
from typing import NamedTuple

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Offsets, Pointer, call, inline
from vicinal.kernels.cpu.convolution import cost_model
from vicinal.kernels.cpu.convolution.channels import Channels, get_chunk_size, plan_channels
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem, merge_pointwise_axes
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.blocking import Blocks, bind_offset_table, choose_blocks, locate_block
from vicinal.kernels.cpu.primitives.gemm import bind_gemm, get_panel_width
from vicinal.kernels.cpu.primitives.layout import get_even_part_size
from vicinal.kernels.cpu.primitives.packing import InputPacking, plan_input_packing
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import count_taps

_MAX_BLOCK_PIXELS = 400


class _Plan(NamedTuple):
    blocks: Blocks
    channels: Channels
    outputs_per_task: int
    blocks_per_split: int
    x_packing: InputPacking
    pack_dy: CompiledFunction
    fill_x_offsets: CompiledFunction
    fill_dy_offsets: CompiledFunction
    multiply: CompiledFunction


class _Scratch(NamedTuple):
    packed_x: Pointer
    packed_dy: Pointer
    x_offsets: Offsets  # of each pixel, as are the next
    dy_offsets: Offsets
    x_rows: Offsets  # of each tap and input, as are the next
    filter_rows: Offsets


def prepare_filter_gradient(problem: ConvolutionProblem, thread_count: int) -> tuple[KernelLaunch, int]:
    """The launch (x, dy, partial_sums), and the number of filter-sized partial sums that it fills."""
    problem = merge_pointwise_axes(problem)
    axes, dtype, output_count = problem.grid_axes, problem.dtype, problem.output_count
    tap_count, max_elements = count_taps(axes), cost_model.MAX_BLOCK_BYTES // dtype.itemsize
    chunk_size = cost_model.choose_chunk_size(problem.input_count, tap_count, dtype)
    row_count, panel_width = tap_count * chunk_size, get_panel_width(dtype, output_count)
    channels = plan_channels(problem, chunk_size, panel_width)
    max_outputs_per_task = min(4 * panel_width, max(panel_width, max_elements // row_count))
    outputs_per_task = get_even_part_size(output_count, max_outputs_per_task, panel_width)
    blocks = choose_blocks(
        axes,
        lambda pixel_count, packed_count: pixel_count > _MAX_BLOCK_PIXELS or packed_count * chunk_size > max_elements,
        (1, 1, 1, 1),
        16 if problem.x.channel_stride == 1 else 64,
    )
    work_per_pixel = problem.group_count * (tap_count * problem.input_count + 16) * round_up(output_count, panel_width)
    cost = cost_model.estimate_nanoseconds(problem.pixel_count * work_per_pixel, dtype)
    tasks_per_split = problem.group_count * channels.chunk_count * ceil_div(output_count, outputs_per_task)
    blocks_per_split = cost_model.choose_blocks_per_split(blocks.total, cost, tasks_per_split, channels.filter_size / 2)
    split_count = ceil_div(blocks.total, blocks_per_split)
    chunk_size = cost_model.reduce_chunk_size(chunk_size, split_count * tasks_per_split, cost, thread_count, dtype)
    channels = plan_channels(problem, chunk_size, panel_width)
    x_packing = plan_input_packing(problem.x, axes, blocks.block, chunk_size, dense=True)
    dy_packing = plan_input_packing(problem.y, problem.output_axes, blocks.block, min(panel_width, output_count))
    plan = _Plan(
        blocks=blocks,
        channels=channels,
        outputs_per_task=outputs_per_task,
        blocks_per_split=blocks_per_split,
        x_packing=x_packing,
        pack_dy=dy_packing.pack,
        fill_x_offsets=bind_offset_table(x_packing.output_strides),
        fill_dy_offsets=bind_offset_table(dy_packing.output_strides),
        multiply=bind_gemm(dtype, output_count, row_count),
    )
    scratch_sizes = _Scratch(
        packed_x=dtype.itemsize * x_packing.size,
        packed_dy=dtype.itemsize * (dy_packing.size + panel_width),
        x_offsets=8 * math.prod(blocks.block),
        dy_offsets=8 * math.prod(blocks.block),
        x_rows=8 * row_count,
        filter_rows=8 * row_count,
    )
    task_count = split_count * problem.group_count * channels.chunk_count * ceil_div(output_count, outputs_per_task)
    launch = KernelLaunch(_sum_split, dtype, task_count=task_count, cost=cost, scratch_sizes=scratch_sizes, plan=plan)
    return launch, split_count


@inline
def _fill_row_offsets(dst: Offsets, tap_offsets: Offsets, tap_count: int, input_count: int, input_stride: int) -> None:
    """Inputs vary fastest, so that the rows of a tile share a cache line."""
    for tap in range(tap_count):
        for input in range(input_count):
            dst[tap * input_count + input] = tap_offsets[tap] + input * input_stride


def _sum_split(task: int, x: Pointer, dy: Pointer, partial_sums: Pointer, scratch: _Scratch, plan: _Plan) -> None:
    channels, x_packing = plan.channels, plan.x_packing
    task, output_part = divmod(task, ceil_div(channels.output_count, plan.outputs_per_task))
    task, chunk = divmod(task, channels.chunk_count)
    split, group = divmod(task, channels.group_count)
    first_input, first_output = chunk * channels.chunk_size, output_part * plan.outputs_per_task
    input_count = get_chunk_size(channels, first_input)
    output_count = min(plan.outputs_per_task, channels.output_count - first_output)
    first_channel, first_block = group * channels.output_count + first_output, split * plan.blocks_per_split
    x = x + (group * channels.input_count + first_input) * channels.x_stride
    dst = partial_sums + (split * channels.filter_size + first_input * channels.input_stride + first_channel)
    left, right = (scratch.packed_x, scratch.x_rows, scratch.x_offsets), (scratch.packed_dy, scratch.dy_offsets)
    _fill_row_offsets(scratch.x_rows, x_packing.taps, x_packing.tap_count, input_count, 1)
    _fill_row_offsets(
        scratch.filter_rows, channels.tap_offsets, x_packing.tap_count, input_count, channels.input_stride
    )
    for block_index in range(first_block, min(first_block + plan.blocks_per_split, plan.blocks.total)):
        origin, extent = locate_block(block_index, plan.blocks)
        call(x_packing.pack, scratch.packed_x, x, origin, input_count)
        call(plan.fill_x_offsets, scratch.x_offsets, extent)
        call(plan.fill_dy_offsets, scratch.dy_offsets, extent)
        for output in range(0, output_count, channels.panel_width):
            width = min(channels.panel_width, output_count - output)
            call(plan.pack_dy, scratch.packed_dy, dy + (first_channel + output) * channels.y_stride, origin, width)
            sizes = x_packing.tap_count * input_count, extent[0] * extent[1] * extent[2] * extent[3], width
            call(plan.multiply, left, right, (dst + output, scratch.filter_rows), sizes, block_index - first_block)
