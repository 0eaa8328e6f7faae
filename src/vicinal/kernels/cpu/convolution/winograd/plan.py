"""Plans the Winograd convolution: its tasks, the layout of its scratch memory, and its compiled parts."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4, Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution.channels import compute_term_offsets, plan_channels
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.convolution.winograd import filter_transform, tiles, transforms
from vicinal.kernels.cpu.convolution.winograd.filter_transform import FilterPlan
from vicinal.kernels.cpu.convolution.winograd.matrices import make_data_transform
from vicinal.kernels.cpu.convolution.winograd.tiles import Tiling
from vicinal.kernels.cpu.convolution.winograd.transforms import PointStrides
from vicinal.kernels.cpu.parallel.partition import count_tasks
from vicinal.kernels.cpu.primitives.blocking import Blocks
from vicinal.kernels.cpu.primitives.epilogue import NO_EPILOGUE, bind_epilogue, make_epilogue
from vicinal.kernels.cpu.primitives.gemm import bind_fused_gemm, choose_unrolling
from vicinal.kernels.cpu.primitives.layout import compute_dense_strides, get_even_part_size, pad_to_odd_vectors
from vicinal.kernels.cpu.primitives.packing import InputPacking, bind_unpack, plan_input_packing
from vicinal.ops.rounding import ceil_div, round_up

_MAX_BLOCK_BYTES = 300 << 10
_MIN_SHARED_BLOCK_TILES = 32
_MAX_UNSHARED_BLOCK_TILES = 64
_MAX_SMALL_FILTER_BYTES = 1 << 20
_MAX_SHARED_DEPTH = 256
_MIN_TASK_TILES = 6
_MAX_PASS_PANELS = 4
_INPUT_TRANSFORM_COLUMNS = 32  # the input transform takes as long as a product with this many columns
_IMBALANCE = 0.2  # the part of a task by which threads are expected to finish apart
_TOLERANCE = 4  # keeps the error that an outlier causes in nearby outputs below 1e-4 of their magnitude


class Plan(NamedTuple):
    """The transformed input is `[point, tile, layer, input]`, and the products are `[point, tile, output]`."""

    filter: FilterPlan
    is_filter_shared: bool
    blocks: Blocks
    panels_per_task: int
    panels_per_pass: int  # whose products are computed together, so that they share the loads of the input
    rows_per_sum: int  # of a transformed panel, at one point
    rows_per_product: int
    unrolled_term_count: int  # the tables of terms have one entry for this many
    has_output_buffer: bool
    x_packing: InputPacking
    y_strides: Int4
    result_strides: Int4  # of the output buffer if there is one, or else of y
    transform_input: CompiledFunction
    multiply: tuple[CompiledFunction, ...]  # for a full panel, and for a narrower one
    transform_output: CompiledFunction
    apply_epilogue: CompiledFunction
    unpack: CompiledFunction
    direct_terms: Offsets  # of the fallback's product, in one layer of the packed block
    direct_filter_terms: Offsets
    filter_rows: Offsets  # at one point of a transformed panel
    input_rows: Offsets
    input_columns: Offsets
    input_layer_stride: int
    input_point_stride: int
    product_rows: Offsets
    product_point_stride: int
    product_panel_stride: int


class Scratch(NamedTuple):
    packed_x: Pointer
    combined_x: Pointer  # one layer of a depth transform, in the layout of `packed_x`
    transformed_x: Pointer
    packed_filter: Pointer
    transformed_panel: Pointer  # if the filter is not shared
    products: Pointer
    output_buffer: Pointer
    accumulators: Pointer
    channel_weights: Pointer
    tile_offsets: Offsets  # in `packed_x`
    tile_table: Offsets  # for each tile: its offset in the result, and how many of its rows and columns exist
    failed_tiles: Offsets
    pixel_offsets: Offsets  # of the failed tiles' pixels: in `packed_x`, then in the result


def should_share_filter(problem: ConvolutionProblem, tiling: Tiling) -> bool:
    """The transform quadruples a filter's size, so a large one is slow to transfer between cores."""
    if problem.is_frozen or tiling.plane_count > 1:
        return True
    is_small = math.prod(problem.filter.shape) * problem.dtype.itemsize <= _MAX_SMALL_FILTER_BYTES
    return tiling.tile_count > _MAX_UNSHARED_BLOCK_TILES * (4 if is_small else 8)


def _partition_tasks(
    problem: ConvolutionProblem, tiling: Tiling, is_filter_shared: bool, thread_count: int
) -> tuple[Blocks, int, int]:
    """The blocks, the tile count of one block, and the number of panels in a task."""
    thread_count = count_tasks(problem.group_count * tiling.cost, thread_count, 1)
    row_size = tiles.count_transformed_layers(tiling) * round_up(problem.input_count, get_lane_count(problem.dtype))
    tile_bytes = tiling.point_count * problem.dtype.itemsize * max(row_size, tiling.panel_width)
    max_tile_count: float = _MAX_UNSHARED_BLOCK_TILES
    if is_filter_shared:
        max_tile_count = max(_MIN_SHARED_BLOCK_TILES, _MAX_BLOCK_BYTES / tile_bytes)
    tiles_per_task = max(
        _MIN_TASK_TILES, tiling.tile_count * problem.group_count * tiling.panel_count / (2 * thread_count)
    )
    blocks, tile_count = tiles.choose_tile_blocks(problem.grid_axes, tiling, min(max_tile_count, tiles_per_task))

    def estimate_duration(panels_per_task: int) -> float:
        """Each task transforms its block's input again."""
        task_count = blocks.total * problem.group_count * ceil_div(tiling.panel_count, panels_per_task)
        return (ceil_div(task_count, thread_count) + _IMBALANCE) * (
            _INPUT_TRANSFORM_COLUMNS + panels_per_task * tiling.panel_width
        )

    options = {ceil_div(tiling.panel_count, part_count) for part_count in range(1, tiling.panel_count + 1)}
    return blocks, tile_count, min(sorted(options), key=estimate_duration)


def make_plan(problem: ConvolutionProblem, tiling: Tiling, thread_count: int) -> Plan:
    dtype, y, input_count, panel_width = problem.dtype, problem.y, problem.input_count, tiling.panel_width
    lane_count, is_filter_shared = get_lane_count(dtype), should_share_filter(problem, tiling)
    channels = plan_channels(problem, tiling.chunk_size, panel_width)
    layer_count, plane_count = tiles.count_transformed_layers(tiling), tiling.plane_count
    filter_row_count = layer_count * input_count if is_filter_shared else tiling.chunk_size
    blocks, tile_count, panels_per_task = _partition_tasks(problem, tiling, is_filter_shared, thread_count)
    x_packing = plan_input_packing(problem.x, problem.grid_axes, blocks.block, tiling.chunk_size, dense=True)
    layer_stride = round_up(input_count, lane_count)
    row_stride = pad_to_odd_vectors(layer_count * layer_stride, lane_count)
    input_strides = PointStrides(pad_to_odd_vectors(tile_count * row_stride, lane_count), row_stride)
    product_strides = PointStrides(pad_to_odd_vectors(plane_count * tile_count * panel_width, lane_count), panel_width)
    has_output_buffer = problem.accumulates or y.channel_stride != 1
    result_strides = compute_dense_strides(blocks.block, panel_width) if has_output_buffer else y.grid_strides
    rows_per_sum = input_count if plane_count > 1 else filter_row_count
    rows_per_product = get_even_part_size(rows_per_sum, _MAX_SHARED_DEPTH, lane_count)
    unrolling = choose_unrolling(input_count, math.gcd(tiling.chunk_size, rows_per_product), panel_width)
    filter_plan = filter_transform.plan_filter_transform(channels, tiling, filter_row_count, dtype)
    tap_count, packing = math.prod(tiling.window_shape), filter_plan.packing

    def compute_direct_terms(tap_offsets: np.ndarray, input_stride: int) -> np.ndarray:
        terms = compute_term_offsets(tap_offsets, tiling.chunk_size, input_stride)
        return terms.reshape(tiling.chunk_size, -1)[:: unrolling.term_count].ravel()

    narrow_width = max(set(np.diff(tiling.panel_starts).tolist()) - {panel_width}, default=panel_width)
    epilogue, sum_epilogue = problem.epilogue, None
    if problem.accumulates:  # y is added last, since a tile that fails the accuracy check is written twice
        epilogue, sum_epilogue = make_epilogue(problem.has_bias), epilogue
    return Plan(
        filter=filter_plan,
        is_filter_shared=is_filter_shared,
        blocks=blocks,
        panels_per_task=panels_per_task,
        panels_per_pass=min(panels_per_task, _MAX_PASS_PANELS) if is_filter_shared else 1,
        rows_per_sum=rows_per_sum,
        rows_per_product=rows_per_product,
        unrolled_term_count=unrolling.term_count,
        has_output_buffer=has_output_buffer,
        x_packing=x_packing,
        y_strides=y.grid_strides,
        result_strides=result_strides,
        transform_input=transforms.bind_input_transform(dtype, make_data_transform(tiling.window_shape), input_strides),
        multiply=tuple(bind_fused_gemm(dtype, width, NO_EPILOGUE, unrolling) for width in (panel_width, narrow_width)),
        transform_output=transforms.bind_output_transform(
            dtype,
            tiling.tile_shape,
            product_strides,
            result_strides[2:],
            _TOLERANCE,
            epilogue=epilogue,
            checks_channels=True,
            has_plane_pairs=plane_count > 1,
        ),
        apply_epilogue=bind_epilogue(dtype, epilogue, False),
        unpack=bind_unpack(y, blocks.block, panel_width, result_strides, 1, sum_epilogue=sum_epilogue),
        direct_terms=compute_direct_terms(x_packing.taps[:tap_count], 1),
        direct_filter_terms=compute_direct_terms(np.arange(tap_count) * packing.tap_stride, packing.input_stride),
        filter_rows=np.arange(0, rows_per_product, unrolling.term_count) * panel_width,
        input_rows=np.arange(tile_count) * row_stride,
        input_columns=(np.arange(layer_count)[:, None] * layer_stride + np.arange(input_count)).ravel()[
            :: unrolling.term_count
        ],
        input_layer_stride=layer_stride,
        input_point_stride=input_strides.point,
        product_rows=np.arange(tile_count) * panel_width,
        product_point_stride=product_strides.point,
        product_panel_stride=(tiling.point_count + 1) * product_strides.point,
    )


def compute_scratch_sizes(plan: Plan, dtype: np.dtype) -> Scratch:
    tiling, itemsize = plan.filter.tiling, dtype.itemsize
    tile_count, pixel_count = len(plan.input_rows) * tiling.plane_count, math.prod(plan.blocks.block)
    return Scratch(
        packed_x=itemsize * plan.x_packing.size,
        combined_x=itemsize * plan.x_packing.size * (tiling.plane_count > 1),
        transformed_x=itemsize * tiling.point_count * plan.input_point_stride,
        packed_filter=itemsize * plan.filter.packing.size,
        transformed_panel=0 if plan.is_filter_shared else itemsize * plan.filter.panel_stride,
        products=itemsize * plan.panels_per_pass * plan.product_panel_stride,
        output_buffer=itemsize * pixel_count * tiling.panel_width if plan.has_output_buffer else 0,
        accumulators=transforms.get_accumulator_bytes(dtype),
        channel_weights=itemsize * tiling.panel_width,
        tile_offsets=8 * tile_count,
        tile_table=8 * 3 * tile_count,
        failed_tiles=8 * (tile_count + 1),
        pixel_offsets=8 * 2 * pixel_count,
    )


@inline
def get_packed_layer(layer: int, scratch: Scratch, plan: Plan) -> Pointer:
    height, width = plan.filter.tiling.window_shape
    return scratch.packed_x + plan.x_packing.taps[layer * height * width]


@inline
def get_product(width: int, plan: Plan) -> CompiledFunction:
    return plan.multiply[0] if width == plan.filter.tiling.panel_width else plan.multiply[1]
