"""A sequence of launches that runs in one native call, on any arrays of the planned layouts."""

import array
import collections
import contextvars
import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vicinal.kernels.cpu.compiler.jit import bind
from vicinal.kernels.cpu.parallel import interpreter
from vicinal.kernels.cpu.parallel.interpreter import (
    ARRAY_LIST,
    CODE,
    FINISHED,
    MISALIGNED,
    OPENMP_TABLE,
    OPENMP_THREAD_COUNT,
    POOL_STATE,
    POSITION,
)
from vicinal.kernels.cpu.parallel.thread_pool import POOL, get_native_function, run_openmp_worker
from vicinal.ops.rounding import round_up
from vicinal.runtime.allocator import CACHE_LINE, allocate_pooled_bytes
from vicinal.runtime.threads import ExternalPool, external_pool

_MIN_WORKSPACE_BYTES = 64 << 10
_MAX_RETAINED_BYTES = 4 << 20  # per thread, in a workspace that outlives its call
_MAX_IDLE_WORKSPACES = 32


class Workspace:
    """The memory of one running program: its frame, the current launch, temporary arrays and scratch buffers."""

    __slots__ = ("address", "block", "size", "words")

    def __init__(self, size: int) -> None:
        self.size = max(size, _MIN_WORKSPACE_BYTES)
        self.block = allocate_pooled_bytes(self.size)
        self.address = ctypes.c_void_p(self.block.ctypes.data)
        self.words = memoryview(self.block).cast("q")  # type: ignore[arg-type]
        self.words[interpreter.SELF], self.words[POSITION], self.words[POOL_STATE] = (
            self.address.value or 0,
            FINISHED,
            0,
        )


# Not thread-local, because a Python step, a signal handler or a finalizer may start a program during another.
_idle_workspaces: collections.deque[Workspace] = collections.deque(maxlen=_MAX_IDLE_WORKSPACES)


class Pause(NamedTuple):
    """What happens when the interpreter returns to Python at a pause instruction."""

    resume_position: int
    callback: Callable[[Sequence[int], object], None] | None = None
    """Takes the base pointers, and an object that keeps their memory alive."""


def get_workspace_layout(argument_count: int, max_operand_count: int, thread_count: int) -> tuple[int, int]:
    """The offsets in bytes of the current launch and of the first free byte."""
    frame_size = round_up(8 * (interpreter.BUFFERS + interpreter.FIRST_ARGUMENT_BUFFER + argument_count), CACHE_LINE)
    launch_size = round_up(8 * interpreter.count_launch_words(max_operand_count, thread_count), CACHE_LINE)
    return frame_size, frame_size + launch_size


def encode_header(launch_offset: int, alignments: Sequence[int]) -> list[int]:
    return interpreter.encode_header(_get_openmp_worker(), launch_offset, alignments)


@functools.cache
def _get_openmp_worker() -> int:
    return bind(run_openmp_worker).address


@functools.cache
def _get_frame_packer(argument_count: int) -> Callable[..., None]:
    """Writes the frame from CODE on. ARRAY_LIST and the two base pointers before the arguments' become 0."""
    return struct.Struct(f"=q8x2q16x{argument_count}Q").pack_into


class Program:
    def __init__(
        self,
        code: list[int],
        argument_count: int,
        workspace_size: int,
        thread_count: int,
        pauses: Mapping[int, Pause] | None = None,
    ) -> None:
        self.owned: list[object] = []
        """What the code points into."""
        self._code = array.array("q", code + interpreter.STOP_INSTRUCTION)
        self._code_address = self._code.buffer_info()[0]
        self._pack_frame = _get_frame_packer(argument_count)
        self._run_instructions = get_native_function(interpreter.run_instructions)
        self._workspace_size, self._thread_count = round_up(workspace_size, CACHE_LINE), thread_count
        self._retains_workspace = workspace_size <= _MAX_RETAINED_BYTES * thread_count
        self._pauses = pauses or {}

    def run(self, arrays: list[Any], pool: ExternalPool | None = None, pointers: Sequence[int] = ()) -> bool:
        """Run on `arrays`, which are ndarrays unless their data `pointers` and a `pool` are given.

        Returns False, with nothing written, if a pointer is null or misaligned.
        """
        try:
            workspace = _idle_workspaces.pop() if self._retains_workspace else Workspace(self._workspace_size)
        except IndexError:
            workspace = Workspace(self._workspace_size)
        if workspace.size < self._workspace_size:
            workspace = Workspace(self._workspace_size)
        words, openmp_table = workspace.words, 0
        if pool:
            thread_count, openmp_table = pool
            if pointers:
                self._pack_frame(words, 8 * CODE, self._code_address, openmp_table, thread_count, *pointers)
            words[OPENMP_THREAD_COUNT] = thread_count
        if not pointers:
            words[CODE], words[ARRAY_LIST], words[OPENMP_TABLE] = self._code_address, id(arrays), openmp_table
        if self._thread_count == 1 or openmp_table:
            self._run_instructions(workspace.address)
        else:
            self._run_on_own_pool(workspace)
        is_aligned = words[POSITION] == FINISHED or self._resume(workspace, arrays, pool)
        if self._retains_workspace:
            _idle_workspaces.append(workspace)
        return is_aligned

    def _run_on_own_pool(self, workspace: Workspace) -> None:
        if POOL.lock.locked():  # another caller has the workers, so this one runs alone
            workspace.words[POOL_STATE] = 0
            return self._run_instructions(workspace.address)
        with POOL.lock:
            workspace.words[POOL_STATE] = POOL.prepare_workers(self._thread_count)
            self._run_instructions(workspace.address)

    def _resume(self, workspace: Workspace, arrays: Sequence[object], pool: ExternalPool | None) -> bool:
        """Continue to the end. Python handles signals at each pause, also between two batches of one launch."""
        words = workspace.words
        while (position := words[POSITION]) >= 0:
            if pause := self._pauses.get(position):
                words[POSITION] = pause.resume_position
                if pause.callback:
                    context = contextvars.copy_context()  # so that the callback's launches use the same threads
                    context.run(external_pool.set, pool or external_pool.get())
                    context.run(pause.callback, words[interpreter.BUFFERS :], (arrays, workspace))
            if words[OPENMP_TABLE] or self._thread_count == 1:
                self._run_instructions(workspace.address)
            else:
                self._run_on_own_pool(workspace)
        return position != MISALIGNED
