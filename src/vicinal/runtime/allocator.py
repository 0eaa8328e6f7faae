"""Allocates results and temporary arrays.

The operating system reclaims a large block when it is freed, and faulting it in again can cost more than the kernel
that fills it. So a large array takes its block from a pool, to which the block returns when no view refers to it.
"""

import math

import numpy as np

from vicinal.ops.layout import Shape
from vicinal.runtime.recording import active_recording
from vicinal.runtime.symbolic import make_symbolic_array

CACHE_LINE = 64
MIN_POOLED_BYTES = 1 << 16
MAX_POOL_BYTES = 128 << 20
_MAX_FREE_BLOCK_COUNT = 64

_free_blocks: dict[int, np.ndarray] = {}  # by address, oldest first


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array, which is symbolic during a recording.

    A large one is aligned to a cache line, so that vector stores do not straddle two.
    """
    if active_recording.get():
        return make_symbolic_array(shape, dtype)  # type: ignore[return-value]
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < MIN_POOLED_BYTES else np.asarray(_PooledBuffer(size, shape, dtype))


def allocate_pooled_bytes(size: int) -> np.ndarray:
    """Uninitialised bytes that are aligned to a cache line, whatever their number."""
    return np.asarray(_PooledBuffer(size, (size,), np.dtype(np.uint8)))


def allocate_aligned(size: int) -> np.ndarray:
    block = np.empty(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + size]


class _PooledBuffer:
    """The base of an array and of all its views. It takes no lock, because `__del__` can run at any time."""

    block: np.ndarray | None = None

    def __init__(self, size: int, shape: Shape, dtype: np.dtype) -> None:
        for address, block in reversed(_free_blocks.copy().items()):
            if size <= len(block) <= size + size // 4 and _free_blocks.pop(address, None) is block:
                break
        else:
            block = allocate_aligned(size)
            address = block.ctypes.data
        self.block, self.address = block, address
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (address, False)}

    def __del__(
        self,
        free_blocks: dict[int, np.ndarray] = _free_blocks,
        max_bytes: int = MAX_POOL_BYTES,
        max_count: int = _MAX_FREE_BLOCK_COUNT,
    ) -> None:
        # The defaults outlive the module's globals at interpreter shutdown.
        if self.block is not None and len(self.block) <= max_bytes:
            free_blocks[self.address] = self.block
            total_bytes = 0
            for age, (address, block) in enumerate(reversed(free_blocks.copy().items())):
                total_bytes += len(block)
                if total_bytes > max_bytes or age >= max_count:
                    free_blocks.pop(address, None)
