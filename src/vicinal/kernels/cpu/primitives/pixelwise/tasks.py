"""Partitions a loop's pixels into tasks. Planar data is transposed in cache, by bands and groups of channels.

Every launch takes the members of `Arrays`. A filter gradient has one partial sum for each split of the pixels, and they
are `split_stride` elements apart.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Pointer, call
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import MIN_TASK_NANOSECONDS
from vicinal.kernels.cpu.primitives.copy_loops import bind_copy
from vicinal.kernels.cpu.primitives.layout import get_even_part_size
from vicinal.kernels.cpu.primitives.pixelwise.windows import Arrays, PixelRange
from vicinal.kernels.cpu.primitives.window_ranges import get_src_range
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis

_BAND_BYTES = 96 << 10
_PART_CHANNELS = 64  # no tile is wider


class Workload(NamedTuple):
    loop: CompiledFunction
    dtypes: tuple[np.dtype, ...]
    image_count: int
    channel_count: int
    cost: float
    target_task_count: int
    split_stride: int  # 0 except in a filter gradient


class SplitLaunch(NamedTuple):
    launch: KernelLaunch
    split_count: int


class _Partition(NamedTuple):
    unit_count: int  # pixels if the channels are interleaved, or bands if they are planar
    units_per_split: int
    channel_count: int
    split_stride: int


def plan_interleaved_launch(workload: Workload, pixel_count: int) -> SplitLaunch:
    pixels_per_task = ceil_div(pixel_count, workload.target_task_count)
    split_count = ceil_div(pixel_count, pixels_per_task)
    missing_factor = int(workload.cost // (2 * MIN_TASK_NANOSECONDS * split_count))  # with few pixels or few splits
    part_count = max(1, min(missing_factor, workload.channel_count // _PART_CHANNELS))
    launch = KernelLaunch(
        _run_pixel_range,
        *workload.dtypes,
        task_count=split_count * part_count,
        cost=workload.cost,
        loop=workload.loop,
        partition=_Partition(pixel_count, pixels_per_task, workload.channel_count, workload.split_stride),
        part_count=part_count,
    )
    return SplitLaunch(launch, split_count)


def _run_pixel_range(task: int, arrays: Arrays, loop: CompiledFunction, partition: _Partition, part_count: int) -> None:
    """One split of the pixels, for one part of the channels."""
    (src, dst, weights, bias, argmax), (split, part) = arrays, divmod(task, part_count)
    pixel_count, pixels_per_task, channel_count, split_stride = partition
    unit_count = channel_count // _PART_CHANNELS
    first = part * unit_count // part_count * _PART_CHANNELS
    stop = (part + 1) * unit_count // part_count * _PART_CHANNELS if part + 1 < part_count else channel_count
    pixels = PixelRange(split * pixels_per_task, min(pixel_count, (split + 1) * pixels_per_task), stop - first)
    weights = weights + split * split_stride
    call(loop, Arrays(src + first, dst + first, weights + first, bias + first, argmax + first), pixels)


class BandExtent(NamedTuple):
    """The sizes of a band in one array."""

    thickness: int  # on the split axis
    axis_size: int
    slice_size: int  # pixels per index on that axis


class Bands(NamedTuple):
    """A split of the first spatial axis, so that a band is one contiguous range of pixels in each plane."""

    axis: Axis
    group_size: int  # the channels that are transposed together
    src: BandExtent
    dst: BandExtent

    def get_buffer_sizes(self) -> tuple[int, ...]:
        """The elements of a transposed band of src and of dst."""
        return tuple(extent.thickness * extent.slice_size * self.group_size for extent in (self.src, self.dst))


def plan_bands(axes: Axes, channel_count: int, dtype: np.dtype, is_backward: bool) -> Bands:
    axis, lane_count = axes[0], get_lane_count(dtype)
    src_sizes, dst_sizes = ([axis.size for axis in axes], [axis.out for axis in axes])[:: -1 if is_backward else 1]
    channel_bytes = dtype.itemsize * (math.prod(src_sizes) + math.prod(dst_sizes))
    vector_count = min(4, max(1, _BAND_BYTES // channel_bytes // lane_count))
    group_size = get_even_part_size(channel_count, vector_count * lane_count, lane_count)
    # Adjacent bands both read the pixels of a halo, so a band is several windows thick.
    min_thickness = 4 * max(0, axis.taps - axis.stride) // (1 if is_backward else axis.stride)
    cached_thickness = _BAND_BYTES * dst_sizes[0] // (group_size * channel_bytes)
    dst_thickness = get_even_part_size(dst_sizes[0], max(1, min_thickness, cached_thickness))
    if is_backward:
        src_thickness = (dst_thickness + axis.taps - 2) // axis.stride + 1
    else:
        src_thickness = (dst_thickness - 1) * axis.stride + axis.taps
    src = BandExtent(min(src_thickness, src_sizes[0]), src_sizes[0], math.prod(src_sizes[1:]))
    return Bands(axis, group_size, src, BandExtent(dst_thickness, dst_sizes[0], math.prod(dst_sizes[1:])))


class _Transposes(NamedTuple):
    src: CompiledFunction
    dst: CompiledFunction
    argmax: CompiledFunction


class _BandBuffers(NamedTuple):
    """One band of each array, transposed to interleaved channels."""

    src: Pointer
    dst: Pointer
    argmax: Pointer


def plan_planar_launch(workload: Workload, bands: Bands, is_backward: bool, has_argmax: bool) -> SplitLaunch:
    """In a filter gradient dst is dy, which the loop reads."""
    (dtype, *_, argmax_dtype), group_size = workload.dtypes, bands.group_size

    def bind_transpose(dtype: np.dtype, extent: BandExtent, is_input: bool) -> CompiledFunction:
        buffer_strides, array_strides = (0, group_size, 1), (0, 1, extent.axis_size * extent.slice_size)
        dst_strides, src_strides = (buffer_strides, array_strides)[:: 1 if is_input else -1]
        return bind_copy(dtype, dst_strides, src_strides, (1, extent.thickness * extent.slice_size, group_size))

    band_count = workload.image_count * ceil_div(bands.dst.axis_size, bands.dst.thickness)
    group_count = ceil_div(workload.channel_count, group_size)
    bands_per_split = ceil_div(band_count, ceil_div(workload.target_task_count, group_count))
    split_count, (src_size, dst_size) = ceil_div(band_count, bands_per_split), bands.get_buffer_sizes()
    launch = KernelLaunch(
        _run_bands,
        *(*workload.dtypes, dtype, dtype, argmax_dtype),
        task_count=split_count * group_count,
        cost=workload.cost,
        scratch_sizes=(src_size * dtype.itemsize, dst_size * dtype.itemsize, dst_size * argmax_dtype.itemsize),
        loop=workload.loop,
        transposes=_Transposes(
            bind_transpose(dtype, bands.src, True),
            bind_transpose(dtype, bands.dst, workload.split_stride > 0),
            bind_transpose(argmax_dtype, bands.dst, False),
        ),
        bands=bands,
        partition=_Partition(band_count, bands_per_split, workload.channel_count, workload.split_stride),
        has_argmax=int(has_argmax),
        is_backward=is_backward,
    )
    return SplitLaunch(launch, split_count)


def _run_bands(
    task: int,
    arrays: Arrays,
    buffers: _BandBuffers,
    loop: CompiledFunction,
    transposes: _Transposes,
    bands: Bands,
    partition: _Partition,
    has_argmax: int,
    is_backward: bool,
) -> None:
    (src, dst, weights, bias, argmax), (src_buffer, dst_buffer, argmax_buffer) = arrays, buffers
    band_count, bands_per_split, channel_count, split_stride = partition
    split, group = divmod(task, ceil_div(channel_count, bands.group_size))
    channel = group * bands.group_size
    group_size = min(bands.group_size, channel_count - channel)
    weights, bias = weights + (split * split_stride + channel), bias + channel
    for index in range(split * bands_per_split, min(band_count, (split + 1) * bands_per_split)):
        image, band = divmod(index, ceil_div(bands.dst.axis_size, bands.dst.thickness))
        plane = image * channel_count + channel
        dst_start, dst_stop = band * bands.dst.thickness, min((band + 1) * bands.dst.thickness, bands.dst.axis_size)
        src_start = get_src_range(bands.axis, dst_start, is_backward)[0]
        src_stop = get_src_range(bands.axis, dst_stop - 1, is_backward)[1]
        src_band = src + (plane * bands.src.axis_size + src_start) * bands.src.slice_size
        call(transposes.src, src_buffer, src_band, 1, max(0, src_stop - src_start) * bands.src.slice_size, group_size)
        dst_offset = (plane * bands.dst.axis_size + dst_start) * bands.dst.slice_size
        start, stop = dst_start * bands.dst.slice_size, dst_stop * bands.dst.slice_size
        if split_stride:
            call(transposes.dst, dst_buffer, dst + dst_offset, 1, stop - start, group_size)
        # The loop indexes pixels from the image's origin, which precedes the buffers.
        src_origin = src_buffer + -src_start * bands.src.slice_size * bands.group_size
        dst_origin, argmax_origin = dst_buffer + -start * bands.group_size, argmax_buffer + -start * bands.group_size
        call(loop, Arrays(src_origin, dst_origin, weights, bias, argmax_origin), PixelRange(start, stop, group_size))
        if not split_stride:
            call(transposes.dst, dst + dst_offset, dst_buffer, 1, stop - start, group_size)
        if has_argmax:
            call(transposes.argmax, argmax + dst_offset, argmax_buffer, 1, stop - start, group_size)
