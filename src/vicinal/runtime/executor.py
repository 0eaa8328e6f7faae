"""Runs an op on any kind of array: plan, check, allocate, then call the back end's kernel."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vicinal.ops.layout import Layout, Shape
from vicinal.ops.op import Array, Arrays, Op, Plan, Spec
from vicinal.runtime.recording import call_check
from vicinal.runtime.registry import Kernel


def view_channels_last(array: Array, layout: Layout, permute: Callable[[Array, Shape], Array]) -> Array:
    """A [batch, *spatial, channels] view."""
    dims = layout.spatial_dims
    if array.ndim == dims:
        return array[None, ..., None]
    if array.ndim == dims + 1:
        array = array[None]
    return permute(array, (0, *range(2, dims + 2), 1)) if layout.channels_first else array


@functools.cache
def get_reordered_axes(rank: int, layout: Layout) -> Shape:
    """The axes from outermost to innermost in memory, when the channel axis is stored opposite to `layout`."""
    axes, opposite = list(range(rank)), layout._replace(channels_first=not layout.channels_first)
    axes.insert(opposite.get_channel_axis(rank), axes.pop(layout.get_channel_axis(rank)))
    return tuple(axes)


class Executor(ABC):
    """A subclass defines the layout and the allocation of one kind of array."""

    permute: Callable[[Array, Shape], Array]

    @abstractmethod
    def make_spec(self, shape: Shape, dtype: Any) -> Spec: ...

    @abstractmethod
    def is_contiguous(self, array: Array) -> bool: ...

    @abstractmethod
    def get_strides(self, array: Array) -> Sequence[int]:
        """In elements."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype, like: Array) -> Array: ...

    @abstractmethod
    def allocate_permuted(self, shape: Shape, axes: Shape, dtype: np.dtype, like: Array) -> Array:
        """As `empty`, with `axes` listed from outermost to innermost in memory."""

    def plan(self, op: Op, attrs: Any, inputs: Arrays) -> Plan:
        return _plan_cached(
            self, op, attrs, *[None if array is None else (array.shape, array.dtype) for array in inputs]
        )

    def allocate(self, plan: Plan, inputs: Arrays, is_reordered: bool | None = None) -> list[Array]:
        """The outputs. `is_reordered` selects their memory order, which by default is that of the first input."""
        first = inputs[1 if inputs[0] is None else 0]
        if self.is_reordered(first, plan.layout) if is_reordered is None else is_reordered:
            return [spec and self._allocate_reordered(spec, plan.layout, first) for spec in plan.outputs]
        return [spec and self.empty(spec.shape, spec.dtype, first) for spec in plan.outputs]

    def launch(self, op: Op, plan: Plan, backend: str, kernel: Kernel, inputs: Arrays, outputs: Arrays) -> None:
        """Check the inputs' values, and fill the outputs. A kernel whose `checks_values` is true does the former."""
        layout, permute, arrays, is_empty = plan.layout, self.permute, list(inputs), True
        for index in range(op.data_input_count):
            if arrays[index] is not None:
                arrays[index] = view_channels_last(arrays[index], layout, permute)
        for spec, output in zip(plan.outputs, outputs):
            is_empty = is_empty and (spec is None or 0 in spec.shape)
            arrays.append(output if spec is None or spec.is_weight else view_channels_last(output, layout, permute))
        if op.check and (is_empty or not getattr(kernel, "checks_values", False)):
            call_check(op.check, plan, *arrays[: len(inputs)])
        if is_empty:
            return
        try:
            kernel(plan, *arrays)
        except NotImplementedError as reason:
            raise NotImplementedError(
                f"the back end {backend!r} does not support this call of {op.name!r}: {reason}"
            ) from None

    def is_reordered(self, array: Array, layout: Layout) -> bool:
        """Whether the channel axis is stored opposite to `layout`, as in torch's channels_last."""
        dims = layout.spatial_dims
        if array.ndim == dims or (not layout.channels_first and self.is_contiguous(array)):
            return False
        strides = self.get_strides(array)
        if layout.channels_first:
            # With one channel the two orders differ only in that channel's stride.
            column, channel, sample = strides[-1], strides[-dims - 1], array.shape[-dims - 1 :]
            return channel == 1 and column >= sample[0] and any(size != 1 for size in sample)
        return strides[-2] == 1 and strides[-1] > 1 and array.shape[-1] > 1

    def _allocate_reordered(self, spec: Spec, layout: Layout, like: Array) -> Array:
        if spec.is_weight:
            return self.empty(spec.shape, spec.dtype, like)
        return self.allocate_permuted(spec.shape, get_reordered_axes(len(spec.shape), layout), spec.dtype, like)


@functools.lru_cache(maxsize=4096)
def _plan_cached(executor: Executor, op: Op, attrs: Any, *specs: Any) -> Plan:
    return op.plan(attrs, *(spec and executor.make_spec(*spec) for spec in specs))
