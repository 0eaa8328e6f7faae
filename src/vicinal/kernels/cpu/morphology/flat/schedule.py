"""The ring buffers that each pass of a decomposition reads and writes, and the blocks that keep them in cache."""

import functools
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Int4
from vicinal.kernels.cpu.compiler.target import TARGET
from vicinal.kernels.cpu.morphology.flat.decomposition import Decomposition
from vicinal.kernels.cpu.primitives.blocking import make_blocks
from vicinal.kernels.cpu.primitives.layout import get_even_part_size, pad_to_odd_vectors
from vicinal.ops.rounding import ceil_div, round_up

_ROW_BYTES = 16 << 10
_RING_BYTES = 512 << 10
_MAX_TASK_NANOSECONDS = 100_000_000  # a KeyboardInterrupt waits for the current task
_LOAD_NANOSECONDS = 0.25
_MEMORY_COST = 8  # in loads per vector
_ROW_COST = 4  # in vectors per row


class Passes(NamedTuple):
    """The columns of a table with one row per pass. A halo is the extent of the pass's window, minus 1."""

    length: int
    depth_halos: np.ndarray
    height_halos: np.ndarray
    width_halos: np.ndarray
    term_starts: np.ndarray  # followed by the total number of terms


class Cursors(NamedTuple):
    """The read offset of each term, then the write offset of each pass. Each advances by rows within its ring."""

    length: int
    starts: np.ndarray
    stops: np.ndarray  # the end of the cursor's ring
    ring_sizes: np.ndarray
    row_stride: int


class Schedule:
    """The axes are planes, depth, height and width. The width counts elements, so it includes interleaved channels.

    `tap_spacing` is the distance between taps on the last three axes, and `load_count` is the decomposition's cost.
    """

    def __init__(
        self, decomposition: Decomposition, tap_spacing: np.ndarray, itemsize: int, tile_width: int, load_count: float
    ) -> None:
        self._itemsize, self._tile_width, self._load_count = itemsize, tile_width, load_count + _MEMORY_COST
        self._lane_count = TARGET.vector_bytes // itemsize
        self._term_starts = np.cumsum([0, 0, *map(len, decomposition)])
        all_terms = (term for terms in decomposition for term in terms)
        self._src_passes, self.shifts, run_lengths = map(np.array, zip(*all_terms))
        offsets = self.shifts * tap_spacing
        last_offsets = offsets + np.outer(run_lengths - 1, [0, 0, tap_spacing[2]])
        self._column_offsets, self._lags = offsets[:, 2], np.empty((len(offsets), 2), np.int64)
        self._pass_halos = np.zeros((len(self._term_starts) - 1, 3), np.int64)
        for index in range(1, len(self._pass_halos)):
            terms = slice(*self._term_starts[index : index + 2])
            term_halos = self._pass_halos[self._src_passes[terms]] + last_offsets[terms]
            self._pass_halos[index] = term_halos.max(0)
            self._lags[terms] = self._pass_halos[index, :2] - term_halos[:, :2]
        self._halo = [0, *self._pass_halos[-1].tolist()]

    def make_passes(self) -> Passes:
        depth_halos, height_halos, width_halos = self._pass_halos.T
        return Passes(len(self._pass_halos), depth_halos, height_halos, width_halos, self._term_starts)

    def make_cursors(self, block: Int4) -> Cursors:
        lags, row_counts = self._count_ring_rows(block)
        row_stride = pad_to_odd_vectors(block[3] + self._halo[3] + self._tile_width, self._lane_count)
        rings = np.append(self._src_passes, np.arange(len(row_counts)))
        stops, ring_sizes = np.cumsum(row_counts)[rings] * row_stride, row_counts[rings] * row_stride
        read_offsets = -lags % row_counts[self._src_passes] * row_stride + self._column_offsets
        starts = stops - ring_sizes + np.append(read_offsets, np.zeros_like(row_counts))
        return Cursors(len(rings), starts, stops, ring_sizes, row_stride)

    def estimate_cost(self, output_sizes: Int4, block: Int4) -> float:
        """In nanoseconds. About half of the passes also compute the halo."""
        halo, block_count = self._halo, make_blocks(output_sizes, block).total
        row_count = block_count * block[0] * (block[1] + halo[1] / 2) * (block[2] + halo[2] / 2)
        vector_count = round_up(block[3] + halo[3] // 2, self._tile_width) / self._lane_count
        return _LOAD_NANOSECONDS * self._load_count * row_count * (vector_count + _ROW_COST)

    def choose_block(self, output_sizes: Int4, thread_count: int) -> Int4:
        """Halve the block on its cheapest axis: until its rings fit the cache, and then to balance the threads."""
        estimate_cost = functools.partial(self.estimate_cost, output_sizes)
        max_width = max(_ROW_BYTES // self._itemsize, 8 * self._halo[3])
        block = (*output_sizes[:3], get_even_part_size(output_sizes[3], max_width, self._tile_width))
        while (ring_bytes := self._count_ring_bytes(block)) > _RING_BYTES:
            halves = [half for half in self._list_halves(block) if self._count_ring_bytes(half) <= 0.67 * ring_bytes]
            if not halves:
                break
            block = min(halves, key=estimate_cost)
        while halves := self._list_halves(block):
            task_count, cost = make_blocks(output_sizes, block).total, estimate_cost(block)
            half = min(halves, key=estimate_cost)
            needs_more_tasks = task_count < thread_count or cost > task_count * _MAX_TASK_NANOSECONDS
            max_cost_ratio = 1.6 if needs_more_tasks else 1.03 if task_count < 8 * thread_count else 0
            if estimate_cost(half) > cost * max_cost_ratio:
                break
            block = half
        return block

    def _list_halves(self, block: Int4) -> list[Int4]:
        multiples = 1, 1, 1, self._tile_width
        sizes = (round_up(ceil_div(size, 2), multiple) for size, multiple in zip(block, multiples))
        return [(*block[:axis], size, *block[axis + 1 :]) for axis, size in enumerate(sizes) if size < block[axis]]

    def _count_ring_rows(self, block: Int4) -> tuple[np.ndarray, np.ndarray]:
        """The number of rows by which each term lags, and the resulting number of rows in each pass's ring."""
        lags, row_counts = self._lags @ [block[2] + self._halo[2], 1], np.ones(len(self._pass_halos), np.int64)
        np.maximum.at(row_counts, self._src_passes, lags + 1)
        return lags, row_counts

    def _count_ring_bytes(self, block: Int4) -> int:
        return int(self._count_ring_rows(block)[1].sum()) * (block[3] + self._halo[3]) * self._itemsize
