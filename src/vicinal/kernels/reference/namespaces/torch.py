"""The "torch" back end: PyTorch's operations, on the tensors' device. Convolutions run on oneDNN or cuDNN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from vicinal.kernels.reference import IMPLEMENTATIONS, make_kernels
from vicinal.kernels.reference.namespaces.numpy import Correlation, Integer, Namespace
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Arrays, Plan
from vicinal.ops.window import Axes
from vicinal.runtime.device import HALF_DTYPES, get_torch_dtype


class _Correlation:
    """PyTorch pads symmetrically. On an axis where that gives the wrong output size, the input is padded first."""

    def __init__(self, axes: Axes, filter_shape: Shape, groups: int) -> None:
        self.axes, self.filter_shape, self.groups = axes, filter_shape, groups
        symmetric_flags = [(axis.size + 2 * axis.before - axis.extent) // axis.stride + 1 == axis.out for axis in axes]
        self.pads = [
            (0, 0) if is_symmetric else (axis.before, axis.after) for axis, is_symmetric in zip(axes, symmetric_flags)
        ]
        native_pads = [axis.before if is_symmetric else 0 for axis, is_symmetric in zip(axes, symmetric_flags)]
        strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
        self.geometry = strides, native_pads, dilations, False, [0] * len(axes), groups

    def forward(self, x: Array, filter: Array) -> Array:
        y = torch.convolution(self._convert_input(x), self._convert_filter(filter), None, *self.geometry)
        return y.movedim(1, -1)

    def backprop_input(self, dy: Array, filter: Array) -> Array:
        sizes = [axis.size + sum(pads) for axis, pads in zip(self.axes, self.pads)]
        template = dy.new_empty(len(dy), *sizes, self.groups * self.filter_shape[-2]).movedim(-1, 1)
        dx = self._compute_gradient(0, dy, template, self._convert_filter(filter))
        crop = (slice(pads[0], pads[0] + axis.size) for axis, pads in zip(self.axes, self.pads))
        return dx[..., *crop].movedim(1, -1)

    def backprop_filter(self, x: Array, dy: Array) -> Array:
        template = self._convert_filter(x.new_empty(self.filter_shape))
        return self._compute_gradient(1, dy, self._convert_input(x), template).movedim((0, 1), (-1, -2))

    def _convert_input(self, x: Array) -> Array:
        pads = [pad for pair in reversed(self.pads) for pad in pair]
        return torch.nn.functional.pad(x.movedim(-1, 1), pads) if any(pads) else x.movedim(-1, 1)

    def _convert_filter(self, filter: Array) -> Array:
        return filter.movedim((-1, -2), (0, 1)).contiguous()

    def _compute_gradient(self, operand: int, dy: Array, x: Array, weight: Array) -> Array:
        output_mask = [index == operand for index in range(3)]
        gradients = torch.ops.aten.convolution_backward(dy.movedim(-1, 1), x, weight, None, *self.geometry, output_mask)
        return gradients[operand]


class TorchNamespace(Namespace):
    module = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "mps":  # MPS has no float64
            self.accumulator_dtype = np.dtype(np.float32)

    def dtype(self, x: Array) -> Any:
        name = str(x.dtype).removeprefix("torch.")
        return x.dtype if x.dtype in HALF_DTYPES else np.dtype(name)

    def astype(self, x: Array, dtype: DTypeLike) -> Array:
        return x.to(_to_torch_dtype(dtype))

    def constant(self, values: np.ndarray) -> Array:
        return torch.as_tensor(values, device=self.device)

    def arange(self, count: Integer) -> Array:
        return torch.arange(count, device=self.device)

    def full(self, shape: Sequence[Integer], value: float, dtype: DTypeLike) -> Array:
        return torch.full(shape, value, dtype=_to_torch_dtype(dtype), device=self.device)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return x.permute(order)

    def einsum(self, subscripts: str, a: Array, b: Array) -> Array:
        return torch.einsum(subscripts, a, b)

    def take(self, x: Array, indices: Integer, axis: int) -> Array:
        return x[(*(slice(None),) * axis, indices)]

    def take_along(self, x: Array, indices: Array) -> Array:
        return x.gather(-1, indices)

    def segment_sum(self, values: Array, segments: Array, segment_count: Integer) -> Array:
        return values.new_zeros(segment_count, *values.shape[1:]).index_add_(0, segments, values)

    def argsort(self, x: Array) -> Array:
        return x.argsort(dim=-1, stable=True)

    def searchsorted(self, ascending: Array, values: Array, side: str) -> Array:
        return super().searchsorted(ascending.contiguous(), values.contiguous(), side)

    def make_native_correlation(self, axes: Axes, filter_shape: Shape, groups: int) -> Correlation:
        return _Correlation(axes, filter_shape, groups)


def _to_torch_dtype(dtype: DTypeLike | torch.dtype) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else get_torch_dtype(np.dtype(dtype))


def _run_implementation(name: str, plan: Plan, inputs: Arrays, outputs: Arrays) -> None:
    if not name.startswith("conv"):  # the native convolutions already accumulate in float32
        inputs = [x.float() if x is not None and x.dtype in HALF_DTYPES else x for x in inputs]
    device = next(x.device for x in inputs if x is not None)
    for output, result in zip(outputs, IMPLEMENTATIONS[name](TorchNamespace(device), plan, *inputs)):
        if output is not None:
            output.copy_(result)


KERNELS = make_kernels(_run_implementation)
