"""The lowering of arithmetic, activations, normalizations, means and concatenation."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from vicinal.kernels.cpu.layers import normalization
from vicinal.kernels.cpu.primitives.curves import Curve
from vicinal.kernels.cpu.primitives.epilogue import Activation
from vicinal.nn.compiler.builder import RULES, Builder, register_rule, require
from vicinal.nn.compiler.steps import Affine, Call, Copy, Operand
from vicinal.nn.compiler.views import View, allocate_channels_last, allocate_view, get_channels_last_order
from vicinal.ops.activation import Rectifier
from vicinal.ops.layout import Shape
from vicinal.runtime.recording import make_constant

aten = torch.ops.aten

_MIN_CHANNEL_COUNT = 4  # fewer leave the vectors almost empty
_MAX_ROW_SIZE = 1 << 14  # of a layer normalization, which sums it in float32


def _add_affine(
    builder: Builder,
    shape: Shape,
    x: Operand,
    scale: Operand = None,
    offset: Operand = None,
    activation: Activation = None,
) -> View:
    """The result has the memory order of an operand of its shape, preferably one that a kernel has computed."""
    views = [operand for operand in (x, scale, offset) if isinstance(operand, View) and operand.shape == shape]
    views = [view for view in views if all(stride for _, stride in view.long_axes)]
    require(views and shape)
    like = min(views, key=lambda view: builder.is_shared(view.storage))
    return builder.add_step(Affine(allocate_view(shape, like.memory_order), [x, scale, offset], activation))


def _make_float32_constant(values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return make_constant(np.array(values, np.float32))


def _order_operands(builder: Builder, a: Any, b: Any, shape: Shape) -> list[Operand]:
    """The operands of a commutative operator, with a variable of the result's shape first."""
    operands = builder.get_operand(a), builder.get_operand(b)
    return sorted(operands, key=lambda operand: not (isinstance(operand, View) and operand.shape == shape))


@register_rule(aten.add.Tensor, aten.add.Scalar)
def _lower_add(builder: Builder, shape: Shape, a: Any, b: Any, alpha: float = 1) -> View:
    if alpha != 1:
        return _add_affine(builder, shape, builder.get_operand(b), builder.get_operand(alpha), builder.get_operand(a))
    x, offset = _order_operands(builder, a, b, shape)
    return _add_affine(builder, shape, x, None, offset)


@register_rule(aten.sub.Tensor, aten.sub.Scalar)
def _lower_subtract(builder: Builder, shape: Shape, a: Any, b: Any, alpha: float = 1) -> View:
    return _lower_add(builder, shape, a, b, -alpha)


@register_rule(aten.rsub.Scalar)
def _lower_reversed_subtract(builder: Builder, shape: Shape, a: Any, b: Any, alpha: float = 1) -> View:
    return _lower_add(builder, shape, b, a, -alpha)


@register_rule(aten.mul.Tensor, aten.mul.Scalar)
def _lower_multiply(builder: Builder, shape: Shape, a: Any, b: Any) -> View:
    x, scale = _order_operands(builder, a, b, shape)
    return _add_affine(builder, shape, x, scale)


@register_rule(aten.div.Tensor, aten.div.Scalar)
def _lower_divide(builder: Builder, shape: Shape, a: Any, b: Any) -> View:
    divisor = builder.get_weight(b)
    require(((abs(divisor) > 1e-30) & (abs(divisor) < 1e30)).all())  # so that the reciprocal is a normal number
    return _add_affine(builder, shape, builder.get_view(a), _make_float32_constant(1 / divisor))


@register_rule(aten.clone.default)
def _lower_clone(builder: Builder, shape: Shape, x: Node, memory_format: Any = None) -> View:
    return builder.get_view(x)  # no step modifies a value that is still needed


def _lower_activation(activation: Activation, builder: Builder, shape: Shape, x: Node) -> View:
    return _add_affine(builder, shape, builder.get_view(x), activation=activation)


RULES[aten.relu.default] = functools.partial(_lower_activation, Rectifier())
for _name in ("sigmoid", "silu", "hardsigmoid", "hardswish"):
    RULES[getattr(aten, _name).default] = functools.partial(_lower_activation, Curve(_name))


@register_rule(aten.gelu.default)
def _lower_gelu(builder: Builder, shape: Shape, x: Node, approximate: str = "none") -> View:
    return _lower_activation(Curve("gelu" if approximate == "none" else "gelu_tanh"), builder, shape, x)


@register_rule(aten.clamp.default)
def _lower_clamp(builder: Builder, shape: Shape, x: Node, low: float | None = None, high: float | None = None) -> View:
    cap = math.inf if high is None else float(high)
    require(low == 0 < cap)
    return _lower_activation(Rectifier(cap=cap), builder, shape, x)


@register_rule(aten.hardtanh.default)
def _lower_hardtanh(builder: Builder, shape: Shape, x: Node, low: float = -1, high: float = 1) -> View:
    return _lower_clamp(builder, shape, x, low, high)


@register_rule(aten.leaky_relu.default, aten._prelu_kernel.default)
def _lower_leaky_relu(builder: Builder, shape: Shape, x: Node, negative_slope: Any = 0.01) -> View:
    slope = builder.get_weight(negative_slope)
    require(slope.size == 1)
    return _lower_activation(Rectifier(slope=slope.item()), builder, shape, x)


def _get_affine_parameters(builder: Builder, weight: Node | None, bias: Node | None, size: int) -> list[np.ndarray]:
    values = (builder.get_weight(default if node is None else node) for node, default in ((weight, 1), (bias, 0)))
    return [_make_float32_constant(np.broadcast_to(value.ravel(), size)) for value in values]


@register_rule(aten._native_batch_norm_legit_no_training.default)
def _lower_batch_norm(
    builder: Builder,
    shape: Shape,
    x: Node,
    weight: Any,
    bias: Any,
    mean: Node,
    variance: Node,
    _: float,
    epsilon: float,
) -> View:
    gain, shift = _get_affine_parameters(builder, weight, bias, shape[1])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(builder.get_weight(variance).astype(float) + epsilon)
        offset = shift - builder.get_weight(mean) * scale
    scale, offset = (_make_float32_constant(vector).reshape(-1, *[1] * (len(shape) - 2)) for vector in (scale, offset))
    return _add_affine(builder, shape, builder.get_view(x), scale, offset)


@register_rule(aten.native_layer_norm.default)
def _lower_layer_norm(
    builder: Builder, shape: Shape, x: Node, row_shape: Shape, weight: Any, bias: Any, epsilon: float
) -> View:
    size = math.prod(row_shape)
    require(_MIN_CHANNEL_COUNT <= size <= _MAX_ROW_SIZE)
    rows, output = builder.make_dense(builder.get_view(x)).reshape(-1, size), allocate_view(shape)
    kernel = functools.partial(normalization.normalize_rows, epsilon=float(epsilon))
    inputs: list[Operand] = [rows, *_get_affine_parameters(builder, weight, bias, size)]
    builder.add_step(Call(output.reshape(-1, size), inputs, kernel, needs_dense_input=True))
    return output


def _get_pixel_rows(builder: Builder, x: Node) -> tuple[View, View]:
    """`x` with its channels last in memory, and that as `[sample, pixel, channel]`."""
    view = builder.get_view(x)
    require(len(view.shape) > 2)
    view = builder.make_dense(view, get_channels_last_order(len(view.shape)))
    return view, view.move_channels_last().reshape(view.shape[0], -1, view.shape[1])


@register_rule(aten.native_group_norm.default)
def _lower_group_norm(builder: Builder, shape: Shape, x: Node, weight: Any, bias: Any, *sizes: Any) -> View:
    *_, group_count, epsilon = sizes
    require(shape[1] >= _MIN_CHANNEL_COUNT)
    (view, pixels), affine = _get_pixel_rows(builder, x), allocate_view((shape[0], 2, shape[1]))
    kernel = functools.partial(normalization.compute_group_affine, group_count=group_count, epsilon=float(epsilon))
    builder.add_step(Call(affine, [pixels, *_get_affine_parameters(builder, weight, bias, shape[1])], kernel))
    scale, offset = (affine.narrow(1, index, 1).reshape(*shape[:2], *[1] * (len(shape) - 2)) for index in (0, 1))
    return _add_affine(builder, shape, view, scale, offset)


@register_rule(aten.mean.dim)
def _lower_mean(builder: Builder, shape: Shape, x: Node, axes: Any, keepdim: bool = False, dtype: Any = None) -> View:
    """Over consecutive axes, which need to be outside the last ones in memory."""
    view = builder.get_view(x)
    axes = sorted(axis % len(view.shape) for axis in axes or ()) if view.shape else []
    kept_axes = [axis for axis in range(1, len(view.shape)) if axis not in axes]
    require(axes and axes[0] > 0 and len(kept_axes) == 1 and view.strides[kept_axes[0]] == 1)
    rows = builder.make_dense(view.permute((0, *axes, *kept_axes))).reshape(shape[0], -1, view.shape[kept_axes[0]])
    output = builder.add_step(Call(allocate_view(rows.shape[::2]), [rows], normalization.compute_channel_means))
    return output.reshape(*shape)


@register_rule(aten.cat.default)
def _lower_concatenation(builder: Builder, shape: Shape, tensors: list[Node], axis: int = 0) -> View:
    parts = [builder.get_operand(tensor) for tensor in tensors]
    require(all(len(part.shape) == len(shape) and part.size for part in parts))
    like = max((part for part in parts if isinstance(part, View)), key=lambda view: view.size)
    is_image = len(shape) > 3 and axis % len(shape) == 1
    output, start = allocate_channels_last(shape) if is_image else allocate_view(shape, like.memory_order), 0
    for part in parts:
        builder.add_step(Copy(output.narrow(axis % len(shape), start, part.shape[axis]), [part]))
        start += part.shape[axis]
    return output


@register_rule(aten.constant_pad_nd.default)
def _lower_constant_pad(builder: Builder, shape: Shape, x: Node, pads: list[int], value: float = 0) -> View:
    require(min(pads, default=0) >= 0)
    view = builder.get_view(x)
    interior = output = allocate_view(shape, view.memory_order)
    for axis, before, after in zip(reversed(range(len(shape))), pads[::2], pads[1::2]):
        for start, size in ((0, before), (shape[axis] - after, after)):
            if size:
                builder.add_step(Copy(interior.narrow(axis, start, size), [builder.get_operand(value)]))
        interior = interior.narrow(axis, before, view.shape[axis])
    builder.add_step(Copy(interior, [view]))
    return output
