"""Packs a chunk of a filter into rows of one panel's outputs, which is the layout that the micro-kernel reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Offsets, Pointer, bind, call
from vicinal.kernels.cpu.compiler.simd import get_tile_width
from vicinal.kernels.cpu.convolution.channels import Channels, get_chunk_size, get_weight_offset
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.copy_loops import bind_copy, fill
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.allocator import empty
from vicinal.runtime.frozen import FrozenArray, precompute_array


class FilterPacking(NamedTuple):
    """The layout of a packed chunk, in elements."""

    pack: CompiledFunction  # (dst, src at the chunk's first weight, input_count, output_count)
    size: int
    tap_stride: int
    input_stride: int


class _Copies(NamedTuple):
    copy_count: int
    layer_count: int
    rows_per_input: int
    offsets: Offsets  # for each copy, in dst and in src


def plan_filter_packing(
    channels: Channels, tap_count: int, dtype: np.dtype, may_keep_order: bool = False
) -> FilterPacking:
    """Rows are in the order `[tap, input]`, unless a filter whose taps are innermost `may_keep_order`.

    Evenly spaced taps are packed by one copy.
    """
    chunk_size, panel_width = channels.chunk_size, channels.panel_width
    src_offsets = channels.tap_offsets[:tap_count] - channels.tap_offsets[0]
    src_tap_stride = int(src_offsets[1]) if tap_count > 1 else 0
    taps_per_copy = tap_count if (src_offsets == src_tap_stride * np.arange(tap_count)).all() else 1
    input_stride = panel_width
    tap_stride = (chunk_size | (tap_count > 1)) * panel_width  # an odd number of rows, to spread the cache sets
    src_input_stride, rows_per_input = channels.input_stride, 1
    if may_keep_order and src_tap_stride == 1 and taps_per_copy == tap_count == src_input_stride:
        tap_stride, input_stride = panel_width, tap_count * panel_width  # a chunk is one transposed matrix
        src_input_stride, rows_per_input = 1, tap_count
    first_taps = [tap_count - 1] if taps_per_copy > 1 and src_tap_stride < 0 else range(0, tap_count, taps_per_copy)
    offsets = np.array([(tap * tap_stride, src_offsets[tap]) for tap in first_taps], np.int64)

    dst_strides = -tap_stride if src_tap_stride < 0 else tap_stride, panel_width, 1
    src_strides = abs(src_tap_stride), src_input_stride, channels.output_stride
    copies = _Copies(len(offsets), taps_per_copy // rows_per_input, rows_per_input, offsets)
    box = copies.layer_count, chunk_size * rows_per_input, min(panel_width, channels.output_count)
    size = max(tap_count * tap_stride, chunk_size * input_stride)
    pack = bind(_pack_chunk, dtype, size=size, copies=copies, copy=bind_copy(dtype, dst_strides, src_strides, box))
    return FilterPacking(pack, size, tap_stride, input_stride)


def _pack_chunk(
    dst: Pointer, src: Pointer, input_count: int, output_count: int, size: int, copies: _Copies, copy: CompiledFunction
) -> None:
    if output_count % get_tile_width(dst):  # stale lanes in the last vector could be denormal, which is slow
        fill(dst, size, 0.0)
    for index in range(copies.copy_count):
        dst_offset, src_offset = copies.offsets[2 * index], copies.offsets[2 * index + 1]
        call(
            copy,
            dst + dst_offset,
            src + src_offset,
            copies.layer_count,
            input_count * copies.rows_per_input,
            output_count,
        )


def convert_filter(launch: Callable[..., None], filter: np.ndarray, size: int) -> np.ndarray:
    """The `size` elements that `launch(filter, dst)` writes. For a frozen filter they are a constant."""
    if isinstance(filter, FrozenArray):
        return precompute_array(launch, filter, size)
    launch(filter, converted := empty((size,), filter.dtype))
    return converted


def prepare_whole_packing(channels: Channels, packing: FilterPacking, dtype: np.dtype) -> tuple[KernelLaunch, int]:
    """The launch (filter, packed) that packs all chunks as `[group, chunk, panel]`, and the size of `packed`."""
    task_count = channels.group_count * channels.chunk_count * ceil_div(channels.output_count, channels.panel_width)
    size = task_count * packing.size
    constants: dict[str, Any] = {"channels": channels, "pack": packing.pack, "chunk_stride": packing.size}
    return KernelLaunch(_pack_filter, dtype, task_count=task_count, cost=size / 4, **constants), size


def _pack_filter(
    task: int, filter: Pointer, packed: Pointer, channels: Channels, pack: CompiledFunction, chunk_stride: int
) -> None:
    index, panel = divmod(task, ceil_div(channels.output_count, channels.panel_width))
    group, chunk = divmod(index, channels.chunk_count)
    first_input, first_output = chunk * channels.chunk_size, panel * channels.panel_width
    width = min(channels.panel_width, channels.output_count - first_output)
    src = filter + get_weight_offset(channels, first_input, group, first_output)
    call(pack, packed + task * chunk_stride, src, get_chunk_size(channels, first_input), width)
