"""The compiled input and output transforms, and the accuracy check of the latter.

Both run over a list of tiles, with vectors along the channels.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Offsets, Pointer, bind
from vicinal.kernels.cpu.compiler.simd import (
    absolute,
    any_lane,
    full,
    get_row_pointers,
    get_tile_width,
    load,
    maximum,
    minimum,
    prefetch,
    select,
    store,
    sum_lanes,
    sum_rows,
)
from vicinal.kernels.cpu.compiler.target import TileShape, get_lane_count
from vicinal.kernels.cpu.convolution.winograd.codegen import apply_transform, get_input_pointers, get_output_pointers
from vicinal.kernels.cpu.convolution.winograd.matrices import (
    MAX_POINTS,
    Pair,
    Transform,
    estimate_magnitude_ratio,
    make_output_transform,
)
from vicinal.kernels.cpu.primitives.copy_loops import fill
from vicinal.kernels.cpu.primitives.epilogue import NO_EPILOGUE, Epilogue, activate_tile

_MIN_SCALE, _MAX_SCALE = 1 / 8, 7.0  # of a channel's values at the points, relative to the mean over channels
_TINY_FACTOR = 48  # a result this far below its expected magnitude occurs by chance in about 2% of channels
_MAX_TINY_FRACTION = 0.08
_PAIR_WEIGHT = 0.6  # the magnitudes of a depth transform are typically 1.4 times those of its results


class PointStrides(NamedTuple):
    """Of a transformed `[point, tile, channel]` array, whose channels are contiguous."""

    point: int
    tile: int


def bind_input_transform(dtype: np.dtype, transform: Transform, dst_strides: PointStrides) -> CompiledFunction:
    """The function (dst, src, src_strides, tile_offsets, tile_count, channel_count) that maps tiles to the points."""
    point_shape = TileShape(math.prod(transform.output_shape), 1)
    return bind(_transform_input, dtype, dst_strides=dst_strides, transform=transform, point_shape=point_shape)


def _transform_input(
    dst: Pointer,
    src: Pointer,
    src_strides: tuple[int, int],
    tile_offsets: Offsets,
    tile_count: int,
    channel_count: int,
    dst_strides: PointStrides,
    transform: Transform,
    point_shape: TileShape,
) -> None:
    for tile in range(tile_count):
        for channel in range(0, channel_count, get_tile_width(src)):
            values = load(get_input_pointers(src + (tile_offsets[tile] + channel), src_strides, transform), 0)
            points = get_row_pointers(
                dst + (tile * dst_strides.tile + channel), dst_strides.point, MAX_POINTS, point_shape
            )
            store(points, 0, apply_transform(transform, values))


class _OutputPlan(NamedTuple):
    src_strides: PointStrides
    dst_strides: Pair
    result_shape: Pair
    point_count: int
    min_ratio: float  # of a result's magnitude to the summed magnitudes at the points, over all channels
    tiny_ratio: float  # the same ratio in one channel, below which the result counts as tiny
    epilogue: Epilogue
    has_plane_pairs: bool  # then both halves of the tiles share the magnitudes that follow the points
    transform: Transform
    corner_transform: Transform  # gives only the four corners of the result
    point_vectors: TileShape
    result_vectors: TileShape
    corner_vectors: TileShape


def bind_output_transform(
    dtype: np.dtype,
    result_shape: Pair,
    src_strides: PointStrides,
    dst_strides: Pair,
    tolerance: float,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    checks_channels: bool = False,
    has_plane_pairs: bool = False,
) -> CompiledFunction:
    """`_transform_output`. It accepts a result with up to `tolerance` times the typical rounding error."""
    transform, ratio = make_output_transform(result_shape), estimate_magnitude_ratio(result_shape)
    plan = _OutputPlan(
        src_strides=src_strides,
        dst_strides=dst_strides,
        result_shape=result_shape,
        point_count=math.prod(transform.input_shape),
        min_ratio=1 / (tolerance * ratio),
        tiny_ratio=1 / (_TINY_FACTOR * ratio),
        epilogue=epilogue,
        has_plane_pairs=has_plane_pairs,
        transform=transform,
        corner_transform=Transform(*((matrix[0], matrix[-1]) for matrix in transform)),
        point_vectors=TileShape(math.prod(transform.input_shape), 1),
        result_vectors=TileShape(math.prod(result_shape), 1),
        corner_vectors=TileShape(4, 1),
    )
    return bind(_transform_output, dtype, plan=plan, checks_channels=checks_channels)


def get_accumulator_bytes(dtype: np.dtype) -> int:
    """The size of the scratch buffer `accumulators` of `_transform_output`."""
    return MAX_POINTS * get_lane_count(dtype) * dtype.itemsize


def _transform_output(
    dst: Pointer,
    src: Pointer,
    bias: Pointer,
    channel_weights: Pointer,
    tile_table: Offsets,
    tile_count: int,
    channel_count: int,
    accumulators: Pointer,
    failed_tiles: Offsets,
    plan: _OutputPlan,
    checks_channels: bool,
) -> None:
    """Map tiles from the points to results. `tile_table` has each one's offset in dst, row count and column count.

    Rounding errors are proportional to the values at the points. If those far exceed a result, summed over its
    channels, or are not finite, the tile contained an outlier. `failed_tiles` gets the count of such tiles, followed
    by their indices. The first element of such a tile in src is set to its error floor: the minimum mean magnitude
    that its results needed.

    Channels are pooled, because one channel's result may be small by chance. With `checks_channels` they are first
    scaled by `channel_weights`, and a tile also fails if the pooled test could miss some of them: if their magnitudes
    differ too much, or if many have a tiny result at one corner of the tile.
    """
    (height, width), lane_count, src_strides = plan.result_shape, get_tile_width(src), plan.src_strides
    failed_tiles[0], weighted_count = 0, 0
    for channel in range(channel_count if checks_channels else 0):
        weighted_count += channel_weights[channel] > 0
    for tile in range(tile_count):
        offset, row_count, column_count = tile_table[3 * tile], tile_table[3 * tile + 1], tile_table[3 * tile + 2]
        if not row_count:
            continue
        fill(accumulators, (height * width + 1) * lane_count, 0.0)
        scale = max_scale = load(accumulators, 0)
        min_scale, corner_counts = scale + np.inf, get_row_pointers(accumulators, lane_count, 4, plan.corner_vectors)
        tiny_counts = full(corner_counts, plan.corner_vectors, 0.0)
        for channel in range(0, channel_count, lane_count):
            first_point = src + (tile * src_strides.tile + channel)
            values = load(get_row_pointers(first_point, src_strides.point, MAX_POINTS, plan.point_vectors), 0)
            channel_scale, results = sum_rows(absolute(values), MAX_POINTS), apply_transform(plan.transform, values)
            magnitudes = absolute(results)
            if plan.has_plane_pairs:
                pair = tile if 2 * tile < tile_count else tile - tile_count // 2
                pair_offset = plan.point_count * src_strides.point + pair * src_strides.tile + channel
                channel_scale = maximum(channel_scale, load(src, pair_offset) * _PAIR_WEIGHT)
            if checks_channels:
                is_tiny = absolute(apply_transform(plan.corner_transform, values)) < channel_scale * plan.tiny_ratio
                tiny_counts = select(is_tiny, tiny_counts + 1.0, tiny_counts)
                weights = load(channel_weights, channel)
                channel_scale, magnitudes = channel_scale * weights, magnitudes * weights
                max_scale = maximum(max_scale, channel_scale)
                min_scale = select(weights > 0.0, minimum(min_scale, channel_scale), min_scale)
            scale += channel_scale
            later_dst = dst + (tile_table[3 * min(tile + 2, tile_count - 1)] + channel)
            prefetch(get_output_pointers(later_dst, plan.dst_strides, plan.result_shape, plan.transform), 0)
            magnitude_sums = get_row_pointers(accumulators, lane_count, MAX_POINTS, plan.result_vectors)
            store(magnitude_sums, 0, load(magnitude_sums, 0) + magnitudes)
            if plan.epilogue.has_bias:
                results += load(bias, channel, None, channel_count - channel)
            results = activate_tile(results, plan.epilogue)
            limits = row_count, column_count
            pointers = get_output_pointers(dst + (offset + channel), plan.dst_strides, limits, plan.transform)
            store(pointers, 0, results, channel_count - channel)

        total_scale = sum_lanes(scale)
        error_floor, is_accurate = total_scale * plan.min_ratio, True
        for row in range(row_count):
            for column in range(column_count):
                is_accurate &= (
                    error_floor <= sum_lanes(load(accumulators, (row * width + column) * lane_count)) < np.inf
                )
        if checks_channels:
            mean_scale = total_scale / max(1, weighted_count)
            is_accurate &= not any_lane((max_scale > mean_scale * _MAX_SCALE) | (min_scale < mean_scale * _MIN_SCALE))
            store(corner_counts, 0, tiny_counts)
            for row in range(1 + (row_count == height)):
                for column in range(1 + (column_count == width)):
                    tiny_count = sum_lanes(load(accumulators, (2 * row + column) * lane_count))
                    is_accurate &= tiny_count <= 2 + weighted_count * _MAX_TINY_FRACTION
        if not is_accurate:
            failed_tiles[0] += 1
            failed_tiles[failed_tiles[0]], src[tile * src_strides.tile] = tile, error_floor / channel_count
