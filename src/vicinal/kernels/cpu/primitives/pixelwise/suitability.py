"""Whether the pixelwise loops support a window and a layout, and how they compare with a stencil kernel."""

import functools
import math
from enum import IntEnum

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, is_dense
from vicinal.kernels.cpu.primitives.pixelwise.tasks import plan_bands
from vicinal.ops.rounding import round_up
from vicinal.ops.window import Axes, count_taps

MAX_CACHED_BYTES = 8 << 20
"""The size of the largest array that is assumed to stay in the processor's caches."""
_MAX_BAND_BYTES = 2 << 20
_MAX_SMALL_TAP_COUNT = 9


class Suitability(IntEnum):
    IMPOSSIBLE = 0
    SPARSE = 1  # the channels fill vectors only partly
    FULL = 2
    BEST = 3  # faster than a stencil kernel


@functools.lru_cache(maxsize=1024)
def rate_suitability(axes: Axes, dst: ArrayLayout, *, is_pooling: bool = False, backward: bool = False) -> Suitability:
    """`dst` is the output, or the input's gradient if `backward`."""
    planar, lane_count, column_count = is_dense(dst, True), get_lane_count(dst.dtype), dst.shape[-2]
    if any(axis.dilation > 1 for axis in axes) or not (planar or is_dense(dst, False)):
        return Suitability.IMPOSSIBLE
    channel_count = dst.channels * (dst.shape[0] if is_pooling and planar else 1)
    planar &= math.prod(dst.shape[1:-1]) > 1 or dst.channels == 1
    if planar:
        band_size = sum(plan_bands(axes, channel_count, dst.dtype, backward).get_buffer_sizes())
        if band_size * dst.dtype.itemsize > _MAX_BAND_BYTES:
            return Suitability.IMPOSSIBLE
    if 4 * channel_count < 3 * lane_count:
        return Suitability.SPARSE
    if axes[-1].stride > 1 or axes[-1].out == 1:
        return Suitability.BEST
    if planar:  # a stencil kernel's vectors run along the rows
        return Suitability.BEST if 3 * column_count <= 2 * round_up(column_count, lane_count) else Suitability.FULL
    is_cached = math.prod(dst.shape) * dst.dtype.itemsize <= MAX_CACHED_BYTES  # or else packing streams better
    is_small_window = count_taps(axes) <= _MAX_SMALL_TAP_COUNT
    return Suitability.BEST if is_small_window and (is_cached or is_pooling) else Suitability.FULL


def prefers_row_vectors(axes: Axes, dst: ArrayLayout) -> bool:
    """For pooling, whether planar rows are too long, or the planes too few, for a transposition to pay off."""
    lane_count = get_lane_count(dst.dtype)
    has_long_rows = dst.has_planar_rows and axes[-1].out > 1 and axes[-1].size >= 4 * lane_count
    return has_long_rows and (axes[-1].stride == 1 or dst.shape[0] * dst.channels < 2 * lane_count)
