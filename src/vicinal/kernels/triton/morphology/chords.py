"""A flat element, at a cost that follows the number of its chords and not its area, as in Urbach and Wilkinson.

A chord is a maximal run of active taps along a row of the window. A table holds the maximum of every run of one length
in the image, so that a few overlapping runs, the terms, cover a chord. The image itself is the table for length 1.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from vicinal.kernels.triton.launch import Block, Size, store, update_argmax
from vicinal.kernels.triton.morphology.keys import (
    Encoding,
    compose_argmax,
    convert_key,
    make_empty_window,
    merge_argmax,
)
from vicinal.kernels.triton.morphology.layout import (
    ImageView,
    Tiling,
    get_input_coordinates,
    get_pixel_pointer,
    launch_tiled,
    locate_tile,
)
from vicinal.kernels.triton.morphology.stencil import PASS_COST, Maxima, Pass, allocate_maxima, run_pass
from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis, make_pointwise_axis
from vicinal.runtime.device_constants import get_constant

_MAX_TABLE_COUNT = 3  # besides the image; bounds the temporary memory


class _Decomposition(NamedTuple):
    run_lengths: tuple[int, ...]  # of each table: ascending powers of two, from 1
    taps: np.ndarray  # the first tap of each term, by table and then descending
    term_offsets: tuple[int, ...]  # of each table's terms in `taps`, and their total count


def dilate(axes: Axes, mask: np.ndarray, x: Maxima, y: Maxima, encoding: Encoding) -> None:
    """`mask` has the window's shape and at least one active tap."""
    columns = axes[-1]
    # A run spans at most a row of the image, so it always has a tap in bounds, and a table is under twice the image.
    max_run_length = min(columns.taps, ceil_div(columns.size, columns.dilation))
    size_ratio = max(1, round(math.prod(axis.size / axis.out for axis in axes)))
    run_lengths, taps, term_offsets = _decompose_mask(
        mask.tobytes(), columns.taps, max_run_length.bit_length(), size_ratio
    )
    halos = tuple((length - 1) * columns.dilation for length in run_lengths)
    tables, outer_axes = [x], [make_pointwise_axis(axis.size) for axis in axes[:-1]]
    for (src_length, src_halo), (length, halo) in itertools.pairwise(zip(run_lengths, halos)):
        dilation, width = src_length * columns.dilation, columns.size + halo
        runs = Axis(columns.size + src_halo, length // src_length, 1, dilation, halo - src_halo, width)
        tables.append(allocate_maxima(y, (*outer_axes, runs)))
        run_pass(Pass((*outer_axes, runs), src_length), tables[-2], tables[-1], encoding)
    terms = get_constant(taps, y.values.device), tuple(map(Size, term_offsets))
    launch_tiled(_reduce_terms, axes, y.values, tuple(map(tuple, tables)), *y, *terms, encoding, HALOS=halos)


@functools.lru_cache(maxsize=256)
def _decompose_mask(mask: bytes, width: int, level_count: int, size_ratio: int) -> _Decomposition:
    """The cheapest choice of tables with run lengths below 2^level_count. `size_ratio` is input to output."""
    edges = np.argwhere(np.diff(np.frombuffer(mask, bool).reshape(-1, width), prepend=False, append=False))
    starts, lengths = edges[::2] @ (width, 1), edges[1::2, 1] - edges[::2, 1]
    distinct_lengths, chord_counts = np.unique(lengths, return_counts=True)

    def select_runs(run_lengths: tuple[int, ...], chord_lengths: np.ndarray) -> np.ndarray:
        """For each chord, the longest run that it contains."""
        return np.take(run_lengths, np.searchsorted(run_lengths, chord_lengths, "right") - 1)

    def estimate_cost(run_lengths: tuple[int, ...]) -> int:
        term_counts = ceil_div(distinct_lengths, select_runs(run_lengths, distinct_lengths))
        pass_costs = (length // src_length + PASS_COST for src_length, length in itertools.pairwise(run_lengths))
        return int(term_counts @ chord_counts) + size_ratio * sum(pass_costs)

    powers = [2**level for level in range(1, level_count)]
    choices = (choice for count in range(_MAX_TABLE_COUNT + 1) for choice in itertools.combinations(powers, count))
    run_lengths = min(((1, *choice) for choice in choices), key=estimate_cost)
    terms: dict[int, list[int]] = {run_length: [] for run_length in run_lengths}
    for start, length, run_length in zip(starts, lengths, select_runs(run_lengths, lengths)):
        last_start = start + length - run_length
        terms[run_length] += [*range(start, last_start, run_length), last_start]
    taps = np.array([tap for table_taps in terms.values() for tap in reversed(table_taps)], np.int32)
    return _Decomposition(run_lengths, taps, (0, *itertools.accumulate(map(len, terms.values()))))


@triton.jit
def _reduce_terms(
    tables: Block,
    y: ImageView,
    y_argmax: ImageView,
    taps: Block,
    term_offsets: Block,
    encoding: Encoding,
    tiling: Tiling,
    HALOS: tl.constexpr,
) -> None:
    """Each of `tables` is a pair of values and argmax. Its rows start HALOS columns before those of the image."""
    coordinates, mask = locate_tile(tiling)
    identity, no_argmax = make_empty_window(mask.shape, y, encoding)
    maximum, argmax = identity, no_argmax
    for index in tl.static_range(len(term_offsets) - 1):
        table_max, table_argmax = identity, no_argmax
        for term in range(term_offsets[index], term_offsets[index + 1]):
            tap = tl.load(taps + term)
            src, is_valid = _locate_run(tap, coordinates, mask, HALOS[index], tiling)
            key = convert_key(tl.load(get_pixel_pointer(tables[index][0], src), is_valid).to(identity.dtype), encoding)
            table_max, table_argmax = update_argmax(table_max, table_argmax, key, tap, is_valid, y_argmax is not None)
        if tables[index][1] is not None:
            run = _locate_run(table_argmax, coordinates, mask, HALOS[index], tiling)[0]
            table_argmax = compose_argmax(table_argmax, 1, tables[index][1], run, mask, encoding)
        maximum, argmax = merge_argmax(maximum, argmax, table_max, table_argmax, mask, y_argmax is not None)
    store(get_pixel_pointer(y, coordinates), convert_key(maximum, encoding), mask)
    if y_argmax is not None:
        store(get_pixel_pointer(y_argmax, coordinates), argmax, mask)


@triton.jit
def _locate_run(tap: Block, output_coordinates: Block, mask: Block, HALO: tl.constexpr, tiling: Tiling) -> Block:
    """The coordinates in a table of the run that starts at `tap`, and whether the run overlaps the image."""
    sample, plane, row, column, channel = get_input_coordinates(tap, output_coordinates, tiling)
    mask &= (plane >= 0) & (plane < tiling.planes.size) & (row >= 0) & (row < tiling.rows.size)
    return (sample, plane, row, column + HALO, channel), mask & (column >= -HALO) & (column < tiling.columns.size)
