"""The values of a lowered graph: strided views of float32 storages that have no memory yet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vicinal.ops.layout import Shape


@dataclass(frozen=True, eq=False)
class Storage:
    size: int


class View(NamedTuple):
    """Strides and the offset are in elements."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def long_axes(self) -> list[tuple[int, int]]:
        """The size and the stride of each axis that has more than one element."""
        return [(size, stride) for size, stride in zip(self.shape, self.strides) if size > 1]

    @property
    def memory_order(self) -> Shape:
        """The axes from outermost to innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    @property
    def is_contiguous(self) -> bool:
        return self.has_layout_of(allocate_view(self.shape))

    @property
    def fills_storage(self) -> bool:
        return self.size == self.storage.size and self.permute(self.memory_order).is_contiguous

    def has_layout_of(self, other: "View") -> bool:
        return self.shape == other.shape and self.long_axes == other.long_axes

    def permute(self, axes: Sequence[int]) -> "View":
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def narrow(self, axis: int, start: int, size: int) -> "View":
        shape = tuple(size if index == axis else old_size for index, old_size in enumerate(self.shape))
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])

    def move_channels_last(self) -> "View":
        return self.permute(get_channels_last_order(len(self.shape)))

    def to_meta_tensor(self) -> Tensor:
        """For computing views with PyTorch's own operators."""
        return torch.empty(self.storage.size, device="meta").as_strided(self.shape, self.strides, self.offset)

    def with_layout(self, tensor: Tensor) -> "View":
        return View(self.storage, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def reshape(self, *shape: int) -> "View":
        """Raises RuntimeError if that needs a copy."""
        return self.with_layout(self.to_meta_tensor().view(shape))


def get_channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def allocate_view(shape: Sequence[int], memory_order: Sequence[int] | None = None) -> View:
    """A dense view of a new storage."""
    strides, size = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if memory_order is None else memory_order):
        strides[axis], size = size, size * shape[axis]
    return View(Storage(size), tuple(shape), tuple(strides))


def allocate_channels_last(shape: Sequence[int]) -> View:
    return allocate_view(shape, get_channels_last_order(len(shape)))


def make_strided_view(shape: Shape, strides: Shape) -> View:
    """A view of a new storage that ends at its last element."""
    return View(Storage(1 + sum((size - 1) * stride for size, stride in zip(shape, strides))), shape, strides)
