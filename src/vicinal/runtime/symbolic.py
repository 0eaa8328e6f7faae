"""Arrays that have a layout but no values. A kernel that runs on them is recorded instead of executed."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from vicinal.ops.layout import Shape

_VIEW_FUNCTIONS = {np.broadcast_to, np.expand_dims, np.flip, np.moveaxis, np.squeeze, np.swapaxes, np.transpose}


class NotRecordable(Exception):
    """The call depends on more than the layouts of its arrays, so it must run in Python every time."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A block of memory whose address differs from call to call."""

    proxy_address: int
    byte_count: int


class SymbolicArray(NDArrayOperatorsMixin):
    """A view of a buffer. It has the attributes and the views of an ndarray, and raises on any access to values."""

    __slots__ = ("_proxy", "buffer")

    def __init__(self, proxy: np.ndarray, buffer: Buffer | None = None) -> None:
        """`proxy` is never read. It makes views get exactly the strides that they get in an unrecorded call."""
        self._proxy, self.buffer = proxy, buffer or Buffer(proxy.ctypes.data, proxy.nbytes)

    @property
    def offset(self) -> int:
        """The distance in bytes from the buffer's address to the first element."""
        return self._proxy.ctypes.data - self.buffer.proxy_address

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags"):
            return getattr(self._proxy, name)
        if name.startswith("__"):  # NumPy probes for optional protocols
            raise AttributeError(name)
        raise NotRecordable(f"{name} needs the array's values")

    def __len__(self) -> int:
        return len(self._proxy)

    def __getitem__(self, index: Any) -> "SymbolicArray":
        entries = index if isinstance(index, tuple) else (index,)
        if not all(entry is None or entry is ... or isinstance(entry, slice | int | np.integer) for entry in entries):
            raise NotRecordable("advanced indexing copies the array's values")
        return SymbolicArray(self._proxy[entries if ... in entries else (*entries, ...)], self.buffer)

    def transpose(self, *axes: Any) -> "SymbolicArray":
        return SymbolicArray(self._proxy.transpose(*axes), self.buffer)

    def swapaxes(self, first_axis: int, second_axis: int) -> "SymbolicArray":
        return SymbolicArray(self._proxy.swapaxes(first_axis, second_axis), self.buffer)

    def view(self, dtype: np.dtype) -> "SymbolicArray":
        return SymbolicArray(self._proxy.view(dtype), self.buffer)

    def view_strided(self, shape: Shape, element_strides: Shape) -> "SymbolicArray":
        strides = [stride * self.itemsize for stride in element_strides]
        return SymbolicArray(np.ndarray(shape, self.dtype, self._proxy, 0, strides), self.buffer)

    def reshape(self, *shape: Any) -> "SymbolicArray":
        if not can_reshape_without_copy(self._proxy, shape if np.ndim(shape[0]) == 0 else shape[0]):
            raise NotRecordable(f"reshaping strides {self.strides} to shape {shape} copies the array's values")
        return SymbolicArray(self._proxy.reshape(*shape), self.buffer)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> "SymbolicArray":
        if function is np.reshape:
            return self.reshape(args[1])
        if function not in _VIEW_FUNCTIONS:
            raise NotRecordable(f"{function.__name__} needs the array's values")
        return SymbolicArray(function(self._proxy, *args[1:], **kwargs), self.buffer)

    def _reject_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotRecordable("the operation needs the array's values")

    __array__ = __array_ufunc__ = __setitem__ = __bool__ = __int__ = __float__ = __index__ = _reject_access


def compute_row_major_strides(shape: Shape, dtype: np.dtype) -> Shape:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def make_symbolic_array(shape: Shape, dtype: np.dtype) -> SymbolicArray:
    """A new buffer. It takes no memory, because its proxy's strides point beyond the one element that exists."""
    return SymbolicArray(as_strided(np.empty(1, dtype), shape, compute_row_major_strides(shape, dtype)))


def can_reshape_without_copy(array: np.ndarray, shape: Sequence[int]) -> bool:
    """Whether every discontinuity in the strides of `array` falls between two axes of `shape`, which may hold −1."""
    if array.flags.c_contiguous:
        return True
    sizes = [array.size // -math.prod(shape) if size == -1 else size for size in shape]
    boundaries = {math.prod(sizes[:index]) for index in range(len(sizes))}
    axes, outer_size = [(size, stride) for size, stride in zip(array.shape, array.strides) if size > 1], 1
    for (size, stride), (next_size, next_stride) in itertools.pairwise(axes):
        outer_size *= size
        if stride != next_size * next_stride and outer_size not in boundaries:
            return False
    return True


@dataclass(frozen=True)
class Operand:
    """What remains of a symbolic array once the recording is complete."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def make_operand(array: SymbolicArray) -> Operand:
    return Operand(array.buffer, array.offset, array.shape, array.strides, array.dtype)
