"""Prepared calls of the public functions on tensors."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vicinal.frameworks.op_graph import trace_graph
from vicinal.frameworks.signatures import (
    MAX_FOOTPRINT_SIZE,
    PREPARED_CALLERS,
    STATIC_TYPES,
    Function,
    are_sequences_static,
    call_substituted,
    freeze_argument,
    is_footprint,
)
from vicinal.frameworks.torch import library
from vicinal.frameworks.torch.memory import view_as_array
from vicinal.frameworks.torch.replay import PLAIN_TYPES, can_view_as_array, is_observed, record_if_repeated, replay_call
from vicinal.runtime import device
from vicinal.runtime.dispatch import active_override
from vicinal.runtime.executables import executables, should_record, store_entry
from vicinal.runtime.registry import active_backend
from vicinal.runtime.symbolic import NotRecordable


def call_with_tensors(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A public function whose first argument is a plain tensor."""
    if is_observed():
        return function(*args, **kwargs)
    if (backend := active_backend.get()) == "triton" or not args[0].is_cpu:
        return _call_on_device(function, backend, args, kwargs)
    signature: list[object] = [function, backend, active_override.get(), torch.get_num_threads()]
    tensors: list[Tensor] = []
    is_grad_enabled, needs_grad = torch.is_grad_enabled(), False
    try:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) in STATIC_TYPES:
                signature.append(value)
            elif kind is np.ndarray and is_footprint(value, kwargs):
                signature += value.dtype, value.shape, value.tobytes()
            elif kind not in PLAIN_TYPES:
                signature.append(freeze_argument(value, kwargs))
            elif tensors and _is_footprint_tensor(value, kwargs):
                signature.append(freeze_argument(footprint := view_as_array(value), {"footprint": footprint}))
            else:
                requires_grad = is_grad_enabled and value.requires_grad
                needs_grad |= requires_grad
                signature += value.shape, value.stride(), value.dtype, value.is_cpu, value.is_neg(), requires_grad
                tensors.append(value)
        for tensor in tensors if needs_grad else ():
            tensor.data_ptr()  # raises for a tensor that a graph cannot take; a replay checks this itself
        entry = executables.get(key := (len(args), *signature, *kwargs))
    except (NotRecordable, TypeError, RuntimeError, BufferError):  # the last two for a tensor without dense storage
        key, entry = (), None
    if entry and needs_grad:
        return entry.run(library.run_graph_step, tensors)
    if entry and (result := replay_call(entry, tensors)) is not None:
        return result
    result = function(*args, **kwargs)
    if key and key not in executables and are_sequences_static(args, kwargs):
        call_on_arrays = functools.partial(_call_on_arrays, function, args, kwargs, tensors)
        if not needs_grad:
            record_if_repeated(key, call_on_arrays, tensors)
        elif should_record(key) and all(map(can_view_as_array, tensors)):
            arrays, flags = list(map(view_as_array, tensors)), [tensor.requires_grad for tensor in tensors]
            store_entry(key, trace_graph(call_on_arrays, backend, arrays, flags, torch.from_numpy))
    return result


def _call_on_device(function: Function, backend: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call that needs a gradient must build autograd's graph, so only its ops are prepared."""
    values = *args, *kwargs.values()
    tensors = [value for value in values if type(value) in PLAIN_TYPES]
    key = None
    if not library.needs_gradient(tensors) and library.is_plain(tensors) and are_sequences_static(args, kwargs):
        with contextlib.suppress(NotRecordable):
            frozen = [Tensor if type(value) in PLAIN_TYPES else freeze_argument(value, kwargs) for value in values]
            key = function, backend, len(args), *frozen, *kwargs
    call = functools.partial(function, *args, **kwargs)
    return call() if key is None else device.call_prepared(key, call, tensors, args[0].device)


def _is_footprint_tensor(tensor: Tensor, kwargs: Mapping[str, Any]) -> bool:
    is_mask = tensor.dtype is torch.bool or (tensor is kwargs.get("footprint") and not tensor.requires_grad)
    return is_mask and tensor.is_cpu and tensor.numel() <= MAX_FOOTPRINT_SIZE


def _call_on_arrays(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor], *arrays: Any
) -> Any:
    """Call a public function with `arrays` for `tensors`. Any other tensor is a footprint, and becomes a constant."""

    def call_converted(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_convert, args), **{name: _convert(value) for name, value in kwargs.items()})

    return call_substituted(call_converted, args, kwargs, tensors, *arrays)


def _convert(value: object) -> object:
    return view_as_array(value) if isinstance(value, Tensor) else value


PREPARED_CALLERS.update(dict.fromkeys(PLAIN_TYPES, call_with_tensors))
