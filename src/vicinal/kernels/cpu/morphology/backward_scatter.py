"""The gradients of a dilation as a scalar scatter: each element of dy is added to its argmax's pixel and height.

A task owns bands of the input, which split the first spatial axis, and visits every output whose window overlaps them.
No two tasks write the same pixel, and the order of a pixel's terms does not depend on the bands.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer, inline
from vicinal.kernels.cpu.morphology.argmax_geometry import ArgmaxGeometry, compute_argmax_geometry
from vicinal.kernels.cpu.morphology.height_gradient import reduce_height_gradient
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.kernels.cpu.primitives.copy import make_dense
from vicinal.kernels.cpu.primitives.copy_loops import fill
from vicinal.kernels.cpu.primitives.precision import needs_float64
from vicinal.kernels.cpu.primitives.window_ranges import Range, get_output_range
from vicinal.ops.layout import Shape
from vicinal.ops.op import Plan
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axis, count_taps
from vicinal.runtime.allocator import empty
from vicinal.runtime.plan_cache import cache_plans

_BAND_ELEMENTS = 1 << 13
_MAX_TASK_COUNT = 128


class _Bands(NamedTuple):
    axis: Axis  # the one that is split
    axis_index: int  # among depth, height and width
    thickness: int
    slice_size: int  # elements per index on that axis
    count_per_plane: int
    count_per_task: int
    total_count: int


class _Accumulators(NamedTuple):
    dx: Pointer
    partial_sums: Pointer  # of the heights' gradient: [task, tap, channel]
    residuals: Pointer  # the rounding errors of `dx`, if its sums are compensated


def needs_compensation(plan: Plan) -> bool:
    """Whether a pixel of dx can have too many terms for a plain float32 sum."""
    dx, _ = plan.outputs
    return dx is not None and needs_float64(dx.dtype, math.prod(ceil_div(axis.taps, axis.stride) for axis in plan.axes))


def scatter_gradient(
    plan: Plan, planar: bool, argmax: np.ndarray, dy: np.ndarray, dx: np.ndarray | None, dheights: np.ndarray | None
) -> None:
    """`argmax` and `dx` are dense in the order that `planar` gives."""
    launch, is_compensated = _plan_launch(plan, dy.shape, planar)
    partial_sums = NULL_ARRAY
    if dheights is not None:
        partial_sums = empty((launch.task_count, count_taps(plan.axes), dy.shape[-1]), np.dtype(np.float64))
    residuals = empty(dx.shape, dx.dtype) if dx is not None and is_compensated else NULL_ARRAY
    launch(argmax, make_dense(dy, planar), NULL_ARRAY if dx is None else dx, partial_sums, residuals)
    if dheights is not None:
        reduce_height_gradient(partial_sums, dheights, plan.attrs.morphology.erode)


@cache_plans
def _plan_launch(plan: Plan, dy_shape: Shape, planar: bool) -> tuple[KernelLaunch, bool]:
    (argmax, dy), (dx, dheights), axis = plan.inputs, plan.outputs, plan.axes[0]
    geometry = compute_argmax_geometry(plan.axes, dy_shape[-1], planar)
    slice_size, dy_size, is_compensated = (
        geometry.plane_size // axis.size,
        math.prod(dy_shape),
        needs_compensation(plan),
    )
    # The outputs near the edge of a band are visited twice, so a band is several windows thick.
    thickness = min(axis.size, max(6 * (axis.extent - 1), ceil_div(_BAND_ELEMENTS, slice_size)))
    bands_per_plane = ceil_div(axis.size, thickness)
    band_count = dy_shape[0] * geometry.planes_per_sample * bands_per_plane
    sums_per_task = count_taps(plan.axes) * dy_shape[-1]
    max_task_count = min(_MAX_TASK_COUNT, max(2, dy_size // (8 * sums_per_task))) if dheights else _MAX_TASK_COUNT
    bands_per_task = ceil_div(band_count, max(1, min(max_task_count, dy_size // _BAND_ELEMENTS)))
    launch = KernelLaunch(
        _scatter_bands,
        *(argmax.dtype, dy.dtype, dy.dtype, np.float64, np.float32),
        task_count=ceil_div(band_count, bands_per_task),
        cost=dy_size,
        geometry=geometry,
        bands=_Bands(axis, 3 - len(plan.axes), thickness, slice_size, bands_per_plane, bands_per_task, band_count),
        sums_per_task=sums_per_task,
        is_planar=geometry.pixel_size == 1,
        needs_dx=dx is not None,
        needs_dheights=dheights is not None,
        is_compensated=is_compensated,
    )
    return launch, is_compensated


@inline
def _get_band_outputs(geometry: ArgmaxGeometry, bands: _Bands, axis_index: int, start: int, stop: int) -> Range:
    """The outputs on one axis whose windows overlap the band from `start` to `stop`."""
    if axis_index != bands.axis_index:
        return 0, geometry.output_sizes[axis_index]
    return get_output_range(bands.axis, start, stop)


@inline
def _add_compensated(sums: Pointer, residuals: Pointer, index: int, value: float) -> None:
    total = np.float64(sums[index]) + residuals[index] + value
    sums[index] = rounded = np.float32(total)
    residuals[index] = total - rounded if abs(rounded) < np.inf else 0.0


def _scatter_bands(
    task: int,
    argmax: Pointer,
    dy: Pointer,
    accumulators: _Accumulators,
    geometry: ArgmaxGeometry,
    bands: _Bands,
    sums_per_task: int,
    is_planar: bool,
    needs_dx: bool,
    needs_dheights: bool,
    is_compensated: bool,
) -> None:
    dx, partial_sums, residuals = accumulators
    pixel_size, channel_count = (
        1 if is_planar else geometry.pixel_size,
        geometry.planes_per_sample * geometry.pixel_size,
    )
    layer_count, row_count, column_count = geometry.output_sizes
    (layer_stride, row_stride, column_stride), tap_offsets = geometry.window_strides, geometry.tap_offsets
    if needs_dheights:
        partial_sums = partial_sums + task * sums_per_task
        fill(partial_sums, sums_per_task, 0.0)
    for band_index in range(task * bands.count_per_task, min((task + 1) * bands.count_per_task, bands.total_count)):
        plane, band = divmod(band_index, bands.count_per_plane)
        start, stop = band * bands.thickness, min((band + 1) * bands.thickness, bands.axis.size)
        band_offset = plane * geometry.plane_size + start * bands.slice_size
        band_size = (stop - start) * bands.slice_size
        dx_band, residual_band = dx + band_offset, residuals + band_offset
        height_sums = partial_sums + plane % geometry.planes_per_sample
        if is_compensated:
            fill(residual_band, band_size, 0.0)
        if needs_dx:
            fill(dx_band, band_size, 0.0)
        run_offset, run_total = 0, 0.0  # adjacent outputs of a large window mostly share their argmax
        left, right = _get_band_outputs(geometry, bands, 2, start, stop)
        for layer in range(*_get_band_outputs(geometry, bands, 0, start, stop)):
            for row in range(*_get_band_outputs(geometry, bands, 1, start, stop)):
                row_offset = (((plane * layer_count + layer) * row_count + row) * column_count + left) * pixel_size
                window_offset = (
                    layer * layer_stride + row * row_stride + left * column_stride - start * bands.slice_size
                )
                argmax_row, dy_row, lane = argmax + row_offset, dy + row_offset, 0
                for index in range((right - left) * pixel_size):
                    tap = np.int64(argmax_row[index])
                    dx_offset = window_offset + lane + tap_offsets[tap]
                    if np.uint64(dx_offset) < np.uint64(band_size):
                        value = dy_row[index]
                        if is_compensated:
                            if dx_offset != run_offset:
                                _add_compensated(dx_band, residual_band, run_offset, run_total)
                                run_offset, run_total = dx_offset, 0.0
                            run_total += value
                        elif needs_dx:
                            dx_band[dx_offset] += value
                        if needs_dheights:
                            height_sums[tap * channel_count + lane] += value
                    is_last_lane = is_planar or lane + 1 == pixel_size
                    window_offset += column_stride if is_last_lane else 0
                    lane = 0 if is_last_lane else lane + 1
        if is_compensated:
            _add_compensated(dx_band, residual_band, run_offset, run_total)
