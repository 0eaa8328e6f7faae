"""The cost estimates and size limits that the direct and the Winograd algorithms share."""

import math

import numpy as np

from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.parallel.partition import MIN_TASK_NANOSECONDS, count_tasks
from vicinal.kernels.cpu.primitives.layout import get_even_part_size
from vicinal.ops.rounding import ceil_div, round_up

MAX_BLOCK_BYTES = 512 << 10  # of a task's packed input, and of its result; both share the L2 cache with a panel
_MAX_PRODUCT_DEPTH = 600  # terms that are accumulated in registers before the result is stored
_MAX_GRADIENT_TASK_COUNT = 64


def estimate_nanoseconds(multiplication_count: float, dtype: np.dtype) -> float:
    return multiplication_count / (8 * get_lane_count(dtype))


def choose_chunk_size(input_count: int, tap_count: int, dtype: np.dtype) -> int:
    """The number of inputs in one product of the direct algorithm."""
    max_size, lane_count = max(1, _MAX_PRODUCT_DEPTH // max(2, tap_count)), get_lane_count(dtype)
    if input_count <= max_size or 2 * max_size < lane_count:
        return get_even_part_size(input_count, max_size)
    return get_even_part_size(input_count, max(1, max_size // lane_count) * lane_count, lane_count)


def choose_blocks_per_split(block_count: int, cost: float, tasks_per_split: int, split_cost: float) -> int:
    """A filter gradient is split over its blocks of pixels into partial sums, each of which adds `split_cost`.

    Where that is cheap, there are enough tasks for many cores. The thread count is ignored, because the result would
    depend on it.
    """
    max_task_count = max(4, tasks_per_split * cost / (20 * split_cost))
    task_count = min(_MAX_GRADIENT_TASK_COUNT, cost / MIN_TASK_NANOSECONDS, max_task_count)
    split_count = 2 ** round(math.log2(max(1, task_count / tasks_per_split)))
    return ceil_div(block_count, split_count)


def reduce_chunk_size(chunk_size: int, task_count: int, cost: float, thread_count: int, dtype: np.dtype) -> int:
    """Halve a filter gradient's chunk of inputs until every thread has a task. That does not change any sum."""
    min_task_count, lane_count = count_tasks(cost, thread_count, 1), get_lane_count(dtype)
    while task_count < min_task_count and chunk_size > lane_count:
        chunk_size, task_count = round_up(ceil_div(chunk_size, 2), lane_count), 2 * task_count
    return chunk_size
