"""One pass over every tap of a window, with or without heights.

A thread keeps a block of output rows in registers. For each column of the window it loads a run of input rows once,
and each of them serves every output of the block whose window contains it.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.launch import Block, fit_power_of_two, store, upcast, update_argmax
from vicinal.kernels.triton.morphology.keys import (
    Encoding,
    IntegerKeys,
    compose_argmax,
    convert_key,
    make_empty_window,
    merge_argmax,
)
from vicinal.kernels.triton.morphology.layout import (
    SINGLE_ROW,
    ImageView,
    RowBlock,
    Tiling,
    clamp_row,
    get_input_coordinates,
    get_pixel_pointer,
    is_planar,
    launch_tiled,
    locate_tile,
)
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis, get_output_shape

PASS_COST = 12  # the memory traffic of one more pass, in taps
# These bound the registers and the size of the code, whatever the window.
_MAX_BLOCK_SIZE = 8  # output rows
_MAX_GROUP_SIZE = 8  # window rows, at a step of 1
_MAX_ROW_STEP = 2  # between the windows of two rows of a block, in taps
_MAX_UNROLLED_TAPS = tl.constexpr(9)


class Pass(NamedTuple):
    axes: Axes
    tap_stride: int  # the distance between two of its taps, in the row-major index of the full window


class Maxima(NamedTuple):
    """The input or the output of a pass."""

    values: Tensor
    argmax: Tensor | None


def allocate_maxima(like: Maxima, axes: Axes) -> Maxima:
    """The output of a pass over `axes`, with the dtypes and the memory order of `like`."""

    def allocate(tensor: Tensor) -> Tensor:
        batch_size, *_, channel_count = tensor.shape
        if is_planar(tensor):
            return tensor.new_empty(batch_size, channel_count, *get_output_shape(axes)).movedim(1, -1)
        return tensor.new_empty(batch_size, *get_output_shape(axes), channel_count)

    return Maxima(allocate(like.values), None if like.argmax is None else allocate(like.argmax))


def run_pass(current: Pass, src: Maxima, dst: Maxima, encoding: Encoding, heights: Tensor | None = None) -> None:
    row_block, group_size = _plan_blocking(current.axes[-2]) if len(current.axes) > 1 else (SINGLE_ROW, 1)
    arguments, constants = (*src, *dst, heights, encoding), {"TAP_STRIDE": current.tap_stride, "GROUP_SIZE": group_size}
    launch_tiled(_dilate, current.axes, dst.values, *arguments, row_block=row_block, **constants)


def _plan_blocking(rows: Axis) -> tuple[RowBlock, int]:
    """The block of output rows, and the number of window rows that are loaded together."""
    # Outputs share input rows only if their windows start a multiple of the dilation apart.
    divisor = math.gcd(rows.stride, rows.dilation)
    spacing, step = rows.dilation // divisor, rows.stride // divisor
    if step >= rows.taps or step > _MAX_ROW_STEP or rows.out <= spacing:
        return SINGLE_ROW, 1
    group_count = ceil_div(rows.taps, _MAX_GROUP_SIZE // step)
    block_size = fit_power_of_two(ceil_div(rows.out, spacing), _MAX_BLOCK_SIZE)
    return RowBlock(block_size, spacing), ceil_div(rows.taps, group_count)


@triton.jit
def _dilate(
    x: ImageView,
    x_argmax: ImageView,
    y: ImageView,
    y_argmax: ImageView,
    heights: ImageView,
    encoding: Encoding,
    tiling: Tiling,
    TAP_STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """Loops over groups of GROUP_SIZE window rows, and their columns. `x_argmax` is that of the previous pass."""
    coordinates, mask = locate_tile(tiling)
    planes, rows, columns = tiling.planes, tiling.rows, tiling.columns
    step: tl.constexpr = tiling.row_spacing * tiling.rows.stride // tiling.rows.dilation
    input_count: tl.constexpr = (tiling.block_size - 1) * step + GROUP_SIZE
    group_count: tl.constexpr = (tiling.rows.taps - 1) // GROUP_SIZE + 1
    unroll_factor: tl.constexpr = tiling.unroll_factor if tiling.unroll_factor * GROUP_SIZE <= _MAX_UNROLLED_TAPS else 1
    identity, no_argmax = make_empty_window(mask.shape, x, encoding)
    channel_mask = coordinates[4] < tiling.shape[3]
    maxima: Block = ()
    argmaxes: Block = ()
    for _ in tl.static_range(tiling.block_size):
        maxima += (identity,)
        argmaxes += (no_argmax,)

    for iteration in range(planes.taps * group_count):
        group = tl.cast(iteration, tl.int32)
        plane_tap, row_tap = group // group_count, group % group_count * GROUP_SIZE
        first_tap = (plane_tap * rows.taps + row_tap) * columns.taps
        sample, plane, first_row, start, channel = get_input_coordinates(first_tap, coordinates, tiling)
        x_rows: Block = ()
        row_masks: Block = ()
        for index in tl.static_range(input_count):
            row = first_row + index * tiling.rows.dilation
            clamped_plane, row, row_mask = clamp_row(plane, planes.size, row, rows.size)
            x_rows += (get_pixel_pointer(x, (sample, clamped_plane, row, start, channel)),)
            row_masks += (row_mask,)

        for column_iteration in tl.range(columns.taps, loop_unroll_factor=unroll_factor):
            column_tap = tl.cast(column_iteration, tl.int32)
            shift = column_tap.to(tiling.index_dtype) * columns.dilation
            is_valid = (start + shift >= 0) & (start + shift < columns.size) & channel_mask
            keys: Block = ()
            for index in tl.static_range(input_count):
                value = tl.load(x_rows[index] + shift * x.column_stride, is_valid)
                keys += (convert_key(value.to(identity.dtype), encoding),)
            group_heights, tap_masks = _load_heights(
                heights, (plane_tap, row_tap, column_tap), channel, channel_mask, encoding, tiling, GROUP_SIZE
            )
            new_maxima: Block = ()
            new_argmaxes: Block = ()
            for output in tl.static_range(tiling.block_size):
                column_max, column_argmax = identity, no_argmax
                for index in tl.static_range(GROUP_SIZE - 1, -1, -1):
                    key = keys[output * step + index]
                    if heights is not None:
                        if encoding.integer is not None:
                            key = _clamp_key(key, group_heights[index], encoding.integer)
                        key += group_heights[index]
                    tap = first_tap + column_tap + index * columns.taps
                    is_active = row_masks[output * step + index] & tap_masks[index]
                    column_max, column_argmax = update_argmax(
                        column_max, column_argmax, key, tap, is_active, y_argmax is not None
                    )
                new_max, new_argmax = merge_argmax(
                    maxima[output], argmaxes[output], column_max, column_argmax, is_valid, y_argmax is not None
                )
                new_maxima += (new_max,)
                new_argmaxes += (new_argmax,)
            maxima, argmaxes = new_maxima, new_argmaxes

    for output in tl.static_range(tiling.block_size):
        output_row = coordinates[2] + output * tiling.row_spacing
        dst = coordinates[0], coordinates[1], output_row, coordinates[3], coordinates[4]
        dst_mask = mask & (output_row < rows.out)
        store(get_pixel_pointer(y, dst), convert_key(maxima[output], encoding), dst_mask)
        if y_argmax is not None:
            argmax = argmaxes[output]
            if x_argmax is not None:
                src = get_input_coordinates(argmax, dst, tiling)
                argmax = compose_argmax(argmax, TAP_STRIDE, x_argmax, src, dst_mask, encoding)
            store(get_pixel_pointer(y_argmax, dst), argmax, dst_mask)


@triton.jit
def _load_heights(
    heights: ImageView,
    first_tap: Block,
    channel: Block,
    channel_mask: Block,
    encoding: Encoding,
    tiling: Tiling,
    GROUP_SIZE: tl.constexpr,
) -> Block:
    """The heights of one column of a group, and the masks of its active taps. The last group may exceed the window."""
    plane_tap, row_tap, column_tap = first_tap
    group_heights: Block = ()
    tap_masks: Block = ()
    for index in tl.static_range(GROUP_SIZE):
        # Not a scalar, whose comparison the interpreter cannot broadcast.
        is_active = tl.full((1, 1, 1), row_tap + index, tl.int32) < tiling.rows.taps
        if heights is not None:
            plane, row, column = plane_tap.to(tiling.index_dtype), row_tap.to(tiling.index_dtype) + index, column_tap
            if encoding.is_erosion:
                plane, row = tiling.planes.taps - 1 - plane, tiling.rows.taps - 1 - row
                column = tiling.columns.taps - 1 - column
            src = get_pixel_pointer(heights, (0, plane, row, column.to(tiling.index_dtype), channel))
            height = upcast(tl.load(src, channel_mask & is_active, float("-inf")))
            is_active = height != float("-inf")
            if encoding.integer is not None:
                height = tl.maximum(height.to(tl.float64), -encoding.integer.max_height)
                height = tl.minimum(height, encoding.integer.max_height).to(encoding.integer.dtype)
            group_heights += (height,)
        tap_masks += (is_active,)
    return group_heights, tap_masks


@triton.jit
def _clamp_key(key: Block, height: Block, integer: IntegerKeys) -> Block:
    """So that adding `height` saturates instead of overflowing."""
    key = tl.maximum(key, tl.maximum(-height, 0) + integer.min_key)
    return tl.minimum(key, tl.minimum(-height, 0) + integer.max_key)
