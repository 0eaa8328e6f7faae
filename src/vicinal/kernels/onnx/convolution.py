"""Convolution, its transpose, the rectifiers and average pooling."""

import math

import torch.nn.functional as F

from vicinal.kernels.onnx.namespace import OnnxNamespace
from vicinal.kernels.onnx.nodes import add_conv, add_conv_transpose, add_pooling, convert_filter, get_padding_attributes
from vicinal.kernels.reference import pooling
from vicinal.ops.activation import Rectifier
from vicinal.ops.op import Array, Arrays, Plan


def _apply_rectifier(z: Array, rectifier: Rectifier) -> Array:
    slope, cap = rectifier
    if cap == math.inf:
        return F.leaky_relu(z, slope) if slope else z.relu()
    return F.leaky_relu(z.clamp(max=cap), slope) if slope else z.clamp(0.0, cap)


def rectify(xp: OnnxNamespace, plan: Plan, z: Array) -> Arrays:
    return (_apply_rectifier(z, plan.attrs.rectifier),)


def conv(xp: OnnxNamespace, plan: Plan, x: Array, filter: Array, bias: Array) -> Arrays:
    y = add_conv(x.movedim(-1, 1), convert_filter(filter), bias, plan.axes, plan.attrs.window)
    return ((_apply_rectifier(y, plan.attrs.rectifier) if plan.attrs.rectifier else y).movedim(1, -1),)


def conv_backprop_input(xp: OnnxNamespace, plan: Plan, dy: Array, filter: Array, bias: Array) -> Arrays:
    groups = plan.layout.split("x", plan.outputs[0].shape)[2] // filter.shape[-2]
    return (add_conv_transpose(dy.movedim(-1, 1), convert_filter(filter), bias, plan.axes, groups).movedim(1, -1),)


def avg_pool(xp: OnnxNamespace, plan: Plan, x: Array) -> Arrays:
    padding = get_padding_attributes(plan.axes, plan.attrs.window, is_pooling=True)
    if padding is None or any(axis.dilation > 1 for axis in plan.axes):  # a window may have no in-bounds tap
        return pooling.avg_pool(xp, plan, x)
    return (add_pooling("AveragePool", x.movedim(-1, 1), plan.axes, padding).movedim(1, -1),)
