"""Selects the algorithm for a convolution's filter gradient, and reduces its partial sums."""

from collections.abc import Callable

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution import decompositions, depthwise, direct, winograd
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem, get_layouts, split_group_axis
from vicinal.kernels.cpu.parallel.launch import KernelLaunch, get_elementwise_launch
from vicinal.kernels.cpu.parallel.partition import get_element_range
from vicinal.kernels.cpu.primitives import phases, pixelwise
from vicinal.kernels.cpu.primitives.copy import clear, copy_into, dense_outputs, zeros
from vicinal.kernels.cpu.primitives.layout import get_layout, is_dense
from vicinal.kernels.cpu.primitives.reduction import detect_nan, sum_in_order
from vicinal.ops.op import Plan
from vicinal.ops.rounding import round_up
from vicinal.ops.window import Axes, make_pointwise_axis
from vicinal.runtime.allocator import empty
from vicinal.runtime.dispatch import Algorithm, DispatchTable
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import call_if, recordable
from vicinal.runtime.threads import get_thread_count

_FLOAT64 = np.dtype(np.float64)
_Kernel = Callable[[ConvolutionProblem, np.ndarray, np.ndarray, np.ndarray], None]

_prepare_depthwise = cache_plans(depthwise.prepare_filter_gradient)
_prepare_direct = cache_plans(direct.prepare_filter_gradient)
_prepare_winograd = cache_plans(winograd.prepare_filter_gradient)


@recordable
def conv_backprop_filter(plan: Plan, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    if dy.size:
        _compute_gradient(x, dy, split_group_axis(dfilter, x.shape[-1]), plan.axes, is_subproblem=False)
    else:
        clear(dfilter)


def _compute_gradient(x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray, axes: Axes, is_subproblem: bool) -> None:
    problem = ConvolutionProblem(*get_layouts(x, dfilter, dy), axes, is_subproblem=is_subproblem)
    _TABLE.select_algorithm(problem).run(problem, x, dy, dfilter)


def _run_narrow_groups(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    for part_x, part_dfilter, part_dy, part_axes in decompositions.split_groups(x, dfilter, dy, problem.axes):
        _compute_gradient(part_x, part_dy, part_dfilter, part_axes, is_subproblem=True)


def _run_mirrored(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    """Swaps x and dy, so that vectors run along the channels of x. At unit stride, that only reverses the taps."""
    (phase,) = phases.split_phases(problem.axes)
    mirrored = empty(dfilter.swapaxes(-1, -3).shape, x.dtype)
    _compute_gradient(dy, x, mirrored, phase.axes, is_subproblem=True)
    copy_into(dfilter, mirrored.swapaxes(-1, -3)[phase.tap_slices])


def _run_phases(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    clear(dfilter)  # a tap that is never in bounds may belong to no phase
    for input_slices, tap_slices, axes in phases.split_forward_phases(problem.axes):
        phase_dfilter = empty(dfilter[tap_slices].shape, x.dtype)
        _compute_gradient(x[:, *input_slices], dy, phase_dfilter, axes, is_subproblem=True)
        copy_into(dfilter[tap_slices], phase_dfilter)


def _run_lattices(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    addends = empty((2, dfilter.size), x.dtype)
    total, lattice_dfilter = addends.reshape(2, *dfilter.shape)
    clear(total)
    for output_slices, input_slices, axes in phases.split_lattices(problem.axes):
        _compute_gradient(x[:, *input_slices], dy[:, *output_slices], lattice_dfilter, axes, is_subproblem=True)
        sum_in_order(addends, total)
    copy_into(dfilter, total)


def _run_winograd(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    launch, split_count, error_floor_shape = _prepare_winograd(problem, get_thread_count())
    error_floors = zeros(error_floor_shape, x.dtype)
    _launch_and_reduce(launch, split_count, x, dy, dfilter, error_floors)
    call_if(error_floors, _recompute_inaccurate_inputs, problem, x, dy, dfilter, error_floors)


def _recompute_inaccurate_inputs(
    problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray, error_floors: np.ndarray
) -> None:
    inputs = winograd.find_inaccurate_inputs(dfilter, error_floors)
    if not len(inputs):
        return
    if problem.group_count > 1 or 3 * len(inputs) > problem.input_count:
        _run_direct(problem, x, dy, dfilter)
    else:
        # A few nearly zero channels are common after a ReLU. Rounding their count up limits the number of plans.
        inputs = np.resize(inputs, round_up(len(inputs), 4))
        x, recomputed = _take_channels(x, inputs), dfilter.take(inputs, -3)
        _run_direct(ConvolutionProblem(*get_layouts(x, recomputed, dy), problem.axes), x, dy, recomputed)
        dfilter[..., inputs, :, :] = recomputed


def _take_channels(x: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """`x[..., channels]`, in the memory order of `x`."""
    if get_layout(x).has_planar_rows:
        return np.moveaxis(np.moveaxis(x, -1, 1).take(channels, 1), 1, -1)
    return x.take(channels, -1)


def _run_pixelwise(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    pixelwise.compute_filter_gradient(problem.axes, x, dy, dfilter)


def _run_depthwise(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    with dense_outputs(dfilter) as (dense_dfilter,):
        _run_nan_safe(_sum_depthwise, problem, x, dy, dense_dfilter)


def _run_direct(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    _run_nan_safe(_sum_direct, problem, x, dy, dfilter)


def _run_nan_safe(
    kernel: _Kernel, problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray
) -> None:
    """Run a kernel that pads x with zeros. A zero times a non-finite dy is NaN, so any NaN triggers a fallback."""
    kernel(problem, x, dy, dfilter)
    if any(axis.before > 0 or axis.after for axis in problem.axes):
        call_if(detect_nan(dfilter), _sum_each_tap, kernel, problem.axes, x, dy, dfilter)


def _sum_each_tap(kernel: _Kernel, axes: Axes, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    """Compute each tap as a pointwise problem over the outputs for which it is in bounds."""
    for tap in np.ndindex(dfilter.shape[:-3]):
        output_slices, input_slices = zip(*(axis.get_tap_slices(index) for axis, index in zip(axes, tap)))
        tap_x, tap_dy, tap_dfilter = x[:, *input_slices], dy[:, *output_slices], dfilter[tap][(None,) * len(axes)]
        tap_dfilter[...] = 0
        if tap_dy.size:
            tap_axes = tuple(map(make_pointwise_axis, tap_dy.shape[1:-1]))
            kernel(ConvolutionProblem(*get_layouts(tap_x, tap_dfilter, tap_dy), tap_axes), tap_x, tap_dy, tap_dfilter)


def _sum_direct(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    _launch_and_reduce(*_prepare_direct(problem, get_thread_count()), x, dy, dfilter)


def _launch_and_reduce(
    launch: KernelLaunch, split_count: int, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray, *outputs: np.ndarray
) -> None:
    if split_count == 1:
        return launch(x, dy, dfilter, *outputs)
    partial_sums = empty((split_count, dfilter.size), x.dtype)
    launch(x, dy, partial_sums, *outputs)
    sum_in_order(partial_sums, dfilter)


def _sum_depthwise(problem: ConvolutionProblem, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    launch, split_count = _prepare_depthwise(problem.x, problem.y, problem.axes)
    partial_sums = zeros((split_count, dfilter.size), _FLOAT64)
    launch(x, dy, partial_sums)
    if split_count > 1:
        sum_in_order(partial_sums, partial_sums[0])
    get_elementwise_launch(_cast, dfilter.size, 1 / 2, _FLOAT64, dfilter.dtype)(partial_sums, dfilter)


def _cast(task: int, src: Pointer, dst: Pointer, size: int) -> None:
    for offset in get_element_range(task, size, 1):
        dst[offset] = src[offset]


def _can_run_pixelwise(problem: ConvolutionProblem) -> bool:
    is_supported = problem.is_depthwise and is_dense(problem.filter, False)
    return is_supported and bool(pixelwise.rate_suitability(problem.axes, problem.y))


_TABLE: DispatchTable[ConvolutionProblem] = DispatchTable(
    "convolution_filter_gradient",
    Algorithm("narrow_groups", _run_narrow_groups, decompositions.can_split_groups, decompositions.has_narrow_groups),
    Algorithm(
        "mirrored",
        _run_mirrored,
        lambda problem: not problem.is_subproblem and all(axis.stride == 1 for axis in problem.axes),
        lambda problem: problem.output_count < min(problem.input_count, get_lane_count(problem.dtype)),
    ),
    Algorithm(
        "strided_phases",
        _run_phases,
        decompositions.can_split_phases,
        lambda problem: not problem.x.has_planar_rows and decompositions.is_phase_split_faster(problem, True),
    ),
    Algorithm(
        "dilated_lattices",
        _run_lattices,
        decompositions.can_split_lattices,
        lambda problem: not problem.x.has_planar_rows and decompositions.is_lattice_split_faster(problem, True),
    ),
    Algorithm("winograd", _run_winograd, winograd.is_applicable, winograd.is_faster_than_direct),
    Algorithm(
        "pixelwise",
        _run_pixelwise,
        _can_run_pixelwise,
        lambda problem: pixelwise.rate_suitability(problem.axes, problem.y) >= pixelwise.Suitability.FULL,
    ),
    Algorithm("depthwise", _run_depthwise, lambda problem: problem.is_depthwise),
    Algorithm("direct", _run_direct),
)
