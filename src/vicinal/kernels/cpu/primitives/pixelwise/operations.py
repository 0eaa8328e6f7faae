"""The pixelwise operations and the planning of their launches. All of them can be recorded."""

import math
from typing import Literal, NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, bind
from vicinal.kernels.cpu.compiler.target import TARGET, choose_row_tile, get_lane_count
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY
from vicinal.kernels.cpu.parallel.partition import MIN_TASK_NANOSECONDS
from vicinal.kernels.cpu.primitives.copy import make_dense, reshape_input, zeros
from vicinal.kernels.cpu.primitives.epilogue import NO_EPILOGUE, Activation, Epilogue, make_epilogue
from vicinal.kernels.cpu.primitives.layout import (
    ArrayLayout,
    compute_dense_strides,
    expand_to_4d,
    get_even_part_size,
    get_layout,
    is_planar,
)
from vicinal.kernels.cpu.primitives.pixelwise import tasks, windows
from vicinal.kernels.cpu.primitives.pixelwise.suitability import MAX_CACHED_BYTES
from vicinal.kernels.cpu.primitives.reduction import sum_in_order
from vicinal.kernels.cpu.primitives.window_ranges import Range
from vicinal.ops.window import Axes, Axis, count_taps, get_output_shape
from vicinal.runtime.plan_cache import cache_plans

_MAX_TILE_ROWS = 4
# These fix the number of a filter gradient's partial sums, and therefore its rounding.
_MAX_SPLIT_COUNT = 32
_MIN_SPLIT_PIXELS = 64
_QUARTER_SPLIT_NANOSECONDS = 8_000


class _Operation(NamedTuple):
    kind: Literal["max", "mean", "weighted_sum", "filter_gradient"]
    is_backward: bool = False
    argmax_dtype: np.dtype | None = None
    epilogue: Epilogue = NO_EPILOGUE


def compute_max(axes: Axes, x: np.ndarray, y: np.ndarray, argmax: np.ndarray) -> None:
    operation = _Operation("max", argmax_dtype=None if argmax is NULL_ARRAY else argmax.dtype)
    _run_operation(operation, axes, x, y, argmax=argmax)


def compute_max_gradient(axes: Axes, dy: np.ndarray, argmax: np.ndarray, dx: np.ndarray) -> None:
    """`dx` must have interleaved channels. The loop indexes `argmax` with the offsets of `dy`."""
    _run_operation(_Operation("max", True, argmax.dtype), axes, make_dense(dy), dx, argmax=make_dense(argmax))


def compute_mean(axes: Axes, src: np.ndarray, dst: np.ndarray, backward: bool) -> None:
    _run_operation(_Operation("mean", backward), axes, src, dst)


def compute_weighted_sum(
    axes: Axes,
    src: np.ndarray,
    filter: np.ndarray,
    bias: np.ndarray | None,
    dst: np.ndarray,
    activation: Activation,
    *,
    backward: bool,
) -> None:
    weights = make_dense(reshape_input(filter, (1, -1, dst.shape[-1])))
    operation = _Operation("weighted_sum", backward, None, make_epilogue(bias is not None, activation))
    _run_operation(operation, axes, src, dst, weights, NULL_ARRAY if bias is None else make_dense(bias))


def compute_filter_gradient(axes: Axes, x: np.ndarray, dy: np.ndarray, dfilter: np.ndarray) -> None:
    x, (launch, split_count) = _prepare_launch(_Operation("filter_gradient"), axes, x, dy)
    partial_sums = zeros((split_count, dfilter.size), dy.dtype)
    launch(x, dy, partial_sums, NULL_ARRAY, NULL_ARRAY)
    sum_in_order(partial_sums, dfilter)


def _run_operation(
    operation: _Operation,
    axes: Axes,
    src: np.ndarray,
    dst: np.ndarray,
    weights: np.ndarray = NULL_ARRAY,
    bias: np.ndarray = NULL_ARRAY,
    argmax: np.ndarray = NULL_ARRAY,
) -> None:
    src, (launch, _) = _prepare_launch(operation, axes, src, dst)
    launch(src, dst, weights, bias, argmax)


def _prepare_launch(
    operation: _Operation, axes: Axes, src: np.ndarray, dst: np.ndarray
) -> tuple[np.ndarray, tasks.SplitLaunch]:
    """`src` in the memory order of `dst`, and the launch for it."""
    planar = is_planar(dst) or dst.shape[-1] == 1
    if planar or src.strides[-1] != src.itemsize:
        src = make_dense(src, planar)
    return src, _plan_launch(operation, axes, get_layout(src), planar)


@cache_plans
def _plan_launch(operation: _Operation, axes: Axes, src: ArrayLayout, planar: bool) -> tasks.SplitLaunch:
    kind, is_backward, argmax_dtype, _ = operation
    dtype, image_count, channel_count = src.dtype, src.shape[0], src.channels
    if planar and kind in ("max", "mean"):  # without weights, the planes of all images are interchangeable
        image_count, channel_count = 1, image_count * channel_count
    grid, bands = expand_to_4d(image_count, axes), tasks.plan_bands(axes, channel_count, dtype, is_backward)
    src_sizes, dst_sizes = (tuple(axis.size for axis in grid), get_output_shape(grid))[:: -1 if is_backward else 1]
    geometry = windows.Geometry(
        axes=grid[1:],
        dst_sizes=dst_sizes,
        src_strides=compute_dense_strides(src_sizes, bands.group_size) if planar else src.grid_strides,
        dst_pixel_stride=bands.group_size if planar else channel_count,
        tap_stride=channel_count,
        interior_columns=_get_interior(axes[-1], is_backward, kind == "mean"),
    )

    lane_count, pixel_counts = get_lane_count(dtype), (math.prod(src_sizes), math.prod(dst_sizes))
    read_count = math.prod(axis.out * min(axis.taps, axis.size) for axis in grid)
    cost = (read_count + (6 if planar else 3) * sum(pixel_counts)) * (channel_count / lane_count + 1) / 2
    task_count, split_stride = math.ceil(cost / MIN_TASK_NANOSECONDS), 0
    if kind == "filter_gradient":
        limits = _MAX_SPLIT_COUNT, math.ceil(cost / _QUARTER_SPLIT_NANOSECONDS) / 4, pixel_counts[1] / _MIN_SPLIT_PIXELS
        task_count, split_stride = 2 ** round(math.log2(max(1, min(limits)))), count_taps(axes) * channel_count
    # A tile of several pixels breaks sequential memory access, so it must save arithmetic to pay off.
    is_compute_bound = kind == "weighted_sum" and max(pixel_counts) * channel_count * dtype.itemsize <= MAX_CACHED_BYTES
    has_multiple_pixels = is_compute_bound or planar or channel_count <= lane_count
    dtypes = *[dtype] * 4, argmax_dtype or np.dtype(np.uint8)
    loop = _bind_loop(operation, dtypes, geometry, has_multiple_pixels)
    workload = tasks.Workload(loop, dtypes, image_count, channel_count, cost, task_count, split_stride)
    if planar:
        return tasks.plan_planar_launch(workload, bands, is_backward, argmax_dtype is not None)
    return tasks.plan_interleaved_launch(workload, pixel_counts[1])


def _bind_loop(
    operation: _Operation, dtypes: tuple[np.dtype, ...], geometry: windows.Geometry, has_multiple_pixels: bool
) -> CompiledFunction:
    """If `has_multiple_pixels`, each row of a tile may hold another pixel."""
    kind, (_, height, width), group_size = operation.kind, geometry.axes, geometry.dst_pixel_stride
    pixel_shape = choose_row_tile(dtypes[0], group_size, TARGET.matrix_tiles[0].vectors)
    row_count = min(_MAX_TILE_ROWS, TARGET.window_vectors * (1 if kind == "max" else 2) // pixel_shape.vectors)
    last_group_size = geometry.tap_stride % group_size or group_size
    is_masked = last_group_size < pixel_shape.vectors * get_lane_count(dtypes[0])
    if kind == "filter_gradient":
        output_slices = [width.get_tap_slices(tap)[0] for tap in range(width.taps)]
        return bind(
            windows.accumulate_filter_gradient,
            *dtypes,
            geometry=geometry,
            output_ranges=np.array([(outputs.start, outputs.stop) for outputs in output_slices]),
            shape=pixel_shape._replace(rows=get_even_part_size(height.taps, row_count)),
            is_masked=is_masked,
        )
    is_blocked = kind == "mean" and count_taps(geometry.axes) > 2 * windows.BLOCK_TERMS
    shape = pixel_shape._replace(rows=row_count if has_multiple_pixels and not is_blocked else 1)
    return bind(
        windows.reduce_windows,
        *dtypes,
        geometry=geometry,
        epilogue=operation.epilogue,
        tile_shapes=windows.TileShapes(shape, pixel_shape),
        is_mean=kind == "mean",
        is_weighted=kind == "weighted_sum",
        is_backward=operation.is_backward,
        has_argmax=operation.argmax_dtype is not None,
        is_masked=is_masked,
        is_blocked=is_blocked,
    )


def _get_interior(axis: Axis, is_backward: bool, is_mean: bool) -> Range:
    """The indices in dst that use every tap. For a mean's gradient, so must all the outputs that they read."""
    start, stop = axis.get_interior()
    if not is_backward:
        return start, stop
    start, stop = (start, stop) if is_mean else (0, axis.out)
    return (start - 1) * axis.stride + axis.taps - axis.before, stop * axis.stride - axis.before
