"""The kernels' view of point clouds and of their neighbor indices."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.launch import Block, Size, fit_power_of_two, get_strides, split_index
from vicinal.ops.layout import Shape
from vicinal.ops.rounding import ceil_div


class RowView(NamedTuple):
    """A `[batch, rows, columns]` tensor and its strides."""

    data: Block
    batch_stride: int
    row_stride: int
    column_stride: int


class Adjacency(NamedTuple):
    """The neighbor indices of each row: `slot_count` per row or, with `row_offsets`, in CSR format."""

    indices: RowView
    row_offsets: Block
    slot_count: int
    row_count: int
    point_count: int


def view_rows(tensor: Tensor) -> RowView:
    return RowView(tensor, *get_strides(tensor))


def view_optional_rows(tensor: Tensor | None) -> RowView | None:
    return None if tensor is None else view_rows(tensor)


def make_rows_contiguous(tensor: Tensor) -> RowView:
    """One transposition is cheaper than gathering strided channels once per neighbor."""
    return view_rows(tensor if tensor.stride(2) == 1 else tensor.contiguous())


def make_adjacency(neighbors: Tensor, point_count: int) -> Adjacency:
    return Adjacency(view_rows(neighbors), None, neighbors.shape[2], Size(neighbors.shape[1]), Size(point_count))


def make_reverse_adjacency(neighbors: Tensor, point_count: int) -> Adjacency:
    """For each point, the rows that have it as a neighbor, in ascending order."""
    cloud_count, row_count, slot_count = neighbors.shape
    arange = functools.partial(torch.arange, dtype=neighbors.dtype, device=neighbors.device)
    cloud_starts = arange(cloud_count)[:, None, None] * point_count
    is_valid = (neighbors >= 0) & (neighbors < point_count)
    points, edges = (neighbors + cloud_starts).where(is_valid, -1).flatten().sort(stable=True)
    row_offsets = torch.searchsorted(points, arange(cloud_count * point_count + 1))
    rows = edges.floor_divide_(max(slot_count, 1)).remainder_(max(row_count, 1))
    return Adjacency(RowView(rows, 0, 0, 1), row_offsets, 0, Size(point_count), Size(row_count))


def plan_row_tiling(shape: Shape, tile_size: int) -> tuple[int, tuple[int, int]]:
    """The number of tiles in `[clouds, rows, columns]`, and the shape of a tile."""
    cloud_count, row_count, column_count = shape
    tile_columns = fit_power_of_two(column_count, 64)
    tile_rows = tile_size // tile_columns
    tile_count = cloud_count * ceil_div(row_count, tile_rows) * ceil_div(column_count, tile_columns)
    return tile_count, (tile_rows, tile_columns)


@triton.jit
def locate_rows(program: Block, row_count: Block, TILE_ROWS: tl.constexpr) -> Block:
    """A program's cloud, its rows as a column vector, and the mask of those that are in bounds."""
    cloud, row = split_index(program, row_count, TILE_ROWS)
    return cloud.to(tl.int64), row[:, None], row[:, None] < row_count


@triton.jit
def get_pointer(x: RowView, cloud: Block, row: Block, column: Block) -> Block:
    return x.data + cloud * x.batch_stride + row * x.row_stride + column * x.column_stride


@triton.jit
def locate_neighbors(adjacency: Adjacency, cloud: Block, row: Block, row_mask: Block) -> Block:
    """For each row, the pointer to its neighbor indices and their number; and the maximum of those numbers."""
    if adjacency.row_offsets is None:
        pointers = get_pointer(adjacency.indices, cloud, row, 0)
        degrees, max_degree = tl.where(row_mask, adjacency.slot_count, 0), adjacency.slot_count
    else:
        offsets = adjacency.row_offsets + cloud * adjacency.row_count + row
        start = tl.load(offsets, row_mask, 0)
        pointers, degrees = adjacency.indices.data + start, tl.load(offsets + 1, row_mask, 0) - start
        max_degree = tl.max(degrees)
    return pointers, degrees, max_degree


@triton.jit
def load_neighbor(adjacency: Adjacency, pointers: Block, degrees: Block, slot: Block) -> Block:
    """Each row's point in `slot`, and whether it is valid. An out-of-range index counts as an empty slot.

    The point is −1 beyond a row's degree, so any other point that is not valid is an error.
    """
    point = tl.load(pointers + tl.cast(slot, tl.int64) * adjacency.indices.column_stride, slot < degrees, -1)
    return point.to(tl.int64), (point >= 0) & (point < adjacency.point_count)
