"""Runs an op on real tensors, without autograd: on their device, or as NumPy views on the host."""

import functools
from typing import Any

import torch
from torch import Tensor

from vicinal.frameworks.torch.memory import allocate_outputs, view_as_array
from vicinal.frameworks.torch.openmp import get_pool
from vicinal.frameworks.torch.replay import make_key, record_if_repeated, replay_call
from vicinal.ops.op import Array, Arrays, Op, Plan
from vicinal.runtime import device, host
from vicinal.runtime.executables import executables
from vicinal.runtime.registry import get_backend
from vicinal.runtime.threads import external_pool


def execute(
    backend: str | None, op: Op, attrs: Any, inputs: Arrays, is_reordered: bool | None = None
) -> tuple[Plan, Arrays]:
    """The plan and the outputs, whose memory order is as in `Executor.allocate`."""
    if torch.compiler.is_dynamo_compiling():  # it tries the callees of any frame that it has skipped
        return torch.compiler.disable(execute)(backend, op, attrs, inputs, is_reordered)
    takes_tensors = backend is not None and get_backend(backend).array_kind == "torch"
    for tensor in inputs:
        if takes_tensors or not (tensor is None or tensor.is_cpu):
            return device.run(op, attrs, backend, inputs, is_reordered)
        if tensor is not None and tensor.dtype in device.HALF_DTYPES:
            return _execute_in_float32(backend, op, attrs, inputs, is_reordered)
    key = make_key((op, attrs, backend, is_reordered), inputs)
    if result := replay_call(executables.get(key), inputs):
        return result[0], result[1:]

    result = _execute_on_host(backend, op, attrs, inputs, is_reordered)
    record_if_repeated(key, functools.partial(run_on_arrays, backend, op, attrs, is_reordered), inputs)
    return result


def run_on_arrays(
    backend: str | None, op: Op, attrs: Any, is_reordered: bool | None, *arrays: Array
) -> tuple[Any, ...]:
    """The plan and then the outputs, as a recording needs them."""
    plan, outputs = host.run_unprepared(op, attrs, backend, arrays, (), is_reordered)
    return plan, *outputs


def _execute_on_host(
    backend: str | None, op: Op, attrs: Any, inputs: Arrays, is_reordered: bool | None
) -> tuple[Plan, Arrays]:
    arrays: Arrays = [None if tensor is None else view_as_array(tensor) for tensor in inputs]
    plan = host.EXECUTOR.plan(op, attrs, arrays)
    if is_reordered is None:
        is_reordered = host.EXECUTOR.is_reordered(arrays[1 if arrays[0] is None else 0], plan.layout)
    outputs, views = allocate_outputs(plan, is_reordered)
    token = external_pool.set(get_pool(torch.get_num_threads()))
    try:
        host.run_unprepared(op, attrs, backend, arrays, views)
    finally:
        external_pool.reset(token)
    return plan, outputs


def _execute_in_float32(
    backend: str | None, op: Op, attrs: Any, inputs: Arrays, is_reordered: bool | None
) -> tuple[Plan, Arrays]:
    """Host kernels do not take 16-bit floats."""
    plan = device.EXECUTOR.plan(op, attrs, inputs)
    upcast = [
        tensor.float() if isinstance(tensor, Tensor) and tensor.dtype in device.HALF_DTYPES else tensor
        for tensor in inputs
    ]
    results = execute(backend, op, attrs, upcast, is_reordered)[1]
    outputs = device.EXECUTOR.allocate(plan, inputs, is_reordered)
    return plan, [None if output is None else output.copy_(result) for output, result in zip(outputs, results)]
