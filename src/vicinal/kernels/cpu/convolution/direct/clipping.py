"""Skips the taps that read padding, where they are many: on small images, and with large dilations.

The outputs are partitioned into regions with the same in-bounds taps, and each region is one matrix product.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, inline
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis, count_taps

_MAX_WORK_FRACTION = 0.9  # from which clipping is not faster
_MAX_TERM_COUNT = 1 << 18  # in the offset tables of all regions
_TYPICAL_MIN_BLOCK_PIXELS = 100
_REGION_OVERHEAD_PIXELS = 4  # the cost of a region's offset tables and of its last, partial tile


class _AxisRuns(NamedTuple):
    run_count: int
    table: Offsets  # for each run, the start and stop of its outputs, and those of their in-bounds taps
    tap_count: int


class Regions(NamedTuple):
    """A region is the intersection of one run on each spatial axis."""

    region_count: int
    axes: tuple[_AxisRuns, ...]  # depth, height and width
    work_fraction: float  # the cost relative to no clipping


def plan_regions(axes: Axes, clipped: Sequence[bool] = (False,) * 3) -> Regions:
    """`axes` has four entries, and `clipped` one for each of the last three."""
    batch_axis, *spatial_axes = axes
    image_size = math.prod(axis.out for axis in spatial_axes)
    images_per_block = min(batch_axis.out, ceil_div(_TYPICAL_MIN_BLOCK_PIXELS, image_size))
    tables = [
        _find_runs(axis) if is_clipped else np.array([[0, axis.out, 0, axis.taps]])
        for axis, is_clipped in zip(spatial_axes, clipped)
    ]
    work = math.prod(int((table[:, 1] - table[:, 0]) @ (table[:, 3] - table[:, 2])) for table in tables)
    term_count = math.prod(int((table[:, 3] - table[:, 2]).sum()) for table in tables)
    work_fraction = (work + _REGION_OVERHEAD_PIXELS * term_count / images_per_block) / (image_size * count_taps(axes))
    runs = tuple(_AxisRuns(len(table), table, axis.taps) for table, axis in zip(tables, spatial_axes))
    return Regions(math.prod(map(len, tables)), runs, work_fraction)


def has_small_tables(regions: Regions, chunk_size: int) -> bool:
    return regions.region_count * math.prod(runs.tap_count for runs in regions.axes) * chunk_size <= _MAX_TERM_COUNT


def choose_regions(axes: Axes, chunk_size: int) -> Regions:
    """Clip the cheapest subset of the spatial axes."""
    options = ((False, True) if has_padding(axis) else (False,) for axis in axes[1:])
    unclipped, *candidates = (plan_regions(axes, clipped) for clipped in itertools.product(*options))
    candidates = [regions for regions in candidates if has_small_tables(regions, chunk_size)]
    regions = min(candidates, key=lambda regions: regions.work_fraction, default=unclipped)
    return regions if regions.work_fraction < _MAX_WORK_FRACTION else unclipped._replace(work_fraction=1.0)


def has_padding(axis: Axis) -> bool:
    return axis.before > 0 or axis.after > 0


@functools.lru_cache(maxsize=256)
def _find_runs(axis: Axis) -> np.ndarray:
    offsets = axis.get_tap_offset(np.arange(axis.taps))
    boundaries = np.r_[0, ceil_div(-offsets, axis.stride), ceil_div(axis.size - offsets, axis.stride), axis.out]
    boundaries = np.unique(boundaries.clip(0, axis.out))
    tap_ranges = (np.searchsorted(offsets, limit - boundaries[:-1] * axis.stride) for limit in (0, axis.size))
    return np.column_stack([boundaries[:-1], boundaries[1:], *tap_ranges])


def compute_tap_masks(regions: Regions) -> np.ndarray:
    """`[region, tap]`: whether the region's product includes the tap."""
    axis_masks = [
        (runs.table[:, 2:3] <= np.arange(runs.tap_count)) & (np.arange(runs.tap_count) < runs.table[:, 3:])
        for runs in regions.axes
    ]
    return functools.reduce(np.kron, axis_masks)


@inline
def _intersect_run(runs: _AxisRuns, index: int, origin: int, extent: int) -> tuple[int, int]:
    row = runs.table + 4 * index
    start = max(0, row[0] - origin)
    return start, max(0, min(extent, row[1] - origin) - start)


@inline
def locate_region(index: int, regions: Regions, origin: Int4, extent: Int4) -> tuple[Int4, Int4]:
    """The origin and the extent of a region's intersection with a block, relative to that block."""
    index, x_run = divmod(index, regions.axes[2].run_count)
    z_run, y_run = divmod(index, regions.axes[1].run_count)
    z, depth = _intersect_run(regions.axes[0], z_run, origin[1], extent[1])
    y, height = _intersect_run(regions.axes[1], y_run, origin[2], extent[2])
    x, width = _intersect_run(regions.axes[2], x_run, origin[3], extent[3])
    return (0, z, y, x), (extent[0], depth, height, width)
