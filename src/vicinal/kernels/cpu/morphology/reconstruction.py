"""Morphological reconstruction: a raster scan in each direction, then a priority queue of pixels that can propagate.

The queue yields the highest value first, so it raises each pixel at most once, whatever the shape of the paths. Each
channel of each image is one task, on a copy with padding that no value propagates from or to.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer, inline
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch, run_interruptible
from vicinal.kernels.cpu.primitives.layout import compute_grid_offsets
from vicinal.ops.layout import Shape
from vicinal.ops.morphology import get_value_range
from vicinal.ops.op import Plan
from vicinal.runtime.plan_cache import cache_plans


class _Grid(NamedTuple):
    """A padded plane and the neighborhood of its pixels."""

    size: int
    first_pixel: int  # the offset of the first that is not padding
    neighbor_offsets: np.ndarray  # that a pixel reads, in ascending order
    neighbor_count: int
    preceding_count: int  # of negative offsets


class _Launches(NamedTuple):
    padded_shape: Shape  # `[batch, channels, *spatial]`
    interior: tuple[slice, ...]  # on the spatial axes
    propagate: KernelLaunch
    trace_sources: KernelLaunch | None


def reconstruct(
    plan: Plan,
    marker: np.ndarray,
    mask: np.ndarray,
    footprint: np.ndarray,
    y: np.ndarray,
    sources: np.ndarray = NULL_ARRAY,
) -> None:
    padded_shape, interior, propagate, trace_sources = _plan_launches(plan, y.shape, footprint.tobytes())

    def pad_planar(array: np.ndarray, padding: float) -> tuple[np.ndarray, np.ndarray]:
        """A padded planar copy, and the view of it that equals `array`."""
        padded = np.full(padded_shape, padding, array.dtype)
        view = np.moveaxis(padded[:, :, *interior], 1, -1)
        view[...] = array.view(np.uint8) if array.dtype == bool else array  # the cast turns any non-zero byte into 1
        return padded, view

    # Erosion is dilation under the reversed order.
    map_order = (np.negative if y.dtype.kind == "f" else np.invert) if plan.attrs.erode else np.asarray
    dtype_min = get_value_range(y.dtype)[0]
    (values, result), (bounds, _) = pad_planar(map_order(marker), dtype_min), pad_planar(map_order(mask), dtype_min)
    run_interruptible(propagate, propagate.cost, values, bounds)
    y[...] = map_order(result)
    if trace_sources:
        sizes = y.shape[1:-1]
        self_sources = 2 * np.arange(math.prod(sizes), dtype=sources.dtype).reshape(*sizes, 1) + (y != marker)
        padded_sources, result = pad_planar(np.where((y == marker) | (y == mask), self_sources, -1), 0)
        run_interruptible(trace_sources, trace_sources.cost, values, padded_sources)
        sources[...] = result


@cache_plans
def _plan_launches(plan: Plan, shape: Shape, footprint_bytes: bytes) -> _Launches:
    footprint = np.frombuffer(footprint_bytes, bool).reshape([axis.taps for axis in plan.axes])
    footprint = np.flip(footprint) if plan.attrs.erode else footprint
    in_bounds_taps = [np.array(axis.get_in_bounds_taps()) for axis in plan.axes]
    axis_offsets = [axis.get_tap_offset(taps) for axis, taps in zip(plan.axes, in_bounds_taps)]
    pads = [int(abs(offsets).max()) for offsets in axis_offsets]
    padded_sizes = [axis.size + 2 * pad for axis, pad in zip(plan.axes, pads)]
    strides = [math.prod(padded_sizes[axis + 1 :]) for axis in range(len(pads))]
    offsets = compute_grid_offsets([offsets * stride for offsets, stride in zip(axis_offsets, strides)])
    offsets = offsets[footprint[np.ix_(*in_bounds_taps)].ravel() & (offsets != 0)]
    size, first_pixel = math.prod(padded_sizes), sum(pad * stride for pad, stride in zip(pads, strides))
    grid = _Grid(size, first_pixel, offsets, len(offsets), int((offsets < 0).sum()))

    dtypes, plane_count = [output.dtype for output in plan.outputs], shape[0] * shape[-1]
    make_launch = functools.partial(
        KernelLaunch, task_count=plane_count, cost=3.0 * plane_count * size * len(offsets), grid=grid
    )
    return _Launches(
        (shape[0], shape[-1], *padded_sizes),
        tuple(slice(pad, pad + axis.size) for axis, pad in zip(plan.axes, pads)),
        make_launch(_propagate, dtypes[0], scratch_sizes=(2 * size * dtypes[0].itemsize, 16 * size, 8 * size)),
        make_launch(_trace_sources, *dtypes, scratch_sizes=(8 * size,)) if len(dtypes) == 2 else None,
    )


@inline
def _push_heap(keys: Pointer, pixels: Offsets, heap_size: int, key: float, pixel: int) -> None:
    index = heap_size
    while index and keys[(index - 1) >> 1] < key:
        parent = (index - 1) >> 1
        keys[index], pixels[index], index = keys[parent], pixels[parent], parent
    keys[index], pixels[index] = key, pixel


@inline
def _pop_heap(keys: Pointer, pixels: Offsets, new_size: int) -> None:
    """Remove the root. The hole moves down to a leaf without branching, and the last entry sifts up from there."""
    hole = 0
    while 2 * hole + 2 <= new_size:
        child = 2 * hole + 1 + (keys[2 * hole + 2] > keys[2 * hole + 1])
        keys[hole], pixels[hole], hole = keys[child], pixels[child], child
    if hole < new_size:
        _push_heap(keys, pixels, hole, keys[new_size], pixels[new_size])


def _propagate(
    plane: int,
    values: Pointer,
    bounds: Pointer,
    stop_flag: Offsets,
    heap_keys: Pointer,
    heap_pixels: Offsets,
    stack: Offsets,
    grid: _Grid,
) -> None:
    size, first_pixel, offsets, neighbor_count, preceding_count = grid
    values, bounds, heap_size = values + plane * size, bounds + plane * size, 0
    for pixel in range(first_pixel, size - first_pixel):
        if stop_flag[0]:
            return
        value = values[pixel]
        for index in range(preceding_count):
            value = max(value, values[pixel + offsets[index]])
        values[pixel] = min(value, bounds[pixel])
    for pixel in range(size - first_pixel - 1, first_pixel - 1, -1):
        if stop_flag[0]:
            return
        value, can_propagate = values[pixel], False
        for index in range(neighbor_count - 1, preceding_count - 1, -1):
            value = max(value, values[pixel + offsets[index]])
        values[pixel] = value = min(value, bounds[pixel])
        for index in range(preceding_count):
            successor = pixel - offsets[index]
            can_propagate |= values[successor] < min(value, bounds[successor])
        if can_propagate:
            _push_heap(heap_keys, heap_pixels, heap_size, value, pixel)
            heap_size += 1
    while heap_size and not stop_flag[0]:
        value, stack[0], heap_size = heap_keys[0], heap_pixels[0], heap_size - 1
        _pop_heap(heap_keys, heap_pixels, heap_size)
        stack_size = int(values[stack[0]] == value)  # a stale entry's pixel has already propagated a higher value
        while stack_size and not stop_flag[0]:
            stack_size -= 1
            pixel = stack[stack_size]
            for index in range(neighbor_count):
                successor = pixel - offsets[index]
                new_value = min(value, bounds[successor])
                if values[successor] < new_value:
                    values[successor] = new_value
                    if new_value == value:
                        stack[stack_size], stack_size = successor, stack_size + 1
                    else:
                        _push_heap(heap_keys, heap_pixels, heap_size, new_value, successor)
                        heap_size += 1


def _trace_sources(
    plane: int, values: Pointer, sources: Pointer, stop_flag: Offsets, stack: Offsets, grid: _Grid
) -> None:
    """Flood-fill each plateau's unknown sources, which are −1, from its known ones in ascending order."""
    size, first_pixel, offsets, neighbor_count, _ = grid
    values, sources = values + plane * size, sources + plane * size
    for root in range(first_pixel, size - first_pixel):
        stack[0], stack_size = root, int(sources[root] >= 0)
        while stack_size and not stop_flag[0]:
            stack_size -= 1
            pixel = stack[stack_size]
            for index in range(neighbor_count):
                successor = pixel - offsets[index]
                if (sources[successor] < 0) & (values[successor] == values[root]):
                    sources[successor] = sources[root]
                    stack[stack_size], stack_size = successor, stack_size + 1


def _compute_flat_indices(sources: np.ndarray) -> np.ndarray:
    """Each source as a flat index into a `[batch, pixel, marker or mask, channel]` array."""
    coordinates: list[np.ndarray] = list(np.indices(sources.shape, sparse=True))
    return sources * np.int64(sources.shape[-1]) + (2 * sources[0].size * coordinates[0] + coordinates[-1])


def scatter_to_sources(plan: Plan, sources: np.ndarray, dy: np.ndarray, dmarker: np.ndarray, dmask: np.ndarray) -> None:
    sums = np.bincount(_compute_flat_indices(sources).ravel(), dy.ravel(), 2 * dy.size).reshape(*dy.shape[:-1], 2, -1)
    with np.errstate(over="ignore"):
        dmarker[...], dmask[...] = np.moveaxis(sums, -2, 0)


def gather_from_sources(
    plan: Plan, sources: np.ndarray, marker: np.ndarray | None, mask: np.ndarray | None, y: np.ndarray
) -> None:
    operands = [np.zeros_like(y) if array is None else array for array in (marker, mask)]
    y[...] = np.stack(operands, -2).take(_compute_flat_indices(sources))
