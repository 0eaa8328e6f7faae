"""The kernels' view of an image: always three spatial axes, in tiles of rows, columns and channels.

Coordinates are a tuple (sample, plane, row, column, channel) of blocks that broadcast to a tile.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vicinal.kernels.triton.launch import Block, Size, fit_power_of_two, get_strides, launch, split_index
from vicinal.ops.layout import Shape
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis, make_pointwise_axis

_TILE_SIZE = 1024  # elements, eight per thread
_INITIAL_TILE_WIDTH = 64  # elements along the contiguous axis, before the other axes are tiled
_MAX_UNROLLED_TAPS = 5
_INT32_OFFSET_LIMIT = 2**31 - _TILE_SIZE  # below this, 32-bit offsets save instructions


class ImageView(NamedTuple):
    """A tensor and its strides."""

    data: Block
    batch_stride: int
    plane_stride: int
    row_stride: int
    column_stride: int
    channel_stride: int


class RowBlock(NamedTuple):
    """The rows that one thread computes together. The blocks of `spacing` consecutive rows are interleaved."""

    size: int
    spacing: int


SINGLE_ROW = RowBlock(1, 1)


class Tiling(NamedTuple):
    """Kernels are specialized for the shapes of the window and the tile, but not for the image size."""

    planes: Axis
    rows: Axis
    columns: Axis
    shape: Shape  # of one sample of the tiled tensor
    tile_blocks: tl.constexpr  # of rows
    tile_columns: tl.constexpr
    tile_channels: tl.constexpr
    block_size: tl.constexpr
    row_spacing: tl.constexpr
    is_planar: tl.constexpr
    index_dtype: tl.constexpr  # of coordinates and offsets
    unroll_factor: tl.constexpr  # the number of taps of a row whose loads are in flight together


def is_planar(tensor: Tensor) -> bool:
    """Whether the column stride is smaller than the channel stride."""
    return tensor.shape[-1] == 1 or tensor.stride(-2) < tensor.stride(-1)


def launch_tiled(
    kernel: triton.KernelInterface,
    axes: Axes,
    tiled: Tensor,
    *arguments: object,
    row_block: RowBlock = SINGLE_ROW,
    **constants: object,
) -> None:
    """Run `kernel(*arguments, tiling)` on each tile of `tiled`. Each image is passed as an `ImageView`."""
    images: list[Tensor] = []

    def view_images(argument: object) -> object:
        if type(argument) is tuple:
            return tuple(map(view_images, argument))
        if not isinstance(argument, Tensor) or argument.ndim == 1:
            return argument
        images.append(argument)
        batch_stride, *strides = get_strides(argument)
        return ImageView(argument, batch_stride, *(0,) * (4 - len(strides)), *strides)

    views = tuple(map(view_images, arguments))
    # The pointer to a window's first tap may lie in the padding, and must not wrap around either.
    margin = abs(axes[-1].before) + axes[-1].extent + axes[-1].after
    max_offset = max(image.untyped_storage().nbytes() // image.itemsize + margin * image.stride(-2) for image in images)
    is_large = max_offset >= _INT32_OFFSET_LIMIT
    program_count, tiling = _plan_tiling(axes, tiled.shape, is_planar(tiled), is_large, row_block)
    launch(kernel, program_count, *views, tiling, **constants)


@functools.lru_cache(maxsize=1024)
def _plan_tiling(
    axes: Axes, shape: Shape, is_planar: bool, has_large_offsets: bool, row_block: RowBlock
) -> tuple[int, Tiling]:
    """The number of programs, and the tiling."""
    plane_count, row_count, column_count, channel_count = (1,) * (5 - len(shape)) + tuple(shape[1:])
    block_span, tile_size = row_block.size * row_block.spacing, _TILE_SIZE // row_block.size
    block_count = ceil_div(row_count, block_span) * row_block.spacing
    sizes, tile = (block_count, column_count, channel_count), [1, 1, 1]
    # Pairs of a tile axis and its maximum size. The contiguous axis comes first but is capped, because the windows of
    # a squarer tile have more cache hits.
    if is_planar:
        limits = [(1, _INITIAL_TILE_WIDTH), (0, tile_size), (1, tile_size), (2, tile_size)]
    else:
        limits = [(2, _INITIAL_TILE_WIDTH), (1, 8), (0, 8 // row_block.size), (1, tile_size)]
    for index, max_size in [*limits, (0, tile_size), (2, tile_size)]:
        tile[index] = fit_power_of_two(sizes[index], min(max_size, tile_size * tile[index] // math.prod(tile)))
    planes, rows, columns = (
        Axis(Size(size), tl.constexpr(taps), tl.constexpr(stride), tl.constexpr(dilation), Size(before), Size(out))
        for size, taps, stride, dilation, before, out in (make_pointwise_axis(1),) * (3 - len(axes)) + axes
    )
    if len(axes) < 3:  # plain integers, so that the arithmetic of this axis is compiled away
        planes = planes._replace(size=1, before=tl.constexpr(0), out=1)
    overhang = _TILE_SIZE + 2 * block_span
    max_coordinate = max(
        axis.size + abs(axis.before) + (axis.out + overhang) * axis.stride + axis.extent for axis in axes
    )
    index_dtype = tl.int64 if has_large_offsets or max(max_coordinate, *shape) >= _INT32_OFFSET_LIMIT else tl.int32
    unroll_factor = axes[-1].taps if axes[-1].taps <= _MAX_UNROLLED_TAPS else 4
    tiled_shape = Size(plane_count) if len(axes) == 3 else 1, Size(row_count), Size(column_count), channel_count
    constants = map(tl.constexpr, (*tile, *row_block, is_planar, index_dtype, unroll_factor))
    tiling = Tiling(planes, rows, columns, tiled_shape, *constants)
    return shape[0] * plane_count * math.prod(map(ceil_div, sizes, tile)), tiling


@triton.jit
def locate_tile(tiling: Tiling) -> Block:
    """The coordinates of this program's tile, and the mask of those in bounds. Each row is the first of its block."""
    plane_count, row_count, column_count, channel_count = tiling.shape
    block_span: tl.constexpr = tiling.block_size * tiling.row_spacing
    block_count = ((row_count - 1) // block_span + 1) * tiling.row_spacing
    program, channel = split_index(tl.program_id(0), channel_count, tiling.tile_channels, tiling.index_dtype)
    program, column = split_index(program, column_count, tiling.tile_columns, tiling.index_dtype)
    program, block = split_index(program, block_count, tiling.tile_blocks, tiling.index_dtype)
    row = block // tiling.row_spacing * block_span + block % tiling.row_spacing
    sample, plane = split_index(program, plane_count, 1, tiling.index_dtype)
    if tiling.is_planar:
        # Taps are unaligned, so giving a thread several columns for a vector store would uncoalesce every load.
        channel, row, column = channel[:, None, None], row[None, :, None], tl.multiple_of(column, 1)[None, None, :]
    else:
        row, column, channel = row[:, None, None], column[None, :, None], channel[None, None, :]
    coordinates = sample.to(tiling.index_dtype), plane[:, None, None], row, column, channel
    return coordinates, (row < row_count) & (column < column_count) & (channel < channel_count)


@triton.jit
def get_pixel_pointer(x: ImageView, coordinates: Block) -> Block:
    sample, plane, row, column, channel = coordinates
    offset = sample * x.batch_stride + plane * x.plane_stride + channel * x.channel_stride
    return x.data + (offset + column * x.column_stride + row * x.row_stride)


@triton.jit
def get_input_coordinates(tap: Block, output_coordinates: Block, tiling: Tiling) -> Block:
    """The coordinates that the outputs read with `tap`, which is a row-major index into the window."""
    sample, plane, row, column, channel = output_coordinates
    planes, rows, columns, tap = tiling.planes, tiling.rows, tiling.columns, tl.cast(tap, tiling.index_dtype)
    plane = plane * planes.stride - planes.before + tap // columns.taps // rows.taps * planes.dilation
    row = row * rows.stride - rows.before + tap // columns.taps % rows.taps * rows.dilation
    column = column * columns.stride - columns.before + tap % columns.taps * columns.dilation
    return sample, plane, row, column, channel


@triton.jit
def clamp_row(plane: Block, plane_count: Block, row: Block, row_count: Block) -> Block:
    """The clamped plane and row, and whether both were in bounds. Loads from a clamped row need no row mask."""
    clamped_plane = tl.maximum(tl.minimum(plane, plane_count - 1), 0)
    clamped_row = tl.maximum(tl.minimum(row, row_count - 1), 0)
    return clamped_plane, clamped_row, (clamped_plane == plane) & (clamped_row == row)
