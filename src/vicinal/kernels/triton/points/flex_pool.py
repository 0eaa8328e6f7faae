"""Flex pooling. Threads are mapped to channels, so that each neighbor is one coalesced load."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.checks import check_argmax, report_error
from vicinal.kernels.triton.launch import (
    Block,
    Size,
    accumulate_into,
    launch,
    make_accumulator,
    split_index,
    store,
    upcast,
    update_argmax,
)
from vicinal.kernels.triton.points.layout import (
    Adjacency,
    RowView,
    get_pointer,
    load_neighbor,
    locate_neighbors,
    locate_rows,
    make_adjacency,
    make_rows_contiguous,
    plan_row_tiling,
    view_optional_rows,
    view_rows,
)
from vicinal.ops.op import Plan
from vicinal.runtime.device_errors import Cause, get_error_flag

_TILE_SIZE = 1024


def flex_pool(plan: Plan, features: Tensor, neighbors: Tensor, y: Tensor, argmax: Tensor | None = None) -> None:
    program_count, tile_shape = plan_row_tiling(y.shape, _TILE_SIZE)
    inputs = make_rows_contiguous(features), make_adjacency(neighbors, features.shape[1])
    outputs = view_rows(y), view_optional_rows(argmax), get_error_flag(Cause.NEIGHBORS, y.device)
    launch(_pool_tile, program_count, *inputs, *outputs, y.shape[2], tile_shape)


@triton.jit
def _pool_tile(
    features: RowView,
    adjacency: Adjacency,
    y: RowView,
    y_argmax: RowView,
    error_flag: Block,
    channel_count: Block,
    TILE: tl.constexpr,
) -> None:
    program, channel = split_index(tl.program_id(0), channel_count, TILE[1])
    cloud, row, row_mask = locate_rows(program, adjacency.row_count, TILE[0])
    pointers, degrees, max_degree = locate_neighbors(adjacency, cloud, row, row_mask)
    channel = channel[None, :]
    src = get_pointer(features, cloud, 0, channel)
    maximum = make_accumulator(TILE, float("-inf"), y.data)
    argmax = tl.full(TILE, -1, tl.int32)
    has_neighbor, has_error = tl.full(row.shape, False, tl.int1), tl.full(row.shape, False, tl.int1)
    for iteration in tl.range(max_degree, loop_unroll_factor=4):
        point, is_valid = load_neighbor(adjacency, pointers, degrees, max_degree - 1 - iteration)
        value = upcast(tl.load(src + point * features.row_stride, is_valid & (channel < channel_count)))
        maximum, argmax = update_argmax(maximum, argmax, value, point.to(tl.int32), is_valid, y_argmax is not None)
        has_neighbor |= is_valid
        has_error |= ~is_valid & (point != -1)
    report_error(error_flag, has_error)  # a store in the loop would keep its loads from overlapping
    store(get_pointer(y, cloud, row, channel), tl.where(has_neighbor, maximum, 0), row_mask & (channel < channel_count))
    if y_argmax is not None:
        store(get_pointer(y_argmax, cloud, row, channel), argmax, row_mask & (channel < channel_count))


def flex_pool_grad(plan: Plan, dy: Tensor, argmax: Tensor, dfeatures: Tensor) -> None:
    point_count = dfeatures.shape[1]
    with accumulate_into(dfeatures) as sums:
        if torch.are_deterministic_algorithms_enabled():  # in this mode, scatter_add_ sorts its indices
            check_argmax(argmax, point_count)
            sums.scatter_add_(1, argmax.long().clamp(0, point_count - 1), dy.to(sums.dtype).where(argmax >= 0, 0))
        else:
            program_count, tile_shape = plan_row_tiling(dy.shape, _TILE_SIZE)
            sizes = Size(dy.shape[1]), dy.shape[2], Size(point_count)
            operands = view_rows(dy), view_rows(argmax), view_rows(sums), get_error_flag(Cause.ARGMAX, dy.device)
            launch(_scatter_pool_gradient, program_count, *operands, sizes, tile_shape)


@triton.jit
def _scatter_pool_gradient(
    dy: RowView, argmax: RowView, dfeatures: RowView, error_flag: Block, sizes: Block, TILE: tl.constexpr
) -> None:
    row_count, channel_count, point_count = sizes
    program, channel = split_index(tl.program_id(0), channel_count, TILE[1])
    cloud, row, mask = locate_rows(program, row_count, TILE[0])
    channel = channel[None, :]
    mask &= channel < channel_count
    point = tl.load(get_pointer(argmax, cloud, row, channel), mask, -1).to(tl.int64)
    grad_output = upcast(tl.load(get_pointer(dy, cloud, row, channel), mask))
    dst = get_pointer(dfeatures, cloud, point, channel)
    tl.atomic_add(dst, grad_output, (point >= 0) & (point < point_count), sem="relaxed")
    report_error(error_flag, (point < -1) | (point >= point_count))
