"""A compiled kernel with its constants, its tasks and its scratch memory."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vicinal.kernels.cpu.compiler.jit import bind, count_words
from vicinal.kernels.cpu.parallel.interpreter import FIRST_ARGUMENT_BUFFER, WORKSPACE_BUFFER, Address, encode_launch
from vicinal.kernels.cpu.parallel.partition import MIN_TASK_NANOSECONDS, TASK_ELEMENTS
from vicinal.kernels.cpu.parallel.program import Program, encode_header, get_workspace_layout
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.runtime.allocator import CACHE_LINE
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import active_recording, make_constant
from vicinal.runtime.symbolic import NotRecordable
from vicinal.runtime.threads import ExternalPool, external_pool, get_thread_count

NULL_ARRAY = make_constant(np.empty(0))
"""An optional array that a kernel does not access."""

SIGNAL_INTERVAL = 200_000_000
"""The nanoseconds of work after which native code returns, so that Python can raise a KeyboardInterrupt."""
_UNSET_FLAG = make_constant(np.zeros(1, np.int64))
_MAX_SCRATCH_BYTES = 2 << 30  # in total; a launch that needs more uses fewer threads


class KernelLaunch:
    """A kernel `function(task, *arrays, *scratch, **constants)`, ready to run on any arrays of the planned layouts.

    Each thread gets scratch buffers of `scratch_sizes` bytes. `cost` estimates the nanoseconds that one core needs.
    No result may depend on which thread runs a task, or when. A parameter that is a NamedTuple of pointers takes
    consecutive arrays or scratch buffers.
    """

    def __init__(
        self,
        function: Callable[..., None],
        *dtypes: DTypeLike,
        task_count: int,
        cost: float,
        scratch_sizes: Sequence[int] = (),
        **constants: object,
    ) -> None:
        self._kernel = bind(function, *dtypes, **constants)
        self.owned, self.cost, self.task_count = self._kernel.owned, cost, task_count
        word_count = count_words(self._kernel.parameters)
        self.operand_count = word_count - 1
        sizes = (round_up(size, CACHE_LINE) for size in (8 * word_count, *scratch_sizes))
        self.scratch_offsets = list(itertools.accumulate(sizes))
        """After a thread's argument block. The last is the stride between threads."""
        limits = task_count, int(cost // MIN_TASK_NANOSECONDS), _MAX_SCRATCH_BYTES // self.scratch_offsets[-1]
        self.max_thread_count = max(1, min(limits))
        self._programs: dict[int, Program] = {}  # by thread count

    def __call__(self, *arrays: np.ndarray) -> None:
        """Run on `arrays`, or append a step to the active recording."""
        if len(arrays) + len(self.scratch_offsets) - 1 != self.operand_count:
            raise TypeError(f"the kernel was given {len(arrays)} arrays, which its signature does not match")
        if recording := active_recording.get():
            return recording.add_launch(self, arrays)
        thread_count = self.choose_thread_count()
        if thread_count not in self._programs:
            self._programs[thread_count] = self._link(len(arrays), thread_count)
        self._programs[thread_count].run([*arrays], external_pool.get())

    def choose_thread_count(self) -> int:
        return 1 if self.max_thread_count == 1 else min(self.max_thread_count, get_thread_count())

    def encode(self, arrays: Sequence[Address], scratch: Address, thread_count: int) -> list[int]:
        batch_size = max(1, min(self.task_count, int(self.task_count * SIGNAL_INTERVAL // max(self.cost, 1))))
        function = self._kernel.address, self._kernel.constants
        return encode_launch(
            scratch, self.task_count, batch_size * thread_count, thread_count, function, arrays, self.scratch_offsets
        )

    def _link(self, array_count: int, thread_count: int) -> Program:
        launch_offset, scratch_offset = get_workspace_layout(array_count, self.operand_count, thread_count)
        arrays = [(FIRST_ARGUMENT_BUFFER + index, 0) for index in range(array_count)]
        code = encode_header(launch_offset, [1] * array_count)
        code += self.encode(arrays, (WORKSPACE_BUFFER, scratch_offset), thread_count)
        return Program(code, array_count, scratch_offset + thread_count * self.scratch_offsets[-1], thread_count)


get_cached_launch = cache_plans(KernelLaunch)
"""For a kernel that needs no planning, and whose constants are hashable."""


def get_elementwise_launch(
    function: Callable[..., None], size: int, cost: float, *dtypes: DTypeLike, **constants: Any
) -> KernelLaunch:
    """For a kernel that loops over `get_element_range` and has a constant `size`. `cost` is per element."""
    task_count = ceil_div(size, TASK_ELEMENTS)
    return get_cached_launch(function, *dtypes, task_count=task_count, cost=size * cost, size=size, **constants)


def run_interruptible(launch: KernelLaunch, max_task_cost: float, *arrays: np.ndarray) -> None:
    """For a kernel with tasks of up to `max_task_cost` nanoseconds. Its last array is a flag that tells it to stop.

    Only the main thread handles signals, and only outside native code, so it waits while another runs the kernel.
    """
    if max_task_cost < SIGNAL_INTERVAL:
        return launch(*arrays, _UNSET_FLAG)
    if active_recording.get():
        raise NotRecordable("a task is too long to run on the main thread")
    stop_flag = np.zeros(1, np.int64)
    if threading.current_thread() is not threading.main_thread():
        return launch(*arrays, stop_flag)
    with ThreadPoolExecutor(1, "vicinal", external_pool.set, (ExternalPool(get_thread_count(), 0),)) as executor:
        try:
            try:
                future = executor.submit(launch, *arrays, stop_flag)
            except RuntimeError:  # no thread can be started
                return launch(*arrays, stop_flag)
            future.result()
        finally:
            stop_flag[0] = 1
