"""Plans and runs the flat kernels. They compute every output at unit strides, so a strided result is subsampled."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4
from vicinal.kernels.cpu.compiler.target import TARGET, TileShape
from vicinal.kernels.cpu.morphology.flat import blocked
from vicinal.kernels.cpu.morphology.flat.decomposition import decompose_footprint, estimate_load_count
from vicinal.kernels.cpu.morphology.flat.keys import get_key_dtype, make_key_encoding
from vicinal.kernels.cpu.morphology.flat.runs import NO_SHIFTS, Shifts, plan_shift_chain
from vicinal.kernels.cpu.morphology.flat.schedule import Schedule
from vicinal.kernels.cpu.morphology.flat.stream import InputGeometry, Pipeline, Vectorization, stream_block
from vicinal.kernels.cpu.morphology.problem import BOX, DilationProblem, Element
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.kernels.cpu.primitives.blocking import make_blocks
from vicinal.kernels.cpu.primitives.copy import copy_into, empty_planar, make_dense
from vicinal.kernels.cpu.primitives.layout import compute_dense_strides, expand_to_4d, is_planar
from vicinal.kernels.cpu.primitives.stencil import estimate_stencil_cost
from vicinal.ops.layout import Shape
from vicinal.ops.op import Plan
from vicinal.ops.window import Axes, count_taps, get_output_shape
from vicinal.runtime.allocator import empty
from vicinal.runtime.plan_cache import cache_plans

_WEIGHTED_TAP_COSTS = 2.0, 3.2  # relative to a multiply-add, without and with an argmax
_CONVERSION_NANOSECONDS = 1.0  # for an integer to a float and back
_MAX_BLOCKED_ROW_BYTES = 4096
_MAX_BLOCKED_SCRATCH_BYTES = 512 << 10
_MAX_INTERLEAVED_RING_BYTES = 1 << 20  # beyond which a planar copy of the input takes less memory


class _Footprint(NamedTuple):
    mask: np.ndarray  # three axes, without empty margins
    first_tap: Shape  # the coordinates of `mask[0, 0, 0]` in the window


class _RowLayout(NamedTuple):
    """Interleaved channels form one long row, whose taps are `pixel_size` times as far apart."""

    planar: bool
    pixel_size: int
    tap_spacing: np.ndarray
    output_sizes: Int4
    geometry: InputGeometry
    needs_dense_x: bool
    buffer_shape: Shape | None  # of the outputs at unit strides; None if the kernel writes directly to the results


def is_applicable(problem: DilationProblem) -> bool:
    # An argmax needs a key that only padding has, and integers use every key.
    has_enough_keys = problem.is_float or not problem.has_argmax
    return problem.element.is_flat and has_enough_keys and _crop_footprint(problem.plan, problem.element) is not None


def is_streaming_preferred(problem: DilationProblem) -> bool:
    """Whether streaming is faster than the weighted kernel, which visits every tap."""
    return _plan_streaming(problem, False) is not None


def dilate_streaming(problem: DilationProblem, x: np.ndarray, y: np.ndarray, argmax: np.ndarray) -> None:
    planned = _plan_streaming(problem, False) or _plan_streaming(problem, True)
    assert planned is not None
    _run_launch(*planned, problem, x, (y, argmax))


def is_blocked_preferred(problem: DilationProblem) -> bool:
    return _plan_blocked(problem, False) is not None


def dilate_blocked(problem: DilationProblem, x: np.ndarray, y: np.ndarray) -> None:
    planned = _plan_blocked(problem, False) or _plan_blocked(problem, True)
    assert planned is not None
    _run_launch(*planned, problem, x, (y,))


def _run_launch(
    launch: KernelLaunch, rows: _RowLayout, problem: DilationProblem, x: np.ndarray, outputs: tuple[np.ndarray, ...]
) -> None:
    if rows.needs_dense_x:
        x = make_dense(x.view(get_key_dtype(x.dtype)), rows.planar)
    if rows.buffer_shape is None:
        return launch(x, *outputs)
    outputs, allocate = (outputs[0].view(get_key_dtype(x.dtype)), *outputs[1:]), empty_planar if rows.planar else empty
    buffers = [output if output is NULL_ARRAY else allocate(rows.buffer_shape, output.dtype) for output in outputs]
    launch(x, *buffers)
    for output, buffer in zip(outputs, buffers):
        if output is not NULL_ARRAY:
            copy_into(output, buffer[:, *(slice(None, None, axis.stride) for axis in problem.plan.axes)])


def _get_unit_stride_axes(axes: Axes) -> Axes:
    """Depth, height and width."""
    return tuple(axis._replace(stride=1, out=(axis.out - 1) * axis.stride + 1) for axis in expand_to_4d(1, axes)[1:])


@cache_plans
def _crop_footprint(plan: Plan, element: Element) -> _Footprint | None:
    """Remove the margins that are empty or never in bounds. None if no tap remains, or if the channels differ."""
    axes = _get_unit_stride_axes(plan.axes)
    window = tuple(axis.taps for axis in axes)
    if element == BOX:
        mask = np.ones(window, bool)
    else:
        channel_masks = ~np.frombuffer(element.excluded_taps, bool).reshape(*window, -1)
        if (channel_masks != channel_masks[..., :1]).any():
            return None
        mask = np.flip(channel_masks[..., 0]) if plan.attrs.erode else channel_masks[..., 0]
    for index, axis in enumerate(axes):
        taps, in_bounds_taps = np.arange(axis.taps).reshape(-1, *(1,) * (2 - index)), axis.get_in_bounds_taps()
        mask = mask & (taps >= in_bounds_taps.start) & (taps < in_bounds_taps.stop)
    if not mask.any():
        return None
    used_taps = [np.flatnonzero(mask.any(tuple({0, 1, 2} - {index}))) for index in range(3)]
    mask = mask[*(slice(taps[0], taps[-1] + 1) for taps in used_taps)]
    return _Footprint(mask.copy(), tuple(int(taps[0]) for taps in used_taps))


def _estimate_weighted_cost(problem: DilationProblem) -> float:
    """In nanoseconds."""
    plan, _, x, y, _ = problem
    stencil_cost = estimate_stencil_cost(math.prod(y.shape), count_taps(plan.axes), x.dtype)
    conversion_cost = 0 if problem.is_float else _CONVERSION_NANOSECONDS * math.prod(x.shape)
    return _WEIGHTED_TAP_COSTS[problem.has_argmax] * stencil_cost + conversion_cost


def _plan_rows(problem: DilationProblem, footprint: _Footprint, planar: bool) -> _RowLayout:
    (plan, _, x, y, _), axes = problem, _get_unit_stride_axes(problem.plan.axes)
    planes_per_sample, pixel_size = (x.channels, 1) if planar else (1, x.channels)
    scale = np.array([1, 1, pixel_size])
    output_sizes = (x.shape[0] * planes_per_sample, *(scale * get_output_shape(axes)).tolist())
    input_sizes = (planes_per_sample, *(scale * [axis.size for axis in axes]).tolist())
    needs_dense_x = x.grid_strides[3] != pixel_size or (pixel_size > 1 and x.channel_stride != 1)
    strides, plane_stride = x.grid_strides, x.channel_stride
    if needs_dense_x:
        plane_stride, *spatial_strides = compute_dense_strides(input_sizes, 1)
        strides = (planes_per_sample * plane_stride, *spatial_strides)
    padding = -scale * [axis.get_tap_offset(tap) for axis, tap in zip(axes, footprint.first_tap)]
    geometry = InputGeometry(input_sizes, (0, *padding), strides, plane_stride)
    buffer_shape = x.shape[0], *get_output_shape(axes[-len(plan.axes) :]), x.channels
    needs_buffers = buffer_shape != y.shape or planar != is_planar(y)
    tap_spacing = scale * [axis.dilation for axis in axes]
    return _RowLayout(
        planar, pixel_size, tap_spacing, output_sizes, geometry, needs_dense_x, buffer_shape if needs_buffers else None
    )


@cache_plans
def _plan_blocked(problem: DilationProblem, is_forced: bool) -> tuple[KernelLaunch, _RowLayout] | None:
    """Unless `is_forced`, returns None and compiles no kernel if streaming or the weighted kernel is faster."""
    plan, element, x, y, thread_count = problem
    footprint = _crop_footprint(plan, element)
    assert footprint is not None
    rows = _plan_rows(problem, footprint, is_planar(y))
    if not is_forced and rows.output_sizes[3] * x.dtype.itemsize > _MAX_BLOCKED_ROW_BYTES:
        return None
    decomposition = decompose_footprint(footprint.mask, 0)
    schedule = blocked.plan_passes(decomposition, rows.tap_spacing, rows.output_sizes, x.dtype, thread_count)
    is_slower = schedule.scratch_size > _MAX_BLOCKED_SCRATCH_BYTES or schedule.cost > _estimate_weighted_cost(problem)
    if is_slower and not is_forced:
        return None
    return blocked.prepare_launch(schedule, rows.geometry, x.dtype, make_key_encoding(x.dtype, plan.attrs.erode)), rows


@cache_plans
def _plan_streaming(
    problem: DilationProblem, is_forced: bool, needs_planes: bool = False
) -> tuple[KernelLaunch, _RowLayout] | None:
    """Unless `is_forced`, returns None and compiles no kernel if the weighted kernel is faster."""
    (plan, element, x, y, thread_count), has_argmax = problem, problem.has_argmax
    footprint, axes = _crop_footprint(plan, element), _get_unit_stride_axes(plan.axes)
    assert footprint is not None
    rows, key_dtype = _plan_rows(problem, footprint, needs_planes or is_planar(y)), get_key_dtype(x.dtype)
    output_sizes, tap_spacing, lane_count = (
        rows.output_sizes,
        rows.tap_spacing,
        TARGET.vector_bytes // key_dtype.itemsize,
    )
    shape = TileShape(1, 4 if output_sizes[3] >= 4 * lane_count else 1, packed=True)
    shifts = NO_SHIFTS if has_argmax else Shifts(int(tap_spacing[2]), int(lane_count // tap_spacing[2]).bit_length())
    decomposition = decompose_footprint(footprint.mask, shifts.level_count)
    load_count = estimate_load_count(decomposition, shifts.level_count) * (1 + has_argmax)
    schedule = Schedule(decomposition, tap_spacing, key_dtype.itemsize, shape.vectors * lane_count, load_count)
    block = schedule.choose_block(output_sizes, thread_count)
    cost = schedule.estimate_cost(output_sizes, block)
    if not is_forced and cost > _estimate_weighted_cost(problem):
        return None
    cursors = schedule.make_cursors(block)
    ring_bytes = (int(cursors.stops[-1]) + cursors.row_stride) * key_dtype.itemsize  # a run reads beyond its row
    max_ring_bytes = max(_MAX_INTERLEAVED_RING_BYTES, math.prod(y.shape) * key_dtype.itemsize // 4)
    if rows.pixel_size > 1 and ring_bytes * (1 + has_argmax) > max_ring_bytes:
        return _plan_streaming(problem, is_forced, True)

    window, run_lengths = tuple(axis.taps for axis in axes), [term.run_length for term in decomposition[-1]]
    tap_increments = np.ravel_multi_index(tuple(schedule.shifts.T), window)
    tap_increments[-len(run_lengths) :] += np.ravel_multi_index(footprint.first_tap, window)
    chain, blocks = plan_shift_chain(run_lengths, shifts.level_count), make_blocks(output_sizes, block)
    overrun = int((run_lengths[0] - 1) * tap_spacing[2])
    launch = KernelLaunch(
        stream_block,
        *(key_dtype, key_dtype, plan.outputs[1].dtype if has_argmax else key_dtype, key_dtype),
        task_count=blocks.total,
        cost=cost,
        scratch_sizes=(ring_bytes, ring_bytes * has_argmax, chain.link_count * TARGET.vector_bytes, 8 * cursors.length),
        blocks=blocks,
        geometry=rows.geometry,
        pipeline=Pipeline(schedule.make_passes(), cursors, chain, overrun, tap_increments, math.prod(window)),
        encoding=make_key_encoding(x.dtype, plan.attrs.erode),
        vectorization=Vectorization(shifts if chain.link_count else NO_SHIFTS, shape, shape._replace(vectors=1)),
        is_float=problem.is_float,
        is_boolean=x.dtype.kind == "b",
        has_argmax=has_argmax,
    )
    return launch, rows
