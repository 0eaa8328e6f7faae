"""Selects the algorithm for the gradients of a dilation or an erosion."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.morphology import backward_gather, backward_scatter
from vicinal.kernels.cpu.morphology.height_gradient import reduce_height_gradient
from vicinal.kernels.cpu.primitives import pixelwise
from vicinal.kernels.cpu.primitives.copy import clear, empty_planar, make_dense
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout, is_planar
from vicinal.kernels.cpu.primitives.pixelwise import Suitability
from vicinal.ops.op import Plan
from vicinal.ops.window import count_taps, get_output_shape
from vicinal.runtime.allocator import empty
from vicinal.runtime.dispatch import Algorithm, DispatchTable
from vicinal.runtime.recording import recordable


class _Problem(NamedTuple):
    plan: Plan
    dx: ArrayLayout | None
    channel_count: int
    planar: bool


@recordable
def compute_gradients(
    plan: Plan, argmax: np.ndarray, dy: np.ndarray, dx: np.ndarray | None, dheights: np.ndarray | None
) -> None:
    if dheights is not None and not dy.size:
        return clear(dheights)
    problem = _Problem(
        plan, None if dx is None else get_layout(dx), dy.shape[-1], is_planar(argmax if dx is None else dx)
    )
    _ALGORITHMS.select_algorithm(problem).run(problem, make_dense(argmax, problem.planar), dy, dx, dheights)


def _rate_pixelwise(problem: _Problem) -> Suitability:
    plan, dx, _, planar = problem
    # The pixelwise loops treat a single channel as planar, for which they have no argmax gradient.
    if dx is None or planar or dx.channels == 1 or plan.outputs[1] or backward_scatter.needs_compensation(plan):
        return Suitability.IMPOSSIBLE
    return pixelwise.rate_suitability(plan.axes, dx, backward=True)


def _is_pixelwise_preferred(problem: _Problem) -> bool:
    """In 3-D, a scatter of each output is cheaper than a test of each input's windows, unless vectors are full."""
    is_sparse_volume = len(problem.plan.axes) == 3 and problem.channel_count < 2 * get_lane_count(
        problem.plan.inputs[1].dtype
    )
    return _rate_pixelwise(problem) == Suitability.BEST and not is_sparse_volume


def _is_gather_applicable(problem: _Problem) -> bool:
    is_unit_stride = all(axis.stride == 1 for axis in problem.plan.axes)
    return is_unit_stride and not backward_scatter.needs_compensation(problem.plan)


def _is_gather_preferred(problem: _Problem) -> bool:
    """Whether testing every tap for a vector of pixels is faster than a scalar scatter."""
    axes, dtype = problem.plan.axes, problem.plan.inputs[1].dtype
    is_interleaved = not problem.planar or math.prod(get_output_shape(axes)) == 1
    row_size = axes[-1].out * (problem.channel_count if is_interleaved else 1)
    return count_taps(axes) <= 1.25 * min(row_size, get_lane_count(dtype))


def _run_gather(
    problem: _Problem, argmax: np.ndarray, dy: np.ndarray, dx: np.ndarray | None, dheights: np.ndarray | None
) -> None:
    plan = problem.plan
    if dx is None:  # the kernel always writes it
        shape = len(dy), *(axis.size for axis in plan.axes), problem.channel_count
        dx = (empty_planar if problem.planar else empty)(shape, dy.dtype)
    partial_sums = backward_gather.gather_gradient(plan.axes, argmax, dy, dx, dheights is not None)
    if dheights is not None:
        reduce_height_gradient(partial_sums, dheights, plan.attrs.morphology.erode)


_ALGORITHMS: DispatchTable[_Problem] = DispatchTable(
    "dilation_gradient",
    Algorithm(
        "pixelwise",
        lambda problem, argmax, dy, dx, dheights: pixelwise.compute_max_gradient(problem.plan.axes, dy, argmax, dx),
        lambda problem: _rate_pixelwise(problem) != Suitability.IMPOSSIBLE,
        _is_pixelwise_preferred,
    ),
    Algorithm("gather", _run_gather, _is_gather_applicable, _is_gather_preferred),
    Algorithm(
        "scatter", lambda problem, *arrays: backward_scatter.scatter_gradient(problem.plan, problem.planar, *arrays)
    ),
)
