"""Runs an op on NumPy arrays, or appends it to the active recording."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from vicinal.forking import import_lazily
from vicinal.ops.layout import Shape
from vicinal.ops.op import Arrays, Op, Plan, Spec
from vicinal.runtime.allocator import empty
from vicinal.runtime.executables import call_prepared
from vicinal.runtime.executor import Executor
from vicinal.runtime.recording import active_recording, is_symbolic, make_constant
from vicinal.runtime.registry import find_kernel, get_backend
from vicinal.runtime.symbolic import NotRecordable


class _HostExecutor(Executor):
    @staticmethod
    def permute(array: np.ndarray, axes: Shape) -> np.ndarray:
        return array.transpose(axes)

    def make_spec(self, shape: Shape, dtype: np.dtype) -> Spec:
        return Spec(shape, dtype)

    def is_contiguous(self, array: np.ndarray) -> bool:
        return array.flags.c_contiguous

    def get_strides(self, array: np.ndarray) -> Sequence[int]:
        return [stride // array.itemsize for stride in array.strides]

    def empty(self, shape: Shape, dtype: np.dtype, like: np.ndarray) -> np.ndarray:
        return empty(shape, dtype)

    def allocate_permuted(self, shape: Shape, axes: Shape, dtype: np.dtype, like: np.ndarray) -> np.ndarray:
        return empty(tuple(map(shape.__getitem__, axes)), dtype).transpose(tuple(map(axes.index, range(len(axes)))))


EXECUTOR = _HostExecutor()
_graph_lock = threading.Lock()


def run(op: Op, attrs: Any, backend: str | None, inputs: Arrays, outputs: Arrays = ()) -> tuple[Plan, Arrays]:
    """The plan and the outputs. Unless they are given, the outputs keep the memory order of the first input."""
    if recording := active_recording.get():
        if recording.trace_op:
            return recording.trace_op(op, attrs, inputs)
        return run_unprepared(op, attrs, backend, inputs, outputs)

    def run_op(*operands: np.ndarray) -> tuple[Any, ...]:
        plan, results = run_unprepared(op, attrs, backend, operands[: len(inputs)], operands[len(inputs) :])
        return (plan,) if outputs else (plan, *results)

    plan, *results = call_prepared((op, attrs, backend), run_op, (*inputs, *outputs))
    return plan, outputs or results


def run_unprepared(
    op: Op, attrs: Any, backend: str | None, inputs: Arrays, outputs: Arrays = (), is_reordered: bool | None = None
) -> tuple[Plan, Arrays]:
    """`run` without the cache of prepared calls. `is_reordered` is as in `Executor.allocate`."""
    plan, backend = EXECUTOR.plan(op, attrs, inputs), backend or "cpu"
    kernel = find_kernel(op.name, backend)
    if active_recording.get():
        if not getattr(kernel, "is_recordable", False):
            raise NotRecordable(f"the kernel for {op.name!r} on {backend!r} is not recordable")
        inputs = [array if array is None or is_symbolic(array) else make_constant(array.copy("K")) for array in inputs]
    if get_backend(backend).array_kind == "torch":
        kernel = import_lazily("vicinal.runtime.device").adapt_to_host_arrays(kernel, backend)
    inputs = [array if array is None or array.flags.aligned else array.copy() for array in inputs]
    outputs = outputs or EXECUTOR.allocate(plan, inputs, is_reordered)
    EXECUTOR.launch(op, plan, backend, kernel, inputs, outputs)
    return plan, outputs


def run_serialized(
    op: Op, attrs: Any, backend: str | None, inputs: Arrays, outputs: Arrays = ()
) -> tuple[Plan, Arrays]:
    """`run` for a graph, which starts independent ops concurrently: all but the first would get one thread each."""
    with _graph_lock if backend in (None, "cpu") else contextlib.nullcontext():
        return run(op, attrs, backend, inputs, outputs)
