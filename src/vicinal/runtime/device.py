"""Runs an op on torch tensors, on the device that stores them."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vicinal.ops.layout import Shape
from vicinal.ops.op import BFLOAT16, Arrays, Op, Plan, Spec
from vicinal.runtime.device_constants import get_constant_number
from vicinal.runtime.device_errors import raise_reported_error
from vicinal.runtime.device_recording import Recorder, active_recorder, call_as_step
from vicinal.runtime.dispatch import active_override
from vicinal.runtime.executables import executables, should_record, store_entry
from vicinal.runtime.executor import Executor
from vicinal.runtime.registry import Kernel, find_kernel, get_backend, get_default_backend

HALF_DTYPES = (torch.float16, torch.bfloat16)
_NULL_CONTEXT = contextlib.nullcontext()


@functools.cache
def get_torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == BFLOAT16 else getattr(torch, dtype.name)


class _DeviceExecutor(Executor):
    permute = staticmethod(torch.permute)

    def make_spec(self, shape: Shape, dtype: torch.dtype) -> Spec:
        return Spec(tuple(shape), BFLOAT16 if dtype == torch.bfloat16 else np.dtype(str(dtype).removeprefix("torch.")))

    def is_contiguous(self, array: Tensor) -> bool:
        return array.is_contiguous()

    def get_strides(self, array: Tensor) -> Sequence[int]:
        return array.stride()

    def empty(self, shape: Shape, dtype: np.dtype, like: Tensor) -> Tensor:
        return like.new_empty(shape, dtype=get_torch_dtype(dtype))

    def allocate_permuted(self, shape: Shape, axes: Shape, dtype: np.dtype, like: Tensor) -> Tensor:
        return torch.empty_permuted(shape, axes, dtype=get_torch_dtype(dtype), device=like.device)


EXECUTOR = _DeviceExecutor()


def run(
    op: Op, attrs: Any, backend: str | None, inputs: Arrays, is_reordered: bool | None = None
) -> tuple[Plan, list[Any]]:
    """The plan and the outputs, whose memory order is as in `Executor.allocate`."""
    device = inputs[1 if inputs[0] is None else 0].device
    with _disable_autocast(device):
        run_op = functools.partial(_run_unprepared, op, attrs, backend, inputs, is_reordered, device)
        return call_prepared((op, attrs, backend, is_reordered), run_op, inputs, device)


def _run_unprepared(
    op: Op, attrs: Any, backend: str | None, inputs: Arrays, is_reordered: bool | None, device: torch.device
) -> tuple[Plan, list[Any]]:
    inputs = [None if tensor is None else tensor.detach().resolve_neg() for tensor in inputs]
    plan, backend = EXECUTOR.plan(op, attrs, inputs), backend or get_default_backend(op.name, str(device))
    get_backend(backend).check_device(str(device))
    outputs, kernel = EXECUTOR.allocate(plan, inputs, is_reordered), find_kernel(op.name, backend)
    if recorder := active_recorder.get():  # a user's kernel may have effects that a replay would omit
        recorder.is_valid &= backend == "triton" and kernel is get_backend(backend).load_kernels().get(op.name)
    EXECUTOR.launch(op, plan, backend, kernel, inputs, outputs)
    call_as_step(raise_reported_error, device)  # last, to include this call's errors if it has waited for the device
    return plan, outputs


def call_prepared(
    static_key: Hashable, function: Callable[[], Any], tensors: Sequence[Tensor | None], device: torch.device
) -> Any:
    """`function()` with `device` current, replayed if possible. It depends only on `static_key` and `tensors`."""
    with torch.cuda.device(device.index) if device.type == "cuda" else _NULL_CONTEXT:
        key = None if active_recorder.get() else _make_key(static_key, tensors)
        if replay := executables.get(key):
            return replay.run(tensors)
        if key is None or not should_record(key):
            return function()
        result, replay = Recorder(tensors).record(function)
        store_entry(key, replay)
        return result


def _make_key(static_key: Hashable, tensors: Sequence[Tensor | None]) -> tuple[object, ...] | None:
    """All that the Triton back end's host code may depend on. None if a tensor has no dense storage."""
    key: list[object] = [
        static_key,
        active_override.get(),
        os.environ.get("CUDA_LAUNCH_BLOCKING"),
        torch.get_default_dtype(),
    ]
    key += torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.fp32_precision
    pointers = []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                continue
            storage = tensor.untyped_storage()
            pointers.append(pointer := tensor.data_ptr())
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()
            key += pointer % 16, pointers.index(pointer), storage.nbytes(), get_constant_number(storage)
    except RuntimeError:
        return None
    return tuple(key)


def adapt_to_host_arrays(kernel: Kernel, backend: str) -> Kernel:
    """Wrap a kernel for tensors so that it takes NumPy arrays."""
    device = torch.device("cpu")
    get_backend(backend).check_device(device.type)

    def run_kernel(plan: Plan, *arrays: np.ndarray | None) -> None:
        with _disable_autocast(device):
            kernel(plan, *(None if array is None else _convert_to_tensor(array) for array in arrays))

    return run_kernel


def can_view_as_tensor(array: np.ndarray) -> bool:
    """Torch takes neither read-only arrays nor negative strides."""
    return array.flags.writeable and min(array.strides, default=0) >= 0


def _convert_to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array if can_view_as_tensor(array) else array.copy())


def _disable_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return _NULL_CONTEXT


def is_synchronous(tensor: Tensor) -> bool:
    """Whether the host can read the values without stalling a queue, and so can raise the usual exceptions."""
    return tensor.is_cpu or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
