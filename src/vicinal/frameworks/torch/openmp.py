"""PyTorch's OpenMP thread pool. Its workers spin after every torch operator, which would halve the speed of our own."""

import ctypes
import functools
import os
from pathlib import Path

import torch

from vicinal.runtime.threads import ExternalPool

_PF_FORKNOEXEC = 0x40  # among a Linux process's flags
_FUNCTION_TABLE = (ctypes.c_void_p * 2)()


@functools.cache
def get_pool(thread_count: int) -> ExternalPool:
    return ExternalPool(thread_count, _fill_function_table())


def _fill_function_table() -> int:
    """The table's address; 0 without GNU's interface, and in a forked child, where the inherited pool deadlocks."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        _FUNCTION_TABLE[:] = [
            ctypes.cast(f, ctypes.c_void_p) for f in (library.GOMP_parallel, library.omp_get_thread_num)
        ]
        return 0 if _is_forked_child() else ctypes.addressof(_FUNCTION_TABLE)
    except (OSError, AttributeError):
        return 0


def _is_forked_child() -> bool:
    """Whether the process was forked without an exec, even before this module was imported."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _PF_FORKNOEXEC) if flags else _get_fork_generation() > 0  # gVisor always reports 0


def _get_fork_generation() -> int:
    """The number of forks since the last exec. Raises AttributeError unless the C library is glibc.

    While `pthread_once` runs its callback, glibc stores that number in the control word, above two state bits.
    """
    libc, control, values = ctypes.CDLL(None), ctypes.c_int(0), []
    libc.gnu_get_libc_version()
    libc.pthread_once(ctypes.byref(control), ctypes.CFUNCTYPE(None)(lambda: values.append(control.value)))
    return values[0] >> 2


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_pool.cache_clear)
