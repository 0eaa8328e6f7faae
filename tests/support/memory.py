"""Memory measurement."""

import tracemalloc

from vicinal.runtime import allocator


def measure_peak_memory(f):
    """Return the peak bytes of a second call of `f`; the first one compiles the kernels."""
    f()
    allocator._free_blocks.clear()
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
