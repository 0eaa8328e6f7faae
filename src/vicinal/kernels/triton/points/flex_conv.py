"""Flex-Convolution: gather a tile's moments into registers, then multiply them by the weights.

A *term* is one of the P + 1 factors (1, Δ) with its matrix, beta or a theta. A program processes one *group* of terms
at a time, as a tuple of tiles.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.dot import MIN_DOT_SIZE, multiply_add
from vicinal.kernels.triton.launch import Block, fit_power_of_two, launch, make_accumulator, split_index, store, upcast
from vicinal.kernels.triton.points.layout import (
    Adjacency,
    RowView,
    get_pointer,
    load_neighbor,
    locate_neighbors,
    locate_rows,
    make_adjacency,
    make_rows_contiguous,
    view_rows,
)
from vicinal.ops.flex_conv import Operands
from vicinal.ops.op import Array, Plan
from vicinal.ops.rounding import ceil_div

_MAX_GROUP_SIZE = 4


class Geometry(NamedTuple):
    positions: RowView
    centers: RowView
    adjacency: Adjacency


class GemmTiling(NamedTuple):
    """The shape of the weights, and of the tiles that multiply them."""

    input_channels: int
    output_channels: int
    term_count: tl.constexpr
    group_size: tl.constexpr
    tile_rows: tl.constexpr
    tile_inputs: tl.constexpr
    tile_outputs: tl.constexpr
    precision: tl.constexpr


def plan_gemm(weights: Tensor, max_output_bytes: int = 256) -> GemmTiling:
    """The largest tiles that fit in registers. Wider dtypes need more registers, as do rows without vector loads."""
    term_count, input_channels, output_channels = weights.shape
    tile_rows = MIN_DOT_SIZE if weights.dtype == torch.float64 else 32
    max_tile_inputs = tile_rows if input_channels % 16 == 0 else MIN_DOT_SIZE
    tile_inputs = fit_power_of_two(input_channels, max_tile_inputs, MIN_DOT_SIZE)
    tile_outputs = fit_power_of_two(output_channels, max_output_bytes // weights.itemsize, MIN_DOT_SIZE)
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip  # most AMD GPUs lack it
    is_tf32 = allows_tf32 and weights.dtype == torch.float32
    group_size, precision = min(term_count, _MAX_GROUP_SIZE), "tf32" if is_tf32 else "ieee"
    constants = term_count, group_size, tile_rows, tile_inputs, tile_outputs, precision
    return GemmTiling(input_channels, output_channels, *map(tl.constexpr, constants))


def pack_weights(theta: Tensor, beta: Tensor | None) -> Tensor:
    """`[terms, input channels, output channels]`."""
    beta = theta.new_zeros(theta.shape[1:]) if beta is None else beta
    return torch.cat([beta[None], theta]).contiguous()


def make_geometry(arrays: Operands) -> Geometry:
    adjacency = make_adjacency(arrays.neighbors, arrays.positions.shape[1])
    return Geometry(view_rows(arrays.positions), view_rows(arrays.centers), adjacency)


def flex_conv(plan: Plan, *operands: Array) -> None:
    arrays, y = Operands(*operands[:-1]), operands[-1]
    convolve(arrays.features, make_geometry(arrays), pack_weights(arrays.theta, arrays.beta), y)


def convolve(features: Tensor, geometry: Geometry, weights: Tensor, y: Tensor) -> None:
    gemm, (cloud_count, row_count, channel_count) = plan_gemm(weights), y.shape
    row_tile_count = cloud_count * ceil_div(row_count, gemm.tile_rows.value)
    operands = make_rows_contiguous(features), geometry, weights, view_rows(y), gemm
    launch(_convolve_tile, row_tile_count * ceil_div(channel_count, gemm.tile_outputs.value), *operands, num_stages=1)


@triton.jit
def _convolve_tile(features: RowView, geometry: Geometry, weights: Block, y: RowView, gemm: GemmTiling) -> None:
    program, output = split_index(tl.program_id(0), gemm.output_channels, gemm.tile_outputs)
    cloud, row, row_mask = locate_rows(program, geometry.adjacency.row_count, gemm.tile_rows)
    total = make_accumulator((gemm.tile_rows, gemm.tile_outputs), 0, weights)
    for first_term in range(0, gemm.term_count, gemm.group_size):
        for first_input in range(0, gemm.input_channels, gemm.tile_inputs):
            channel = first_input + tl.arange(0, gemm.tile_inputs).to(tl.int64)
            moments = compute_moments(features, geometry, (cloud, row, row_mask), channel[None, :], first_term, gemm)
            for index in tl.static_range(gemm.group_size):
                pointer, mask = locate_weights(weights, first_term + index, channel[:, None], output[None, :], gemm)
                total = multiply_add(moments[index], tl.load(pointer, mask, 0), total, gemm.precision)
    store(get_pointer(y, cloud, row, output[None, :]), total, row_mask & (output[None, :] < gemm.output_channels))


@triton.jit
def locate_weights(weights: Block, term: Block, channel: Block, output: Block, gemm: GemmTiling) -> Block:
    """The pointers to a tile of one term's matrix, and the mask of those that are in bounds."""
    pointer = weights + (tl.cast(term, tl.int64) * gemm.input_channels + channel) * gemm.output_channels + output
    return pointer, tl.where(
        term < gemm.term_count, (channel < gemm.input_channels) & (output < gemm.output_channels), False
    )


@triton.jit
def repeat_for_group(tile: Block, gemm: GemmTiling) -> Block:
    """`(tile,) * gemm.group_size`, which Triton 3.6's interpreter cannot evaluate."""
    tiles: Block = ()
    for _ in tl.static_range(gemm.group_size):
        tiles += (tile,)
    return tiles


@triton.jit
def mask_axis(axis: Block, mask: Block, gemm: GemmTiling) -> Block:
    """`mask` if `axis` is a coordinate axis of the points, and false otherwise."""
    return tl.where((axis >= 0) & (axis + 1 < gemm.term_count), mask, False)


@triton.jit
def load_coordinates(
    positions: RowView, cloud: Block, point: Block, mask: Block, first_term: Block, gemm: GemmTiling
) -> Block:
    """For each term of a group, the coordinate on its axis, or 0 if it has no axis."""
    src = get_pointer(positions, cloud, point, 0)
    coordinates: Block = ()
    for index in tl.static_range(gemm.group_size):
        axis = tl.cast(first_term + index - 1, tl.int64)
        coordinates += (tl.load(src + axis * positions.column_stride, mask_axis(axis, mask, gemm), 0),)
    return coordinates


@triton.jit
def compute_factors(position: Block, center: Block, first_term: Block, like: Block, gemm: GemmTiling) -> Block:
    """(1, Δ) for a group of terms. Δ is computed in the positions' dtype, then cast to that of `like`."""
    factors: Block = ()
    for index in tl.static_range(gemm.group_size):
        factors += (tl.where(first_term + index == 0, 1, (position[index] - center[index]).to(like.dtype)),)
    return factors


@triton.jit
def compute_moments(
    features: RowView, geometry: Geometry, row_tile: Block, channel: Block, first_term: Block, gemm: GemmTiling
) -> Block:
    """For each term of a group, the sum of factor times feature over each row's neighbors."""
    cloud, row, row_mask = row_tile
    pointers, degrees, max_degree = locate_neighbors(geometry.adjacency, cloud, row, row_mask)
    center = load_coordinates(geometry.centers, cloud, row, row_mask, first_term, gemm)
    src = get_pointer(features, cloud, 0, channel)
    moments = repeat_for_group(make_accumulator((gemm.tile_rows, gemm.tile_inputs), 0, features.data), gemm)
    for slot in tl.range(max_degree, loop_unroll_factor=4):
        point, is_valid = load_neighbor(geometry.adjacency, pointers, degrees, slot)
        value = upcast(tl.load(src + point * features.row_stride, is_valid & (channel < gemm.input_channels), 0))
        position = load_coordinates(geometry.positions, cloud, point, is_valid, first_term, gemm)
        factors = compute_factors(position, center, first_term, value, gemm)
        updated: Block = ()
        for index in tl.static_range(gemm.group_size):
            # The terms that pad the last group stay 0, even for an infinite feature.
            updated += (tl.where(first_term + index < gemm.term_count, moments[index] + factors[index] * value, 0),)
        moments = updated
    return moments
