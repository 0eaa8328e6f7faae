"""Guard pages and poisoned memory, which expose out-of-bounds accesses and reads of uninitialized memory."""

import collections
import contextlib
import copy
import ctypes
import math
import mmap
import sys
from unittest import mock

import numpy as np

from tests.support.replay import disable_prepared_calls
from vicinal.kernels.cpu.parallel import launch, program
from vicinal.kernels.cpu.parallel.interpreter import ABSOLUTE_BUFFER, FIRST_ARGUMENT_BUFFER
from vicinal.kernels.cpu.parallel.program import Program, encode_header, get_workspace_layout
from vicinal.ops.rounding import round_up
from vicinal.runtime import allocator
from vicinal.runtime.threads import external_pool, get_thread_count

PAGE_SIZE = mmap.PAGESIZE
POISON_BYTES = (
    0xFF,
    0x7F,
    0xFE,
)  # as floats: NaN, near the maximum, and large negative; as indices: -1 and far out of range


def _allocate_guarded_block(sizes, at_end, poison):
    """Allocate buffers of `sizes` bytes, each adjacent to a guard page. Return the block and the buffer offsets."""
    guard_offsets = np.cumsum([0, *(PAGE_SIZE + round_up(size, PAGE_SIZE) for size in sizes)]).tolist()
    block = np.frombuffer(mmap.mmap(-1, guard_offsets[-1] + PAGE_SIZE, mmap.MAP_PRIVATE), np.uint8)
    block[...] = poison
    for guard_offset in guard_offsets:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + guard_offset), ctypes.c_size_t(PAGE_SIZE), 0)
            == 0
        )
    return block, [
        guard_offsets[index + 1] - size if at_end else guard_offsets[index] + PAGE_SIZE
        for index, size in enumerate(sizes)
    ]


@contextlib.contextmanager
def use_guard_pages(at_end, poison=POISON_BYTES[0]):
    """Put a guard page after (`at_end`) or before each result, temporary and scratch buffer.

    Even small launches run on all threads. Yields the allocation function.
    """
    original_empty = np.empty

    def allocate_guarded(shape, dtype=float):
        size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        block, (start,) = _allocate_guarded_block([size], at_end, poison)
        return block[start : start + size].view(dtype).reshape(shape)

    def allocate_empty(*args, **kwargs):
        is_vicinal_caller = sys._getframe(1).f_globals["__name__"].startswith(("vicinal.kernels", "vicinal.runtime"))
        return (allocate_guarded if is_vicinal_caller else original_empty)(*args, **kwargs)

    def link_guarded_program(kernel_launch, array_count, thread_count):
        sizes = np.diff([0, *kernel_launch.scratch_offsets]).tolist()
        sizes[0] = PAGE_SIZE  # the arguments, which come first whichever end is guarded
        block, starts = _allocate_guarded_block(sizes * thread_count, at_end, poison)
        guarded, stride = copy.copy(kernel_launch), (len(block) - PAGE_SIZE) // thread_count
        guarded.scratch_offsets = [*(start - PAGE_SIZE for start in starts[1 : len(sizes)]), stride]
        launch_offset, size = get_workspace_layout(array_count, guarded.operand_count, thread_count)
        arrays = [(FIRST_ARGUMENT_BUFFER + index, 0) for index in range(array_count)]
        code = encode_header(launch_offset, [1] * array_count)
        code += guarded.encode(arrays, (ABSOLUTE_BUFFER, block.ctypes.data + PAGE_SIZE), thread_count)
        return Program(code, array_count, size, thread_count), block

    def run_guarded_launch(kernel_launch, *arrays):
        guarded_program, _scratch = link_guarded_program(
            kernel_launch, len(arrays), max(1, min(kernel_launch.task_count, get_thread_count()))
        )
        assert guarded_program.run([*arrays], external_pool.get())

    with (
        disable_prepared_calls(),
        mock.patch.object(np, "empty", allocate_empty),
        mock.patch.object(program, "_idle_workspaces", collections.deque(maxlen=0)),
        mock.patch.object(allocator, "_PooledBuffer", lambda size, shape, dtype: allocate_guarded(shape, dtype)),
        mock.patch.object(launch.KernelLaunch, "__call__", run_guarded_launch),
    ):
        yield allocate_guarded
