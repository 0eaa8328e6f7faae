"""Allocating, clearing and copying whole arrays. All of it can be recorded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Pointer, call
from vicinal.kernels.cpu.parallel.launch import KernelLaunch, get_elementwise_launch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS
from vicinal.kernels.cpu.primitives.copy_loops import bind_copy, fill
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, get_layout, is_dense, is_planar
from vicinal.ops.layout import Shape
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.allocator import empty
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import active_recording, is_symbolic, make_constant
from vicinal.runtime.symbolic import can_reshape_without_copy

_MAX_COPY_RANK = 5


def empty_like(array: np.ndarray, shape: Shape) -> np.ndarray:
    return (empty_planar if is_planar(array) else empty)(shape, array.dtype)


def empty_planar(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return np.moveaxis(empty((shape[0], shape[-1], *shape[1:-1]), dtype), 1, -1)


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    clear(array := empty(shape, dtype))
    return array


def allocate_flag() -> np.ndarray:
    """A zero word for `call_if`, which a kernel may set."""
    return zeros((1,), np.dtype(np.int64))


def make_dense(array: np.ndarray, planar: bool = False) -> np.ndarray:
    """`array` if it is dense in that order, or else a copy that is."""
    if is_dense(array, planar):
        return array
    return copy_into((empty_planar if planar else empty)(array.shape, array.dtype), array)


def reshape_input(array: np.ndarray, shape: Shape) -> np.ndarray:
    """A view if the strides allow one, or else a copy."""
    return (array if can_reshape_without_copy(array, shape) else make_dense(array)).reshape(shape)


@contextmanager
def dense_outputs(*outputs: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yields each output if its channels are last in memory, or else a temporary array that is then copied to it."""
    buffers = [empty(output.shape, output.dtype) if is_planar(output) else output for output in outputs]
    yield buffers
    for output, buffer in zip(outputs, buffers):
        if buffer is not output:
            copy_into(output, buffer)


def _is_worth_a_launch(array: np.ndarray) -> bool:
    return array.size >= TASK_ELEMENTS or (array.size > 0 and active_recording.get() is not None)


def copy_into(dst: np.ndarray, src: np.ndarray) -> np.ndarray:
    """`dst[...] = src` for arrays of one shape and dtype."""
    if not _is_worth_a_launch(dst):
        if dst.size:
            dst[...] = src
    elif dst.ndim > _MAX_COPY_RANK:
        shortest_axis = dst.shape.index(min(dst.shape))
        for dst_part, src_part in zip(np.moveaxis(dst, shortest_axis, 0), np.moveaxis(src, shortest_axis, 0)):
            copy_into(dst_part, src_part)
    else:
        _plan_copy(get_layout(dst), src.strides)(dst, src)
    return dst


class _Boxes(NamedTuple):
    """Five axes, of which a task takes one index on each of the first two, and all of the last."""

    sizes: Shape
    box: Shape
    box_counts: Shape
    dst_strides: Shape
    src_strides: Shape


@cache_plans
def _plan_copy(dst: ArrayLayout, src_strides: Shape) -> KernelLaunch:
    itemsize = dst.dtype.itemsize
    *axes, channels = [(size, a // itemsize, b // itemsize) for size, a, b in zip(dst.shape, dst.strides, src_strides)]
    merged = [(1, 0, 0)] * 4 + axes[:1]
    for size, a, b in axes[1:]:  # evenly spaced pixels make one long row
        merged.append((size * merged.pop()[0], a, b) if merged[-1][1:] == (size * a, size * b) else (size, a, b))
    sizes, dst_strides, src_strides = zip(*merged[-4:], channels)
    column_count = min(sizes[3], max(64, TASK_ELEMENTS // sizes[4] // 64 * 64))
    row_count = min(sizes[2], max(1, TASK_ELEMENTS // (column_count * sizes[4])))
    box_counts = *sizes[:2], ceil_div(sizes[2], row_count), ceil_div(sizes[3], column_count)
    return KernelLaunch(
        _copy_box,
        dst.dtype,
        task_count=math.prod(box_counts),
        cost=math.prod(sizes) * 0.2,
        copy=bind_copy(dst.dtype, dst_strides[2:], src_strides[2:], (row_count, column_count, sizes[4])),
        boxes=_Boxes(sizes, (1, 1, row_count, column_count), box_counts, dst_strides, src_strides),
    )


def _copy_box(task: int, dst: Pointer, src: Pointer, copy: CompiledFunction, boxes: _Boxes) -> None:
    row_count = column_count = 0
    for axis in range(3, -1, -1):
        task, index = divmod(task, boxes.box_counts[axis])
        start = index * boxes.box[axis]
        dst, src = dst + start * boxes.dst_strides[axis], src + start * boxes.src_strides[axis]
        if axis >= 2:
            row_count, column_count = min(boxes.box[axis], boxes.sizes[axis] - start), row_count
    call(copy, dst, src, row_count, column_count, boxes.sizes[4])


def clear(array: np.ndarray) -> None:
    """`array[...] = 0`"""
    if not (is_symbolic(array) or array.size >= TASK_ELEMENTS):
        array[...] = 0
    elif is_dense(array, False) or is_dense(array, True):
        get_elementwise_launch(_clear, array.size, 1 / 16, array.dtype)(array)
    else:
        copy_into(array, np.broadcast_to(make_constant(np.zeros((), array.dtype)), array.shape))


def _clear(task: int, dst: Pointer, size: int) -> None:
    fill(dst + task * TASK_ELEMENTS, min(TASK_ELEMENTS, size - task * TASK_ELEMENTS), 0)
