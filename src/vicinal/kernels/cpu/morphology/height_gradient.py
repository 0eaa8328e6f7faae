"""Reduces float64 partial sums to the gradient of a dilation's heights."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer
from vicinal.kernels.cpu.compiler.simd import get_tile_width, load, store
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.plan_cache import cache_plans


class _Reduction(NamedTuple):
    split_count: int
    tap_count: int
    channel_count: int
    split_stride: int
    tap_stride: int
    taps_per_task: int
    is_shared: int  # whether all channels have the same heights
    is_negated: int


def reduce_height_gradient(partial_sums: np.ndarray, dheights: np.ndarray, is_erosion: bool) -> None:
    """`partial_sums` is `[split, tap, channel]` with contiguous channels, and is overwritten."""
    if is_erosion:  # which reflects the heights and subtracts them
        partial_sums = partial_sums[:, ::-1]
    _plan_launch(get_layout(partial_sums), dheights.dtype, dheights.shape[-1] == 1, is_erosion)(partial_sums, dheights)


@cache_plans
def _plan_launch(partial_sums: ArrayLayout, dtype: np.dtype, is_shared: bool, is_negated: bool) -> KernelLaunch:
    (split_count, tap_count, channel_count), (split_stride, *_, tap_stride) = (
        partial_sums.shape,
        partial_sums.grid_strides,
    )
    taps_per_task = ceil_div(TASK_ELEMENTS, split_count * channel_count)
    return KernelLaunch(
        _reduce_taps,
        *(partial_sums.dtype, dtype),
        task_count=ceil_div(tap_count, taps_per_task),
        cost=split_count * tap_count * channel_count / 2,
        reduction=_Reduction(
            split_count, tap_count, channel_count, split_stride, tap_stride, taps_per_task, is_shared, is_negated
        ),
    )


def _reduce_taps(task: int, partial_sums: Pointer, dheights: Pointer, reduction: _Reduction) -> None:
    split_count, tap_count, channel_count, split_stride, tap_stride, taps_per_task, is_shared, is_negated = reduction
    height_count = 1 if is_shared else channel_count
    for tap in range(task * taps_per_task, min(tap_count, (task + 1) * taps_per_task)):
        sums = partial_sums + tap * tap_stride  # the totals replace those of the first split
        if is_shared:
            total = 0.0
            for split in range(split_count):
                split_total = 0.0
                for channel in range(channel_count):
                    split_total += sums[split * split_stride + channel]
                total += split_total
            sums[0] = total
        else:
            for channel in range(0, channel_count, get_tile_width(sums)):
                totals = load(sums, channel, None, channel_count - channel)
                for split in range(1, split_count):
                    totals += load(sums, split * split_stride + channel, None, channel_count - channel)
                store(sums, channel, totals, channel_count - channel)
        for channel in range(height_count):
            dheights[tap * height_count + channel] = 0.0 - sums[channel] if is_negated else sums[channel]
