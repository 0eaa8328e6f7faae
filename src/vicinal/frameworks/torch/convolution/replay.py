"""A shortcut from the raw arguments of a repeated convolution to its plan.

Inside a model the CPU caches are cold, so each Python call on the way to the kernel costs about a microsecond.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from vicinal.frameworks.torch.convolution.autograd import apply_convolution, autocast_tensors, run_forward
from vicinal.frameworks.torch.convolution.fallback import Geometry, convolve_in_torch
from vicinal.frameworks.torch.convolution.planning import plan_call
from vicinal.frameworks.torch.internals import (
    count_dispatch_modes,
    is_jit_tracing,
    is_nnpack_enabled,
    is_onednn_enabled,
    is_transformed,
)
from vicinal.frameworks.torch.replay import PLAIN_TYPES, replay_call
from vicinal.runtime.dispatch import active_override
from vicinal.runtime.executables import executables, should_record, store_entry
from vicinal.runtime.registry import active_backend


def make_convolution_key(input: Tensor, weight: Tensor, bias: Tensor | None, options: Hashable) -> Hashable:
    """The signature of a call whose other arguments are `options`; None if the call may not be replayed."""
    if torch.compiler.is_dynamo_compiling() or count_dispatch_modes() or is_jit_tracing() or is_transformed():
        return None
    if has_torch_function_unary(input):
        return None
    key = options, active_backend.get(), active_override.get(), torch.get_num_threads(), is_onednn_enabled()
    try:
        for tensor in (input, weight) if bias is None else (input, weight, bias):
            if type(tensor) not in PLAIN_TYPES:
                return None
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg()  # type: ignore[assignment]
    except RuntimeError:  # a sparse or nested tensor
        return None
    return key, is_nnpack_enabled(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def replay_convolution(key: Hashable, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None unless `store_convolution` has seen `key` twice."""
    try:
        if (call := executables.get(key)) is None:
            return None
        if type(call) is Geometry:
            return convolve_in_torch(input, weight, bias, *call)  # type: ignore[arg-type]
        if call.is_half and torch.is_autocast_enabled("cpu"):
            input, weight, bias = autocast_tensors(input, weight, bias)
        if torch.is_grad_enabled() and (
            input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        ):
            input.data_ptr(), weight.data_ptr()  # raises for a tensor without storage
            return apply_convolution(input, weight, bias, call)
        if call.is_half or call.routes[0]:
            return run_forward(input, weight, bias, call)
        return replay_call(executables.get(call), (input, weight, bias))
    except (TypeError, RuntimeError, MemoryError):  # an unhashable option, a tensor without storage, or no memory
        return None


def store_convolution(key: Hashable, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
    """Follows a successful call that was not replayed. For a call that runs in PyTorch, it stores the geometry."""
    try:
        stored_call = executables.get(key)
    except TypeError:
        return
    if stored_call is not None or should_record(key):
        if torch.is_autocast_enabled("cpu"):
            input, weight, bias = autocast_tensors(input, weight, bias)
        call = plan_call(input, weight, bias, geometry, active_backend.get())
        if call is None or all(call.routes):
            store_entry(key, geometry)
        elif call is not stored_call:  # the plan is a new object after an eviction
            store_entry(key, call)
