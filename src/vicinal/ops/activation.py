"""The piecewise-linear activations, which convolution kernels can fuse."""

import math
from typing import NamedTuple

from vicinal.ops.layout import Layout
from vicinal.ops.op import Arrays, Call, Flags, Op, Plan, Spec


class Rectifier(NamedTuple):
    """Maps z to `min(z, cap)` if z > 0, else to `slope * z`. At 0 and at `cap`, it has the left derivative."""

    slope: float = 0.0
    cap: float = math.inf


class Rectify(NamedTuple):
    layout: Layout
    rectifier: Rectifier


def _make_plan(attrs: Rectify, z: Spec, *dy: Spec) -> Plan:
    return Plan(attrs, attrs.layout, (z, *dy), (z,))


def _rectify_vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    return (call(RECTIFY_GRAD, plan.attrs, saved[0], cotangents[0]),)


def _rectify_grad_vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    return None, *_rectify_vjp(call, plan, saved, cotangents, needed)


def _jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    """Both ops multiply the tangent of their last input by the derivative at z."""
    return (None if tangents[-1] is None else call(RECTIFY_GRAD, plan.attrs, saved[0], tangents[-1]),)


RECTIFY = Op("rectify", _make_plan, vjp=_rectify_vjp, jvp=_jvp)
"""(z) -> y"""

RECTIFY_GRAD = Op(
    "rectify_grad", _make_plan, 2, save=lambda inputs, outputs: inputs[:1], vjp=_rectify_grad_vjp, jvp=_jvp
)
"""(z, dy) -> dz"""
