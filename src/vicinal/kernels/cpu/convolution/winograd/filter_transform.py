"""Transforms a filter to the points, one chunk of one panel at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Offsets, Pointer, call, inline
from vicinal.kernels.cpu.compiler.simd import absolute, full, get_tile_width, load, reduce_max, store
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution.channels import Channels, get_chunk_size, get_weight_offset
from vicinal.kernels.cpu.convolution.filter_packing import FilterPacking, plan_filter_packing
from vicinal.kernels.cpu.convolution.winograd import depth
from vicinal.kernels.cpu.convolution.winograd.matrices import make_evaluation_transform
from vicinal.kernels.cpu.convolution.winograd.tiles import Tiling, count_transformed_layers, locate_panel
from vicinal.kernels.cpu.convolution.winograd.transforms import PointStrides, bind_input_transform
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.layout import pad_to_odd_vectors

_NEGLIGIBLE_NORM = 1e-30  # relative to the largest; the inverse must not overflow


class FilterPlan(NamedTuple):
    """A transformed panel is `[point, layer, input, output]`, followed by its L1 norms as `[layer, chunk, output]`."""

    channels: Channels
    tiling: Tiling
    packing: FilterPacking
    transform: CompiledFunction
    layer_count: int
    layer_indices: Offsets  # the layer of each plane of the filter
    window_offsets: Offsets  # of each input's first tap in a packed chunk
    point_stride: int
    panel_stride: int


class Chunk(NamedTuple):
    group: int
    panel: int
    layer: int
    first_input: int


def plan_filter_transform(channels: Channels, tiling: Tiling, row_count: int, dtype: np.dtype) -> FilterPlan:
    """For transformed panels that have `row_count` rows at each point."""
    packing = plan_filter_packing(channels, math.prod(tiling.window_shape), dtype)
    strides = PointStrides(
        pad_to_odd_vectors(row_count * tiling.panel_width, get_lane_count(dtype)), tiling.panel_width
    )
    return FilterPlan(
        channels=channels,
        tiling=tiling,
        packing=packing,
        transform=bind_input_transform(dtype, make_evaluation_transform(tiling.window_shape), strides),
        layer_count=count_transformed_layers(tiling),
        layer_indices=np.array(depth.FILTER_LAYERS) if tiling.plane_count > 1 else np.arange(tiling.layer_count),
        window_offsets=np.arange(tiling.chunk_size) * packing.input_stride,
        point_stride=strides.point,
        panel_stride=tiling.point_count * strides.point
        + tiling.layer_count * channels.chunk_count * tiling.panel_width,
    )


def prepare_filter_transform(plan: FilterPlan, dtype: np.dtype) -> tuple[Callable[..., None], int]:
    """The function (filter, transformed) for all panels of all groups, and the size of `transformed`."""
    panel_count = plan.channels.group_count * plan.tiling.panel_count
    size, task_count = (
        panel_count * plan.panel_stride,
        panel_count * plan.tiling.layer_count * plan.channels.chunk_count,
    )
    scratch_sizes = [plan.packing.size * dtype.itemsize]
    launch = KernelLaunch(
        _transform_filter, dtype, task_count=task_count, cost=size / 6, scratch_sizes=scratch_sizes, plan=plan
    )
    if plan.tiling.plane_count == 1:
        return launch, size
    task_count = panel_count * plan.tiling.point_count
    combine = KernelLaunch(_combine_layers, dtype, task_count=task_count, cost=size / 8, plan=plan)

    def transform_and_combine(filter: np.ndarray, transformed: np.ndarray) -> None:
        launch(filter, transformed)
        combine(transformed)

    return transform_and_combine, size


def _combine_layers(task: int, transformed: Pointer, plan: FilterPlan) -> None:
    panel, point = divmod(task, plan.tiling.point_count)
    layers = transformed + (panel * plan.panel_stride + point * plan.point_stride)
    depth.combine_filter_layers(layers, plan.channels.input_count * plan.tiling.panel_width)


def _transform_filter(task: int, filter: Pointer, transformed: Pointer, packed: Pointer, plan: FilterPlan) -> None:
    channels, tiling = plan.channels, plan.tiling
    task, chunk_index = divmod(task, channels.chunk_count)
    panel_index, layer = divmod(task, tiling.layer_count)
    (group, panel), first_input = divmod(panel_index, tiling.panel_count), chunk_index * channels.chunk_size
    dst, row = (
        transformed + panel_index * plan.panel_stride,
        plan.layer_indices[layer] * channels.input_count + first_input,
    )
    transform_chunk(dst, row * tiling.panel_width, packed, filter, Chunk(group, panel, layer, first_input), plan)


@inline
def pack_chunk(packed: Pointer, filter: Pointer, chunk: Chunk, plan: FilterPlan) -> None:
    channels, (height, width) = plan.channels, plan.tiling.window_shape
    first_output, output_count = locate_panel(chunk.panel, plan.tiling)
    offset = get_weight_offset(channels, chunk.first_input, chunk.group, first_output)
    weights = filter + (offset + channels.tap_offsets[chunk.layer * height * width])
    call(plan.packing.pack, packed, weights, get_chunk_size(channels, chunk.first_input), output_count)


@inline
def transform_chunk(
    panel: Pointer, offset: int, packed: Pointer, filter: Pointer, chunk: Chunk, plan: FilterPlan
) -> None:
    """Write the transform of `chunk` at `offset` in a transformed panel, and write its norms. `packed` is scratch."""
    channels, tiling, tap_stride = plan.channels, plan.tiling, plan.packing.tap_stride
    input_count, output_count = get_chunk_size(channels, chunk.first_input), locate_panel(chunk.panel, tiling)[1]
    pack_chunk(packed, filter, chunk, plan)
    tap_strides = tiling.window_shape[1] * tap_stride, tap_stride
    call(plan.transform, panel + offset, packed, tap_strides, plan.window_offsets, input_count, output_count)
    norms = _get_norms(panel, chunk.layer * channels.chunk_count + chunk.first_input // channels.chunk_size, plan)
    for output in range(0, output_count, get_tile_width(panel)):
        total = full(panel, None, 0.0)
        for input in range(input_count):
            weights, window_norm = packed + (plan.window_offsets[input] + output), full(panel, None, 0.0)
            for tap in range(tiling.window_shape[0] * tiling.window_shape[1]):
                window_norm += absolute(load(weights, tap * tap_stride))
            total += window_norm
        store(norms, output, total)


@inline
def _get_norms(panel: Pointer, row: int, plan: FilterPlan) -> Pointer:
    return panel + (plan.tiling.point_count * plan.point_stride + row * plan.tiling.panel_width)


@inline
def compute_channel_weights(dst: Pointer, panel: Pointer, output_count: int, plan: FilterPlan) -> None:
    """Write the factors that give every output's filter the same norm, and 0 for a negligible filter."""
    max_norm = 0.0
    for output in range(0, output_count, get_tile_width(panel)):
        total = full(panel, None, 0.0)
        for row in range(plan.tiling.layer_count * plan.channels.chunk_count):
            total += load(_get_norms(panel, row, plan), output, None, output_count - output)
        store(dst, output, total)
        max_norm = max(max_norm, reduce_max(total))
    for output in range(output_count):
        norm = dst[output]
        dst[output] = max_norm / norm if norm > max_norm * _NEGLIGIBLE_NORM else 0.0
