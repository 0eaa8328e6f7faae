"""Decomposes a flat box into passes along one axis each."""

import functools
import math

from vicinal.kernels.triton.morphology.stencil import PASS_COST, Pass
from vicinal.ops.window import Axes, Axis, count_taps, get_output_shape, make_pointwise_axis


@functools.lru_cache(maxsize=1024)
def decompose_box(axes: Axes) -> list[Pass]:
    """Separable passes for a flat box, if they are cheaper. Columns come first, so a tie still gives the first tap."""
    passes, tap_stride = [], 1
    for index, axis in reversed(list(enumerate(axes))):
        outer_axes = [make_pointwise_axis(other.size) for other in axes[:index]]
        inner_axes = [make_pointwise_axis(other.out) for other in axes[index + 1 :]]
        candidates = (
            [Pass((*outer_axes, factor, *inner_axes), tap_stride * stride) for factor, stride in factors]
            for factors in _list_factorizations(axis)
        )
        passes += min(candidates, key=_estimate_cost)
        tap_stride *= axis.taps
    return min([Pass(axes, 1)], passes, key=_estimate_cost) or [Pass(axes, 1)]


def _list_factorizations(axis: Axis) -> list[list[tuple[Axis, int]]]:
    """k taps as one pass, or as the maximum of √k runs of √k taps. Each factor is paired with its tap stride."""
    if axis == make_pointwise_axis(axis.size):
        return [[]]
    if axis.dilation > 1:
        return [[(axis, 1)]]
    run_stride = math.isqrt(axis.taps)
    halo = run_stride - 1 + axis.taps % run_stride
    runs = Axis(axis.size, halo + 1, 1, 1, halo, axis.size + halo)  # every run that overlaps the image
    combined = Axis(runs.out, axis.taps // run_stride, axis.stride, run_stride, axis.before - halo, axis.out)
    return [[(axis, 1)], [(runs, 1), (combined, run_stride)]]


def _estimate_cost(passes: list[Pass]) -> int:
    return sum(math.prod(get_output_shape(axes)) * (count_taps(axes) + PASS_COST) for axes, _ in passes)
