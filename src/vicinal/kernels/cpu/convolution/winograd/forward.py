"""The Winograd convolution.

With many tiles, the filter is transformed once and shared. With few, each task transforms it, one chunk at a time.
"""

from collections.abc import Callable

from vicinal.kernels.cpu.compiler.jit import Int4, Pointer, call, inline
from vicinal.kernels.cpu.compiler.simd import get_tile_width
from vicinal.kernels.cpu.convolution.channels import get_chunk_size
from vicinal.kernels.cpu.convolution.filter_packing import convert_filter
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.convolution.winograd import depth, filter_transform, tiles
from vicinal.kernels.cpu.convolution.winograd.fallback import recompute_failed_tiles
from vicinal.kernels.cpu.convolution.winograd.filter_transform import Chunk, transform_chunk
from vicinal.kernels.cpu.convolution.winograd.matrices import Pair
from vicinal.kernels.cpu.convolution.winograd.plan import (
    Plan,
    Scratch,
    compute_scratch_sizes,
    get_packed_layer,
    get_product,
    make_plan,
)
from vicinal.kernels.cpu.convolution.winograd.tiles import locate_panel
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.kernels.cpu.primitives.blocking import locate_block
from vicinal.kernels.cpu.primitives.gemm import Fusion
from vicinal.kernels.cpu.primitives.layout import dot
from vicinal.ops.rounding import ceil_div, round_up


def prepare_correlation(
    problem: ConvolutionProblem, thread_count: int, pairs_planes: bool = False
) -> Callable[..., None]:
    """The function (x, filter, bias, y)."""
    dtype, tiling = problem.dtype, tiles.plan_tiling(problem)
    tiling = tiles.pair_planes(problem, tiling) if pairs_planes else tiling
    plan = make_plan(problem, tiling, thread_count)
    launch = KernelLaunch(
        _correlate,
        dtype,
        task_count=plan.blocks.total * problem.group_count * ceil_div(tiling.panel_count, plan.panels_per_task),
        cost=problem.group_count * tiling.cost,
        scratch_sizes=compute_scratch_sizes(plan, dtype),
        plan=plan,
    )
    if not plan.is_filter_shared:
        return lambda x, filter, bias, y: launch(x, filter, NULL_ARRAY, bias, y)
    transform_filter, transformed_size = filter_transform.prepare_filter_transform(plan.filter, dtype)
    return lambda x, filter, bias, y: launch(
        x, filter, convert_filter(transform_filter, filter, transformed_size), bias, y
    )


def _correlate(
    task: int,
    x: Pointer,
    filter: Pointer,
    transformed_filter: Pointer,
    bias: Pointer,
    y: Pointer,
    scratch: Scratch,
    plan: Plan,
) -> None:
    channels, tiling = plan.filter.channels, plan.filter.tiling
    task, panel_part = divmod(task, ceil_div(tiling.panel_count, plan.panels_per_task))
    group, block_index = divmod(task, plan.blocks.total)
    origin, extent = locate_block(block_index, plan.blocks)
    tile_count = _list_tiles(extent, scratch, plan)
    x = x + group * channels.input_count * channels.x_stride
    _transform_block(x, origin, extent, tile_count, scratch, plan)

    stop_panel = min((panel_part + 1) * plan.panels_per_task, tiling.panel_count)
    for first_panel in range(panel_part * plan.panels_per_task, stop_panel, plan.panels_per_pass):
        panels = first_panel, min(first_panel + plan.panels_per_pass, stop_panel)
        shared_panel = transformed_filter + (group * tiling.panel_count + first_panel) * plan.filter.panel_stride
        weights = shared_panel if plan.is_filter_shared else scratch.transformed_panel
        if plan.is_filter_shared:
            _multiply_shared(weights, panels, tile_count, scratch, plan)
        else:
            _multiply_unshared(filter, group, first_panel, tile_count, scratch, plan)
        for index, panel in enumerate(range(*panels)):
            first_output, width = locate_panel(panel, tiling)
            first_channel = group * channels.output_count + first_output
            dst = y + (dot(origin, plan.y_strides) + first_channel * channels.y_stride)
            result, panel_bias = scratch.output_buffer if plan.has_output_buffer else dst, bias + first_channel
            panel_weights = weights + index * plan.filter.panel_stride
            filter_transform.compute_channel_weights(scratch.channel_weights, panel_weights, width, plan.filter)
            call(
                plan.transform_output,
                result,
                scratch.products + index * plan.product_panel_stride,
                panel_bias,
                scratch.channel_weights,
                scratch.tile_table,
                tile_count * tiling.plane_count,
                width,
                scratch.accumulators,
                scratch.failed_tiles,
            )
            if scratch.failed_tiles[0]:
                recompute_failed_tiles(result, x, filter, panel_bias, origin, group, panel, scratch, plan)
            if plan.has_output_buffer:
                call(plan.unpack, dst, scratch.output_buffer, extent, width)


@inline
def _list_tiles(extent: Int4, scratch: Scratch, plan: Plan) -> int:
    """Fill the tables of the tiles of each output plane of a product. Returns their count for one plane."""
    (height, width), plane_count, tile = plan.filter.tiling.tile_shape, plan.filter.tiling.plane_count, 0
    for first_plane in range(plane_count):
        for n in range(extent[0]):
            for z in range(first_plane, round_up(extent[1], plane_count), plane_count):
                for y in range(0, extent[2], height):
                    for x in range(0, extent[3], width):
                        entry, position = scratch.tile_table + 3 * tile, (n, z, y, x)
                        scratch.tile_offsets[tile], entry[0] = (
                            dot(position, plan.x_packing.output_strides),
                            dot(position, plan.result_strides),
                        )
                        entry[1], entry[2] = (
                            min(height, extent[2] - y) if z < extent[1] else 0,
                            min(width, extent[3] - x),
                        )
                        tile += 1
    return tile // plane_count


@inline
def _transform_block(x: Pointer, origin: Int4, extent: Int4, tile_count: int, scratch: Scratch, plan: Plan) -> None:
    channels, tiling, strides = plan.filter.channels, plan.filter.tiling, plan.x_packing.output_strides
    for first_input in range(0, channels.input_count, channels.chunk_size):
        input_count = get_chunk_size(channels, first_input)
        call(plan.x_packing.pack, scratch.packed_x, x + first_input * channels.x_stride, origin, input_count)
        for layer in range(plan.filter.layer_count):
            src = get_packed_layer(layer, scratch, plan) if tiling.plane_count == 1 else scratch.combined_x
            for n in range(extent[0] if tiling.plane_count > 1 else 0):
                for z in range(0, extent[1], tiling.plane_count):
                    offset = n * strides[0] + z * strides[1]
                    depth.combine_input_planes(src + offset, scratch.packed_x + offset, strides[1], layer)
            dst = scratch.transformed_x + (layer * plan.input_layer_stride + first_input)
            call(plan.transform_input, dst, src, strides[2:], scratch.tile_offsets, tile_count, input_count)


@inline
def _multiply_shared(weights: Pointer, panels: Pair, tile_count: int, scratch: Scratch, plan: Plan) -> None:
    """Multiply the transformed block by a range of transformed panels, of which `weights` is the first."""
    tiling, filter, row_count = (
        plan.filter.tiling,
        plan.filter,
        plan.filter.layer_count * plan.filter.channels.input_count,
    )
    plane_size, next_pass = tile_count * tiling.panel_width, weights + (panels[1] - panels[0]) * filter.panel_stride
    for point in range(tiling.point_count):
        point_rows = weights + point * filter.point_stride
        next_point = point_rows + filter.point_stride if point + 1 < tiling.point_count else next_pass
        for index, panel in enumerate(range(*panels)):
            rows, products = (
                point_rows + index * filter.panel_stride,
                scratch.products + index * plan.product_panel_stride,
            )
            next_panel = rows + filter.panel_stride if panel + 1 < panels[1] else next_point
            dst = products + point * plan.product_point_stride
            # With two planes, each layer is a sum of its own: they start the two planes, and then add to them.
            for layer, start in enumerate(range(0, row_count, plan.rows_per_sum)):
                if layer == depth.PLANE_COUNT:
                    magnitudes = products + tiling.point_count * plan.product_point_stride
                    depth.combine_products(dst, plane_size, magnitudes, point == 0)
                for row in range(start, start + plan.rows_per_sum, plan.rows_per_product):
                    stop = min(row + plan.rows_per_product, start + plan.rows_per_sum)
                    next_rows = rows + stop * tiling.panel_width if stop < row_count else next_panel
                    operands = rows + row * tiling.panel_width, next_rows, dst + layer % depth.PLANE_COUNT * plane_size
                    accumulates = row > start or layer >= depth.PLANE_COUNT
                    _multiply_rows(operands, (point, panel), (row, stop), tile_count, accumulates, scratch, plan)


@inline
def _multiply_unshared(filter: Pointer, group: int, panel: int, tile_count: int, scratch: Scratch, plan: Plan) -> None:
    """Transform one panel of the filter in chunks, and multiply the transformed block by each."""
    tiling, channels, weights = plan.filter.tiling, plan.filter.channels, scratch.transformed_panel
    for layer in range(tiling.layer_count):
        for first_input in range(0, channels.input_count, channels.chunk_size):
            transform_chunk(
                weights, 0, scratch.packed_filter, filter, Chunk(group, panel, layer, first_input), plan.filter
            )
            row = layer * channels.input_count + first_input
            for point in range(tiling.point_count):
                rows, dst = (
                    weights + point * plan.filter.point_stride,
                    scratch.products + point * plan.product_point_stride,
                )
                operands, stop = (
                    (rows, rows + plan.filter.point_stride, dst),
                    row + get_chunk_size(channels, first_input),
                )
                _multiply_rows(operands, (point, panel), (row, stop), tile_count, row > 0, scratch, plan)


@inline
def _multiply_rows(
    operands: tuple[Pointer, ...],
    indices: Pair,
    rows: Pair,
    tile_count: int,
    accumulates: bool,
    scratch: Scratch,
    plan: Plan,
) -> None:
    """One product of a range of the filter's rows. `indices` are the point and the panel."""
    (weights, next_weights, dst), width = operands, locate_panel(indices[1], plan.filter.tiling)[1]
    terms = plan.input_columns + rows[0] // plan.unrolled_term_count
    left = scratch.transformed_x + indices[0] * plan.input_point_stride, plan.input_rows, terms
    sizes = tile_count, (rows[1] - rows[0]) // plan.unrolled_term_count, round_up(width, get_tile_width(weights))
    fusion = Fusion(0, weights, next_weights)
    call(
        get_product(width, plan),
        left,
        (weights, plan.filter_rows),
        (dst, plan.product_rows),
        sizes,
        accumulates,
        fusion,
    )
