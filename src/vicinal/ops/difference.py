"""The difference of two images. Integers saturate, and booleans give `a and not b`."""

from vicinal.ops.layout import Layout
from vicinal.ops.op import Arrays, Call, Flags, Op, Plan, Spec, add_terms, check_shape


def _make_plan(layout: Layout, a: Spec, b: Spec) -> Plan:
    check_shape("b", b, a.shape)
    if b.dtype != a.dtype:
        raise TypeError(f"b has dtype {b.dtype}; it must have that of a, {a.dtype}")
    return Plan(layout, layout, (a, b), (a,))


def _vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    return cotangents[0], -cotangents[0] if needed[1] else None


def _jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    return (add_terms(tangents[0], None if tangents[1] is None else -tangents[1]),)


DIFFERENCE = Op("difference", _make_plan, 2, save=lambda inputs, outputs: (), vjp=_vjp, jvp=_jvp)
"""(a, b) -> a − b"""
