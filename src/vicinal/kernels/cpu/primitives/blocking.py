"""Splits an output into blocks whose input fits the cache."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4, Offsets, bind, inline
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import Axes, Axis

_MAX_OVERSIZE_FACTOR = 64  # relative to the caller's limit


class InputRuns(NamedTuple):
    """What a block reads on one axis: `run_count` runs, each of `length` input positions that are `stride` apart."""

    run_count: int
    length: int
    stride: int

    @property
    def size(self) -> int:
        return self.run_count * self.length


def choose_input_runs(axis: Axis, block_size: int, allows_contiguous_run: bool = False) -> InputRuns:
    """The smallest of: one contiguous run, one run per phase of the stride, or one run per tap."""
    phase_count = min(axis.taps, axis.stride // math.gcd(axis.stride, axis.dilation))
    options = [
        InputRuns(phase_count, block_size + (axis.extent - 1) // axis.stride, axis.stride),
        InputRuns(axis.taps, block_size, axis.stride),
    ]
    if allows_contiguous_run or block_size == 1:
        options.insert(0, InputRuns(1, (block_size - 1) * axis.stride + axis.extent, 1))
    return min(options, key=lambda option: option.size)


class Blocks(NamedTuple):
    out: Int4  # the shape of the output
    block: Int4  # the shape of a full block
    counts: Int4  # the number of blocks on each axis
    total: int


def make_blocks(output_shape: Int4, block_shape: Int4) -> Blocks:
    counts = tuple(ceil_div(size, block_size) for size, block_size in zip(output_shape, block_shape))
    return Blocks(output_shape, block_shape, counts, math.prod(counts))


def choose_blocks(axes: Axes, is_too_large: Callable[[int, int], bool], multiples: Int4, row_cost: float) -> Blocks:
    """Halve the block, on the axis where that costs the least, while `is_too_large(pixel_count, packed_pixel_count)`.

    Its sizes stay multiples of `multiples`. Starting a row costs as much as packing `row_cost` pixels.
    """

    def get_packed_shape(block: Sequence[int]) -> list[int]:
        return [choose_input_runs(axis, size).size for axis, size in zip(axes, block)]

    def estimate_packing_cost(block: Sequence[int]) -> float:
        *outer_sizes, row_size = get_packed_shape(block)
        block_count = math.prod(ceil_div(axis.out, size) for axis, size in zip(axes, block))
        return block_count * math.prod(outer_sizes) * (row_size + row_cost)

    def split_block(part_count: int, max_fraction: float) -> list[Int4]:
        """For each axis, the block divided by `part_count`, if that leaves at most `max_fraction` of it to pack."""
        options = [
            (*block[:index], round_up(ceil_div(size, part_count), multiples[index]), *block[index + 1 :])
            for index, size in enumerate(block)
        ]
        return [option for option in options if math.prod(get_packed_shape(option)) <= max_fraction * packed_size]

    block = output_shape = tuple(axis.out for axis in axes)
    while is_too_large(math.prod(block), packed_size := math.prod(get_packed_shape(block))):
        candidates = split_block(2, 0.8)
        if not candidates and is_too_large(0, packed_size // _MAX_OVERSIZE_FACTOR):
            candidates = split_block(64, 0.5)  # the input of distant taps shrinks only once their runs are disjoint
        if not candidates:
            break
        block = min(candidates, key=estimate_packing_cost)
    return make_blocks(output_shape, block)


@inline
def locate_block(index: int, blocks: Blocks) -> tuple[Int4, Int4]:
    """The coordinates of a block's first output, and the block's size on each axis."""
    index, x = divmod(index, blocks.counts[3])
    index, y = divmod(index, blocks.counts[2])
    n, z = divmod(index, blocks.counts[1])
    out, block = blocks.out, blocks.block
    n, z, y, x = n * block[0], z * block[1], y * block[2], x * block[3]
    extent = (
        min(block[0], out[0] - n),
        min(block[1], out[1] - z),
        min(block[2], out[2] - y),
        min(block[3], out[3] - x),
    )
    return (n, z, y, x), extent


def _fill_offset_table(table: Offsets, extent: Int4, strides: Int4) -> None:
    if extent[3] == 1:  # keeps the inner loop long
        extent, strides = (1, extent[0], extent[1], extent[2]), (0, strides[0], strides[1], strides[2])
    image_count, plane_count, row_count, column_count = extent
    index = 0
    for n in range(image_count):
        for z in range(plane_count):
            for y in range(row_count):
                for x in range(column_count):
                    table[index] = n * strides[0] + z * strides[1] + y * strides[2] + x * strides[3]
                    index += 1


def bind_offset_table(strides: Int4) -> CompiledFunction:
    """The function (table, extent) that writes the offsets of a block's pixels in row-major order."""
    return bind(_fill_offset_table, strides=tuple(strides))
