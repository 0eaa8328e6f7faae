"""Runs a decomposition one pass at a time over a block of entire rows.

A padded block is one flat array, so a pass is a single loop with no work per row. That suits short rows, on which the
ring buffers' bookkeeping would dominate.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.simd import Tile, get_tile_width, load, maximum, store
from vicinal.kernels.cpu.compiler.target import TARGET, TileShape
from vicinal.kernels.cpu.morphology.flat.decomposition import Decomposition
from vicinal.kernels.cpu.morphology.flat.keys import KeyEncoding, decode_keys, encode_keys, get_key_dtype
from vicinal.kernels.cpu.morphology.flat.stream import InputGeometry, fill_vectors
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import count_tasks
from vicinal.kernels.cpu.primitives.blocking import Blocks, locate_block, make_blocks
from vicinal.kernels.cpu.primitives.layout import get_even_part_size
from vicinal.ops.rounding import ceil_div, round_up

_BLOCK_BYTES = 12 << 10  # of one pass, so that a pass and its source fit in the L1 cache
_MIN_ROWS_PER_HALO_ROW = 4
_LOAD_NANOSECONDS = 0.25
_COPY_LOAD_COUNT = 6  # the cost of encoding and decoding a vector
_PASS_VECTORS = 4


class _Passes(NamedTuple):
    length: int  # without the input
    term_starts: np.ndarray
    term_offsets: np.ndarray  # in scratch, where the passes are `stride` apart
    extents: np.ndarray  # how far a pass reads beyond its position in the input
    stride: int
    row_stride: int
    layer_stride: int
    halo: Int4


class _TileShapes(NamedTuple):
    pass_shape: TileShape  # for the passes over an entire block
    row_shape: TileShape  # for the rows of x and y
    vector_shape: TileShape  # for the padding


class BlockSchedule(NamedTuple):
    blocks: Blocks
    passes: _Passes
    cost: float  # in nanoseconds
    scratch_size: int


def plan_passes(
    decomposition: Decomposition, tap_spacing: np.ndarray, output_sizes: Int4, dtype: np.dtype, thread_count: int
) -> BlockSchedule:
    width = output_sizes[3]
    lane_count, halos = TARGET.vector_bytes // dtype.itemsize, [np.zeros(3, np.int64)]
    for terms in decomposition:
        halos.append(np.max([halos[term.src_pass] + term.shift * tap_spacing for term in terms], axis=0))
    halo = 0, *halos[-1].tolist()
    row_stride = width + halo[3] if width < 2 * lane_count else round_up(width + halo[3], lane_count)
    load_count = sum(len(terms) + 1 for terms in decomposition) + _COPY_LOAD_COUNT
    cost = _LOAD_NANOSECONDS * load_count * math.prod(output_sizes[:3]) * (row_stride / lane_count + 1)
    block = _choose_block(
        output_sizes, halo, _BLOCK_BYTES // (row_stride * dtype.itemsize), count_tasks(cost, thread_count, 4)
    )
    layer_stride = (block[2] + halo[2]) * row_stride
    stride = round_up((block[1] + halo[1]) * layer_stride, lane_count) + (2 * _PASS_VECTORS + 1) * lane_count
    strides = np.array([layer_stride, row_stride, 1])
    offsets = [
        term.src_pass * stride + (term.shift * tap_spacing) @ strides for terms in decomposition for term in terms
    ]
    term_starts = np.cumsum([0, *map(len, decomposition)])
    tables = term_starts, np.array(offsets, np.int64), np.array(halos[1:]) @ strides
    passes = _Passes(len(decomposition), *tables, stride, row_stride, layer_stride, halo)
    return BlockSchedule(make_blocks(output_sizes, block), passes, cost, len(decomposition) * stride * dtype.itemsize)


def prepare_launch(
    schedule: BlockSchedule, geometry: InputGeometry, dtype: np.dtype, encoding: KeyEncoding
) -> KernelLaunch:
    """The launch (x, y)."""
    row_bytes = min(schedule.blocks.out[3], geometry.sizes[3]) * dtype.itemsize
    return KernelLaunch(
        _dilate_block,
        get_key_dtype(dtype),
        task_count=schedule.blocks.total,
        cost=schedule.cost,
        scratch_sizes=(schedule.scratch_size,),
        blocks=schedule.blocks,
        geometry=geometry,
        passes=schedule.passes,
        encoding=encoding,
        tile_shapes=_TileShapes(
            pass_shape=TileShape(1, _PASS_VECTORS, packed=True),
            row_shape=TileShape(1, 2 if row_bytes >= 2 * TARGET.vector_bytes else 1, packed=True),
            vector_shape=TileShape(1, 1, packed=True),
        ),
        is_float=dtype.kind == "f",
        is_boolean=dtype.kind == "b",
    )


def _choose_block(output_sizes: Int4, halo: Int4, max_row_count: int, task_count: int) -> Int4:
    """A task takes its planes one after another, so only the depth and the height need scratch memory."""
    plane_count, depth, height, width = output_sizes
    min_height = max(1, _MIN_ROWS_PER_HALO_ROW * halo[2])
    max_height = min(max_row_count // (1 + halo[1]) - halo[2], ceil_div(plane_count * height, task_count))
    block_height = get_even_part_size(height, max(min_height, max_height))
    block_depth = get_even_part_size(
        depth, max(1, _MIN_ROWS_PER_HALO_ROW * halo[1], max_row_count // (height + halo[2]))
    )
    tasks_per_plane = ceil_div(depth, block_depth) * ceil_div(height, block_height)
    return (
        ceil_div(plane_count, min(plane_count, ceil_div(task_count, tasks_per_plane))),
        block_depth,
        block_height,
        width,
    )


@inline
def _reduce_terms(keys: Pointer, term_offsets: Offsets, start: int, stop: int, shape: TileShape) -> Tile:
    max_keys = load(keys, term_offsets[start], shape)
    for term in range(start + 1, stop):
        max_keys = maximum(max_keys, load(keys, term_offsets[term], shape))
    return max_keys


def _dilate_block(
    task: int,
    x: Pointer,
    y: Pointer,
    keys: Pointer,
    blocks: Blocks,
    geometry: InputGeometry,
    passes: _Passes,
    encoding: KeyEncoding,
    tile_shapes: _TileShapes,
    is_float: bool,
    is_boolean: bool,
) -> None:
    """The last tile of a row overlaps the one before, because AVX2 has no masked access to bytes."""
    pass_shape, row_shape, vector_shape = tile_shapes
    (first_plane, front, top, _), (plane_count, depth, height, width) = locate_block(task, blocks)
    sizes, padding, strides, plane_stride = geometry
    tile_width, last_pass = get_tile_width(keys, row_shape), passes.length - 1
    left_padding = min(width + passes.halo[3], max(0, padding[3]))
    count = max(0, min(width + passes.halo[3], sizes[3] + padding[3]) - left_padding)
    size = (depth + passes.halo[1] - 1) * passes.layer_stride + (height + passes.halo[2]) * passes.row_stride
    for plane in range(first_plane, first_plane + plane_count):
        x_plane = x + (plane // sizes[0] * strides[0] + plane % sizes[0] * plane_stride + left_padding - padding[3])
        filled_size = 0
        for layer in range(max(0, padding[1] - front), min(depth + passes.halo[1], sizes[1] + padding[1] - front)):
            for row in range(max(0, padding[2] - top), min(height + passes.halo[2], sizes[2] + padding[2] - top)):
                src = x_plane + ((front + layer - padding[1]) * strides[1] + (top + row - padding[2]) * strides[2])
                start = layer * passes.layer_stride + row * passes.row_stride + left_padding
                fill_vectors(keys + filled_size, start - filled_size, encoding.padding, vector_shape)
                if count < tile_width:
                    store(keys, start, encode_keys(load(src, 0, row_shape, count), encoding, is_float))
                else:
                    for tile_start in range(0, count, tile_width):
                        column = min(tile_start, count - tile_width)
                        store(keys, start + column, encode_keys(load(src, column, row_shape), encoding, is_float))
                filled_size = start + count
        fill_vectors(keys + filled_size, size - filled_size, encoding.padding, vector_shape)

        for index in range(last_pass):
            start, stop = passes.term_starts[index], passes.term_starts[index + 1]
            for offset in range(0, size - passes.extents[index], get_tile_width(keys, pass_shape)):
                max_keys = _reduce_terms(keys + offset, passes.term_offsets, start, stop, pass_shape)
                store(keys, (index + 1) * passes.stride + offset, max_keys)

        start, stop = passes.term_starts[last_pass], passes.term_starts[passes.length]
        for layer in range(depth):
            for row in range(height):
                src = keys + (layer * passes.layer_stride + row * passes.row_stride)
                dst = y + ((plane * blocks.out[1] + front + layer) * blocks.out[2] + top + row) * width
                if width < tile_width:
                    row_keys = _reduce_terms(src, passes.term_offsets, start, stop, row_shape)
                    store(dst, 0, decode_keys(row_keys, encoding, is_float, is_boolean), width)
                    continue
                for tile_start in range(0, width, tile_width):
                    column = min(tile_start, width - tile_width)
                    row_keys = _reduce_terms(src + column, passes.term_offsets, start, stop, row_shape)
                    store(dst, column, decode_keys(row_keys, encoding, is_float, is_boolean))
