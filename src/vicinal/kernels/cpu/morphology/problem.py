"""What the selection of a dilation's algorithm depends on, including the values of its heights."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer
from vicinal.kernels.cpu.parallel.launch import get_cached_launch
from vicinal.kernels.cpu.primitives.copy import make_dense
from vicinal.kernels.cpu.primitives.layout import ArrayLayout
from vicinal.ops.op import Plan
from vicinal.runtime.allocator import empty


class Element(NamedTuple):
    """The class of a structuring element."""

    is_flat: bool  # whether every height is 0 or −∞
    excluded_taps: bytes = b""  # of a flat element that is not a box: a boolean for each height, true for −∞


BOX, NON_FLAT = Element(True), Element(False)


class DilationProblem(NamedTuple):
    plan: Plan
    element: Element
    x: ArrayLayout
    y: ArrayLayout
    thread_count: int

    @property
    def has_argmax(self) -> bool:
        return len(self.plan.outputs) == 2

    @property
    def is_float(self) -> bool:
        return self.x.dtype.kind == "f"


def classify_element(heights: np.ndarray) -> Element:
    """Reads the values of `heights` in Python."""
    if heights.item(heights.size // 2) not in (0, -math.inf):  # one value is usually enough for learned heights
        return NON_FLAT
    if not (nonzero_count := np.count_nonzero(heights)):
        return BOX
    is_excluded = heights == -math.inf
    return Element(True, is_excluded.tobytes()) if np.count_nonzero(is_excluded) == nonzero_count else NON_FLAT


def detect_flat_element(heights: np.ndarray) -> np.ndarray:
    """A flag for `call_if`, which is set if every height is 0 or −∞."""
    memory_order = sorted(range(heights.ndim), key=lambda axis: -heights.strides[axis])
    flag = empty((1,), np.dtype(np.int64))
    launch = get_cached_launch(_detect_flat_element, heights.dtype, task_count=1, cost=heights.size, size=heights.size)
    launch(make_dense(heights.transpose(memory_order)), flag)
    return flag


def _detect_flat_element(task: int, heights: Pointer, flag: Offsets, size: int) -> None:
    index = 0
    while index < size and (heights[index] == 0 or heights[index] == -np.inf):
        index += 1
    flag[0] = index == size
