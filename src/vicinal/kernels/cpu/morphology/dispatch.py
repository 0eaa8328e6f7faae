"""Selects the algorithm for a dilation or an erosion."""

import numpy as np

from vicinal.kernels.cpu.compiler.target import TARGET
from vicinal.kernels.cpu.morphology import flat, integers, weighted
from vicinal.kernels.cpu.morphology.problem import (
    BOX,
    NON_FLAT,
    DilationProblem,
    Element,
    classify_element,
    detect_flat_element,
)
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY
from vicinal.kernels.cpu.primitives import pixelwise
from vicinal.kernels.cpu.primitives.layout import get_layout
from vicinal.kernels.cpu.primitives.pixelwise import Suitability
from vicinal.ops.op import Plan
from vicinal.ops.window import count_taps
from vicinal.runtime.dispatch import Algorithm, DispatchTable
from vicinal.runtime.recording import call_if, is_symbolic, recordable
from vicinal.runtime.symbolic import NotRecordable
from vicinal.runtime.threads import get_thread_count

_MIN_SLOW_ARGMAX_ROW = (
    48  # from this planar row length on, the pixelwise argmax is 4x slower than the stencil's on AVX2
)
_MAX_SPECULATIVE_TAP_COUNT = 1024
"""The largest window for which a recording plans the weighted kernel, which flat heights would leave unused."""


@recordable
def dilate(plan: Plan, x: np.ndarray, heights: np.ndarray, y: np.ndarray, argmax: np.ndarray = NULL_ARRAY) -> None:
    arrays = x, heights, y, argmax
    if plan.attrs.box:
        _dilate_by_element(plan, BOX, *arrays)
    elif not is_symbolic(heights):
        _dilate_by_element(plan, classify_element(heights), *arrays)
    elif x.dtype.kind == "f" and count_taps(plan.axes) <= _MAX_SPECULATIVE_TAP_COUNT:
        # Variable heights are usually learned ones, so only flat values return to Python.
        is_flat = detect_flat_element(heights)
        call_if(is_flat, dilate, plan, *arrays, otherwise=lambda: _dilate_by_element(plan, NON_FLAT, *arrays))
    else:
        raise NotRecordable("the algorithm for integers or for a large window depends on the values of heights")


def _dilate_by_element(
    plan: Plan, element: Element, x: np.ndarray, heights: np.ndarray, y: np.ndarray, argmax: np.ndarray
) -> None:
    problem = DilationProblem(plan, element, get_layout(x), get_layout(y), get_thread_count())
    _ALGORITHMS.select_algorithm(problem).run(problem, x, heights, y, argmax)


def _rate_pixelwise(problem: DilationProblem) -> Suitability:
    if problem.is_float and problem.element == BOX and not problem.plan.attrs.erode:
        return pixelwise.rate_suitability(problem.plan.axes, problem.y, is_pooling=True)
    return Suitability.IMPOSSIBLE


def _is_pixelwise_preferred(problem: DilationProblem) -> bool:
    axes, suitability = problem.plan.axes, _rate_pixelwise(problem)
    if suitability == Suitability.IMPOSSIBLE:
        return False
    if not problem.y.has_planar_rows:  # the stencil kernel would pack a strided row one pixel at a time
        return suitability == Suitability.BEST or axes[-1].stride > 1
    if problem.has_argmax and TARGET.vector_bytes < 64 and axes[-1].size >= _MIN_SLOW_ARGMAX_ROW and axes[-1].out > 1:
        return False
    is_stencil_faster = axes[-1].taps > axes[-1].stride > 1 and pixelwise.prefers_row_vectors(axes, problem.y)
    return suitability == Suitability.BEST and not is_stencil_faster


def _is_strided_pooling(problem: DilationProblem) -> bool:
    """Whether the pixelwise kernel suits a call for which a flat kernel would compute unused outputs."""
    return problem.plan.axes[-1].stride > 1 and _is_pixelwise_preferred(problem)


_ALGORITHMS: DispatchTable[DilationProblem] = DispatchTable(
    "dilation",
    Algorithm(
        "flat_blocked",
        lambda problem, x, heights, y, argmax: flat.dilate_blocked(problem, x, y),
        lambda problem: not problem.has_argmax and flat.is_applicable(problem),
        lambda problem: not _is_strided_pooling(problem) and flat.is_blocked_preferred(problem),
    ),
    Algorithm(
        "flat_streaming",
        lambda problem, x, heights, y, argmax: flat.dilate_streaming(problem, x, y, argmax),
        flat.is_applicable,
        flat.is_streaming_preferred,
    ),
    Algorithm(
        "integer",
        lambda problem, *arrays: integers.dilate(dilate, problem.plan, *arrays),
        lambda problem: not problem.is_float,
    ),
    Algorithm(
        "pixelwise",
        lambda problem, x, heights, y, argmax: pixelwise.compute_max(problem.plan.axes, x, y, argmax),
        lambda problem: _rate_pixelwise(problem) != Suitability.IMPOSSIBLE,
        _is_pixelwise_preferred,
    ),
    Algorithm(
        "weighted", lambda problem, *arrays: weighted.dilate(problem.plan, *arrays), lambda problem: problem.is_float
    ),
)
