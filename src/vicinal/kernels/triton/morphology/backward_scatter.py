"""The gradients of a dilation, computed from its argmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.launch import (
    Block,
    Size,
    accumulate_into,
    fit_power_of_two,
    get_compute_dtype,
    launch,
    make_accumulator,
    split_index,
    store,
    upcast,
)
from vicinal.kernels.triton.morphology.layout import (
    ImageView,
    Tiling,
    clamp_row,
    get_input_coordinates,
    get_pixel_pointer,
    is_planar,
    launch_tiled,
    locate_tile,
)
from vicinal.kernels.triton.points.layout import RowView, get_pointer, view_rows
from vicinal.ops.op import Plan
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axis, count_taps

_MAX_GATHER_TAPS = 27  # for larger windows, one atomic addition is cheaper than a load per tap
_REDUCTION_TILE_SIZE = 512
_REDUCTION_TILE_TAPS = 16
_REDUCTION_PROGRAM_COUNT = 1024  # saturates any GPU; constant, so that the summation order depends only on shapes


def scatter(plan: Plan, argmax: Tensor, dy: Tensor, dx: Tensor | None, dheights: Tensor | None) -> None:
    tap_count = count_taps(plan.axes)
    if dx is not None and (tap_count <= _MAX_GATHER_TAPS or torch.are_deterministic_algorithms_enabled()):
        launch_tiled(_gather_input_gradient, plan.axes, dx, argmax, dy, dx)
    elif dx is not None:
        with accumulate_into(dx) as sums:
            launch_tiled(_scatter_input_gradient, plan.axes, argmax, argmax, dy, sums)
    if dheights is not None:
        sums = _compute_partial_sums(argmax.flatten(1, -2), dy.flatten(1, -2), tap_count)
        sums = sums.sum(0) if dheights.shape[-1] == dy.shape[-1] else sums.sum((0, 2))
        dheights.copy_((-sums.flip(0) if plan.attrs.morphology.erode else sums).view_as(dheights))


@triton.jit
def _gather_input_gradient(argmax: ImageView, dy: ImageView, dx: ImageView, tiling: Tiling) -> None:
    """Each input pixel sums dy over the windows whose argmax it is."""
    coordinates, mask = locate_tile(tiling)
    sample, input_plane, input_row, input_column, channel = coordinates
    planes, rows, columns = tiling.planes, tiling.rows, tiling.columns
    total = make_accumulator(mask.shape, 0, dy.data)
    for iteration in range(planes.taps * rows.taps):
        window_row = tl.cast(iteration, tl.int32)
        plane = _get_output_index(input_plane, window_row // rows.taps, planes)
        row = _get_output_index(input_row, window_row % rows.taps, rows)
        plane, row, is_row_valid = clamp_row(plane, planes.out, row, rows.out)
        # For a stride of 1, the column offsets relative to this origin are compile-time constants.
        origin = _get_output_index(input_column, 0, columns)
        start, first_tap = (sample, plane, row, origin, channel), tl.where(is_row_valid, window_row, -1) * columns.taps
        argmax_row, dy_row = get_pixel_pointer(argmax, start), get_pixel_pointer(dy, start)
        for tap in tl.range(columns.taps, loop_unroll_factor=tiling.unroll_factor):
            column = _get_output_index(input_column, tap, columns)
            is_valid = (column >= 0) & (column < columns.out) & (channel < tiling.shape[3])
            max_tap = tl.load(argmax_row + (column - origin) * argmax.column_stride, is_valid).to(tl.int32)
            grad_output = tl.load(dy_row + (column - origin) * dy.column_stride, is_valid, 0).to(total.dtype)
            total = tl.where(max_tap == first_tap + tap, total + grad_output, total)
    store(get_pixel_pointer(dx, coordinates), total, mask)


@triton.jit
def _get_output_index(input_index: Block, tap: Block, axis: Axis) -> Block:
    """The output that reads `input_index` with `tap`, or −1 if the stride skips it."""
    offset = input_index + axis.before - tl.cast(tap, input_index.dtype) * axis.dilation
    return tl.where(offset % axis.stride == 0, offset // axis.stride, -1)


@triton.jit
def _scatter_input_gradient(argmax: ImageView, dy: ImageView, dx: ImageView, tiling: Tiling) -> None:
    coordinates, mask = locate_tile(tiling)
    max_tap = tl.load(get_pixel_pointer(argmax, coordinates), mask).to(tl.int32)
    is_valid = mask & (max_tap < tiling.planes.taps * tiling.rows.taps * tiling.columns.taps)
    grad_output = upcast(tl.load(get_pixel_pointer(dy, coordinates), mask))
    dst = get_pixel_pointer(dx, get_input_coordinates(max_tap, coordinates, tiling))
    tl.atomic_add(dst, grad_output, is_valid, sem="relaxed")


def _compute_partial_sums(argmax: Tensor, dy: Tensor, tap_count: int) -> Tensor:
    """`[partitions, taps, channels]`: for each partition of the pixels, the sum of dy where a tap is the argmax."""
    batch_size, pixel_count, channel_count = dy.shape
    tile_size = _REDUCTION_TILE_SIZE * 4 // get_compute_dtype(dy).itemsize
    max_channels = tile_size // fit_power_of_two(pixel_count, tile_size) if is_planar(argmax) else 32
    tile_taps = fit_power_of_two(tap_count, _REDUCTION_TILE_TAPS)
    tile_channels = fit_power_of_two(channel_count, max_channels)
    tile_pixels = tile_size // tile_channels
    programs_per_partition = ceil_div(tap_count, tile_taps) * ceil_div(channel_count, tile_channels)
    tile_count = batch_size * ceil_div(pixel_count, tile_pixels)
    partition_count = min(ceil_div(tile_count, 8), ceil_div(_REDUCTION_PROGRAM_COUNT, max(programs_per_partition, 1)))
    sums = dy.new_empty(partition_count, tap_count, channel_count, dtype=get_compute_dtype(dy))
    sizes = Size(partition_count), Size(tile_count), Size(pixel_count), channel_count, tap_count
    operands = view_rows(argmax), view_rows(dy), sums, sizes, (tile_taps, tile_pixels, tile_channels)
    launch(_sum_by_tap, partition_count * programs_per_partition, *operands)
    return sums


@triton.jit
def _sum_by_tap(argmax: RowView, dy: RowView, sums: Block, sizes: Block, TILE: tl.constexpr) -> None:
    """TILE is (taps, pixels, channels). Each thread has an accumulator per tap, so only one reduction is needed."""
    partition_count, tile_count, pixel_count, channel_count, tap_count = sizes
    program, tap = split_index(tl.program_id(0), tap_count, TILE[0])
    partition, channel = split_index(program, channel_count, TILE[2])
    tap, channel = tap.to(tl.int32)[:, None, None], channel[None, None, :]
    totals = tl.full(TILE, 0, sums.dtype.element_ty)
    for tile in tl.range(partition, tile_count, partition_count, loop_unroll_factor=2):
        sample, pixel = split_index(tl.cast(tile, tl.int32), pixel_count, TILE[1])
        sample, pixel = sample.to(tl.int64), pixel[None, :, None]
        mask = (pixel < pixel_count) & (channel < channel_count)
        max_tap = tl.load(get_pointer(argmax, sample, pixel, channel), mask)
        grad_output = tl.load(get_pointer(dy, sample, pixel, channel), mask, 0)
        totals = tl.where(max_tap.to(tl.int32) == tap, totals + upcast(grad_output), totals)
    dst = sums + (partition.to(tl.int64) * tap_count + tap) * channel_count + channel
    tl.store(dst, tl.sum(totals, 1, keep_dims=True), (tap < tap_count) & (channel < channel_count))
