"""A grouped convolution and its two gradients, which are each other's derivatives."""

from functools import partial
from typing import NamedTuple

from vicinal.ops.activation import RECTIFY, Rectifier, Rectify
from vicinal.ops.layout import Shape
from vicinal.ops.op import (
    Array,
    Arrays,
    Call,
    Flags,
    Op,
    Plan,
    Spec,
    add_terms,
    apply_product_rule,
    check_same_type,
    check_shape,
)
from vicinal.ops.window import Axes, Window, get_output_shape


class Convolution(NamedTuple):
    window: Window
    x_shape: Shape = ()  # for the input gradient
    filter_shape: Shape = ()  # for the filter gradient
    rectifier: Rectifier | None = None


def _check_filter_rank(window: Window, filter: Shape) -> None:
    if len(filter) != window.layout.spatial_dims + 2:
        raise ValueError(
            f"filter has shape {filter}; it needs {window.layout.spatial_dims} window axes, then two channel axes"
        )


def _compute_geometry(window: Window, x_name: str, x: Shape, filter: Shape) -> tuple[Axes, Shape]:
    """The axes and the output's shape."""
    layout = window.layout
    _, sizes, channels = layout.split(x_name, x)
    _check_filter_rank(window, filter)
    group_channels, out_channels = filter[-2:]
    if group_channels != channels and (
        0 in (group_channels, channels) or channels % group_channels or out_channels % (channels // group_channels)
    ):
        raise ValueError(
            f"{x_name} has {channels} channels (shape {x}, channels {'first' if layout.channels_first else 'last'}), "
            f"but filter of shape {filter} takes {group_channels}, "
            f"or groups of {group_channels} whose number divides {out_channels}"
        )
    axes = window.compute_axes(sizes, filter[:-2])
    return axes, layout.join(x, get_output_shape(axes), out_channels)


def compute_transposed_shape(
    window: Window, x: Shape, filter: Shape, requested_shape: Shape | None, groups: int | None
) -> Shape:
    """The output shape of a transposed convolution, validated against `x`, the input shape."""
    layout = window.layout
    _, sizes, channels = layout.split("x", x)
    _check_filter_rank(window, filter)
    if filter[-1] != channels:
        raise ValueError(
            f"x has {channels} channels, but filter has shape {filter}; it must be (*window, Cout, {channels})"
        )
    shape = requested_shape or layout.join(
        x, window.compute_transposed_sizes(sizes, filter[:-2]), filter[-2] * (groups or 1)
    )
    if any(size < 1 for size in layout.split("output_shape", shape)[1]):
        raise ValueError(f"the result would have shape {shape}; every spatial axis needs at least 1 pixel")
    _, convolved_shape = _compute_geometry(window, "output_shape", shape, filter)
    if convolved_shape != x:
        raise ValueError(
            f"output_shape is {shape}, whose convolution has shape {convolved_shape}; it must have that of x, {x}"
        )
    if groups and shape[layout.get_channel_axis(len(shape))] != groups * filter[-2]:
        raise ValueError(f"output_shape is {shape}, but {groups} groups of filter give {groups * filter[-2]} channels")
    return shape


def _check_bias(attrs: Convolution, bias: Spec | None, output_shape: Shape) -> None:
    if bias is not None:
        check_shape("bias", bias, (output_shape[attrs.window.layout.get_channel_axis(len(output_shape))],))


def _make_plan(attrs: Convolution, x: Spec, filter: Spec, bias: Spec | None) -> Plan:
    check_same_type(x=x, filter=filter, bias=bias)
    axes, y_shape = _compute_geometry(attrs.window, "x", x.shape, filter.shape)
    _check_bias(attrs, bias, y_shape)
    return Plan(attrs, attrs.window.layout, (x, filter, bias), (Spec(y_shape, x.dtype),), axes)


def _plan_backprop_input(attrs: Convolution, dy: Spec, filter: Spec, bias: Spec | None) -> Plan:
    check_same_type(dy=dy, filter=filter, bias=bias)
    axes, y_shape = _compute_geometry(attrs.window, "input_shape", attrs.x_shape, filter.shape)
    check_shape("dy", dy, y_shape)
    _check_bias(attrs, bias, attrs.x_shape)
    return Plan(attrs, attrs.window.layout, (dy, filter, bias), (Spec(attrs.x_shape, dy.dtype),), axes)


def _plan_backprop_filter(attrs: Convolution, x: Spec, dy: Spec) -> Plan:
    check_same_type(x=x, dy=dy)
    axes, y_shape = _compute_geometry(attrs.window, "x", x.shape, attrs.filter_shape)
    check_shape("dy", dy, y_shape)
    return Plan(attrs, attrs.window.layout, (x, dy), (Spec(attrs.filter_shape, x.dtype, is_weight=True),), axes)


def _compute_output(call: Call, plan: Plan, x: Array, filter: Array) -> Array:
    return call(CONV, Convolution(plan.attrs.window), x, filter, None)


def _compute_input_gradient(call: Call, plan: Plan, dy: Array, filter: Array) -> Array:
    return call(CONV_BACKPROP_INPUT, Convolution(plan.attrs.window, plan.inputs[0].shape), dy, filter, None)


def _compute_filter_gradient(call: Call, plan: Plan, x: Array, dy: Array) -> Array:
    return call(CONV_BACKPROP_FILTER, Convolution(plan.attrs.window, filter_shape=plan.inputs[1].shape), x, dy)


def _compute_bias_gradient(call: Call, plan: Plan, dy: Array) -> Array:
    return call.sum(dy, tuple(axis for axis in range(dy.ndim) if axis != plan.layout.get_channel_axis(dy.ndim)))


def _vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    (x, filter), (dy,) = saved, cotangents
    return (
        _compute_input_gradient(call, plan, dy, filter) if needed[0] else None,
        _compute_filter_gradient(call, plan, x, dy) if needed[1] else None,
        _compute_bias_gradient(call, plan, dy) if needed[2] else None,
    )


def _backprop_input_vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    (dy, filter), (x,) = saved, cotangents
    return (
        _compute_output(call, plan, x, filter) if needed[0] else None,
        _compute_filter_gradient(call, plan, x, dy) if needed[1] else None,
        _compute_bias_gradient(call, plan, x) if needed[2] else None,
    )


def _backprop_filter_vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    (x, dy), (filter,) = saved, cotangents
    return (
        _compute_input_gradient(call, plan, dy, filter) if needed[0] else None,
        _compute_output(call, plan, x, filter) if needed[1] else None,
    )


def _add_bias_tangent(plan: Plan, tangent: Array, dbias: Array) -> Arrays:
    if dbias is not None and plan.layout.channels_first:
        dbias = dbias[(..., *[None] * plan.layout.spatial_dims)]
    return (add_terms(tangent, dbias),)


def _jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    tangent = apply_product_rule(partial(_compute_output, call, plan), saved, tangents[:2])
    return _add_bias_tangent(plan, tangent, tangents[2])


def _backprop_input_jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    tangent = apply_product_rule(
        lambda dy, filter: call(CONV_BACKPROP_INPUT, plan.attrs, dy, filter, None), saved, tangents[:2]
    )
    return _add_bias_tangent(plan, tangent, tangents[2])


def _backprop_filter_jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    return (apply_product_rule(partial(call.run, CONV_BACKPROP_FILTER, plan.attrs), saved, tangents),)


def _save_factors(inputs: Arrays, outputs: Arrays) -> Arrays:
    return inputs[:2]


def _decompose_rectified(call: Call, attrs: Convolution, *inputs: Array) -> Array:
    z = call(CONV, Convolution(attrs.window), *inputs)
    return call(RECTIFY, Rectify(attrs.window.layout, attrs.rectifier), z)  # type: ignore[arg-type]


CONV = Op("conv", _make_plan, save=_save_factors, vjp=_vjp, jvp=_jvp)
"""(x, filter, bias or None) -> y"""

CONV_RECTIFIED = Op("conv_rectified", _make_plan, decompose=_decompose_rectified)
"""(x, filter, bias or None) -> rectify(y)"""

CONV_BACKPROP_INPUT = Op(
    "conv_backprop_input", _plan_backprop_input, save=_save_factors, vjp=_backprop_input_vjp, jvp=_backprop_input_jvp
)
"""(dy, filter, bias or None) -> dx. With a bias, it is a transposed convolution."""

CONV_BACKPROP_FILTER = Op(
    "conv_backprop_filter", _plan_backprop_filter, 2, vjp=_backprop_filter_vjp, jvp=_backprop_filter_jvp
)
"""(x, dy) -> dfilter"""
