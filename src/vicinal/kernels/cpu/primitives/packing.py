"""Packs the input of a block, and unpacks its output buffer.

Packing copies the input to scratch memory with its padding filled in, its strides split into phases and its channels
in the order that the kernel needs. Every tap is then at a fixed offset from its output, so kernels do not depend on
borders, layouts or the number of dimensions.
"""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4, Pointer, bind, call, inline
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.primitives.blocking import choose_input_runs
from vicinal.kernels.cpu.primitives.copy_loops import bind_copy, fill
from vicinal.kernels.cpu.primitives.epilogue import Epilogue, bind_add
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, compute_grid_offsets
from vicinal.ops.rounding import round_up
from vicinal.ops.window import Axes


class _PackedAxis(NamedTuple):
    """One axis of the packed block, which is a concatenation of runs."""

    size: int  # of the input
    window_stride: int
    run_starts: np.ndarray  # relative to the block's first output times `window_stride`
    run_count: int
    run_length: int
    run_stride: int  # in input positions
    src_stride: int
    dst_stride: int


class InputPacking(NamedTuple):
    """The layout of a packed block, in elements."""

    pack: CompiledFunction  # (dst, src at the block's first channel, origin, channel_count)
    size: int
    output_strides: Int4  # in the packed block, from one output to the next
    channel_stride: int
    taps: np.ndarray  # each tap's offset from its output
    tap_count: int
    source_strides: Int4  # in the input array, from one output to the next


def plan_input_packing(
    src: ArrayLayout,
    axes: Axes,
    block: Int4,
    channel_count: int,
    *,
    padding: float = 0.0,
    planar: bool = False,
    dense: bool = False,
    aligned_to: int | None = None,
) -> InputPacking:
    """For blocks of at most `channel_count` channels. The stride of a row is a multiple of `aligned_to` elements.

    The inputs of a row's consecutive outputs are adjacent, unless `dense` allows an axis to keep its stride.
    """
    input_runs = [choose_input_runs(axis, size, dense) for axis, size in zip(axes, block)]
    image_count, plane_count, row_count, column_count = (runs.size for runs in input_runs)
    column_stride = 1 if planar else channel_count
    row_stride = round_up(column_count * column_stride, aligned_to or get_lane_count(src.dtype))
    dst_strides = (plane_count * row_count * row_stride, row_count * row_stride, row_stride, column_stride)
    grid_size = image_count * dst_strides[0]
    channel_stride = grid_size if planar else 1
    packed_axes, axis_tap_offsets = [], []
    for axis, block_size, runs, src_stride, dst_stride in zip(axes, block, input_runs, src.grid_strides, dst_strides):
        positions = np.arange(axis.taps) * axis.dilation
        has_run_per_tap = runs.run_count == axis.taps and runs.length == block_size
        indices_in_run = positions * 0 if has_run_per_tap else positions // runs.stride
        starts, run_indices = np.unique(positions - indices_in_run * runs.stride, return_inverse=True)
        packed_axes.append(_PackedAxis(axis.size, axis.stride, starts - axis.before, *runs, src_stride, dst_stride))
        axis_tap_offsets.append((run_indices * runs.length + indices_in_run) * dst_stride)
    height, width = packed_axes[2:]
    copy = bind_copy(
        src.dtype,
        (row_stride, column_stride, channel_stride),
        (height.run_stride * height.src_stride, width.run_stride * width.src_stride, src.channel_stride),
        (height.run_length, width.run_length, channel_count),
    )
    pack = bind(
        _pack_input,
        src.dtype,
        axes=tuple(packed_axes),
        copy=copy,
        max_channel_count=channel_count,
        planar_channel_stride=grid_size if planar else 0,
        padding=float(padding),
    )
    tap_offsets = compute_grid_offsets(axis_tap_offsets)
    return InputPacking(
        pack,
        grid_size * (channel_count if planar else 1),
        tuple(axis.dst_stride * (axis.window_stride // axis.run_stride) for axis in packed_axes),
        channel_stride,
        tap_offsets,
        len(tap_offsets),
        tuple(axis.src_stride * axis.window_stride for axis in packed_axes),
    )


def view_unpacked_input(src: ArrayLayout, axes: Axes, packing: InputPacking) -> InputPacking:
    """The offsets for reading the input in place, from a block's origin. The reader must skip the taps on padding."""
    tap_offsets = [axis.get_tap_offset(np.arange(axis.taps)) * stride for axis, stride in zip(axes, src.grid_strides)]
    return packing._replace(
        size=0,
        output_strides=packing.source_strides,
        channel_stride=src.channel_stride,
        taps=compute_grid_offsets(tap_offsets),
    )


@inline
def _clip_run(axis: _PackedAxis, origin: int, run: int) -> tuple[int, int, int]:
    """The in-bounds part of a run: its first index, its length, and its offset in the input."""
    start = origin * axis.window_stride + axis.run_starts[run]
    first, stop = -start, axis.size - start
    if axis.run_stride > 1:
        first, stop = -(start // axis.run_stride), (stop - 1) // axis.run_stride + 1
    first = min(max(0, first), axis.run_length)
    return first, max(0, min(axis.run_length, stop) - first), (start + first * axis.run_stride) * axis.src_stride


def _pack_input(
    dst: Pointer,
    src: Pointer,
    origin: Int4,
    channel_count: int,
    axes: tuple[_PackedAxis, ...],
    copy: CompiledFunction,
    max_channel_count: int,
    planar_channel_stride: int,
    padding: float,
) -> None:
    """Pad, then copy each run's in-bounds part. Unused elements are padded too, since a stale NaN slows a kernel."""
    (batch, depth, height, width), (n, z, y, x) = axes, origin
    _, image_count, image_offset = _clip_run(batch, n, 0)
    left, column_count, _ = _clip_run(width, x, 0)
    top, row_count, _ = _clip_run(height, y, 0)
    packed_plane_count = batch.run_length * depth.run_count * depth.run_length
    run_count = depth.run_count * height.run_count * width.run_count
    is_single_box = run_count == 1 and image_count * _clip_run(depth, z, 0)[1] == packed_plane_count
    if is_single_box and not planar_channel_stride and channel_count == max_channel_count:
        for plane in range(packed_plane_count):
            plane_dst, gap_start = dst + plane * depth.dst_stride, 0
            for row in range(top, top + row_count):
                gap_stop = row * height.dst_stride + left * width.dst_stride
                fill(plane_dst + gap_start, gap_stop - gap_start, padding)
                gap_start = gap_stop + column_count * width.dst_stride
            fill(plane_dst + gap_start, depth.dst_stride - gap_start, padding)
    else:
        size = channel_count * planar_channel_stride if planar_channel_stride else batch.run_length * batch.dst_stride
        fill(dst, size, padding)

    for run in range(run_count):
        run_zy, run_x = divmod(run, width.run_count)
        run_z, run_y = divmod(run_zy, height.run_count)
        front, plane_count, plane_offset = _clip_run(depth, z, run_z)
        top, row_count, row_offset = _clip_run(height, y, run_y)
        left, column_count, column_offset = _clip_run(width, x, run_x)
        dst_offset = (run_z * depth.run_length + front) * depth.dst_stride
        dst_offset += (run_y * height.run_length + top) * height.dst_stride
        dst_offset += (run_x * width.run_length + left) * width.dst_stride
        src_offset = image_offset + plane_offset + row_offset + column_offset
        for image in range(image_count if row_count and column_count else 0):
            for plane in range(plane_count):
                plane_dst = dst + (dst_offset + image * batch.dst_stride + plane * depth.dst_stride)
                plane_src = src + (src_offset + image * batch.src_stride + plane * depth.run_stride * depth.src_stride)
                call(copy, plane_dst, plane_src, row_count, column_count, channel_count)


def bind_unpack(
    y: ArrayLayout,
    block: Int4,
    channel_count: int,
    buffer_grid_strides: Int4,
    buffer_channel_stride: int,
    is_reversed: bool = False,
    sum_epilogue: Epilogue | None = None,
) -> CompiledFunction:
    """The function (y, buffer, extent, channel_count) that copies a block from an output buffer to y.

    If `is_reversed`, it copies from y to the buffer. With `sum_epilogue`, it adds to y and applies that activation.
    """
    y_strides, buffer_strides = (*y.grid_strides, y.channel_stride), (*buffer_grid_strides, buffer_channel_stride)
    # Full rows that are consecutive in both arrays are copied as one long row.
    has_merged_rows = block[3] == y.shape[-2] and all(
        strides[2] == block[3] * strides[3] for strides in (y_strides, buffer_strides)
    )
    sizes = (1, block[2] * block[3], channel_count) if has_merged_rows else (*block[2:], channel_count)
    dst_strides, src_strides = (buffer_strides, y_strides) if is_reversed else (y_strides, buffer_strides)
    strides = dst_strides[2:], src_strides[2:]
    return bind(
        _unpack_output,
        y.dtype,
        copy=bind_add(y.dtype, *strides, sum_epilogue) if sum_epilogue else bind_copy(y.dtype, *strides, sizes),
        y_strides=y_strides[:2],
        buffer_strides=buffer_strides[:2],
        has_merged_rows=int(has_merged_rows),
        is_reversed=int(is_reversed),
    )


def _unpack_output(
    y: Pointer,
    buffer: Pointer,
    extent: Int4,
    channel_count: int,
    copy: CompiledFunction,
    y_strides: tuple[int, int],
    buffer_strides: tuple[int, int],
    has_merged_rows: int,
    is_reversed: int,
) -> None:
    image_count, plane_count, row_count, column_count = extent
    if has_merged_rows:
        row_count, column_count = 1, row_count * column_count
    for n in range(image_count):
        for z in range(plane_count):
            y_plane = y + (n * y_strides[0] + z * y_strides[1])
            buffer_plane = buffer + (n * buffer_strides[0] + z * buffer_strides[1])
            dst, src = (buffer_plane, y_plane) if is_reversed else (y_plane, buffer_plane)
            call(copy, dst, src, row_count, column_count, channel_count)
