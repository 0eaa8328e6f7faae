"""Prepared calls of the public functions: the signature that identifies one, and the recording of the function."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from vicinal.runtime.dispatch import active_override
from vicinal.runtime.executables import executables, prepare_call, should_record
from vicinal.runtime.registry import active_backend
from vicinal.runtime.symbolic import NotRecordable
from vicinal.runtime.threads import external_pool, get_num_threads

Function = Callable[..., Any]

STATIC_TYPES = {type(None), bool, int, float, str, tuple, np.int32, np.int64, np.float32, np.float64}
"""An argument of one of these types is part of the signature by value."""
_MAX_LIST_LENGTH = 8
MAX_FOOTPRINT_SIZE = 1 << 14
"""A footprint of up to this many elements is part of the signature by value, so it is decomposed only once."""
_BOOL = np.dtype(bool)


def call_with_arrays(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`function(*args, **kwargs)`, whose first argument is an ndarray. This is the hot path of a small call."""
    signature: list[object] = [
        function,
        active_backend.get(),
        active_override.get(),
        external_pool.get() or get_num_threads(),
    ]
    arrays: list[np.ndarray] = []
    try:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) is not np.ndarray:
                signature.append(value if kind in STATIC_TYPES else freeze_argument(value, kwargs))
            elif arrays and (kwargs or value.dtype is _BOOL) and is_footprint(value, kwargs):
                signature += value.dtype, value.shape, value.tobytes()
            else:
                signature += value.shape, value.strides, value.dtype
                arrays.append(value)
        executable = executables.get(key := (len(args), *signature, *kwargs) if kwargs else tuple(signature))
    except (NotRecordable, TypeError):  # the latter for a sequence that holds a list or an array
        key, executable = (), None
    if executable and (result := executable.run_on_arrays(arrays)) is not None:
        return result
    result = function(*args, **kwargs)
    if key and should_record(key) and are_sequences_static(args, kwargs):
        prepare_call(key, functools.partial(call_substituted, function, args, kwargs, arrays), arrays)
    return result


def freeze_argument(value: Any, kwargs: Mapping[str, Any]) -> Hashable:
    """An argument that is part of the signature by value. Raises NotRecordable for one that cannot be."""
    if (kind := type(value)) in STATIC_TYPES:
        return value
    if kind is np.ndarray and is_footprint(value, kwargs):
        return value.dtype, value.shape, value.tobytes()
    if kind is list and len(value) <= _MAX_LIST_LENGTH:
        return tuple(value)
    raise NotRecordable(f"an argument has type {kind.__name__}")


def is_footprint(array: np.ndarray, kwargs: Mapping[str, Any]) -> bool:
    return (array.dtype is _BOOL or array is kwargs.get("footprint")) and array.size <= MAX_FOOTPRINT_SIZE


def are_sequences_static(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether each sequence holds only integers or integer pairs, so that an equal sequence has the same meaning."""
    entries = [entry for value in (*args, *kwargs.values()) if isinstance(value, list | tuple) for entry in value]
    numbers = [number for entry in entries for number in (entry if type(entry) is tuple else (entry,))]
    return all(type(number) is int or isinstance(number, np.integer) for number in numbers)


def call_substituted(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], originals: Sequence[Any], *substitutes: Any
) -> Any:
    """Call `function` with `substitutes` for `originals`, which are some of the arguments, in their order."""
    values, pending = [*args, *kwargs.values()], list(zip(originals, substitutes))
    for index, value in enumerate(values):
        if pending and value is pending[0][0]:
            values[index] = pending.pop(0)[1]
    return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))


PREPARED_CALLERS: dict[type, Callable[[Function, Sequence[Any], Mapping[str, Any]], Any]] = {
    np.ndarray: call_with_arrays
}
"""By the type of a public function's first argument. An adapter adds its own when it is imported."""
