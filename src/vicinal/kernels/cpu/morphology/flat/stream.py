"""Runs a decomposition over a block, one input row at a time. Each pass keeps its latest rows in a ring buffer."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4, Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.simd import Tile, full, get_tile_width, load, maximum, prefetch, select, store
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.kernels.cpu.morphology.flat.keys import KeyEncoding, decode_keys, encode_keys
from vicinal.kernels.cpu.morphology.flat.runs import ShiftChain, Shifts, extend_runs
from vicinal.kernels.cpu.morphology.flat.schedule import Cursors, Passes
from vicinal.kernels.cpu.primitives.blocking import Blocks, locate_block


class InputGeometry(NamedTuple):
    """A plane is one sample, or one of its channels if those are planar."""

    sizes: Int4  # planes per sample, depth, height and width
    padding: Int4  # before each axis
    strides: Int4  # of the batch, depth, height and width
    plane_stride: int


class Pipeline(NamedTuple):
    """A scheduled decomposition."""

    passes: Passes
    cursors: Cursors
    chain: ShiftChain
    overrun: int  # the elements after a row's end that the longest run reads
    tap_increments: np.ndarray  # what each term adds to the argmax of its source pass
    invalid_index: int


class Vectorization(NamedTuple):
    """The compile-time constants of `stream_block`, other than its flags."""

    shifts: Shifts
    shape: TileShape
    vector_shape: TileShape


class _Arrays(NamedTuple):
    x: Pointer
    y: Pointer
    argmax: Pointer


class _Scratch(NamedTuple):
    key_rings: Pointer
    argmax_rings: Pointer  # mirrors `key_rings` with each key's tap within its pass's window
    carries: Pointer  # one vector per link of the shift chain
    offsets: Offsets  # the cursors


@inline
def fill_vectors(dst: Pointer, count: int, value: int, vector_shape: TileShape) -> None:
    """Rounds `count` up to full vectors."""
    for offset in range(0, count, get_tile_width(dst, vector_shape)):
        store(dst, offset, full(dst, vector_shape, value))


@inline
def _reduce_terms(
    key_rings: Pointer,
    argmax_rings: Pointer,
    read_offsets: Offsets,
    tap_increments: Offsets,
    terms: tuple[int, int],
    shape: TileShape,
    has_argmax: bool,
) -> tuple[Tile, Tile]:
    """The maximum over the range `terms`, and its argmax if `has_argmax`."""
    start, stop = terms
    max_keys = load(key_rings, read_offsets[start], shape)
    argmax = load(argmax_rings, read_offsets[start], shape) + tap_increments[start] if has_argmax else max_keys
    for term in range(start + 1, stop):
        keys = load(key_rings, read_offsets[term], shape)
        if has_argmax:
            argmax = select(
                keys > max_keys, load(argmax_rings, read_offsets[term], shape) + tap_increments[term], argmax
            )
        max_keys = maximum(max_keys, keys)
    return max_keys, argmax


@inline
def _reduce_runs(
    key_rings: Pointer,
    read_offsets: Offsets,
    term_count: int,
    carries: Pointer,
    chain: ShiftChain,
    shifts: Shifts,
    shape: TileShape,
    vector_shape: TileShape,
) -> Tile:
    """The maximum over the terms of the last pass, each extended to its run."""
    max_keys, term = load(key_rings, read_offsets[0], shape), 1
    for link in range(chain.link_count):
        while term < chain.term_stops[link]:
            max_keys, term = maximum(max_keys, load(key_rings, read_offsets[term], shape)), term + 1
        max_keys = extend_runs(max_keys, carries, chain.levels[link], shifts)
        carries = carries + get_tile_width(carries, vector_shape)
    while term < term_count:
        max_keys, term = maximum(max_keys, load(key_rings, read_offsets[term], shape)), term + 1
    return max_keys


@inline
def _advance_cursors(offsets: Offsets, cursors: Cursors) -> None:
    for index in range(cursors.length):
        offset = offsets[index] + cursors.row_stride
        offsets[index] = offset - (cursors.ring_sizes[index] if offset >= cursors.stops[index] else 0)


def stream_block(
    task: int,
    arrays: _Arrays,
    scratch: _Scratch,
    blocks: Blocks,
    geometry: InputGeometry,
    pipeline: Pipeline,
    encoding: KeyEncoding,
    vectorization: Vectorization,
    is_float: bool,
    is_boolean: bool,
    has_argmax: bool,
) -> None:
    x, y, argmax = arrays
    key_rings, argmax_rings, carries, offsets = scratch
    shifts, shape, vector_shape = vectorization
    (first_plane, front, top, left), (plane_count, depth, height, width) = locate_block(task, blocks)
    passes, cursors, chain, overrun, tap_increments, invalid_index = pipeline
    sizes, padding, strides, plane_stride = geometry
    last_pass, term_count = passes.length - 1, passes.term_starts[passes.length]
    tile_width, write_offsets = get_tile_width(key_rings, shape), offsets + term_count
    padded_width = width + passes.width_halos[last_pass]
    left_padding = min(padded_width, max(0, padding[3] - left))
    in_bounds_width = max(0, min(padded_width, sizes[3] + padding[3] - left) - left_padding)
    # A partial block advances by as many rows per layer as a full one, so that the terms' lags stay valid.
    row_count = (blocks.block[2] if passes.depth_halos[last_pass] else height) + passes.height_halos[last_pass]
    for index in range(cursors.length):
        offsets[index] = cursors.starts[index]
    if has_argmax:
        fill_vectors(argmax_rings, cursors.ring_sizes[term_count], 0, vector_shape)
    for plane in range(first_plane, first_plane + plane_count):
        x_plane = x + (plane // sizes[0] * strides[0] + plane % sizes[0] * plane_stride)
        for layer in range(depth + passes.depth_halos[last_pass]):
            for row in range(row_count):
                _advance_cursors(offsets, cursors)
                if row >= height + passes.height_halos[last_pass]:
                    continue
                x_layer, x_row = front + layer - padding[1], top + row - padding[2]
                count = in_bounds_width if 0 <= x_layer < sizes[1] and 0 <= x_row < sizes[2] else 0
                src = x_plane + (x_layer * strides[1] + x_row * strides[2] + left + left_padding - padding[3])
                keys = key_rings + write_offsets[0]
                # From left to right, because each of the three parts may write beyond its end.
                fill_vectors(keys, left_padding, encoding.padding, vector_shape)
                for column in range(0, count, tile_width):
                    prefetch(src, column + strides[2], shape)
                    bits = load(src, column, shape, count - column)
                    store(keys, left_padding + column, encode_keys(bits, encoding, is_float))
                right_padding = padded_width - left_padding - count
                fill_vectors(keys + (left_padding + count), right_padding, encoding.padding, vector_shape)

                for index in range(1, last_pass):
                    if layer >= passes.depth_halos[index] and row >= passes.height_halos[index]:
                        terms = passes.term_starts[index], passes.term_starts[index + 1]
                        dst_offset = write_offsets[index]
                        for column in range(0, padded_width - passes.width_halos[index], tile_width):
                            keys, taps = key_rings + column, argmax_rings + column
                            max_keys, max_taps = _reduce_terms(
                                keys, taps, offsets, tap_increments, terms, shape, has_argmax
                            )
                            store(key_rings, dst_offset + column, max_keys)
                            if has_argmax:
                                store(argmax_rings, dst_offset + column, max_taps)

                if layer >= passes.depth_halos[last_pass] and row >= passes.height_halos[last_pass]:
                    y_layer = front + layer - passes.depth_halos[last_pass]
                    y_row, start = top + row - passes.height_halos[last_pass], passes.term_starts[last_pass]
                    dst_offset = ((plane * blocks.out[1] + y_layer) * blocks.out[2] + y_row) * blocks.out[3] + left
                    for column in range((width + overrun - 1) // tile_width * tile_width, -1, -tile_width):
                        prefetch(y, dst_offset + column + blocks.out[3], shape)
                        keys, taps = key_rings + column, argmax_rings + column
                        if has_argmax:
                            max_keys, max_taps = _reduce_terms(
                                keys, taps, offsets, tap_increments, (start, term_count), shape, has_argmax
                            )
                        else:
                            max_keys = _reduce_runs(
                                keys, offsets + start, term_count - start, carries, chain, shifts, shape, vector_shape
                            )
                        if column < width:
                            values = decode_keys(max_keys, encoding, is_float, is_boolean)
                            store(y, dst_offset + column, values, width - column)
                        if has_argmax:
                            indices = select(max_keys == encoding.padding, invalid_index, max_taps)
                            store(argmax, dst_offset + column, indices, width - column)
