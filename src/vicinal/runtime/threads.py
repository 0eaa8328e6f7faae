"""The number of threads that a kernel may use, and the pool that provides them."""

import contextlib
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from vicinal.ops.window import parse_integer

MAX_THREADS = 1024


class ExternalPool(NamedTuple):
    """A framework's thread settings."""

    size: int
    openmp_table: int  # the address of pointers to its GOMP_parallel and omp_get_thread_num, or 0 to use our own pool


external_pool: ContextVar[ExternalPool | None] = ContextVar("vicinal_external_pool", default=None)
_count: int | None = None


def set_num_threads(n: int) -> None:
    """Set the number of threads for calls on NumPy arrays. Torch tensors follow torch's own setting."""
    global _count
    _count = parse_integer("set_num_threads: n", n, 1, MAX_THREADS)


def get_num_threads() -> int:
    """The last `set_num_threads`, else VICINAL_NUM_THREADS, else the cores that this process may use."""
    global _count
    if _count is None:
        if setting := os.environ.get("VICINAL_NUM_THREADS", "").strip():
            if not setting.isdecimal():
                raise ValueError(f"VICINAL_NUM_THREADS is {setting!r}; it must be a positive integer")
            _count = parse_integer("VICINAL_NUM_THREADS", int(setting), 1, MAX_THREADS)
        else:
            _count = _count_usable_cores()
    return _count


def get_thread_count() -> int:
    """The number of threads for the current call."""
    pool = external_pool.get()
    return pool.size if pool else get_num_threads()


def _count_usable_cores() -> int:
    """The lowest of the affinity mask's size, the cgroup CPU quota and OMP_NUM_THREADS, which process pools set."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    openmp_count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list gives nested levels
    limits = [core_count, MAX_THREADS, *_read_cpu_quotas(Path("/"))]
    if openmp_count.isdecimal():
        limits.append(int(openmp_count))
    return min(filter(None, limits))


def _read_cpu_quotas(root: Path) -> Iterator[int]:
    """The quotas, rounded up to cores, of this process's cgroup and its ancestors, under cgroup v1 or v2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container mounts its own group as the root, so the deeper directories may be absent.
        for directory in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((mount / directory / name).read_text() for name in names).split()
                if quota.isdecimal():  # otherwise "max" or -1
                    yield math.ceil(int(quota) / int(period))
