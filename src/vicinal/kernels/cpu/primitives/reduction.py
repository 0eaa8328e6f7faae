"""Reductions whose result does not depend on the thread count."""

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer
from vicinal.kernels.cpu.compiler.simd import any_lane, get_tile_width, load, store
from vicinal.kernels.cpu.parallel.launch import get_cached_launch, get_elementwise_launch
from vicinal.kernels.cpu.parallel.partition import get_element_range
from vicinal.kernels.cpu.primitives.copy import allocate_flag
from vicinal.ops.rounding import ceil_div

_TASK_COLUMNS = 1 << 12


def sum_in_order(partial_sums: np.ndarray, total: np.ndarray) -> None:
    """Fill the dense `total` with the sum of the rows of `partial_sums`, which is `[row_count, total.size]`."""
    row_count, size = partial_sums.shape
    task_count, cost = ceil_div(size, _TASK_COLUMNS), row_count * size / 8
    launch = get_cached_launch(_sum_rows, total.dtype, task_count=task_count, cost=cost, row_count=row_count, size=size)
    launch(partial_sums, total)


def _sum_rows(task: int, partial_sums: Pointer, total: Pointer, row_count: int, size: int) -> None:
    for offset in range(task * _TASK_COLUMNS, min((task + 1) * _TASK_COLUMNS, size), get_tile_width(total)):
        values = load(partial_sums, offset, None, size - offset)
        for row in range(1, row_count):
            values += load(partial_sums, row * size + offset, None, size - offset)
        store(total, offset, values, size - offset)


def detect_nan(dense_array: np.ndarray) -> np.ndarray:
    """A flag for `call_if`, which is set if any element is NaN."""
    flag = allocate_flag()
    get_elementwise_launch(_detect_nan, dense_array.size, 1 / 16, dense_array.dtype)(dense_array, flag)
    return flag


def _detect_nan(task: int, array: Pointer, flag: Offsets, size: int) -> None:
    for offset in get_element_range(task, size, get_tile_width(array)):
        values = load(array, offset, None, size - offset)
        if any_lane(values != values):
            flag[0] = 1
