"""How work is split into tasks."""

from vicinal.kernels.cpu.compiler.jit import inline

MIN_TASK_NANOSECONDS = 12_000
"""The least work for which handing a task to another thread pays off."""

TASK_ELEMENTS = 1 << 14
"""The size of a task in a kernel that does little more than read and write each element."""


def count_tasks(cost: float, thread_count: int, tasks_per_thread: int) -> int:
    """The number of tasks that balances `cost` nanoseconds of work."""
    return 1 if thread_count == 1 else max(1, min(tasks_per_thread * thread_count, int(cost // MIN_TASK_NANOSECONDS)))


@inline
def get_element_range(task: int, size: int, stride: int) -> range:
    """The offsets of a task's tiles, in an elementwise kernel over `size` elements."""
    return range(task * TASK_ELEMENTS, min((task + 1) * TASK_ELEMENTS, size), stride)
