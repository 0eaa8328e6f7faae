"""Layer normalization, and the statistics of global average pooling and of group normalization."""

import math
from typing import Any, NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer, inline
from vicinal.kernels.cpu.compiler.simd import full, get_tile_width, load, mask_first_lanes, select, store, sum_lanes
from vicinal.kernels.cpu.compiler.target import TileShape, get_lane_count
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.allocator import empty

_PART_ROWS = 128  # are summed in the array's dtype, and their sums in float64
_TASK_COLUMNS = 128


def normalize_rows(y: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float) -> None:
    """Layer normalization. `x` and `y` are dense matrices."""
    rows_per_task = ceil_div(TASK_ELEMENTS // 4, x.shape[1])
    constants: dict[str, Any] = {
        "sizes": x.shape,
        "rows_per_task": rows_per_task,
        "epsilon": epsilon,
        "shape": TileShape(1, 2),
    }
    task_count = ceil_div(len(x), rows_per_task)
    KernelLaunch(_normalize_rows, x.dtype, task_count=task_count, cost=x.size / 2, **constants)(y, x, weight, bias)


def _normalize_rows(
    task: int,
    y: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    sizes: tuple[int, int],
    rows_per_task: int,
    epsilon: float,
    shape: TileShape,
) -> None:
    (row_count, size), width = sizes, get_tile_width(x, shape)
    for row in range(task * rows_per_task, min(row_count, (task + 1) * rows_per_task)):
        src, dst, total, squares = x + row * size, y + row * size, full(x, shape, 0.0), full(x, shape, 0.0)
        for column in range(0, size, width):
            total += load(src, column, shape, size - column)
        mean = sum_lanes(total) / size
        for column in range(0, size, width):
            deviation = load(src, column, shape, size - column) - mean
            if size - column < width:
                deviation = select(mask_first_lanes(deviation, size - column), deviation, 0.0)
            squares += deviation * deviation
        scale = 1 / math.sqrt(sum_lanes(squares) / size + epsilon)
        for column in range(0, size, width):
            count = size - column
            values = (load(src, column, shape, count) - mean) * scale
            store(dst, column, values * load(weight, column, shape, count) + load(bias, column, shape, count), count)


class _Parts(NamedTuple):
    """A split of the pixels of a `[sample, pixel, channel]` array. Its moments are `[sample, part, 2, channel]`."""

    pixel_count: int
    channel_count: int
    part_count: int


def compute_channel_means(y: np.ndarray, x: np.ndarray) -> None:
    """`x` is `[sample, pixel, channel]` with contiguous channels, and `y` is dense `[sample, channel]`."""
    moments, parts = _compute_moments(x, has_variance=False)
    task_count, cost = len(x) * ceil_div(parts.channel_count, _TASK_COLUMNS), moments.size / 2
    KernelLaunch(_merge_means, x.dtype, task_count=task_count, cost=cost, parts=parts)(y, moments)


def compute_group_affine(
    y: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, group_count: int, epsilon: float
) -> None:
    """Fill the dense `[sample, 2, channel]` array `y` with the scales and offsets that normalize groups of channels."""
    moments, parts = _compute_moments(x, has_variance=True)
    constants: dict[str, Any] = {"parts": parts, "group_count": group_count, "epsilon": epsilon}
    launch = KernelLaunch(_merge_groups, x.dtype, task_count=len(x) * group_count, cost=2 * moments.size, **constants)
    launch(y, moments, weight, bias)


def _compute_moments(x: np.ndarray, has_variance: bool) -> tuple[np.ndarray, _Parts]:
    sample_count, pixel_count, channel_count = x.shape
    parts = _Parts(pixel_count, channel_count, ceil_div(pixel_count, _PART_ROWS))
    moments = empty((sample_count, parts.part_count, 2, channel_count), x.dtype)
    KernelLaunch(
        _compute_part_moments,
        x.dtype,
        task_count=sample_count * parts.part_count * ceil_div(channel_count, _TASK_COLUMNS),
        cost=x.size / 4,
        parts=parts,
        strides=(x.strides[0] // x.itemsize, x.strides[1] // x.itemsize),
        has_variance=int(has_variance),
        shape=TileShape(1, 1 if channel_count % (2 * get_lane_count(x.dtype)) else 2),
    )(moments, x)
    return moments, parts


@inline
def _count_rows(part: int, parts: _Parts) -> int:
    return min(_PART_ROWS, parts.pixel_count - part * _PART_ROWS)


def _compute_part_moments(
    task: int,
    moments: Pointer,
    x: Pointer,
    parts: _Parts,
    strides: tuple[int, int],
    has_variance: int,
    shape: TileShape,
) -> None:
    """Each channel's sum, and its sum of squared deviations from the part's mean."""
    index, column_part = divmod(task, ceil_div(parts.channel_count, _TASK_COLUMNS))
    sample, part = divmod(index, parts.part_count)
    row_count, stop = _count_rows(part, parts), min(parts.channel_count, (column_part + 1) * _TASK_COLUMNS)
    src, dst = x + (sample * strides[0] + part * _PART_ROWS * strides[1]), moments + index * 2 * parts.channel_count
    for column in range(column_part * _TASK_COLUMNS, stop, get_tile_width(x, shape)):
        total, squares = full(x, shape, 0.0), full(x, shape, 0.0)
        for row in range(row_count):
            total += load(src + column, row * strides[1], shape, stop - column)
        mean = total * (1 / row_count)
        for row in range(row_count if has_variance else 0):
            deviation = load(src + column, row * strides[1], shape, stop - column) - mean
            squares += deviation * deviation
        store(dst, column, total, stop - column)
        store(dst + parts.channel_count, column, squares, stop - column)


@inline
def _compute_mean(moments: Pointer, start: int, stop: int, parts: _Parts) -> float:
    """Of one sample's channels from `start` to `stop`."""
    total = 0.0
    for part in range(parts.part_count):
        for channel in range(start, stop):
            total += moments[2 * part * parts.channel_count + channel]
    return total / (parts.pixel_count * (stop - start))


def _merge_means(task: int, y: Pointer, moments: Pointer, parts: _Parts) -> None:
    sample, column_part = divmod(task, ceil_div(parts.channel_count, _TASK_COLUMNS))
    moments = moments + sample * parts.part_count * 2 * parts.channel_count
    for channel in range(column_part * _TASK_COLUMNS, min(parts.channel_count, (column_part + 1) * _TASK_COLUMNS)):
        y[sample * parts.channel_count + channel] = _compute_mean(moments, channel, channel + 1, parts)


def _merge_groups(
    task: int,
    y: Pointer,
    moments: Pointer,
    weight: Pointer,
    bias: Pointer,
    parts: _Parts,
    group_count: int,
    epsilon: float,
) -> None:
    (sample, group), channel_count = divmod(task, group_count), parts.channel_count
    start, stop = group * channel_count // group_count, (group + 1) * channel_count // group_count
    y, moments = y + sample * 2 * channel_count, moments + sample * parts.part_count * 2 * channel_count
    mean, squares = _compute_mean(moments, start, stop, parts), 0.0
    for part in range(parts.part_count):
        row_count, sums = _count_rows(part, parts), moments + 2 * part * channel_count
        for channel in range(start, stop):
            squares += sums[channel_count + channel] + row_count * (sums[channel] / row_count - mean) ** 2
    inverse_deviation = 1 / math.sqrt(squares / (parts.pixel_count * (stop - start)) + epsilon)
    for channel in range(start, stop):
        y[channel] = weight[channel] * inverse_deviation
        y[channel_count + channel] = bias[channel] - mean * y[channel]
