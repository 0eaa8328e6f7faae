"""Prepared calls on CPU tensors. A call is recorded on NumPy views, and replayed on the tensors' data pointers."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vicinal.frameworks.signatures import Function
from vicinal.frameworks.torch.internals import (
    count_dispatch_modes,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_transformed,
)
from vicinal.frameworks.torch.memory import make_allocator, view_as_array
from vicinal.frameworks.torch.openmp import get_pool
from vicinal.runtime.device import HALF_DTYPES
from vicinal.runtime.dispatch import active_override
from vicinal.runtime.executables import Executable, call_with_optionals, prepare_call, should_record
from vicinal.runtime.threads import external_pool

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def make_key(static_key: Hashable, tensors: Sequence[Tensor | None]) -> tuple[object, ...]:
    """The signature of a call on plain tensors. `static_key` identifies all else that the call depends on."""
    key = [static_key, active_override.get(), torch.get_num_threads()]
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        else:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg()
    return tuple(key)


def replay_call(executable: Executable | None, operands: Sequence[Tensor | None]) -> Any:
    """The result, or None if there is no `executable` or it cannot take these tensors."""
    if torch.compiler.is_dynamo_compiling() or not executable:  # it tries the callees of any frame that it has skipped
        return None
    tensors, pointers = [], []
    try:
        for tensor in operands:
            if tensor is not None:
                pointers.append(tensor.data_ptr())
                tensors.append(tensor)
    except RuntimeError:  # a sparse tensor, or a wrapper without storage
        return None
    for allocate in executable.allocators:
        tensors.append(output := allocate())
        pointers.append(output.data_ptr())
    if not executable.program.run(tensors, get_pool(torch.get_num_threads()), pointers):
        return None
    return executable.build_result(tensors) if executable.returns_tuple else tensors[-1]


def record_if_repeated(key: Hashable, function: Function, operands: Sequence[Tensor | None]) -> None:
    """Follows a successful call that was not replayed. `function` does the same work on NumPy arrays."""
    if torch.compiler.is_dynamo_compiling() or not should_record(key):
        return
    tensors = [tensor for tensor in operands if tensor is not None]
    if not all(map(can_view_as_array, tensors)):
        return
    token = external_pool.set(get_pool(torch.get_num_threads()))
    try:
        arrays = list(map(view_as_array, tensors))
        prepare_call(key, functools.partial(call_with_optionals, function, operands), arrays, make_allocator)
    finally:
        external_pool.reset(token)


def can_view_as_array(tensor: Tensor) -> bool:
    """Whether `view_as_array` gives the tensor's own memory, in a dtype that the CPU kernels take."""
    try:
        return tensor.is_cpu and tensor.dtype not in HALF_DTYPES and not tensor.is_neg() and tensor.data_ptr() != 0
    except RuntimeError:  # a wrapper without storage
        return False


def is_observed() -> bool:
    """Whether a tracer, a transform or autocast must see the operators of the current call."""
    return is_traced() or is_any_autocast_enabled()


def is_traced() -> bool:
    """Whether a tracer or a transform sees the operators of the current call, and may wrap its tensors."""
    return torch.compiler.is_dynamo_compiling() or count_dispatch_modes() or is_jit_tracing() or is_transformed()
