"""Extends terms to runs of taps in registers, where a shuffle costs half as much as a load across two cache lines.

As in Horner's rule, the longest runs enter the maximum first, and each shift extends all the terms so far. Tiles are
processed from right to left, and each shift carries one vector from a tile to the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.simd import StaticType, TileType
from vicinal.kernels.cpu.compiler.simd.ordering import emit_maximum
from vicinal.kernels.cpu.compiler.simd.tiles import I32, I64


class Shifts(NamedTuple):
    """The shifts that are compiled in: `stride << level` elements, for each level below `level_count`."""

    stride: int
    level_count: int

    def compiled_in(self) -> None: ...


NO_SHIFTS = Shifts(0, 0)


class ShiftChain(NamedTuple):
    """Each link loads the terms up to its stop, and then shifts by its level. Later terms are single taps."""

    link_count: int
    term_stops: np.ndarray
    levels: np.ndarray


def plan_shift_chain(run_lengths: Sequence[int], level_count: int) -> ShiftChain:
    """For descending `run_lengths`. No shift exceeds the run that the later ones cover, so no tap is skipped."""
    links, length = [], 1
    for term in reversed(range(len(run_lengths))):
        while length < run_lengths[term]:
            level = min(level_count, min(length, run_lengths[term] - length).bit_length()) - 1
            links.append((term + 1, level))
            length += 2**level
    return ShiftChain(len(links), *np.array(links[::-1], np.int64).reshape(-1, 2).T)


@intrinsic
def extend_runs(
    typing_context: TypingContext, tile: TileType, carry: types.CPointer, level: types.Integer, shifts: StaticType
) -> Intrinsic:
    """The maximum of each element and the one that is the shift of `level` to its right."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        vectors = cgutils.unpack_tuple(builder, values[0])
        carry_pointer = builder.bitcast(values[1], vectors[0].type.as_pointer())
        next_vectors = [*vectors[1:], builder.load(carry_pointer)]
        builder.store(vectors[0], carry_pointer)
        result, exit_block = cgutils.alloca_once_value(builder, values[0]), builder.append_basic_block()
        switch = builder.switch(values[2], exit_block)
        for case in range(shifts.value.level_count):
            switch.add_case(I64(case), block := builder.append_basic_block())
            builder.position_at_end(block)
            shift = shifts.value.stride << case
            indices = ir.VectorType(I32, tile.lanes)([lane + shift for lane in range(tile.lanes)])
            maxima = [
                emit_maximum(builder, a, builder.shuffle_vector(a, b, indices)) for a, b in zip(vectors, next_vectors)
            ]
            builder.store(cgutils.pack_array(builder, maxima), result)
            builder.branch(exit_block)
        builder.position_at_end(exit_block)
        return builder.load(result)

    return tile(tile, carry, types.int64, shifts), emit
