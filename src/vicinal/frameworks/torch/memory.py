"""CPU tensors as NumPy arrays, and the allocation of results. Every storage stays resizable, as FSDP requires.

`Tensor.numpy` would mark a storage as non-resizable for good, and `torch.from_numpy` would create one that is.
"""

import ctypes
import functools
import math
import mmap
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import to_dlpack

from vicinal.frameworks.torch.internals import allocate_cpu_tensor, get_storage_use_count, reinterpret_tensor
from vicinal.ops.layout import Layout, Shape
from vicinal.ops.op import Plan, Spec
from vicinal.runtime.allocator import MAX_POOL_BYTES, MIN_POOLED_BYTES
from vicinal.runtime.device import get_torch_dtype
from vicinal.runtime.executor import get_reordered_axes

_MAX_POOLED_COUNT = 128
_MIN_HUGE_PAGE_BYTES = 4 << 20  # NumPy's threshold


class _DLPackExporter:
    """Skips the checks of `Tensor.__dlpack__`, which are slow and reject a tensor that requires a gradient."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self.tensor)


def view_as_array(tensor: Tensor) -> np.ndarray:
    """A read-only view of a CPU tensor."""
    exporter = _DLPackExporter()
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # a wrapper that outlived its `torch.func` call, which `detach` unwraps
        tensor = tensor.detach()
        address = tensor.data_ptr()
    # DLPack cannot express the negation flag, or autograd's zero tensors, which have no memory.
    exporter.tensor = tensor if address and not tensor.is_neg() else tensor.clone()
    return np.from_dlpack(exporter)


class _ArrayExporter:
    """The base of a writable array. It keeps the tensor alive."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: Tensor


def allocate_outputs(plan: Plan, is_reordered: bool) -> tuple[list[Tensor | None], list[np.ndarray | None]]:
    """Uninitialised CPU tensors in the memory order of `Executor.allocate`, and a writable view of each."""
    tensors: list[Tensor | None] = [None] * len(plan.outputs)
    arrays: list[np.ndarray | None] = [None] * len(tensors)
    for index, (allocate, interface) in _describe_outputs(plan, is_reordered):
        tensors[index] = tensor = allocate()
        if pointer := tensor.data_ptr():
            exporter = _ArrayExporter()
            exporter.tensor, exporter.__array_interface__ = tensor, {"data": (pointer, False), **interface}
            arrays[index] = np.asarray(exporter)
        else:  # an empty tensor has a null pointer, which NumPy 2.0 rejects
            arrays[index] = np.empty(interface["shape"], interface["typestr"])
    return tensors, arrays


class _OutputDescription(NamedTuple):
    allocate: Callable[[], Tensor]
    array_interface: dict[str, Any]


@functools.lru_cache(maxsize=4096)
def _describe_outputs(plan: Plan, is_reordered: bool) -> list[tuple[int, _OutputDescription]]:
    """The outputs that are present, with their indices."""
    return [
        (index, _describe_output(spec, plan.layout, is_reordered)) for index, spec in enumerate(plan.outputs) if spec
    ]


def _describe_output(spec: Spec, layout: Layout, is_reordered: bool) -> _OutputDescription:
    shape, rank = spec.shape, len(spec.shape)
    axes = get_reordered_axes(rank, layout) if is_reordered and not spec.is_weight else tuple(range(rank))
    strides = tuple(
        stride * spec.dtype.itemsize for stride in torch.empty_permuted(shape, axes, device="meta").stride()
    )
    interface = {"version": 3, "shape": shape, "typestr": spec.dtype.str, "strides": strides}
    return _OutputDescription(make_allocator(shape, strides, spec.dtype), interface)


def make_allocator(shape: Shape, byte_strides: Shape, dtype: np.dtype) -> Callable[[], Tensor]:
    """A function that returns an uninitialised, dense CPU tensor."""
    strides, byte_count = tuple(stride // dtype.itemsize for stride in byte_strides), math.prod(shape) * dtype.itemsize
    torch_dtype = get_torch_dtype(dtype)
    if byte_count < MIN_POOLED_BYTES:
        return functools.partial(allocate_cpu_tensor, shape, strides, torch_dtype)
    return lambda: reinterpret_tensor(_pool.acquire_buffer(byte_count, torch_dtype), shape, strides, 0)


class _PoolEntry(NamedTuple):
    byte_count: int
    dtype: torch.dtype
    buffer: Tensor  # a vector over all of the storage
    storage: UntypedStorage


class _StoragePool:
    """Retains the storages of recent large results, and reuses one when nothing else refers to it.

    The purpose is that of `runtime.allocator`. PyTorch does not report when a storage is released, so the limit on the
    pool's size counts the storages that are in use too.
    """

    def __init__(self) -> None:
        self._entries: list[_PoolEntry] = []  # least recently acquired first
        self._lock = threading.Lock()

    def acquire_buffer(self, byte_count: int, dtype: torch.dtype) -> Tensor:
        """A vector that only this call may use, to make a tensor on its storage."""
        # Never blocks, because a forked child may inherit the lock in the acquired state.
        if byte_count > MAX_POOL_BYTES or not self._lock.acquire(blocking=False):
            return _make_entry(byte_count, dtype).buffer
        try:
            entry = self._pop_unused(byte_count, dtype)
            if entry is None:
                self._evict_entries(MAX_POOL_BYTES - byte_count)
                entry = _make_entry(byte_count, dtype)
            self._entries.append(entry)
            return entry.buffer
        finally:
            self._lock.release()

    def _pop_unused(self, byte_count: int, dtype: torch.dtype) -> _PoolEntry | None:
        for index in range(len(self._entries) - 1, -1, -1):
            entry = self._entries[index]
            if entry[0] == byte_count and entry[1] is dtype and _count_references(entry) == _UNUSED_REFERENCE_COUNTS:
                storage = self._entries.pop(index).storage
                # Its last user may have resized it, exported it to NumPy or shared it with another process.
                if storage.nbytes() == byte_count and storage.resizable() and not storage.is_shared():
                    return entry
        return None

    def _evict_entries(self, max_bytes: int) -> None:
        total_bytes = sum(entry.byte_count for entry in self._entries)
        while total_bytes > max_bytes or len(self._entries) >= _MAX_POOLED_COUNT:
            total_bytes -= self._entries.pop(0).byte_count


def _count_references(entry: _PoolEntry) -> tuple[int, int, int]:
    """The references to the storage from Python and from C++, and those to a buffer that was just acquired."""
    return sys.getrefcount(entry[3]), get_storage_use_count(entry[3]._cdata), sys.getrefcount(entry[2])


def _make_entry(byte_count: int, dtype: torch.dtype) -> _PoolEntry:
    try:
        buffer = allocate_cpu_tensor((byte_count // dtype.itemsize,), (1,), dtype)
    except RuntimeError as error:
        raise MemoryError(f"cannot allocate {byte_count} bytes for the result") from error
    storage = buffer.untyped_storage()
    if byte_count >= _MIN_HUGE_PAGE_BYTES and sys.platform == "linux":  # fewer page faults
        offset = -storage.data_ptr() % mmap.PAGESIZE
        pages = ctypes.c_void_p(storage.data_ptr() + offset), ctypes.c_size_t(byte_count - offset)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_HUGEPAGE)
    return _PoolEntry(byte_count, dtype, buffer, storage)


_UNUSED_REFERENCE_COUNTS = _count_references(_make_entry(8, torch.uint8))
_pool = _StoragePool()
