"""Morphological reconstruction, and the scatter and gather by its sources.

A source is twice the row-major index of a pixel within its image and channel, plus 1 for a pixel of the mask instead of
the marker. If an output equals the marker, or else the mask, at the same index, that pixel is its source. Any other
output takes the minimum source of the neighbours that have the same value.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.ops.layout import Layout
from vicinal.ops.linear import make_linear_op
from vicinal.ops.morphology import check_ordered
from vicinal.ops.op import Array, Arrays, Call, Flags, Op, Plan, Spec, check_shape
from vicinal.ops.window import Window


class Reconstruction(NamedTuple):
    window: Window  # "same", with unit strides
    erode: bool


def _make_plan(attrs: Reconstruction, marker: Spec, mask: Spec, footprint: Spec) -> Plan:
    check_ordered("marker", marker)
    check_shape("mask", mask, marker.shape)
    if mask.dtype != marker.dtype:
        raise TypeError(f"mask has dtype {mask.dtype}; it must have that of marker, {marker.dtype}")
    _, sizes, _ = attrs.window.layout.split("marker", marker.shape, bare=True)
    axes = attrs.window.compute_axes(sizes, footprint.shape)
    return Plan(attrs, attrs.window.layout, (marker, mask, footprint), (marker,), axes)


def _plan_with_sources(attrs: Reconstruction, marker: Spec, mask: Spec, footprint: Spec) -> Plan:
    plan = _make_plan(attrs, marker, mask, footprint)
    fits_int32 = math.prod(axis.size for axis in plan.axes) < 2**30
    sources = Spec(marker.shape, np.dtype(np.int32 if fits_int32 else np.int64))
    return Plan(attrs, plan.layout, plan.inputs, (marker, sources), plan.axes)


def _plan_scatter(layout: Layout, sources: Spec, dy: Spec) -> Plan:
    check_shape("dy", dy, sources.shape)
    return Plan(layout, layout, (sources, dy), (dy, dy))


def _plan_gather(layout: Layout, sources: Spec, marker: Spec | None, mask: Spec | None) -> Plan:
    return Plan(layout, layout, (sources, marker, mask), (marker or mask,))


def _check_values(plan: Plan, marker: Array, mask: Array, footprint: Array) -> None:
    if (marker >= mask if plan.attrs.erode else marker <= mask).all():
        return
    for name, array in (("marker", marker), ("mask", mask)):
        if (array != array).any():
            raise ValueError(f"{name} holds NaN, which would propagate through the result; replace it first")
    method, side = ("erosion", "below") if plan.attrs.erode else ("dilation", "above")
    count = int((marker < mask if plan.attrs.erode else marker > mask).sum())
    raise ValueError(f"marker is {side} mask at {count} of its pixels; method={method!r} allows none")


def _decompose(call: Call, attrs: Reconstruction, marker: Array, mask: Array, footprint: Array) -> Array:
    return call(RECONSTRUCTION_WITH_SOURCES, attrs, marker, mask, footprint)[0]


def _vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
    return *call(RECONSTRUCTION_SCATTER, plan.layout, saved[0], cotangents[0]), None


def _jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    return call(RECONSTRUCTION_GATHER, plan.layout, saved[0], *tangents[:2]), None


RECONSTRUCTION = Op("reconstruction", _make_plan, 2, _check_values, decompose=_decompose)
"""(marker, mask, boolean footprint) -> y. Erosion reflects the footprint, and a pixel always keeps its own value."""

RECONSTRUCTION_WITH_SOURCES = Op(
    "reconstruction_with_sources",
    _plan_with_sources,
    2,
    _check_values,
    lambda inputs, outputs: outputs[1:],
    _vjp,
    jvp=_jvp,
)
"""(marker, mask, footprint) -> y, sources"""

RECONSTRUCTION_SCATTER = make_linear_op(
    "reconstruction_scatter", "reconstruction_gather", _plan_scatter, slice(0, 1), data_input_count=2
)
"""(sources, dy) -> dmarker, dmask"""

RECONSTRUCTION_GATHER = make_linear_op(
    "reconstruction_gather", "reconstruction_scatter", _plan_gather, slice(0, 1), data_input_count=3
)
"""(sources, marker or None, mask or None) -> each source's value, or 0 where its array is absent"""
