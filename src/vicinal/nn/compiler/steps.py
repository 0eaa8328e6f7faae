"""The steps of a lowered graph. A kernel step fills its `output` from its `inputs`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from torch.fx import Node

from vicinal.kernels.cpu.convolution.dispatch import conv_transpose, correlate
from vicinal.kernels.cpu.convolution.problem import split_group_axis
from vicinal.kernels.cpu.primitives.affine import apply_affine
from vicinal.kernels.cpu.primitives.copy import copy_into
from vicinal.kernels.cpu.primitives.epilogue import Activation
from vicinal.nn.compiler.views import View
from vicinal.ops.window import Axes
from vicinal.runtime.frozen import freeze_array
from vicinal.runtime.recording import make_constant

Operand: TypeAlias = View | np.ndarray | None


class Step:
    """Steps compare by identity."""

    @property
    def input_views(self) -> list[View]:
        return []

    @property
    def views(self) -> list[View]:
        return self.input_views

    def map_views(self, function: Callable[[View], View]) -> None:
        pass

    def needs_dense(self, view: View) -> bool:
        """Whether that view's pixels must be adjacent."""
        return False


@dataclass(eq=False)
class TorchCall(Step):
    """Its arguments are constants, or nodes that earlier steps have computed."""

    node: Node
    function: Any
    arguments: tuple[Any, dict[str, Any]]


@dataclass(eq=False)
class Import(Step):
    """Makes the tensor of `node` the memory of `output`."""

    node: Node
    output: View

    @property
    def views(self) -> list[View]:
        return [self.output]


@dataclass(eq=False)
class Export(Step):
    """Makes `view` the tensor of `node`."""

    node: Node
    view: View

    @property
    def input_views(self) -> list[View]:
        return [self.view]

    def map_views(self, function: Callable[[View], View]) -> None:
        self.view = function(self.view)


@dataclass(eq=False)
class KernelStep(Step):
    output: View
    inputs: list[Operand]

    @property
    def input_views(self) -> list[View]:
        return [operand for operand in self.inputs if isinstance(operand, View)]

    @property
    def views(self) -> list[View]:
        return [self.output, *self.input_views]

    def map_views(self, function: Callable[[View], View]) -> None:
        self.output = function(self.output)
        self.inputs = [function(operand) if isinstance(operand, View) else operand for operand in self.inputs]

    def run_kernel(self, output: np.ndarray, *inputs: Any) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Call(KernelStep):
    """A kernel that takes no part in fusion. The first axis of its views runs over independent samples."""

    kernel: Callable[..., None]
    needs_dense_input: bool = False
    needs_dense_output: bool = True

    def needs_dense(self, view: View) -> bool:
        return self.needs_dense_output if view is self.output else self.needs_dense_input

    def run_kernel(self, output: np.ndarray, *inputs: Any) -> None:
        self.kernel(output, *inputs)


@dataclass(eq=False)
class Copy(KernelStep):
    def run_kernel(self, output: np.ndarray, *inputs: Any) -> None:
        order = sorted(range(output.ndim), key=lambda axis: (output.shape[axis] > 1, -output.strides[axis]))
        copy_into(output.transpose(order)[None], np.broadcast_to(inputs[0], output.shape).transpose(order)[None])


@dataclass(eq=False)
class Affine(KernelStep):
    """`activation(x * scale + offset)`, whose inputs are those three."""

    activation: Activation = None

    def run_kernel(self, output: np.ndarray, *inputs: Any) -> None:
        x, scale, offset = inputs
        apply_affine(output, x, scale, offset, self.activation)


@dataclass(eq=False)
class Convolution(KernelStep):
    """Its views are channels last. A second input is a residual, which has the memory of the output."""

    weight: np.ndarray  # as in PyTorch
    bias: np.ndarray | None
    axes: Axes
    group_count: int = 1
    is_transposed: bool = False
    scale: np.ndarray | None = None  # of each output channel; `bias` already includes it
    activation: Activation = None

    @property
    def has_residual(self) -> bool:
        return len(self.inputs) > 1

    def needs_dense(self, view: View) -> bool:
        return view is self.output and self.group_count == self.output.shape[-1]  # for speed

    def fold_affine(self, scale: np.ndarray | None, offset: np.ndarray | None) -> None:
        """Multiply the output by `scale` and add `offset`. Each has one value, or one for each channel."""
        zeros = np.zeros(self.output.shape[-1])
        if scale is not None:
            self.scale = (zeros + 1 if self.scale is None else self.scale) * scale.ravel()
            self.bias = None if self.bias is None else self.bias * (zeros + scale.ravel())
        if offset is not None:
            self.bias = zeros + offset.ravel() + (0 if self.bias is None else self.bias)

    def run_kernel(self, output: np.ndarray, *inputs: Any) -> None:
        x, bias = inputs[0], None if self.bias is None else make_constant(np.array(self.bias, np.float32))
        filter = self._fold_scale().transpose(*range(2, self.weight.ndim), 1, 0)
        if self.is_transposed:
            filter = split_group_axis(freeze_array(filter), output.shape[-1]).swapaxes(-1, -3)
            return conv_transpose(x, filter, bias, output, self.axes, self.activation)
        if filter.shape[-2] == 1:  # the depthwise kernels read this order without packing
            filter = np.ascontiguousarray(filter)
        filter = split_group_axis(freeze_array(filter), x.shape[-1])
        correlate(x, filter, bias, output, self.axes, self.activation, self.has_residual)

    def _fold_scale(self) -> np.ndarray:
        """Always a copy, so that the program does not share memory with the model."""
        weight = self.weight.reshape(self.group_count, -1, *self.weight.shape[1:])
        shape = (self.group_count, 1, -1) if self.is_transposed else (self.group_count, -1, 1)
        scale = np.float32(1) if self.scale is None else np.float32(self.scale).reshape(*shape, *[1] * len(self.axes))
        return np.multiply(weight, scale, order="C").reshape(self.weight.shape)
