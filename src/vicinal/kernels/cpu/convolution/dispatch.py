"""Expresses a convolution and its input gradient as correlations, and selects their algorithms."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution import decompositions, depthwise, depthwise_rows, direct, winograd
from vicinal.kernels.cpu.convolution.problem import (
    ConvolutionProblem,
    get_layouts,
    merge_pointwise_axes,
    split_group_axis,
)
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY
from vicinal.kernels.cpu.primitives import phases, pixelwise
from vicinal.kernels.cpu.primitives.affine import apply_affine
from vicinal.kernels.cpu.primitives.copy import clear, copy_into, make_dense, reshape_input, zeros
from vicinal.kernels.cpu.primitives.epilogue import Activation
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_even_part_size, get_layout, is_dense
from vicinal.kernels.cpu.primitives.pixelwise import Suitability
from vicinal.kernels.cpu.primitives.precision import needs_float64, run_in_float64
from vicinal.kernels.cpu.primitives.reduction import detect_nan
from vicinal.ops.op import Plan
from vicinal.ops.window import Axes, count_taps, get_output_shape
from vicinal.runtime.allocator import empty
from vicinal.runtime.dispatch import Algorithm, DispatchTable
from vicinal.runtime.frozen import FrozenArray
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import call_if, recordable
from vicinal.runtime.threads import get_thread_count

_MAX_SLAB_BYTES = 2 << 20


@recordable
def conv(plan: Plan, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray) -> None:
    if needs_float64(y.dtype, count_taps(plan.axes)):
        return run_in_float64(conv, (plan, x, filter, bias, y))
    if not filter.size:  # without input channels, the result equals that of one channel of zeros
        x, filter = zeros((*x.shape[:-1], 1), x.dtype), zeros((*filter.shape[:-2], 1, y.shape[-1]), x.dtype)
    correlate(x, split_group_axis(filter, x.shape[-1]), bias, y, plan.axes, plan.attrs.rectifier)


@recordable
def conv_backprop_input(
    plan: Plan, dy: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, dx: np.ndarray
) -> None:
    if needs_float64(dx.dtype, count_taps(plan.axes)):
        run_in_float64(conv_backprop_input, (plan, dy, filter, bias, dx))
    elif filter.size:
        conv_transpose(dy, split_group_axis(filter, dx.shape[-1]).swapaxes(-1, -3), bias, dx, plan.axes)
    else:
        _fill_with_bias(dx, bias)


def correlate(
    x: np.ndarray,
    filter: np.ndarray,
    bias: np.ndarray | None,
    y: np.ndarray,
    axes: Axes,
    activation: Activation = None,
    accumulates: bool = False,
    is_subproblem: bool = False,
) -> None:
    """Fill `y` with the correlation of `x` and the grouped `filter`, plus `bias`, and apply `activation`."""
    if not is_subproblem and (cropped := phases.crop_to_in_bounds_taps(axes)):
        filter, axes = filter[cropped[0]], cropped[1]
    flags = is_subproblem, accumulates, isinstance(filter, FrozenArray)
    problem = ConvolutionProblem(*get_layouts(x, filter, y), axes, bias is not None, activation, *flags)
    _FORWARD_TABLE.select_algorithm(problem).run(problem, x, filter, bias, y)


def _correlate_narrow_groups(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    parts = decompositions.split_groups(x, filter, y, problem.axes)
    for output, (part_x, part_filter, part_y, part_axes) in enumerate(parts):
        part_bias = None if bias is None else bias[output :: len(parts)]
        correlate(part_x, part_filter, part_bias, part_y, part_axes, problem.activation)


def _correlate_lattices(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    for output_slices, input_slices, axes in phases.split_lattices(problem.axes):
        lattice_x, lattice_y = x[:, *input_slices], y[:, *output_slices]
        correlate(lattice_x, filter, bias, lattice_y, axes, problem.activation, problem.accumulates, is_subproblem=True)


def _correlate_phases(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    phase_list = phases.split_forward_phases(problem.axes)
    for index, (input_slices, tap_slices, axes) in enumerate(phase_list):
        operands = x[:, *input_slices], filter[tap_slices], None if index else bias, y
        activation = problem.activation if index == len(phase_list) - 1 else None
        correlate(*operands, axes, activation, problem.accumulates or index > 0, is_subproblem=True)


def _correlate_pixelwise(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    pixelwise.compute_weighted_sum(problem.axes, x, filter, bias, y, problem.activation, backward=False)


def _correlate_depthwise(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    weights = reshape_input(filter, (count_taps(problem.axes), problem.group_count))
    _prepare_depthwise(problem, get_layout(weights))(x, weights, _make_bias_operand(bias), y)


def _correlate_depthwise_rows(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    weights = make_dense(reshape_input(filter, (1, -1, problem.group_count)))
    _prepare_depthwise_rows(problem, get_thread_count())(x, weights, _make_bias_operand(bias), y)


def _correlate_winograd(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    _prepare_winograd(problem, get_thread_count())(x, filter, _make_bias_operand(bias), y)


def _correlate_winograd_3d(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    _prepare_winograd(problem, get_thread_count(), pairs_planes=True)(x, filter, _make_bias_operand(bias), y)


def _correlate_direct(
    problem: ConvolutionProblem, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, y: np.ndarray
) -> None:
    _prepare_direct(problem, get_thread_count())(x, filter, _make_bias_operand(bias), y)


def _make_bias_operand(bias: np.ndarray | None) -> np.ndarray:
    return NULL_ARRAY if bias is None else make_dense(bias)


@cache_plans
def _prepare_depthwise(problem: ConvolutionProblem, weights: ArrayLayout) -> Callable[..., None]:
    x, _, y, axes, *_ = (
        merge_pointwise_axes(problem) if problem.x.has_planar_rows or problem.y.has_planar_rows else problem
    )
    return depthwise.prepare_correlation(x, weights, y, axes, problem.epilogue)


_prepare_depthwise_rows = cache_plans(depthwise_rows.prepare_correlation)
_prepare_direct = cache_plans(direct.prepare_correlation)
_prepare_winograd = cache_plans(winograd.prepare_correlation)

_FORWARD_TABLE: DispatchTable[ConvolutionProblem] = DispatchTable(
    "convolution",
    Algorithm(
        "narrow_groups", _correlate_narrow_groups, decompositions.can_split_groups, decompositions.has_narrow_groups
    ),
    Algorithm("depthwise_rows", _correlate_depthwise_rows, depthwise_rows.is_applicable),
    Algorithm(
        "pixelwise",
        _correlate_pixelwise,
        lambda problem: problem.is_depthwise and bool(pixelwise.rate_suitability(problem.axes, problem.y)),
        lambda problem: pixelwise.rate_suitability(problem.axes, problem.y) == Suitability.BEST,
    ),
    Algorithm("depthwise", _correlate_depthwise, lambda problem: problem.is_depthwise),
    Algorithm(
        "dilated_lattices",
        _correlate_lattices,
        decompositions.can_split_lattices,
        lambda problem: problem.y.channel_stride == 1 and decompositions.is_lattice_split_faster(problem, False),
    ),
    Algorithm(
        "strided_phases",
        _correlate_phases,
        lambda problem: problem.y.channel_stride == 1 and decompositions.can_split_phases(problem),
        lambda problem: decompositions.is_phase_split_faster(problem, False),
    ),
    Algorithm("winograd_3d", _correlate_winograd_3d, winograd.can_pair_planes, winograd.is_pairing_faster),
    Algorithm("winograd", _correlate_winograd, winograd.is_applicable, winograd.is_faster_than_direct),
    Algorithm("direct", _correlate_direct),
)


def conv_transpose(
    dy: np.ndarray,
    filter: np.ndarray,
    bias: np.ndarray | None,
    dx: np.ndarray,
    axes: Axes,
    activation: Activation = None,
) -> None:
    """The transpose of `correlate`. The input axis of `filter` runs over the channels of `dy`."""
    problem = ConvolutionProblem(*get_layouts(dx, filter, dy), axes)
    run = _INPUT_GRADIENT_TABLE.select_algorithm(problem).run
    if run is _transpose_by_phases and phases.covers_input(axes):
        return run(axes, dy, filter, bias, dx, activation)
    run(axes, dy, filter, bias, dx)
    if activation:
        apply_affine(dx, dx, None, None, activation)


def _fill_with_bias(dx: np.ndarray, bias: np.ndarray | None) -> None:
    if bias is None:
        clear(dx)
    else:
        copy_into(dx, np.broadcast_to(bias, dx.shape))


def _transpose_pixelwise(
    axes: Axes, dy: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, dx: np.ndarray
) -> None:
    pixelwise.compute_weighted_sum(axes, dy, filter, bias, dx, None, backward=True)


def _transpose_by_phases(
    axes: Axes,
    dy: np.ndarray,
    filter: np.ndarray,
    bias: np.ndarray | None,
    dx: np.ndarray,
    activation: Activation = None,
) -> None:
    """One unit-stride correlation for each phase of the stride, so that no inserted zero is multiplied."""
    if not phases.covers_input(axes):
        _fill_with_bias(dx, bias)
    for input_slices, tap_slices, phase_axes in phases.split_phases(axes):
        correlate(dy, filter[tap_slices], bias, dx[:, *input_slices], phase_axes, activation)


def _transpose_merged_phases(
    axes: Axes, dy: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, dx: np.ndarray
) -> None:
    """For too few channels to fill a vector: the phases become the output channels of one correlation."""
    phase_list, channel_count = phases.split_phases(axes), dx.shape[-1]
    merged_filter, merged_bias = _merge_phase_filters(filter, axes), None
    if bias is not None:
        merged_bias = make_dense(np.broadcast_to(bias, (len(phase_list), channel_count))).reshape(-1)

    # The temporary result holds one slab of rows at a time.
    outer_axis, *inner_axes = merged_axes = phases.merge_phases(axes)
    row_shape = *get_output_shape(merged_axes)[1:], len(phase_list) * channel_count
    max_row_count = max(1, _MAX_SLAB_BYTES // (math.prod(row_shape) * dx.itemsize))
    image_count, row_count = max(1, max_row_count // outer_axis.out), get_even_part_size(outer_axis.out, max_row_count)
    for image, row in itertools.product(range(0, len(dx), image_count), range(0, outer_axis.out, row_count)):
        slab_axis = outer_axis._replace(before=outer_axis.before - row, out=min(row_count, outer_axis.out - row))
        slab_dy = dy[image : image + image_count]
        slab = empty((len(slab_dy), slab_axis.out, *row_shape), dx.dtype)
        correlate(slab_dy, merged_filter, merged_bias, slab, (slab_axis, *inner_axes))
        for index, phase in enumerate(phase_list):
            dst = dx[image : image + image_count, *phase.input_slices][:, row : row + row_count]
            copy_into(dst, slab[*map(slice, dst.shape[:-1]), index * channel_count : (index + 1) * channel_count])
    # The zero taps of the merged filter turn a non-finite dy into NaN outside its windows.
    call_if(detect_nan(dx), _transpose_by_phases, axes, dy, filter, bias, dx)


def _merge_phase_filters(filter: np.ndarray, axes: Axes) -> np.ndarray:
    """The filters of all phases, padded with zero taps to one window and concatenated along their outputs."""
    phase_list, merged_axes = phases.split_phases(axes), phases.merge_phases(axes)
    outer_shape = *(axis.taps for axis in merged_axes), *filter.shape[-3:-1]
    merged_filter = zeros((*outer_shape, len(phase_list), filter.shape[-1]), filter.dtype)
    for index, phase in enumerate(phase_list):
        starts = [merged_axis.before - axis.before for merged_axis, axis in zip(merged_axes, phase.axes)]
        tap_slices = tuple(slice(start, start + axis.taps) for start, axis in zip(starts, phase.axes))
        copy_into(merged_filter[..., index, :][tap_slices], filter[phase.tap_slices])
    return merged_filter.reshape(*outer_shape, -1)


def _can_merge_phases(problem: ConvolutionProblem) -> bool:
    return (
        problem.group_count == 1
        and all(axis.dilation == 1 for axis in problem.axes)
        and len(phases.split_phases(problem.axes)) > 1
        and phases.covers_input(problem.axes)
        and (is_dense(problem.x, False) or is_dense(problem.x, True))
    )


def _rate_backward_pixelwise(problem: ConvolutionProblem) -> Suitability:
    return pixelwise.rate_suitability(problem.axes, problem.x, backward=True)


_INPUT_GRADIENT_TABLE: DispatchTable[ConvolutionProblem] = DispatchTable(
    "convolution_input_gradient",
    Algorithm(
        "pixelwise",
        _transpose_pixelwise,
        lambda problem: problem.is_depthwise and bool(_rate_backward_pixelwise(problem)),
        lambda problem: _rate_backward_pixelwise(problem) == Suitability.BEST,
    ),
    Algorithm(
        "merged_phases",
        _transpose_merged_phases,
        _can_merge_phases,
        lambda problem: 2 * problem.x.channels <= min(get_lane_count(problem.dtype), problem.y.channels),
    ),
    Algorithm("phases", _transpose_by_phases),
)
