"""Records the native launches of a call, so that later calls with the same signature can replay them.

A kernel is written once. On NumPy arrays each launch runs immediately. On symbolic arrays each launch is appended to
the active recording, and the rest of the kernel's Python code, which selects and plans, never runs again.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vicinal.runtime.symbolic import NotRecordable, Operand, SymbolicArray, make_operand

K = TypeVar("K", bound=Callable[..., None])


class LaunchStep(NamedTuple):
    launch: Any  # a KernelLaunch, which is defined in a higher layer
    operands: list[Operand | np.ndarray]


@dataclass
class HostStep:
    """A Python call. With a `flag`, it is made only if that is set, and then replaces the steps before `stop`."""

    function: Callable[..., None]
    operands: list[Any]
    flag: Operand | None
    stop: int


@dataclass
class Recording:
    steps: list[LaunchStep | HostStep] = field(default_factory=list)
    trace_op: Callable[..., Any] | None = None
    """If set, it takes each op with its attributes and inputs, and no kernel is recorded."""
    max_step_count: int = 4096

    def add_launch(self, launch: Any, arrays: tuple[Any, ...]) -> None:
        if len(self.steps) >= self.max_step_count:
            raise NotRecordable(f"the call has more than {self.max_step_count} steps")
        self.steps.append(LaunchStep(launch, list(map(_capture_argument, arrays))))

    def add_host_call(self, function: Callable[..., None], arguments: tuple[Any, ...], flag: Any = None) -> HostStep:
        operands = list(map(_capture_argument, arguments))
        self.steps.append(step := HostStep(function, operands, _capture_argument(flag), len(self.steps) + 1))
        return step


active_recording: ContextVar[Recording | None] = ContextVar("vicinal_recording", default=None)


def _capture_argument(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        # Python code could read it back before any launch has written it.
        raise NotRecordable("a recorded step takes only symbolic arrays and read-only constants")
    return make_operand(value) if isinstance(value, SymbolicArray) else value


def recordable(kernel: K) -> K:
    """Marks a kernel that also takes symbolic arrays.

    It gets temporary arrays from `allocator.empty`, and accesses values only through launches and `call_if`.
    """
    kernel.is_recordable = True  # type: ignore[attr-defined]
    return kernel


def checks_values(kernel: K) -> K:
    """Marks a kernel that validates the values of its inputs, so that the executor skips its op's `check`."""
    kernel.checks_values = True  # type: ignore[attr-defined]
    return kernel


def call_check(check: Callable[..., None], *arguments: Any) -> None:
    """Call a function that only validates. If it reads a symbolic array's values, every replay calls it."""
    try:
        check(*arguments)
    except NotRecordable:
        if recording := active_recording.get():
            recording.add_host_call(check, arguments)
        else:
            raise


def is_symbolic(array: np.ndarray | None) -> bool:
    return isinstance(array, SymbolicArray)


def make_constant(array: np.ndarray) -> np.ndarray:
    """A read-only view, which a recording may retain. Nothing may modify `array` afterwards."""
    constant = array.view()
    constant.flags.writeable = False
    return constant


def call_if(
    flag: np.ndarray, function: Callable[..., None], *arguments: Any, otherwise: Callable[[], None] | None = None
) -> None:
    """Call `function(*arguments)` if any byte of the contiguous array `flag` is non-zero, and `otherwise()` if not.

    `function` always gets NumPy arrays, so it may read values. It must get every array through `arguments`.
    """
    if recording := active_recording.get():
        step = recording.add_host_call(function, arguments, flag)
        if otherwise:
            otherwise()
            step.stop = len(recording.steps)
    elif np.count_nonzero(flag.view(np.uint8)):
        function(*arguments)
    elif otherwise:
        otherwise()
