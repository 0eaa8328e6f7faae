"""Selects the algorithm for average pooling or its gradient. A mean over the in-bounds taps is separable by axis."""

import functools
import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution.dispatch import conv_transpose, correlate
from vicinal.kernels.cpu.pooling.scaling import divide_by_scalar, has_border, rescale_borders
from vicinal.kernels.cpu.primitives import pixelwise
from vicinal.kernels.cpu.primitives.copy import copy_into, empty_like, make_dense
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout, is_planar
from vicinal.kernels.cpu.primitives.pixelwise import Suitability
from vicinal.kernels.cpu.primitives.precision import needs_float64, run_in_float64
from vicinal.ops.op import Plan
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, count_taps, get_output_shape, make_pointwise_axis
from vicinal.runtime.allocator import empty
from vicinal.runtime.dispatch import Algorithm, DispatchTable
from vicinal.runtime.recording import recordable

_PIXELS_PER_PASS = 32  # in nearly empty vectors, these cost as much as the overhead of one convolution pass
_MAX_GATHERED_TAPS = 9  # above this, a gradient at unit stride is faster as a convolution
_MAX_READS_PER_PIXEL = 27  # above this, windows overlap enough to pool one axis at a time


class _Problem(NamedTuple):
    axes: Axes
    dst: ArrayLayout  # y, or dx if `is_backward`
    is_backward: bool


@recordable
def compute_average(plan: Plan, x: np.ndarray, y: np.ndarray) -> None:
    _pool(plan.axes, x, y, False)


@recordable
def compute_average_gradient(plan: Plan, dy: np.ndarray, dx: np.ndarray) -> None:
    _pool(plan.axes, dy, dx, True)


def _pool(axes: Axes, src: np.ndarray, dst: np.ndarray, is_backward: bool) -> None:
    _ALGORITHMS.select_algorithm(_Problem(axes, get_layout(dst), is_backward)).run(axes, src, dst, is_backward)


def _is_global_gradient(problem: _Problem) -> bool:
    is_global = all(axis.out == 1 and axis.count_in_bounds_taps()[0] == axis.size for axis in problem.axes)
    return problem.is_backward and is_global


def _broadcast_gradient(axes: Axes, dy: np.ndarray, dx: np.ndarray, is_backward: bool) -> None:
    copy_into(dx, np.broadcast_to(divide_by_scalar(dy, math.prod(dx.shape[1:-1])), dx.shape))


def _rate_pixelwise(problem: _Problem) -> Suitability:
    return pixelwise.rate_suitability(problem.axes, problem.dst, is_pooling=True, backward=problem.is_backward)


def _is_pixelwise_preferred(problem: _Problem) -> bool:
    (axes, dst, is_backward), suitability = problem, _rate_pixelwise(problem)
    is_strided = axes[-1].stride > 1
    if pixelwise.prefers_row_vectors(axes, dst) or (
        is_backward and not is_strided and count_taps(axes) > _MAX_GATHERED_TAPS
    ):
        return False
    # A transposed convolution takes one pass for each phase of the stride.
    pass_count = math.prod(min(axis.stride, axis.taps) for axis in axes) if is_backward else 1
    is_small = math.prod(dst.shape[:-1]) <= _PIXELS_PER_PASS * pass_count
    is_sparse_gather = is_strided and not is_backward and not dst.has_planar_rows
    min_suitability = Suitability.FULL if _is_separable(problem) else Suitability.BEST
    if not _has_large_overlap(axes) and (is_small or suitability >= min_suitability or is_sparse_gather):
        return True
    if _is_separable(problem) and _is_separable_preferred(problem):
        return False
    has_many_passes = pass_count > 1 and 2 * pass_count * dst.channels >= get_lane_count(dst.dtype)
    return suitability == Suitability.BEST or has_many_passes


def _has_large_overlap(axes: Axes) -> bool:
    return math.prod(min(axis.out, ceil_div(axis.taps, axis.stride)) for axis in axes) > _MAX_READS_PER_PIXEL


def _is_separable(problem: _Problem) -> bool:
    return len(problem.axes) > 1 and all(axis.dilation == 1 for axis in problem.axes)


def _is_separable_preferred(problem: _Problem) -> bool:
    return _has_large_overlap(problem.axes) or problem.axes[0].stride > 1


def _pool_separably(axes: Axes, src: np.ndarray, dst: np.ndarray, is_backward: bool) -> None:
    """Pool the outer axes, with entire rows as their channels, and then the last axis of the rows that remain."""
    planar, outer_axes, last_axis, direction = is_planar(dst), axes[:-1], axes[-1], -1 if is_backward else 1
    x, y = (make_dense(src, planar), dst)[::direction]
    x, y, channel_count = (np.moveaxis(x, -1, 1), np.moveaxis(y, -1, 1), 1) if planar else (x, y, x.shape[-1])
    x = x.reshape(-1, *(axis.size for axis in outer_axes), last_axis.size * channel_count)
    intermediate = empty((len(x), *get_output_shape(outer_axes), x.shape[-1]), x.dtype)
    rows = intermediate.reshape(-1, last_axis.size, channel_count), y.reshape(-1, last_axis.out, channel_count)
    for pass_axes, arrays in ((outer_axes, (x, intermediate)), ((last_axis,), rows))[::direction]:
        pass_src, pass_dst = arrays[::direction]
        _pool(pass_axes, pass_src, pass_dst, is_backward)


def _pool_by_convolution(axes: Axes, src: np.ndarray, dst: np.ndarray, is_backward: bool) -> None:
    """A depthwise convolution with a constant filter."""
    if needs_float64(dst.dtype, 2 * count_taps(axes)):  # this may be one of the two passes of `_pool_separably`
        return run_in_float64(functools.partial(_pool_by_convolution, is_backward=is_backward), (axes, src, dst))
    if len(axes) == 1:  # the batch becomes the rows of one image, which are packed in one call
        axes, src, dst = (make_pointwise_axis(len(dst)), *axes), src[None], dst[None]
    filter = _make_constant_filter(axes, dst.shape[-1], dst.dtype)
    if not is_backward:
        correlate(src, filter, None, dst, axes)
        return rescale_borders(dst, axes)
    if any(map(has_border, axes)):
        src = copy_into(empty_like(dst, src.shape), src)
        rescale_borders(src, axes)
    conv_transpose(src, filter, None, dst, axes)


@functools.lru_cache(maxsize=256)
def _make_constant_filter(axes: Axes, channel_count: int, dtype: np.dtype) -> np.ndarray:
    """A read-only array, which a recording may retain."""
    return np.broadcast_to(dtype.type(1 / count_taps(axes)), (*(axis.taps for axis in axes), 1, channel_count, 1))


_ALGORITHMS: DispatchTable[_Problem] = DispatchTable(
    "average_pooling",
    Algorithm("broadcast", _broadcast_gradient, _is_global_gradient),
    Algorithm(
        "pixelwise",
        pixelwise.compute_mean,
        lambda problem: _rate_pixelwise(problem) != Suitability.IMPOSSIBLE,
        _is_pixelwise_preferred,
    ),
    Algorithm("separable", _pool_separably, _is_separable, _is_separable_preferred),
    Algorithm("convolution", _pool_by_convolution),
)
