"""The compiled loops over a range of pixels with interleaved channels. A window is clipped to its in-bounds taps.

Each loop takes `Arrays` and a `PixelRange`. An input gradient is the same loop transposed: each input pixel reads the
outputs whose windows contain it.
"""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.simd import (
    Tile,
    any_lane,
    full,
    full_indices,
    get_row_pointers,
    get_tile_height,
    get_tile_width,
    load,
    load_equal_mask,
    mask_first_lanes,
    select,
    store,
)
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.kernels.cpu.primitives.epilogue import Epilogue, activate_tile
from vicinal.kernels.cpu.primitives.window_ranges import Range, get_input_range, get_src_range
from vicinal.ops.window import Axes, Axis

BLOCK_TERMS = 128
"""A long sum is split into blocks of this many terms, because its rounding error grows with its length."""


class Arrays(NamedTuple):
    """A filter gradient passes x as `src`, dy as `dst` and its partial sums as `weights`."""

    src: Pointer
    dst: Pointer
    weights: Pointer
    bias: Pointer
    argmax: Pointer


class PixelRange(NamedTuple):
    """The pixels of dst from `start` to `stop`, with the first `channel_count` channels of each."""

    start: int
    stop: int
    channel_count: int


class Geometry(NamedTuple):
    axes: Axes  # depth, height and width
    dst_sizes: Int4
    src_strides: Int4
    dst_pixel_stride: int
    tap_stride: int  # in the weights
    interior_columns: Range  # those of dst that no border affects


class TileShapes(NamedTuple):
    shape: TileShape  # one pixel per row
    pixel_shape: TileShape  # a single pixel


class _Flags(NamedTuple):
    """The compile-time constants of `reduce_windows`. Without either of the first two, it computes a maximum."""

    is_mean: bool
    is_weighted: bool
    is_backward: bool
    has_argmax: bool
    is_masked: bool  # whether a pixel may have fewer channels than a tile's row
    is_blocked: bool  # whether the sum has three levels: terms, blocks of terms, and blocks of blocks


class _Window(NamedTuple):
    """A pixel of dst, and the ranges of src that it reads along the depth, the height and the width."""

    coordinates: Int4
    src_ranges: tuple[Range, Range, Range]


@inline
def _get_tap(axis: Axis, dst_index: int, src_index: int, is_backward: bool) -> int:
    output, input = (src_index, dst_index) if is_backward else (dst_index, src_index)
    return input + axis.before - output * axis.stride


@inline
def _get_divisor(axis: Axis, output: int) -> int:
    """The number of in-bounds taps, or 1 if there is none."""
    start, stop = get_input_range(axis, output)
    return max(1, stop - start)


@inline
def _locate_pixel(pixel: int, stop: int, dst_sizes: Int4) -> tuple[Int4, int]:
    """The coordinates of `pixel`, and the column at which either its row or the range up to `stop` ends."""
    row, x = divmod(pixel, dst_sizes[3])
    layer, y = divmod(row, dst_sizes[2])
    n, z = divmod(layer, dst_sizes[1])
    return (n, z, y, x), min(dst_sizes[3], x + stop - pixel)


@inline
def _reduce_window(
    operands: tuple[Pointer, Pointer, Pointer],
    window: _Window,
    count: int,
    geometry: Geometry,
    shape: TileShape,
    flags: _Flags,
    is_nan_safe: bool,
) -> tuple[Tile, Tile, Tile]:
    """The sum, the maximum and the argmax over `window`, for `count` channels."""
    (src, weights, saved_argmax), ((n, z, y, x), src_ranges) = operands, window
    (depth, height, width), strides, is_backward = geometry.axes, geometry.src_strides, flags.is_backward
    invalid_index, tap_increment = depth.taps * height.taps * width.taps, -width.stride if is_backward else 1
    total, max_value = full(src, shape, 0.0), full(src, shape, -np.inf)
    argmax, middle_sum, outer_sum, term_count = full_indices(max_value, invalid_index), total, total, 0
    for src_z in range(*src_ranges[0]):
        for src_y in range(*src_ranges[1]):
            tap = _get_tap(depth, z, src_z, is_backward) * height.taps + _get_tap(height, y, src_y, is_backward)
            tap = tap * width.taps + _get_tap(width, x, src_ranges[2][0], is_backward)
            offset = n * strides[0] + src_z * strides[1] + src_y * strides[2] + src_ranges[2][0] * strides[3]
            for src_x in range(*src_ranges[2]):
                value = load(src, offset, shape, count)
                if flags.is_weighted:
                    value *= load(weights, tap * geometry.tap_stride, shape, count)
                elif is_backward and flags.is_mean:
                    value *= 1 / (_get_divisor(depth, src_z) * _get_divisor(height, src_y) * _get_divisor(width, src_x))
                elif is_backward:
                    value = select(load_equal_mask(value, saved_argmax, offset, tap, count), value, 0.0)
                is_new_max = value > max_value
                if is_nan_safe:
                    is_new_max |= ((value != value) & (max_value == max_value)) | (argmax == invalid_index)
                total += value
                max_value, argmax = select(is_new_max, value, max_value), select(is_new_max, tap, argmax)
                offset, tap, term_count = offset + strides[3], tap + tap_increment, term_count + 1
                if flags.is_blocked and term_count % BLOCK_TERMS == 0:
                    total, middle_sum = full(src, shape, 0.0), middle_sum + total
                    if term_count % BLOCK_TERMS**2 == 0:
                        middle_sum, outer_sum = total, outer_sum + middle_sum
    return total + middle_sum + outer_sum if flags.is_blocked else total, max_value, argmax


@inline
def _get_tile_channels(start: int, channel_count: int, tile_width: int, is_masked: bool) -> tuple[int, int]:
    """A tile's first channel and its channel count. Masks cost registers, so the last tile overlaps if it can."""
    return (start, channel_count - start) if is_masked else (min(start, channel_count - tile_width), tile_width)


@inline
def _compute_pixels(
    arrays: Arrays,
    window: _Window,
    extent: tuple[int, int, int],
    geometry: Geometry,
    epilogue: Epilogue,
    shape: TileShape,
    flags: _Flags,
) -> None:
    """Compute pixels of one image row that use the same taps, each in a row of a tile."""
    (src, dst, weights, bias, argmax), (pixel, pixel_count, channel_count) = arrays, extent
    (depth, height, width), (_, z, y, x) = geometry.axes, window.coordinates
    src_stride = geometry.src_strides[3] * (1 if flags.is_backward else width.stride)
    dst_stride = geometry.dst_pixel_stride * (width.stride if flags.is_backward else 1)
    for start in range(0, channel_count, get_tile_width(src, shape)):
        channel, count = _get_tile_channels(start, channel_count, get_tile_width(src, shape), flags.is_masked)
        src_rows = get_row_pointers(src + channel, src_stride, pixel_count, shape)
        argmax_rows = get_row_pointers(argmax + channel, src_stride, pixel_count, shape)
        operands, offset = (src_rows, weights + channel, argmax_rows), pixel * geometry.dst_pixel_stride + channel
        result, max_value, max_tap = _reduce_window(operands, window, count, geometry, shape, flags, False)
        if flags.is_weighted:
            result = result + load(bias, channel, shape, count) if epilogue.has_bias else result
            result = activate_tile(result, epilogue)
        elif flags.is_mean and not flags.is_backward:
            result *= 1 / (_get_divisor(depth, z) * _get_divisor(height, y) * _get_divisor(width, x))
        elif not flags.is_backward:
            # The fast path's comparison skips NaN and -inf, but either makes the sum non-finite.
            if any_lane(result - result != 0.0):
                _, max_value, max_tap = _reduce_window(operands, window, count, geometry, shape, flags, True)
            result = max_value
            if flags.has_argmax:
                store(get_row_pointers(argmax, dst_stride, pixel_count, shape), offset, max_tap, count)
        store(get_row_pointers(dst, dst_stride, pixel_count, shape), offset, result, count)


def reduce_windows(
    arrays: Arrays,
    pixels: PixelRange,
    geometry: Geometry,
    epilogue: Epilogue,
    tile_shapes: TileShapes,
    is_mean: bool,
    is_weighted: bool,
    is_backward: bool,
    has_argmax: bool,
    is_masked: bool,
    is_blocked: bool,
) -> None:
    """Compute `pixels` of dst. In a gradient, the pixels that use the same taps are one stride apart.

    Each flag is a parameter of its own because only that makes it a compile-time constant.
    """
    (pixel, stop, channel_count), (shape, pixel_shape) = pixels, tile_shapes
    flags = _Flags(is_mean, is_weighted, is_backward, has_argmax, is_masked, is_blocked)
    depth, height, width = geometry.axes
    period, (interior_start, interior_stop) = width.stride if is_backward else 1, geometry.interior_columns
    overlap, last_phase = divmod(width.taps - 1, width.stride)
    while pixel < stop:
        (n, z, y, x), x_stop = _locate_pixel(pixel, stop, geometry.dst_sizes)
        z_range, y_range = get_src_range(depth, z, is_backward), get_src_range(height, y, is_backward)
        tile_stop, (last_output, phase) = min(x_stop, interior_stop), divmod(x + width.before, width.stride)
        while x < x_stop:
            pixel_count = get_tile_height(shape)
            while pixel_count and x + pixel_count * period > tile_stop:
                pixel_count -= 1
            pixel_count = pixel_count if x >= interior_start and 2 * pixel_count > get_tile_height(shape) else 1
            for _ in range(period if pixel_count > 1 else 1):
                x_range = get_input_range(width, x)
                if is_backward:  # `get_output_range`, without its divisions
                    x_range = max(0, last_output - overlap + (phase > last_phase)), min(width.out, last_output + 1)
                    last_output, phase = (last_output + 1, 0) if phase + 1 == width.stride else (last_output, phase + 1)
                window = _Window((n, z, y, x), (z_range, y_range, x_range))
                if pixel_count > 1:
                    extent = pixel, pixel_count, channel_count
                    _compute_pixels(arrays, window, extent, geometry, epilogue, shape, flags)
                else:
                    _compute_pixels(arrays, window, (pixel, 1, channel_count), geometry, epilogue, pixel_shape, flags)
                x, pixel = x + 1, pixel + 1
            x, pixel = x + (pixel_count - 1) * period, pixel + (pixel_count - 1) * period
            last_output += pixel_count - 1


def accumulate_filter_gradient(
    arrays: Arrays, pixels: PixelRange, geometry: Geometry, output_ranges: Offsets, shape: TileShape, is_masked: bool
) -> None:
    """Add the terms of the outputs in `pixels` to the partial sums. A tile's rows are vertically adjacent taps.

    For each column of taps, `output_ranges` has the start and the stop of the outputs for which it is in bounds.
    """
    (x, dy, sums, _, _), (pixel, stop, channel_count) = arrays, pixels
    (depth, height, width), strides, tap_stride = geometry.axes, geometry.src_strides, geometry.tap_stride
    dy_stride, tile_width = geometry.dst_pixel_stride, get_tile_width(x, shape)
    while pixel < stop:
        (n, z, y, left), right = _locate_pixel(pixel, min(stop, pixel + 4 * BLOCK_TERMS), geometry.dst_sizes)
        top, bottom = get_input_range(height, y)
        for src_z in range(*get_input_range(depth, z)):
            for src_y in range(top, bottom, get_tile_height(shape)):
                tap = (_get_tap(depth, z, src_z, False) * height.taps + _get_tap(height, y, src_y, False)) * width.taps
                x_row = x + (n * strides[0] + src_z * strides[1] + src_y * strides[2])
                x_rows = get_row_pointers(x_row, strides[2], bottom - src_y, shape)
                sum_rows = get_row_pointers(sums + tap * tap_stride, width.taps * tap_stride, bottom - src_y, shape)
                for start in range(0, channel_count, tile_width):
                    channel, count = _get_tile_channels(start, channel_count, tile_width, is_masked)
                    dy_row = dy + ((pixel - left) * dy_stride + channel)
                    for column in range(width.taps):
                        total, sum_offset = full(x_rows, shape, 0.0), column * tap_stride + channel
                        output_start = max(left, output_ranges[2 * column])
                        for output in range(output_start, min(right, output_ranges[2 * column + 1])):
                            offset = (output * width.stride - width.before + column) * strides[3] + channel
                            total += load(x_rows, offset, shape, count) * load(dy_row, output * dy_stride, shape, count)
                        total = select(mask_first_lanes(total, start - channel), 0.0, total)  # overlapped channels
                        store(sum_rows, sum_offset, total + load(sum_rows, sum_offset, shape, count), count)
        pixel += right - left
