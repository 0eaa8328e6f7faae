"""Flex pooling. Each neighbour's channels are one contiguous read, so planar features are transposed first."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer
from vicinal.kernels.cpu.compiler.simd import (
    any_lane,
    full,
    full_indices,
    get_tile_width,
    load,
    prefetch,
    select,
    store,
)
from vicinal.kernels.cpu.compiler.target import TileShape, choose_row_tile, get_lane_count
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.kernels.cpu.points.fan_in import run_scatter
from vicinal.kernels.cpu.points.validation import check_inputs
from vicinal.kernels.cpu.primitives.copy import dense_outputs, make_dense
from vicinal.kernels.cpu.primitives.copy_loops import fill
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout
from vicinal.ops.flex_pool import FLEX_POOL, FLEX_POOL_GATHER, FLEX_POOL_GRAD
from vicinal.ops.layout import Shape
from vicinal.ops.op import Plan
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.runtime.allocator import CACHE_LINE
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import checks_values, recordable
from vicinal.runtime.threads import get_thread_count

_TASK_ROWS = 256
_PREFETCH_DISTANCE = 4  # in rows


class _PoolSizes(NamedTuple):
    point_count: int  # per cloud, as is `row_count`
    channel_count: int
    row_count: int
    slot_count: int


class _Strides(NamedTuple):
    """In elements."""

    cloud: int
    row: int
    column: int


def _get_strides(array: ArrayLayout) -> _Strides:
    return _Strides(*[stride // array.dtype.itemsize for stride in array.strides])


@recordable
@checks_values
def flex_pool(
    plan: Plan, features: np.ndarray, neighbors: np.ndarray, y: np.ndarray, argmax: np.ndarray = NULL_ARRAY
) -> None:
    check_inputs(FLEX_POOL, plan, (features, neighbors), neighbors, features.shape[1])
    launch = _plan_pool(features.dtype, features.shape, get_layout(neighbors), argmax is not NULL_ARRAY)
    with dense_outputs(y, argmax) as outputs:
        launch(make_dense(features), neighbors, *outputs)


@cache_plans
def _plan_pool(dtype: np.dtype, feature_shape: Shape, neighbors: ArrayLayout, needs_argmax: bool) -> KernelLaunch:
    (cloud_count, point_count, channel_count), (_, row_count, slot_count) = feature_shape, neighbors.shape
    return KernelLaunch(
        _pool_rows,
        *(dtype, neighbors.dtype, dtype, np.int32),
        task_count=cloud_count * ceil_div(row_count, _TASK_ROWS),
        cost=cloud_count * row_count * (slot_count + 2) * (channel_count / get_lane_count(dtype) + 1),
        sizes=_PoolSizes(point_count, channel_count, row_count, slot_count),
        strides=_get_strides(neighbors),
        shape=choose_row_tile(dtype, channel_count),
        needs_argmax=needs_argmax,
    )


def _pool_rows(
    task: int,
    features: Pointer,
    neighbors: Pointer,
    y: Pointer,
    argmax: Pointer,
    sizes: _PoolSizes,
    strides: _Strides,
    shape: TileShape,
    needs_argmax: bool,
) -> None:
    point_count, channel_count, row_count, slot_count = sizes
    cloud, part = divmod(task, ceil_div(row_count, _TASK_ROWS))
    features = features + cloud * point_count * channel_count
    for row in range(part * _TASK_ROWS, min((part + 1) * _TASK_ROWS, row_count)):
        indices = neighbors + (cloud * strides.cloud + row * strides.row)
        next_indices = indices + min(_PREFETCH_DISTANCE, row_count - 1 - row) * strides.row
        first_slot = 0
        while first_slot < slot_count and indices[first_slot * strides.column] < 0:
            first_slot += 1
        first_point = indices[first_slot * strides.column] if first_slot < slot_count else -1
        for channel in range(0, channel_count, get_tile_width(y, shape)):
            count = channel_count - channel
            if first_point < 0:
                max_values = full(y, shape, 0.0)
            else:
                max_values = load(features, first_point * channel_count + channel, shape, count)
            max_points, checksum = full_indices(max_values, first_point), max_values
            last_lane = min(count, get_tile_width(y, shape)) - 1
            for slot in range(first_slot, slot_count):
                next_features = features + (next_indices[slot * strides.column] * channel_count + channel)
                prefetch(next_features, 0, shape)
                prefetch(next_features, last_lane)  # an unaligned row spans one more cache line
                point = indices[slot * strides.column]
                if point >= 0:
                    values = load(features, point * channel_count + channel, shape, count)
                    max_points = select(values > max_values, point, max_points)
                    max_values = select(values > max_values, values, max_values)
                    checksum += values
            if any_lane(checksum != checksum):  # the comparisons skip NaN, so find each lane's first NaN
                for slot in range(slot_count - 1, first_slot - 1, -1):
                    point = indices[slot * strides.column]
                    if point >= 0:
                        values = load(features, point * channel_count + channel, shape, count)
                        max_points = select(values != values, point, max_points)
                        max_values = select(values != values, values, max_values)
            store(y, (cloud * row_count + row) * channel_count + channel, max_values, count)
            if needs_argmax:
                store(argmax, (cloud * row_count + row) * channel_count + channel, max_points, count)


@recordable
@checks_values
def flex_pool_grad(plan: Plan, dy: np.ndarray, argmax: np.ndarray, dfeatures: np.ndarray) -> None:
    _, point_count, channel_count = dfeatures.shape
    check_inputs(FLEX_POOL_GRAD, plan, (dy, argmax), argmax, point_count)
    run_scatter(_run_transfer, (dy, argmax, dfeatures), dy.dtype, argmax, point_count, sums_per_point=channel_count)


@recordable
@checks_values
def flex_pool_gather(plan: Plan, features: np.ndarray, argmax: np.ndarray, y: np.ndarray) -> None:
    check_inputs(FLEX_POOL_GATHER, plan, (features, argmax), argmax, features.shape[1])
    _run_transfer(y, argmax, features, is_gather=True)


def _run_transfer(pooled: np.ndarray, argmax: np.ndarray, features: np.ndarray, is_gather: bool = False) -> None:
    """Fill `features` by a scatter-add of `pooled` to the points in `argmax`; or, with `is_gather`, the reverse."""
    launch = _plan_transfer(get_layout(pooled), get_layout(argmax), get_layout(features), is_gather, get_thread_count())
    launch(pooled, argmax, features)


@cache_plans
def _plan_transfer(
    pooled: ArrayLayout, argmax: ArrayLayout, features: ArrayLayout, is_gather: bool, thread_count: int
) -> KernelLaunch:
    """A task owns some cache lines of every point's channels, so no two tasks add to the same element."""
    cloud_count, row_count, channel_count = pooled.shape
    task_channels = 1
    if features.channel_stride == 1:
        part_count = ceil_div(thread_count, cloud_count)
        task_channels = round_up(ceil_div(channel_count, part_count), CACHE_LINE // pooled.dtype.itemsize)
    return KernelLaunch(
        _transfer_channels,
        *(pooled.dtype, argmax.dtype, pooled.dtype),
        task_count=cloud_count * ceil_div(channel_count, task_channels),
        cost=2 * math.prod(pooled.shape) + math.prod(features.shape) / 4,
        point_count=features.shape[1],
        channel_count=channel_count,
        row_count=row_count,
        task_channels=task_channels,
        strides=(_get_strides(pooled), _get_strides(argmax), _get_strides(features)),
        is_gather=is_gather,
    )


def _transfer_channels(
    task: int,
    pooled: Pointer,
    argmax: Pointer,
    features: Pointer,
    point_count: int,
    channel_count: int,
    row_count: int,
    task_channels: int,
    strides: tuple[_Strides, _Strides, _Strides],
    is_gather: bool,
) -> None:
    cloud, part = divmod(task, ceil_div(channel_count, task_channels))
    first_channel = part * task_channels
    count = min(task_channels, channel_count - first_channel)
    pooled_strides, argmax_strides, feature_strides = strides
    pooled = pooled + (cloud * pooled_strides.cloud + first_channel * pooled_strides.column)
    argmax = argmax + (cloud * argmax_strides.cloud + first_channel * argmax_strides.column)
    features = features + (cloud * feature_strides.cloud + first_channel * feature_strides.column)
    run_count, run_length = (1, point_count * count) if feature_strides.row == count else (point_count, count)
    for run in range(0 if is_gather else run_count):
        fill(features + run * feature_strides.row, run_length, 0.0)
    for row in range(row_count):
        indices = argmax + row * argmax_strides.row
        next_indices = argmax + min(row + _PREFETCH_DISTANCE, row_count - 1) * argmax_strides.row
        for channel in range(0, count, get_tile_width(pooled)):
            prefetch(pooled, (row + 4 * _PREFETCH_DISTANCE) * pooled_strides.row + channel)
            prefetch(argmax, (row + 4 * _PREFETCH_DISTANCE) * argmax_strides.row + channel)
        element, column = pooled + row * pooled_strides.row, features
        for channel in range(count):
            point = indices[channel * argmax_strides.column]
            prefetch(column, next_indices[channel * argmax_strides.column] * feature_strides.row)
            if is_gather:
                element[0] = column[point * feature_strides.row] if point >= 0 else 0
            elif point >= 0:
                column[point * feature_strides.row] += element[0]
            element, column = element + pooled_strides.column, column + feature_strides.column
