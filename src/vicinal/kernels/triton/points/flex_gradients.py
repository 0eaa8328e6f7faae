"""The gradients of Flex-Convolution. The gradient of the features is also the transposed convolution."""

import math
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.dot import multiply_add
from vicinal.kernels.triton.launch import (
    Block,
    Size,
    accumulate_into,
    get_compute_dtype,
    launch,
    make_accumulator,
    split_index,
    upcast,
)
from vicinal.kernels.triton.points.flex_conv import (
    GemmTiling,
    Geometry,
    compute_factors,
    compute_moments,
    convolve,
    load_coordinates,
    locate_weights,
    make_geometry,
    mask_axis,
    pack_weights,
    plan_gemm,
    repeat_for_group,
)
from vicinal.kernels.triton.points.layout import (
    RowView,
    get_pointer,
    load_neighbor,
    locate_neighbors,
    locate_rows,
    make_reverse_adjacency,
    make_rows_contiguous,
    view_optional_rows,
    view_rows,
)
from vicinal.ops.flex_conv import Operands
from vicinal.ops.op import Array, Plan
from vicinal.ops.rounding import ceil_div

_REDUCTION_PROGRAM_COUNT = 512  # saturates any GPU; constant, so that the summation order depends only on shapes


def flex_conv_backprop(plan: Plan, *operands: Array) -> None:
    arrays, (dfeatures, dpositions, dcenters, dtheta, dbeta) = Operands(*operands[:-5]), operands[-5:]
    weights, geometry = pack_weights(arrays.theta, arrays.beta), make_geometry(arrays)
    if dtheta is not None or dbeta is not None:
        dweights = _compute_weight_gradient(arrays, geometry, weights)
        for output, gradient in ((dtheta, dweights[1:]), (dbeta, dweights[0])):
            if output is not None:
                output.copy_(gradient)
    if dfeatures is not None and torch.are_deterministic_algorithms_enabled():
        # A convolution over the reversed edges, whose offsets have the opposite sign.
        adjacency = make_reverse_adjacency(arrays.neighbors, dfeatures.shape[1])
        reverse_geometry = Geometry(geometry.centers, geometry.positions, adjacency)
        convolve(arrays.dy, reverse_geometry, pack_weights(-weights[1:].mT, weights[0].mT), dfeatures)
        dfeatures = None
    (cloud_count, row_count, slot_count), (_, point_count, dims) = arrays.neighbors.shape, arrays.positions.shape
    if dpositions is not None or dcenters is not None:
        doffsets = arrays.positions.new_zeros(cloud_count, row_count * slot_count, dims)
        _compute_edge_gradients(arrays, geometry, weights, dfeatures, doffsets)
        if dcenters is not None:
            dcenters.copy_(-doffsets.view(cloud_count, row_count, slot_count, dims).sum(2))
        if dpositions is not None and point_count:
            indices = arrays.neighbors.flatten(1).long().clamp(0, point_count - 1)
            dpositions.zero_().scatter_add_(1, indices[..., None].expand_as(doffsets), doffsets)
    elif dfeatures is not None:
        _compute_edge_gradients(arrays, geometry, weights, dfeatures, None)


def _compute_weight_gradient(arrays: Operands, geometry: Geometry, weights: Tensor) -> Tensor:
    gemm = plan_gemm(weights)
    tile_count = len(arrays.dy) * ceil_div(geometry.adjacency.row_count, gemm.tile_rows.value)
    weight_tile_shape = gemm.group_size.value, gemm.tile_inputs.value, gemm.tile_outputs.value
    programs_per_partition = math.prod(map(ceil_div, weights.shape, weight_tile_shape))
    partition_count = min(ceil_div(tile_count, 4), ceil_div(_REDUCTION_PROGRAM_COUNT, max(programs_per_partition, 1)))
    sums = weights.new_empty(partition_count, *weights.shape, dtype=get_compute_dtype(weights))
    features, dy = make_rows_contiguous(arrays.features), view_rows(arrays.dy)
    operands = features, dy, geometry, sums, Size(partition_count), Size(tile_count), gemm
    # With 4 warps, the wide tiles of half precision would spill registers.
    warp_count = 8 if weights.itemsize == 2 and gemm.tile_outputs.value >= 64 else 4
    program_count = partition_count * programs_per_partition
    launch(_sum_weight_gradient, program_count, *operands, num_stages=1, num_warps=warp_count)
    return sums.sum(0)


@triton.jit
def _sum_weight_gradient(
    features: RowView,
    dy: RowView,
    geometry: Geometry,
    dweights: Block,
    partition_count: Block,
    tile_count: Block,
    gemm: GemmTiling,
) -> None:
    """One tile of each matrix of a group, summed over one partition of the rows."""
    program, output = split_index(tl.program_id(0), gemm.output_channels, gemm.tile_outputs)
    program, channel = split_index(program, gemm.input_channels, gemm.tile_inputs)
    partition, first_term = _split_group_index(program, gemm)
    output = output[None, :]
    totals = repeat_for_group(make_accumulator((gemm.tile_inputs, gemm.tile_outputs), 0, dweights), gemm)
    for tile in range(partition, tile_count, partition_count):
        cloud, row, row_mask = locate_rows(tl.cast(tile, tl.int32), geometry.adjacency.row_count, gemm.tile_rows)
        moments = compute_moments(features, geometry, (cloud, row, row_mask), channel[None, :], first_term, gemm)
        src = get_pointer(dy, cloud, row, output)
        grad_output = tl.load(src, row_mask & (output < gemm.output_channels), 0)
        updated: Block = ()
        for index in tl.static_range(gemm.group_size):
            updated += (multiply_add(tl.trans(moments[index]), grad_output, totals[index], gemm.precision),)
        totals = updated
    dweights += partition.to(tl.int64) * gemm.term_count * gemm.input_channels * gemm.output_channels
    for index in tl.static_range(gemm.group_size):
        pointer, mask = locate_weights(dweights, first_term + index, channel[:, None], output, gemm)
        tl.store(pointer, totals[index], mask)


@triton.jit
def _split_group_index(program: Block, gemm: GemmTiling) -> Block:
    """The index over the outer axes, and the first term of the program's group."""
    group_count: tl.constexpr = (gemm.term_count - 1) // gemm.group_size + 1
    return program // group_count, program % group_count * gemm.group_size


def _compute_edge_gradients(
    arrays: Operands, geometry: Geometry, weights: Tensor, dfeatures: Tensor | None, doffsets: Tensor | None
) -> None:
    gemm, (cloud_count, row_count, _) = plan_gemm(weights, max_output_bytes=64), arrays.neighbors.shape
    group_count = ceil_div(len(weights), gemm.group_size.value)
    program_count = cloud_count * ceil_div(row_count, gemm.tile_rows.value) * group_count
    dy, features = view_rows(arrays.dy), None if doffsets is None else make_rows_contiguous(arrays.features)
    with nullcontext() if dfeatures is None else accumulate_into(dfeatures, needs_contiguous=True) as sums:
        operands = dy, weights, geometry, view_optional_rows(sums), features, view_optional_rows(doffsets), gemm
        launch(_scatter_edge_gradients, program_count, *operands, num_stages=1)


@triton.jit
def _scatter_edge_gradients(
    dy: RowView,
    weights: Block,
    geometry: Geometry,
    dfeatures: RowView,
    features: RowView,
    doffsets: RowView,
    gemm: GemmTiling,
) -> None:
    """Compute the moments' gradient for a tile of dy, then add its contribution to each neighbor."""
    program, first_term = _split_group_index(tl.program_id(0), gemm)
    adjacency = geometry.adjacency
    cloud, row, row_mask = locate_rows(program, adjacency.row_count, gemm.tile_rows)
    pointers, degrees, max_degree = locate_neighbors(adjacency, cloud, row, row_mask)
    center = load_coordinates(geometry.centers, cloud, row, row_mask, first_term, gemm)
    for first_input in range(0, gemm.input_channels, gemm.tile_inputs):
        channel = first_input + tl.arange(0, gemm.tile_inputs).to(tl.int64)[None, :]
        dmoments = _compute_moment_gradients(dy, weights, (cloud, row, row_mask), channel, first_term, gemm)
        for slot in range(max_degree):
            point, is_valid = load_neighbor(adjacency, pointers, degrees, slot)
            mask = is_valid & (channel < gemm.input_channels)
            if dfeatures is not None:
                position = load_coordinates(geometry.positions, cloud, point, is_valid, first_term, gemm)
                factors = compute_factors(position, center, first_term, dmoments[0], gemm)
                dfeature = factors[0] * dmoments[0]
                for index in tl.static_range(1, gemm.group_size):
                    dfeature += tl.where(first_term + index < gemm.term_count, factors[index] * dmoments[index], 0)
                tl.atomic_add(get_pointer(dfeatures, cloud, point, channel), dfeature, mask, sem="relaxed")
            if doffsets is not None:
                value = upcast(tl.load(get_pointer(features, cloud, point, channel), mask))
                for index in tl.static_range(gemm.group_size):
                    axis = first_term + index - 1
                    doffset = tl.sum(tl.where(mask, value * dmoments[index], 0), 1, keep_dims=True)
                    # Only one thread adds to this address, so the summation order is deterministic.
                    dst = get_pointer(doffsets, cloud, row * adjacency.slot_count + slot, axis)
                    dst_mask = mask_axis(axis, is_valid, gemm)
                    tl.atomic_add(dst, doffset.to(dst.dtype.element_ty), dst_mask, sem="relaxed")


@triton.jit
def _compute_moment_gradients(
    dy: RowView, weights: Block, row_tile: Block, channel: Block, first_term: Block, gemm: GemmTiling
) -> Block:
    """For each term of a group, the rows of dy times the term's transposed matrix."""
    cloud, row, row_mask = row_tile
    totals = repeat_for_group(make_accumulator((gemm.tile_rows, gemm.tile_inputs), 0, weights), gemm)
    for first_output in range(0, gemm.output_channels, gemm.tile_outputs):
        output = first_output + tl.arange(0, gemm.tile_outputs).to(tl.int64)
        dy_mask = row_mask & (output[None, :] < gemm.output_channels)
        grad_output = tl.load(get_pointer(dy, cloud, row, output[None, :]), dy_mask, 0)
        updated: Block = ()
        for index in tl.static_range(gemm.group_size):
            pointer, mask = locate_weights(weights, first_term + index, channel, output[:, None], gemm)
            updated += (multiply_add(grad_output, tl.load(pointer, mask, 0), totals[index], gemm.precision),)
        totals = updated
    return totals
