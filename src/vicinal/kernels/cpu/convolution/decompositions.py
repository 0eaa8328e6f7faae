"""When a convolution or its filter gradient can be split into simpler ones, and when that is faster."""

import numpy as np

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution import winograd
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.primitives.phases import split_forward_phases
from vicinal.ops.window import Axes, Axis, count_taps

_MIN_FORWARD_PHASE_TAPS = 5  # the 2×2 phase of a 3×3 window saves less than three more launches cost
_MIN_GRADIENT_PHASE_TILES = 300
_MIN_GRADIENT_LATTICE_TILES = 75
_MIN_LATTICE_TILES = 16
_MIN_LATTICE_NANOSECONDS = 100_000  # amortizes the launch that each lattice needs


def can_split_groups(problem: ConvolutionProblem) -> bool:
    """A group's inputs need a spatial axis, of which there are at most three."""
    has_free_axis = problem.input_count == 1 or len(problem.axes) < 3
    return has_free_axis and not (problem.is_depthwise or problem.is_subproblem or problem.accumulates)


def has_narrow_groups(problem: ConvolutionProblem) -> bool:
    return problem.input_count * problem.output_count <= get_lane_count(problem.dtype) <= 2 * problem.group_count


def split_groups(
    x: np.ndarray, filter: np.ndarray, y: np.ndarray, axes: Axes
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray, Axes]]:
    """The arguments of one depthwise problem for each output of a group.

    Vectors then run across the groups, and a group's inputs become the taps of an additional spatial axis.
    """
    input_count, group_count, output_count = filter.shape[-3:]
    if input_count > 1:
        x, y = np.moveaxis(x.reshape(*x.shape[:-1], group_count, input_count), -1, 1), y[:, None]
        filter, axes = np.moveaxis(filter, -3, 0)[..., None, :, :], (Axis(input_count, input_count, 1, 1, 0, 1), *axes)
    return [(x, filter[..., output, None], y[..., output::output_count], axes) for output in range(output_count)]


def can_split_phases(problem: ConvolutionProblem) -> bool:
    return not (problem.is_depthwise or problem.is_subproblem) and len(split_forward_phases(problem.axes)) > 1


def is_phase_split_faster(problem: ConvolutionProblem, is_gradient: bool) -> bool:
    """Whether Winograd's algorithm is faster on the phase with the most taps.

    A filter gradient has partial sums for each phase, so it needs that of two phases, and many tiles.
    """
    phase = split_forward_phases(problem.axes)[-2 if is_gradient else -1]
    if not is_gradient and count_taps(phase.axes) < _MIN_FORWARD_PHASE_TAPS:
        return False
    phase_problem = problem._replace(axes=phase.axes)
    min_tile_count = _MIN_GRADIENT_PHASE_TILES if is_gradient else 0
    return (
        winograd.is_faster_than_direct(phase_problem)
        and winograd.plan_tiling(phase_problem).tile_count >= min_tile_count
    )


def can_split_lattices(problem: ConvolutionProblem) -> bool:
    return (
        not (problem.is_depthwise or problem.is_subproblem)
        and any(axis.dilation > 1 for axis in problem.axes)
        and all(axis.stride == 1 and axis.dilation <= min(axis.size, axis.out) for axis in problem.axes)
    )


def is_lattice_split_faster(problem: ConvolutionProblem, is_gradient: bool) -> bool:
    """Whether Winograd's algorithm is faster on the smallest lattice."""
    smallest_axes = tuple(axis._replace(out=axis.out // axis.dilation, dilation=1) for axis in problem.axes)
    lattice_problem = problem._replace(axes=smallest_axes)
    if not winograd.is_faster_than_direct(lattice_problem):
        return False
    tiling = winograd.plan_tiling(lattice_problem)
    min_tile_count = _MIN_GRADIENT_LATTICE_TILES if is_gradient else _MIN_LATTICE_TILES
    return tiling.cost >= _MIN_LATTICE_NANOSECONDS and tiling.tile_count >= min_tile_count
