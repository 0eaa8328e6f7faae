"""Recomputes the tiles that fail the accuracy check."""

from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, Pointer, call, inline
from vicinal.kernels.cpu.convolution.channels import get_chunk_size
from vicinal.kernels.cpu.convolution.winograd.filter_transform import Chunk, pack_chunk
from vicinal.kernels.cpu.convolution.winograd.plan import Plan, Scratch, get_packed_layer, get_product
from vicinal.kernels.cpu.convolution.winograd.tiles import locate_panel
from vicinal.kernels.cpu.primitives.gemm import Fusion


@inline
def recompute_failed_tiles(
    result: Pointer,
    x: Pointer,
    filter: Pointer,
    bias: Pointer,
    origin: Int4,
    group: int,
    panel: int,
    scratch: Scratch,
    plan: Plan,
) -> None:
    """By direct convolution."""
    channels, tiling = plan.filter.channels, plan.filter.tiling
    width, tap_count = locate_panel(panel, tiling)[1], tiling.window_shape[0] * tiling.window_shape[1]
    x_offsets = scratch.pixel_offsets
    result_offsets = x_offsets + scratch.failed_tiles[0] * tiling.tile_shape[0] * tiling.tile_shape[1]
    pixel_count = _fill_failed_pixel_offsets(x_offsets, result_offsets, scratch, plan)
    right, dst = (scratch.packed_filter, plan.direct_filter_terms), (result, result_offsets)
    for first_input in range(0, channels.input_count, channels.chunk_size):
        input_count = get_chunk_size(channels, first_input)
        call(plan.x_packing.pack, scratch.packed_x, x + first_input * channels.x_stride, origin, input_count)
        for layer in range(tiling.layer_count):
            pack_chunk(scratch.packed_filter, filter, Chunk(group, panel, layer, first_input), plan.filter)
            left = get_packed_layer(layer, scratch, plan), x_offsets, plan.direct_terms
            sizes, fusion = (
                (pixel_count, tap_count * input_count // plan.unrolled_term_count, width),
                Fusion(0, bias, scratch.packed_filter),
            )
            call(get_product(width, plan), left, right, dst, sizes, layer + first_input, fusion)
    call(plan.apply_epilogue, dst, pixel_count, width, bias)


@inline
def _fill_failed_pixel_offsets(x_offsets: Offsets, result_offsets: Offsets, scratch: Scratch, plan: Plan) -> int:
    """Write the offsets of the failed tiles' pixels in the packed block and in the result. Returns their count."""
    pixel_count, x_strides, result_strides = 0, plan.x_packing.output_strides, plan.result_strides
    for index in range(scratch.failed_tiles[0]):
        tile = scratch.failed_tiles[1 + index]
        entry = scratch.tile_table + 3 * tile
        for row in range(entry[1]):
            for column in range(entry[2]):
                x_offsets[pixel_count] = scratch.tile_offsets[tile] + row * x_strides[2] + column * x_strides[3]
                result_offsets[pixel_count] = entry[0] + row * result_strides[2] + column * result_strides[3]
                pixel_count += 1
    return pixel_count
