"""The cache of prepared calls. A repeated call is a lookup, the allocation of its results and one native call.

A signature is recorded after its second successful call, so inputs whose sizes change on every call pay no recording.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from vicinal.forking import import_lazily
from vicinal.ops.layout import Shape
from vicinal.runtime.allocator import MIN_POOLED_BYTES, empty
from vicinal.runtime.dispatch import active_override
from vicinal.runtime.plan_cache import count_bytes
from vicinal.runtime.recording import Recording, active_recording
from vicinal.runtime.symbolic import NotRecordable, Operand, SymbolicArray, compute_row_major_strides, make_operand
from vicinal.runtime.threads import get_thread_count

_MAX_ENTRY_COUNT = 4096
_MAX_TOTAL_BYTES = 32 << 20  # of the keys, tables and constants that the entries retain
_MAX_ENTRY_BYTES = _MAX_TOTAL_BYTES // 8


AllocatorFactory = Callable[[Shape, Shape, np.dtype], Callable[[], Any]]


def _fills_buffer(output: Operand) -> bool:
    extent = sum((size - 1) * stride for size, stride in zip(output.shape, output.strides)) + output.dtype.itemsize
    return output.offset == 0 and 0 not in output.shape and extent == output.byte_count == output.buffer.byte_count


def make_array_allocator(shape: Shape, strides: Shape, dtype: np.dtype) -> Callable[[], np.ndarray]:
    size = math.prod(shape)
    allocate = np.empty if size * dtype.itemsize < MIN_POOLED_BYTES else empty
    if strides == compute_row_major_strides(shape, dtype):
        return functools.partial(allocate, shape, dtype)
    return lambda: np.ndarray(shape, dtype, allocate((size,), dtype), 0, strides)


class Executable:
    """A linked recording. Its program takes the arguments, followed by one new array from each of `allocators`."""

    def __init__(
        self, recording: Recording, arguments: Sequence[SymbolicArray], result: Any, make_allocator: AllocatorFactory
    ) -> None:
        entries = result if isinstance(result, tuple) else (result,)
        self._template = [None if isinstance(entry, SymbolicArray) else entry for entry in entries]
        self._output_indices = [index for index, entry in enumerate(entries) if isinstance(entry, SymbolicArray)]
        self.returns_tuple = isinstance(result, tuple)
        outputs = [make_operand(entries[index]) for index in self._output_indices]
        operands = [*map(make_operand, arguments), *outputs]
        buffers = [operand.buffer for operand in operands]
        if len(set(buffers)) < len(buffers) or not all(map(_fills_buffer, outputs)):
            raise NotRecordable("each result must be a whole new array")
        if any(isinstance(entry, np.ndarray) for entry in entries):
            raise NotRecordable("a constant result would be shared between calls")
        linker = import_lazily("vicinal.kernels.cpu.parallel.linker")
        self.program = linker.link_recording(recording, operands)
        self.owned = self.program.owned
        self.allocators = [make_allocator(output.shape, output.strides, output.dtype) for output in outputs]

    def run_on_arrays(self, arrays: list[np.ndarray]) -> Any:
        """The result, or None if an array is misaligned. Appends the outputs to `arrays`."""
        for allocate in self.allocators:
            arrays.append(allocate())
        if not self.program.run(arrays):
            return None
        return self.build_result(arrays) if self.returns_tuple else arrays[-1]

    def build_result(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The recorded function's tuple, made of the outputs at the end of `arrays`."""
        entries = self._template.copy()
        for position, index in enumerate(self._output_indices, -len(self._output_indices)):
            entries[index] = arrays[position]
        return tuple(entries)


executables: dict[Hashable, Any] = {}
"""By signature, oldest first: an Executable, an adapter's graph of ops, or None for a call that cannot be recorded.

No lock guards it, since a fork could leave one held.
"""
_seen_hashes: set[int] = set()
_entry_bytes: dict[Hashable, int] = {}


def call_prepared(
    static_key: Hashable, function: Callable[..., tuple[Any, ...]], operands: Sequence[np.ndarray | None]
) -> tuple[Any, ...]:
    """`function(*operands)`, replayed if possible. `static_key` identifies `function` and all that it depends on."""
    layouts = [None if array is None else (array.shape, array.strides, array.dtype) for array in operands]
    key = static_key, active_override.get(), get_thread_count(), *layouts
    arrays = [array for array in operands if array is not None]
    if (executable := executables.get(key)) and (result := executable.run_on_arrays(arrays.copy())):
        return result
    result = function(*operands)
    if should_record(key):
        prepare_call(key, functools.partial(call_with_optionals, function, operands), arrays)
    return result


def call_with_optionals(function: Callable[..., Any], operands: Sequence[object], *arrays: np.ndarray) -> Any:
    """Call `function` with `arrays` for those of `operands` that are not None."""
    remaining = iter(arrays)
    return function(*[None if operand is None else next(remaining) for operand in operands])


def should_record(key: Hashable) -> bool:
    """Count a successful call that was not replayed. True if its signature `key` has occurred before."""
    if (key_hash := hash(key)) in _seen_hashes:
        override = active_override.get()
        return key not in executables and not (override and override.reports)
    if len(_seen_hashes) >= 2 * _MAX_ENTRY_COUNT:
        _seen_hashes.clear()
    _seen_hashes.add(key_hash)
    return False


def prepare_call(
    key: Hashable,
    function: Callable[..., Any],
    arrays: Sequence[np.ndarray],
    make_allocator: AllocatorFactory = make_array_allocator,
) -> None:
    """Record `function` on symbolic arrays with the layouts of `arrays`, and store the result under `key`."""
    executable = None
    with contextlib.suppress(Exception):  # the call itself has succeeded, so nothing here may fail it
        executable = record_call(function, arrays, make_allocator)
    store_entry(key, executable)


def record_call(
    function: Callable[..., Any], arrays: Sequence[np.ndarray], make_allocator: AllocatorFactory = make_array_allocator
) -> Executable:
    recording, arguments = Recording(), list(map(SymbolicArray, arrays))
    token = active_recording.set(recording)
    try:
        result = function(*arguments)
    finally:
        active_recording.reset(token)
    return Executable(recording, arguments, result, make_allocator)


def store_entry(key: Hashable, entry: object) -> None:
    if (byte_count := count_bytes((key, entry))) > _MAX_ENTRY_BYTES:
        entry, byte_count = None, count_bytes(key)
    while len(_entry_bytes) >= _MAX_ENTRY_COUNT or sum(list(_entry_bytes.values())) + byte_count > _MAX_TOTAL_BYTES:
        for old_key in list(_entry_bytes)[: len(_entry_bytes) // 2 + 1]:
            executables.pop(old_key, None)
            _entry_bytes.pop(old_key, None)
    _entry_bytes[key], executables[key] = byte_count, entry


def clear_executables() -> None:
    executables.clear()
    _entry_bytes.clear()
    _seen_hashes.clear()
