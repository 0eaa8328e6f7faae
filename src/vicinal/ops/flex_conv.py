"""Flex-Convolution and its gradients. The transpose is the gradient for the features.

The sum of y·dy is linear in each of four groups of arrays: the features, the geometry (positions and centers, if beta
is dropped), the weights, and dy. A second derivative therefore uses the same ops, with one group replaced.
"""

from typing import NamedTuple

from vicinal.ops.clouds import (
    check_index_type,
    check_indices,
    check_positions,
    check_same_batch,
    is_same_view,
    split_positions,
    split_rows,
)
from vicinal.ops.layout import Layout
from vicinal.ops.op import Array, Arrays, Call, Flags, Op, Plan, Spec, add_terms, check_same_type


class Operands(NamedTuple):
    """The inputs of both ops, or a spec or flag for each. If beta is None, the geometry is a tangent or cotangent."""

    features: Array = None
    dy: Array = None
    positions: Array = None
    centers: Array = None
    neighbors: Array = None
    theta: Array = None
    beta: Array = None


class Flex(NamedTuple):
    layout: Layout
    needed: Operands = Operands()  # the gradients to compute


_GROUPS = (("features",), ("positions", "centers"), ("theta", "beta"))
_DIFFERENTIATED = [name for group in _GROUPS for name in group]


def _check_shapes(attrs: Flex, specs: Operands) -> tuple[int, int]:
    """Return the point count, and the row count of `neighbors`."""
    layout, (features, dy, positions, centers, neighbors, theta, beta) = attrs.layout, specs
    check_index_type("neighbors", neighbors)
    check_same_type(features=features, dy=dy, theta=theta, beta=beta)
    check_same_type(positions=positions, centers=centers)
    point_count, dims = split_positions(layout, "positions", positions)
    row_count, _ = split_rows(layout, "neighbors", neighbors, "slots")
    # Messages use the caller's view of a transpose: dy is `features`, and the weights' channel axes are swapped.
    is_transposed, user_features = features is None, features or dy
    check_same_batch(features=user_features, positions=positions, neighbors=neighbors, centers=centers)
    if split_positions(layout, "centers", centers) != (row_count, dims):
        raise ValueError(
            f"neighbors has {row_count} rows (shape {neighbors.shape}), so it needs centers of shape "
            f"{layout.join(neighbors.shape, (row_count,), dims)}; "
            f"they default to the positions, and have {centers.shape}"
        )
    feature_row_count, channels = split_rows(layout, "features", user_features, "channels")
    if feature_row_count != (row_count if is_transposed else point_count):
        other, count = ("neighbors", row_count) if is_transposed else ("positions", point_count)
        raise ValueError(
            f"features has {feature_row_count} rows (shape {user_features.shape}), but {other} has {count}"
        )
    theta_shape, beta_shape = (
        spec and ((*spec.shape[:-2], *spec.shape[:-3:-1]) if is_transposed else spec.shape) for spec in (theta, beta)
    )
    if len(theta_shape) != 3 or theta_shape[:2] != (dims, channels):
        raise ValueError(
            f"theta has shape {theta_shape}; with {dims} coordinates and {channels} channels "
            f"it must be [{dims}, {channels}, Cout]"
        )
    if beta and beta_shape != theta_shape[1:]:
        raise ValueError(f"beta has shape {beta_shape}; with theta of shape {theta_shape} it must be {theta_shape[1:]}")
    return point_count, row_count


def _make_plan(attrs: Flex, *inputs: Spec | None) -> Plan:
    specs = Operands(*inputs)
    _, row_count = _check_shapes(attrs, specs)
    y = Spec(attrs.layout.join(specs.neighbors.shape, (row_count,), specs.theta.shape[2]), specs.theta.dtype)
    return Plan(attrs, attrs.layout, specs, (y,))


def _plan_backprop(attrs: Flex, *inputs: Spec | None) -> Plan:
    specs = Operands(*inputs)
    point_count, _ = _check_shapes(attrs, specs)
    (_, *channels), dtype = specs.theta.shape, specs.theta.dtype
    gradients = specs._replace(
        features=Spec(attrs.layout.join(specs.positions.shape, (point_count,), channels[0]), dtype),
        theta=specs.theta._replace(is_weight=True),
        beta=Spec(tuple(channels), dtype, is_weight=True),
    )
    outputs = (getattr(gradients, name) if getattr(attrs.needed, name) else None for name in _DIFFERENTIATED)
    return Plan(attrs, attrs.layout, specs, tuple(outputs))


def needs_position_check(arrays: Operands) -> bool:
    """The positions of a gradient were checked with its forward call, and without beta they are tangents."""
    return arrays.beta is not None and (arrays.dy is None or arrays.features is None)


def _check_values(plan: Plan, *inputs: Array) -> None:
    arrays = Operands(*inputs)
    check_indices("neighbors", arrays.neighbors, arrays.positions.shape[1])
    if needs_position_check(arrays):
        check_positions("positions", arrays.positions)
        if not is_same_view(arrays.centers, arrays.positions):
            check_positions("centers", arrays.centers)


def _compute_gradients(call: Call, layout: Layout, arrays: Operands, needed: Operands) -> Operands:
    """The needed gradients of the sum of y·dy."""
    gradients = {}
    if needed.dy:
        gradients["dy"] = call(FLEX_CONV, Flex(layout), *arrays._replace(dy=None))
    needed = needed._replace(dy=False, neighbors=False, beta=needed.beta and arrays.beta is not None)
    if any(needed):
        gradients |= zip(_DIFFERENTIATED, call(FLEX_CONV_BACKPROP, Flex(layout, needed), *arrays))
    return Operands(**gradients)


def _vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    return _compute_gradients(call, plan.layout, Operands(*saved)._replace(dy=cotangents[0]), Operands(*needed))


def _compute_directional_derivatives(
    call: Call, plan: Plan, arrays: Operands, directions: Operands, needed: Operands
) -> Operands:
    """The derivatives of the `needed` gradients with respect to `arrays`, along `directions`."""
    totals = Operands()
    for group in (("dy",), *_GROUPS):
        replaced = {name: getattr(directions, name) for name in group}
        if all(direction is None for direction in replaced.values()):
            continue
        # An array without a direction is replaced by zeros. A beta of None already means zero.
        replaced |= {name: 0 * getattr(arrays, name) for name in group if replaced[name] is None and name != "beta"}
        replaced |= {"beta": None} if "positions" in group else {}
        others = needed._replace(**dict.fromkeys(group, False))
        totals = Operands(
            *map(add_terms, totals, _compute_gradients(call, plan.layout, arrays._replace(**replaced), others))
        )
    return totals


def _backprop_vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    grad_outputs = Operands(**dict(zip(_DIFFERENTIATED, cotangents)))
    return _compute_directional_derivatives(call, plan, Operands(*saved), grad_outputs, Operands(*needed))


def _jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    return (_compute_directional_derivatives(call, plan, Operands(*saved), Operands(*tangents), Operands(dy=True)).dy,)


def _backprop_jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    derivatives = _compute_directional_derivatives(call, plan, Operands(*saved), Operands(*tangents), plan.attrs.needed)
    return [getattr(derivatives, name) for name in _DIFFERENTIATED]


FLEX_CONV = Op("flex_conv", _make_plan, 5, _check_values, vjp=_vjp, jvp=_jvp)
"""(features, None, positions, centers, neighbors, theta, beta or None) -> y"""

FLEX_CONV_BACKPROP = Op("flex_conv_backprop", _plan_backprop, 5, _check_values, vjp=_backprop_vjp, jvp=_backprop_jvp)
"""(features or None, dy, positions, centers, neighbors, theta, beta or None)
-> dfeatures, dpositions, dcenters, dtheta, dbeta, each None unless needed"""
