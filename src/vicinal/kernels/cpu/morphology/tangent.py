"""The tangent of a dilation, the transpose of its gradient: each output reads its argmax's pixel and height."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Pointer
from vicinal.kernels.cpu.morphology.argmax_geometry import ArgmaxGeometry, compute_argmax_geometry
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS
from vicinal.kernels.cpu.primitives.copy import make_dense, reshape_input
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout, is_planar
from vicinal.ops.op import Plan
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import recordable


class _HeightAccess(NamedTuple):
    tap_stride: int
    channel_stride: int
    sign: float


@recordable
def compute_tangent(
    plan: Plan, argmax: np.ndarray, x: np.ndarray | None, heights: np.ndarray | None, y: np.ndarray
) -> None:
    planar = is_planar(y)
    if heights is not None:
        heights = reshape_input(heights, (-1, heights.shape[-1]))[:: -1 if plan.attrs.morphology.erode else 1]
    launch = _plan_launch(plan, y.shape[-1], planar, None if heights is None else get_layout(heights))
    x = NULL_ARRAY if x is None else make_dense(x, planar)
    launch(make_dense(argmax, planar), NULL_ARRAY if heights is None else heights, x, y)


@cache_plans
def _plan_launch(plan: Plan, channel_count: int, planar: bool, heights: ArrayLayout | None) -> KernelLaunch:
    (argmax, x, _), (y,) = plan.inputs, plan.outputs
    geometry, size = compute_argmax_geometry(plan.axes, channel_count, planar), math.prod(y.shape)
    tap_stride = heights.grid_strides[0] if heights else 0
    channel_stride = heights.channel_stride if heights and heights.channels > 1 else 0
    return KernelLaunch(
        _gather_at_argmax,
        *(argmax.dtype, (heights or y).dtype, y.dtype),
        task_count=ceil_div(size, TASK_ELEMENTS),
        cost=size,
        size=size,
        geometry=geometry,
        access=_HeightAccess(tap_stride, channel_stride, -1.0 if plan.attrs.morphology.erode else 1.0),
        is_planar=geometry.pixel_size == 1,
        has_x=x is not None,
        has_heights=heights is not None,
    )


def _gather_at_argmax(
    task: int,
    argmax: Pointer,
    heights: Pointer,
    x: Pointer,
    y: Pointer,
    size: int,
    geometry: ArgmaxGeometry,
    access: _HeightAccess,
    is_planar: bool,
    has_x: bool,
    has_heights: bool,
) -> None:
    pixel_size, (layer_count, row_count, column_count) = 1 if is_planar else geometry.pixel_size, geometry.output_sizes
    layer_stride, row_stride, column_stride = geometry.window_strides
    start, stop = task * TASK_ELEMENTS, min((task + 1) * TASK_ELEMENTS, size)
    outer, lane = divmod(start, pixel_size)
    outer, column = divmod(outer, column_count)
    outer, row = divmod(outer, row_count)
    plane, layer = divmod(outer, layer_count)
    while start < stop:
        x_plane, first_channel = x + plane * geometry.plane_size, plane % geometry.planes_per_sample
        window_offset = layer * layer_stride + row * row_stride + column * column_stride
        row_stop = min(stop, start + (column_count - column) * pixel_size - lane)
        for offset in range(start, row_stop):
            tap = np.int64(argmax[offset])
            x_offset = window_offset + lane + geometry.tap_offsets[tap]
            if np.uint64(x_offset) < np.uint64(geometry.plane_size):
                height_offset = tap * access.tap_stride + (first_channel + lane) * access.channel_stride
                height = access.sign * heights[height_offset] if has_heights else 0.0
                y[offset] = (x_plane[x_offset] if has_x else 0.0) + height
            else:
                y[offset] = 0
            is_last_lane = is_planar or lane + 1 == pixel_size
            window_offset, lane = (window_offset + column_stride, 0) if is_last_lane else (window_offset, lane + 1)
        start, column, row = row_stop, 0, row + 1
        if row == row_count:
            row, layer, plane = (0, 0, plane + 1) if layer + 1 == layer_count else (0, layer + 1, plane)
