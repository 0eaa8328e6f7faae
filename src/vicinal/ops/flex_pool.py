"""Flex pooling, and the scatter and gather by its argmax."""

from typing import NamedTuple

import numpy as np

from vicinal.ops.clouds import MAX_POINTS, check_index_type, check_indices, check_same_batch, split_rows
from vicinal.ops.layout import Layout
from vicinal.ops.linear import make_linear_op
from vicinal.ops.op import Array, Arrays, Call, Flags, Op, Plan, Spec, check_float, check_shape


class Scatter(NamedTuple):
    layout: Layout
    num_points: int


def _make_plan(layout: Layout, features: Spec, neighbors: Spec) -> Plan:
    check_float("features", features)
    check_index_type("neighbors", neighbors)
    point_count, channels = split_rows(layout, "features", features, "channels")
    row_count, _ = split_rows(layout, "neighbors", neighbors, "slots")
    check_same_batch(features=features, neighbors=neighbors)
    if point_count > MAX_POINTS:
        raise ValueError(f"features has {point_count} points; a cloud may have at most {MAX_POINTS}")
    y = Spec(layout.join(features.shape, (row_count,), channels), features.dtype)
    return Plan(layout, layout, (features, neighbors), (y,))


def _plan_with_argmax(layout: Layout, features: Spec, neighbors: Spec) -> Plan:
    (y,) = _make_plan(layout, features, neighbors).outputs
    return Plan(layout, layout, (features, neighbors), (y, Spec(y.shape, np.dtype(np.int32))))


def _plan_grad(attrs: Scatter, dy: Spec, argmax: Spec) -> Plan:
    check_float("dy", dy)
    check_index_type("argmax", argmax)
    _, channels = split_rows(attrs.layout, "argmax", argmax, "channels")
    check_shape("dy", dy, argmax.shape)
    dx = Spec(attrs.layout.join(dy.shape, (attrs.num_points,), channels), dy.dtype)
    return Plan(attrs, attrs.layout, (dy, argmax), (dx,))


def _plan_gather(layout: Layout, features: Spec, argmax: Spec) -> Plan:
    return Plan(layout, layout, (features, argmax), (Spec(argmax.shape, features.dtype),))


def _check_neighbors(plan: Plan, features: np.ndarray, neighbors: np.ndarray) -> None:
    check_indices("neighbors", neighbors, features.shape[1])


def _check_grad(plan: Plan, dy: np.ndarray, argmax: np.ndarray) -> None:
    check_indices("argmax", argmax, plan.attrs.num_points)


def _check_gather(plan: Plan, features: np.ndarray, argmax: np.ndarray) -> None:
    check_indices("argmax", argmax, features.shape[1])


def _decompose(call: Call, layout: Layout, features: Array, neighbors: Array) -> Array:
    return call(FLEX_POOL_WITH_ARGMAX, layout, features, neighbors)[0]


def _make_scatter_attrs(plan: Plan, needed: Flags) -> Scatter:
    return Scatter(plan.layout, split_rows(plan.layout, "features", plan.inputs[0], "channels")[0])


def _vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    return call(FLEX_POOL_GRAD, _make_scatter_attrs(plan, needed), cotangents[0], saved[0]), None


def _jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    return call(FLEX_POOL_GATHER, plan.layout, tangents[0], saved[0]), None


FLEX_POOL = Op("flex_pool", _make_plan, 2, _check_neighbors, decompose=_decompose)
"""(features, neighbors) -> y"""

FLEX_POOL_WITH_ARGMAX = Op(
    "flex_pool_with_argmax", _plan_with_argmax, 2, _check_neighbors, lambda inputs, outputs: outputs[1:], _vjp, jvp=_jvp
)
"""(features, neighbors) -> y, argmax"""

FLEX_POOL_GRAD = make_linear_op(
    "flex_pool_grad",
    "flex_pool_gather",
    _plan_grad,
    slice(1, 2),
    lambda plan, needed: plan.layout,
    data_input_count=2,
    check=_check_grad,
)
"""(dy, argmax) -> dfeatures"""

FLEX_POOL_GATHER = make_linear_op(
    "flex_pool_gather",
    "flex_pool_grad",
    _plan_gather,
    slice(1, 2),
    _make_scatter_attrs,
    data_input_count=2,
    check=_check_gather,
)
"""(features, argmax) -> the features at argmax, or 0 where argmax is -1"""
