"""Nearest and linear resampling at given positions, which covers upsampling and padding with the input's own pixels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.simd import Tile, get_tile_width, load, store
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS
from vicinal.kernels.cpu.primitives.layout import dot, get_layout
from vicinal.ops.rounding import ceil_div


class _Samples(NamedTuple):
    """Each output on one axis lies between two inputs."""

    size: int
    lower: Offsets
    upper: Offsets
    fractions: Pointer


def resample(y: np.ndarray, x: np.ndarray, positions: Sequence[np.ndarray]) -> None:
    """Both arrays have contiguous channels. `positions` has each output's coordinate in `x`, for each spatial axis."""
    positions, (batch_stride, *strides) = (
        [np.zeros(1)] * (3 - len(positions)) + [*positions],
        get_layout(x).grid_strides,
    )
    axes = [
        _Samples(len(p), np.floor(p).astype(np.int64) * stride, np.ceil(p).astype(np.int64) * stride, np.float32(p % 1))
        for p, stride in zip(positions, strides)
    ]
    columns_per_task = ceil_div(TASK_ELEMENTS // 2, y.shape[-1])
    KernelLaunch(
        _resample,
        y.dtype,
        task_count=math.prod(y.shape[:-2]) * ceil_div(y.shape[-2], columns_per_task),
        cost=y.size / 4,
        axes=tuple(axes),
        batch_stride=batch_stride,
        y_strides=get_layout(y).grid_strides,
        channel_count=y.shape[-1],
        columns_per_task=columns_per_task,
        is_linear=any(axis.fractions.any() for axis in axes),
    )(y, x)


@inline
def _interpolate_row(src: Pointer, width: _Samples, column: int, count: int) -> Tile:
    lower, fraction = load(src, width.lower[column], None, count), width.fractions[column]
    return lower * (np.float32(1) - fraction) + load(src, width.upper[column], None, count) * fraction


@inline
def _interpolate_plane(src: Pointer, axes: tuple[_Samples, ...], row: int, column: int, count: int) -> Tile:
    (_, height, width), fraction = axes, axes[1].fractions[row]
    lower = _interpolate_row(src + height.lower[row], width, column, count)
    if fraction == 0:
        return lower
    upper = _interpolate_row(src + height.upper[row], width, column, count)
    return lower * (np.float32(1) - fraction) + upper * fraction


def _resample(
    task: int,
    y: Pointer,
    x: Pointer,
    axes: tuple[_Samples, ...],
    batch_stride: int,
    y_strides: Int4,
    channel_count: int,
    columns_per_task: int,
    is_linear: bool,
) -> None:
    depth, height, width = axes
    task, part = divmod(task, ceil_div(width.size, columns_per_task))
    task, row = divmod(task, height.size)
    sample, plane = divmod(task, depth.size)
    lower_plane, upper_plane = (
        x + sample * batch_stride + depth.lower[plane],
        x + sample * batch_stride + depth.upper[plane],
    )
    fraction = depth.fractions[plane]
    for column in range(part * columns_per_task, min(width.size, (part + 1) * columns_per_task)):
        dst = y + dot((sample, plane, row, column), y_strides)
        for channel in range(0, channel_count, get_tile_width(x)):
            count = channel_count - channel
            if is_linear:
                values = _interpolate_plane(lower_plane + channel, axes, row, column, count)
                if fraction != 0:
                    upper = _interpolate_plane(upper_plane + channel, axes, row, column, count)
                    values = values * (np.float32(1) - fraction) + upper * fraction
            else:
                values = load(lower_plane + channel, height.lower[row] + width.lower[column], None, count)
            store(dst, channel, values, count)
