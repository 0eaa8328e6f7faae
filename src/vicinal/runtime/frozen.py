"""Weights that never change, and what kernels compute from them once."""

import contextvars
import weakref
from collections.abc import Callable

import numpy as np

from vicinal.runtime.allocator import allocate_aligned
from vicinal.runtime.recording import active_recording, make_constant

_SAMPLE_COUNT = 64

_results: weakref.WeakValueDictionary[tuple[int, bytes], np.ndarray] = weakref.WeakValueDictionary()


class FrozenArray(np.ndarray):
    """A filter that a kernel may pack while it is being recorded. Its views have the same type."""


def freeze_array(array: np.ndarray) -> np.ndarray:
    """Nothing may modify `array` afterwards."""
    return make_constant(array).view(FrozenArray)


def precompute_array(launch: Callable[..., None], src: np.ndarray, size: int) -> np.ndarray:
    """The constant that `launch(src, dst)` writes to `size` zeros. It runs at once, also during a recording.

    Equal results share their memory, so a model that runs on several input shapes holds its packed filters once.
    """
    dst, context = allocate_aligned(size * src.itemsize), contextvars.copy_context()
    dst.fill(0)
    context.run(active_recording.set, None)
    context.run(launch, src, dst)
    result = make_constant(dst.view(src.dtype))
    previous = _results.setdefault((size, result[:: size // _SAMPLE_COUNT | 1].tobytes()), result)
    return previous if np.array_equal(previous, result) else result
