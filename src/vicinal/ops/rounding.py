"""Integer division that rounds up, for integers, symbolic sizes and arrays."""

from typing import TypeVar

import numpy as np

Integers = TypeVar("Integers", int, np.ndarray)


def ceil_div(dividend: Integers, divisor: Integers | int) -> Integers:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
