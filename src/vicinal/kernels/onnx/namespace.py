"""PyTorch's operations, restricted to those whose ONNX translations are correct and have kernels in ONNX Runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vicinal.kernels.onnx.nodes import add_conv, add_conv_transpose, add_node, convert_filter, is_static
from vicinal.kernels.reference.namespaces.numpy import Correlation, Integer, State
from vicinal.kernels.reference.namespaces.torch import TorchNamespace
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array
from vicinal.ops.window import Axes


def call_without_int16(function: Callable[..., Array], *arguments: Array) -> Array:
    """For a function that selects values. ONNX Runtime has neither Where nor Clip for int16."""
    flags = [getattr(value, "dtype", None) is torch.int16 for value in arguments]
    result = function(*(value.int() if is_int16 else value for value, is_int16 in zip(arguments, flags)))
    return result.short() if any(flags) else result


@dataclass
class _Correlation:
    axes: Axes
    groups: int

    def forward(self, x: Array, filter: Array) -> Array:
        return add_conv(x.movedim(-1, 1), convert_filter(filter), None, self.axes).movedim(1, -1)

    def backprop_input(self, dy: Array, filter: Array) -> Array:
        return add_conv_transpose(dy.movedim(-1, 1), convert_filter(filter), None, self.axes, self.groups).movedim(
            1, -1
        )

    def backprop_filter(self, x: Array, dy: Array) -> Array:
        raise NotImplementedError("ONNX has no operator for the gradient of a convolution's filter")


class OnnxNamespace(TorchNamespace):
    accumulator_dtype = np.dtype(np.float32)  # many runtimes have no float64

    def accumulate(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return function(*arrays) if arrays[0].dtype == torch.float64 else super().accumulate(function, *arrays)

    def reshape(self, x: Array, shape: Sequence[Integer]) -> Array:
        is_unchanged = x.ndim == len(shape) and all(statically_known_true(a == b) for a, b in zip(x.shape, shape))
        return x if is_unchanged else x.reshape(shape)

    def where(self, condition: Array, if_true: Array | float, if_false: Array | float) -> Array:
        return call_without_int16(torch.where, condition, if_true, if_false)

    def take(self, x: Array, indices: Integer, axis: int) -> Array:
        if not isinstance(indices, torch.Tensor):
            return x.select(axis, indices)
        return add_node("Gather", [x, indices], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), axis=axis)

    def segment_sum(self, values: Array, segments: Array, segment_count: Integer) -> Array:
        """By ScatterElements, since the ScatterND of `index_add` may process duplicate indices concurrently."""
        indices = segments[(..., *(None,) * (values.ndim - 1))].expand_as(values)
        return values.new_zeros(segment_count, *values.shape[1:]).scatter_add(0, indices, values)

    def fold(self, count: Integer, body: Callable[[State, Integer], State], state: State) -> State:
        if not is_static(count):
            raise NotImplementedError("for ONNX export, a window's size or a neighbour count must not be dynamic here")
        return super().fold(int(count), body, state)

    def make_native_correlation(self, axes: Axes, filter_shape: Shape, groups: int) -> Correlation:
        return _Correlation(axes, groups)
