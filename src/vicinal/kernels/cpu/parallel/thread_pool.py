"""Runs a launch's tasks on threads, which claim them from atomic counters and never take the GIL."""

import array
import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

from vicinal.kernels.cpu.compiler.jit import Offsets, bind, call_address, inline
from vicinal.kernels.cpu.parallel.atomics import atomic_add, atomic_load, call_getter, to_pointer
from vicinal.kernels.cpu.parallel.float_mode import get_float_mode, set_float_mode
from vicinal.runtime.threads import MAX_THREADS

NativeFunction = Callable[[ctypes.c_void_p], None]

LINE_WORDS = 8
_MAX_SPIN_COUNT = 400  # yields before an idle worker sleeps: about the interval between two calls in a model

# The words of a running launch. The addresses of its arrays and the offsets of its scratch buffers follow, and then
# one counter of claimed tasks per thread, each in its own cache line. A compiled function that is called with the
# address of these words takes the first one as its first argument.
SELF, FIRST_TASK, STOP_TASK, GET_THREAD_INDEX, FLOAT_MODE, THREAD_COUNT, SCRATCH = range(7)
SCRATCH_STRIDE, KERNEL, CONSTANTS, ARRAY_COUNT, SCRATCH_COUNT, OPERANDS = range(7, 13)
# The words of the pool state. Each worker's wait slot follows: whether it sleeps, and the address of its lock.
_LAUNCH, _SERIAL, _ACTIVE_COUNT, _YIELD, _ACQUIRE, _RELEASE, _WAIT_SLOTS = range(7)


@functools.cache
def get_native_function(function: Callable[..., None]) -> NativeFunction:
    """A compiled function without constants. It takes the address of its arguments, and releases the GIL."""
    return ctypes.CFUNCTYPE(None)(bind(function).address)  # argument types would slow each call down


class ThreadPool:
    """Workers that stay in native code. They spin between launches, and sleep on a lock when none arrives."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Held by the one caller that may post launches."""
        self._state = array.array("q", [0] * (_WAIT_SLOTS + 2 * MAX_THREADS))
        self._worker_ids: list[int | None] = []
        self._caller_core = -1
        self._max_workers = MAX_THREADS

    def prepare_workers(self, thread_count: int) -> int:
        """Start any missing workers, and return the address of the pool state. The caller must hold `lock`."""
        while len(self._worker_ids) < min(thread_count - 1, self._max_workers):
            self._start_worker()
        if sys.platform == "linux" and (core := _get_current_core()) != self._caller_core:
            self._exclude_core(core)
        return self._state.buffer_info()[0]

    def _start_worker(self) -> None:
        # Python's own locks are portable, and need no GIL.
        python, state, wait_slot = ctypes.pythonapi, self._state, _WAIT_SLOTS + 2 * len(self._worker_ids)
        if sys.platform == "win32":
            yield_function = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_function = ctypes.CDLL(None).sched_yield
        functions = yield_function, python.PyThread_acquire_lock, python.PyThread_release_lock
        for index, function in enumerate(functions, _YIELD):
            state[index] = ctypes.cast(function, ctypes.c_void_p).value or 0
        state[wait_slot + 1] = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))()
        run, arguments = get_native_function(_run_worker), array.array("q", (state.buffer_info()[0], wait_slot))
        worker = threading.Thread(
            target=lambda: run(ctypes.c_void_p(arguments.buffer_info()[0])), name="vicinal", daemon=True
        )
        # Reserved before the start, so that a KeyboardInterrupt cannot give two workers one wait slot.
        self._worker_ids, self._caller_core = [*self._worker_ids, None], -1
        try:
            worker.start()
        except RuntimeError:  # the process is at its thread limit; the other threads claim the remaining tasks
            self._worker_ids.pop()
            self._max_workers = len(self._worker_ids)
        else:
            self._worker_ids[-1] = worker.native_id

    def _exclude_core(self, core: int) -> None:
        """In a virtual machine, Linux tends to wake a worker on the caller's core, and to leave it there."""
        self._caller_core, allowed = core, os.sched_getaffinity(0)
        with contextlib.suppress(OSError):  # there may be no other core, and a sandbox may forbid it
            for worker in filter(None, self._worker_ids):
                os.sched_setaffinity(worker, (allowed | os.sched_getaffinity(worker)) - {core})


if sys.platform == "linux":
    _get_current_core = ctypes.PyDLL(None).sched_getcpu
POOL = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.__init__)  # type: ignore[misc]


@inline
def get_task_counter(launch: Offsets, slot: int) -> Offsets:
    return launch + (OPERANDS + launch[ARRAY_COUNT] + launch[SCRATCH_COUNT] + (slot + 1) * LINE_WORDS - 1)


@inline
def run_tasks(launch: Offsets, slot: int) -> bool:
    """Run tasks until none is left. `slot` is the thread's index; False if the launch needs fewer threads."""
    if slot >= launch[THREAD_COUNT]:
        return False
    scratch = launch[SCRATCH] + slot * launch[SCRATCH_STRIDE]
    arguments = to_pointer(scratch)
    for index in range(launch[ARRAY_COUNT] + launch[SCRATCH_COUNT]):
        arguments[1 + index] = launch[OPERANDS + index] + (0 if index < launch[ARRAY_COUNT] else scratch)
    first, task_count, thread_count = launch[FIRST_TASK], launch[STOP_TASK] - launch[FIRST_TASK], launch[THREAD_COUNT]
    kernel, constants = launch[KERNEL], launch[CONSTANTS]
    # Each thread starts on its own range, whose data may still be in its cache from the previous launch.
    for distance in range(thread_count):
        owner = (slot + distance) % thread_count
        counter = get_task_counter(launch, owner)
        start, stop = first + task_count * owner // thread_count, first + task_count * (owner + 1) // thread_count
        while True:
            arguments[0] = start + atomic_add(counter, 1)
            if arguments[0] >= stop:
                break
            call_address(kernel, arguments, constants)
    return True


@inline
def _run_tasks_in_float_mode(launch: Offsets, slot: int) -> bool:
    """`run_tasks` in the caller's floating-point mode, so that flush-to-zero does not depend on the thread."""
    previous_mode = get_float_mode()
    set_float_mode(launch[FLOAT_MODE])
    has_joined = run_tasks(launch, slot)
    set_float_mode(previous_mode)
    return has_joined


def run_openmp_worker(launch: Offsets) -> None:
    _run_tasks_in_float_mode(launch, call_getter(launch[GET_THREAD_INDEX]))


@inline
def run_on_pool(state: Offsets, launch: Offsets) -> None:
    """Post a launch and run its tasks. Then withdraw it, and wait only for the workers that have joined."""
    atomic_add(state + _LAUNCH, launch[SELF])
    atomic_add(state + _SERIAL, 1)
    for wait_slot in range(_WAIT_SLOTS, _WAIT_SLOTS + 2 * (launch[THREAD_COUNT] - 1), 2):
        if atomic_load(state + wait_slot):
            atomic_add(state + wait_slot, -1)
            call_address(state[_RELEASE], to_pointer(state[wait_slot + 1]), 0)
    run_tasks(launch, 0)
    atomic_add(state + _LAUNCH, -launch[SELF])
    while atomic_load(state + _ACTIVE_COUNT):
        call_address(state[_YIELD], state, 0)


def _run_worker(state: Offsets, wait_slot: int) -> None:
    """If a launch is posted just as this worker goes to sleep, the other threads run its tasks."""
    lock, last_serial, spin_count = to_pointer(state[wait_slot + 1]), -1, 0
    call_address(state[_ACQUIRE], lock, 1)
    while True:
        serial, spin_count = atomic_load(state + _SERIAL), spin_count + 1
        if serial != last_serial:
            last_serial = serial
            atomic_add(state + _ACTIVE_COUNT, 1)
            launch = atomic_load(state + _LAUNCH)
            if launch and _run_tasks_in_float_mode(to_pointer(launch), 1 + (wait_slot - _WAIT_SLOTS) // 2):
                spin_count = 0
            atomic_add(state + _ACTIVE_COUNT, -1)
        elif spin_count < _MAX_SPIN_COUNT:
            call_address(state[_YIELD], state, 0)
        else:
            atomic_add(state + wait_slot, 1)
            call_address(state[_ACQUIRE], lock, 1)
            spin_count = 0
