"""Transposes the neighbour graph, so that a scatter becomes a gather with a fixed order of summation."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer
from vicinal.kernels.cpu.compiler.simd import prefetch
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.allocator import empty
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.threads import get_thread_count

_PREFETCH_DISTANCE = 32  # in neighbours


class Adjacency(NamedTuple):
    """Neighbour indices in CSR form; or, if `row_offsets` is NULL_ARRAY, as a dense `[cloud, row, slot]` array."""

    row_offsets: np.ndarray
    indices: np.ndarray


class _Geometry(NamedTuple):
    cloud_count: int
    row_count: int
    slot_count: int
    point_count: int
    part_count: int  # of a cloud's rows


def reverse_neighbors(neighbors: np.ndarray, point_count: int) -> Adjacency:
    """For each point of each cloud, the rows of the dense `neighbors` that contain it, in ascending order.

    A counting sort, in which each part of a cloud's rows has a separate histogram.
    """
    cloud_count, row_count, slot_count = neighbors.shape
    count_dtype = np.dtype(np.int32 if neighbors.size < 2**31 else np.int64)
    max_part_count = row_count * slot_count // (2 * point_count + 4096)
    part_count = max(1, min(ceil_div(get_thread_count(), cloud_count), max_part_count))
    geometry = _Geometry(cloud_count, row_count, slot_count, point_count, part_count)
    count_edges, compute_offsets, scatter_edges = _plan_sort(neighbors.dtype, count_dtype, geometry)
    counts = empty((cloud_count * part_count, point_count + 1), count_dtype)
    row_offsets = empty((cloud_count * point_count + 1,), np.dtype(np.int64))
    indices = empty((neighbors.size,), np.dtype(np.int32))
    count_edges(neighbors, counts, NULL_ARRAY)
    compute_offsets(counts, row_offsets)
    scatter_edges(neighbors, counts, indices)
    return Adjacency(row_offsets, indices)


@cache_plans
def _plan_sort(
    index_dtype: np.dtype, count_dtype: np.dtype, geometry: _Geometry
) -> tuple[KernelLaunch, KernelLaunch, KernelLaunch]:
    count_edges, scatter_edges = (
        KernelLaunch(
            _visit_edges,
            *(index_dtype, count_dtype, np.int32),
            task_count=geometry.cloud_count * geometry.part_count,
            cost=geometry.cloud_count * geometry.row_count * geometry.slot_count,
            geometry=geometry,
            is_scatter=is_scatter,
        )
        for is_scatter in (False, True)
    )
    compute_offsets = KernelLaunch(_compute_offsets, count_dtype, task_count=1, cost=0, geometry=geometry)
    return count_edges, compute_offsets, scatter_edges


def _visit_edges(
    task: int, neighbors: Pointer, counts: Pointer, indices: Pointer, geometry: _Geometry, is_scatter: bool
) -> None:
    """Count the edges to each point; or, with `is_scatter`, store each edge's row at the offset in `counts`."""
    _, row_count, slot_count, point_count, part_count = geometry
    cloud, part = divmod(task, part_count)
    neighbors = neighbors + cloud * row_count * slot_count
    counts = counts + (task * (point_count + 1) + 1)  # empty slots are counted at index −1
    if not is_scatter:
        for point in range(-1, point_count):
            counts[point] = 0
    for row in range(row_count * part // part_count, row_count * (part + 1) // part_count):
        for edge in range(row * slot_count, (row + 1) * slot_count):
            point = neighbors[edge]
            if is_scatter:
                prefetch(indices, counts[neighbors[min(edge + _PREFETCH_DISTANCE, row_count * slot_count - 1)]])
            count = counts[point]
            counts[point] = count + 1
            if is_scatter and point >= 0:
                indices[count] = row


def _compute_offsets(task: int, counts: Pointer, row_offsets: Offsets, geometry: _Geometry) -> None:
    """Replace the counts by their exclusive prefix sum, ordered by cloud, then point, then part."""
    cloud_count, _, _, point_count, part_count = geometry
    total = row_offsets[0] = 0
    for cloud in range(cloud_count):
        for point in range(point_count):
            for part in range(cloud * part_count, (cloud + 1) * part_count):
                offset = part * (point_count + 1) + 1 + point
                counts[offset], total = total, total + counts[offset]
            row_offsets[cloud * point_count + point + 1] = total
