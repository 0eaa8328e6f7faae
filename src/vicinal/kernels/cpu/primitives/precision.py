"""Keeps long float32 sums accurate. The error of a sequential sum grows with its length: to 1e-5 at 1,300 terms."""

from collections.abc import Callable, Sequence

import numpy as np

from vicinal.runtime.symbolic import SymbolicArray

MAX_SEQUENTIAL_TERMS = 1024


def needs_float64(dtype: np.dtype, term_count: float) -> bool:
    return term_count > MAX_SEQUENTIAL_TERMS and dtype == np.float32


def run_in_float64(kernel: Callable[..., None], arguments: Sequence[object], output_count: int = 1) -> None:
    """Call `kernel` with float64 in place of each float32 array. The last `output_count` arguments are outputs.

    The conversions run in Python, so a symbolic array raises `NotRecordable`.
    """
    input_count, upcast_arguments, results = len(arguments) - output_count, list(arguments), []
    for index, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray | SymbolicArray) and argument.dtype == np.float32:
            if index < input_count:
                upcast_arguments[index] = argument.astype(np.float64)
            else:
                upcast_arguments[index] = result = np.empty_like(argument, np.float64)
                results.append((argument, result))
    kernel(*upcast_arguments)
    with np.errstate(over="ignore"):
        for output, result in results:
            output[...] = result
