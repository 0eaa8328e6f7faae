"""Decomposes a flat element into passes. Each pass is the maximum of a few shifted copies of earlier passes.

Pass 0 is the image. A pass keeps its earlier term on a tie, and terms without runs are in row-major order, so the
argmax is the first maximal tap.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.morphology.flat.runs import plan_shift_chain

# Relative to an aligned load. A shift along the row makes a load straddle two cache lines.
_STORE_COST, _UNALIGNED_LOAD_COST = 2, 1.7


class Term(NamedTuple):
    src_pass: int
    shift: tuple[int, ...]  # in taps, along depth, height and width
    run_length: int = 1  # in taps along the row; more than 1 only in the last pass


Decomposition = list[list[Term]]


def decompose_footprint(mask: np.ndarray, level_count: int) -> Decomposition:
    """`mask` has three axes and no empty margin. `level_count` is that of `Shifts`; if it is 0, no term is a run."""
    if mask.all():
        return _decompose_box(mask.shape, min(mask.shape[2], 2 ** (level_count + 1) if level_count else 1))
    edges = np.argwhere(np.diff(mask, prepend=False, append=False)).tolist()
    chords = [Term(0, tuple(start), stop[2] - start[2]) for start, stop in zip(edges[::2], edges[1::2])]
    if not level_count:
        return _decompose_into_tables(chords)
    candidates = [sorted(chords, key=lambda chord: -chord.run_length)], _decompose_into_tables(chords)
    return min(candidates, key=lambda candidate: estimate_load_count(candidate, level_count))


def estimate_load_count(decomposition: Decomposition, level_count: int) -> float:
    """The cost of one output vector, in aligned loads."""
    load_cost = sum(_UNALIGNED_LOAD_COST if term.shift[2] else 1 for terms in decomposition for term in terms)
    chain = plan_shift_chain([term.run_length for term in decomposition[-1]], level_count)
    return load_cost + _STORE_COST * len(decomposition) + chain.link_count


def _decompose_box(sizes: tuple[int, ...], run_length: int) -> Decomposition:
    """One axis at a time. Each pass multiplies the covered length by about four."""
    passes: Decomposition = []
    for axis in (2, 1, 0):
        size, length = sizes[axis], run_length if axis == 2 else 1
        pass_count = min(range(1, 16), key=lambda count: count * ((size / length) ** (1 / count) + _STORE_COST))
        while length < size:
            new_length = min(size, length * math.ceil((size / length) ** (1 / pass_count)))
            starts = [*range(0, new_length - length, length), new_length - length]
            shifts = [tuple(start * (index == axis) for index in range(3)) for start in starts]
            passes.append([Term(len(passes), shift) for shift in shifts])
            length, pass_count = new_length, max(1, pass_count - 1)
    *passes, last_pass = passes or [[Term(0, (0, 0, 0))]]
    return [*passes, [term._replace(run_length=run_length) for term in last_pass]]


def _decompose_into_tables(chords: list[Term]) -> Decomposition:
    """Pass n covers 2ⁿ taps of a row, and two windows of one pass cover any chord, as in Urbach and Wilkinson."""
    terms = []
    for _, (z, y, x), length in chords:
        level = length.bit_length() - 1
        terms += [Term(level, (z, y, start)) for start in sorted({x, x + length - 2**level})]
    levels = range(max(term.src_pass for term in terms))
    return [*([Term(level, (0, 0, 0)), Term(level, (0, 0, 2**level))] for level in levels), terms]
