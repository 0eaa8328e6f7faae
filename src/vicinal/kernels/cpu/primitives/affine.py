"""`activation(x * scale + offset)` on broadcast arrays of any strides."""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer, inline
from vicinal.kernels.cpu.compiler.simd import Tile, broadcast, full, get_tile_width, load, store
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import TASK_ELEMENTS
from vicinal.kernels.cpu.primitives.copy import make_dense
from vicinal.kernels.cpu.primitives.epilogue import Activation, Epilogue, activate_tile, make_epilogue
from vicinal.kernels.cpu.primitives.layout import get_even_part_size
from vicinal.ops.layout import Shape
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.plan_cache import cache_plans


class _Arrays(NamedTuple):
    y: Pointer
    x: Pointer
    scale: Pointer
    offset: Pointer


class _Axis(NamedTuple):
    size: int
    task_size: int
    strides: Shape  # of each member of `_Arrays`, in elements


class _Plan(NamedTuple):
    rows: _Axis
    columns: _Axis
    outer_axes: Offsets  # the size and the strides of each, from the innermost
    epilogue: Epilogue
    has_scale: int
    shape: TileShape
    tail_shape: TileShape


def apply_affine(
    y: np.ndarray, x: np.ndarray, scale: np.ndarray | None, offset: np.ndarray | None, activation: Activation
) -> None:
    """Fill `y`, which may be `x`."""
    order = sorted(range(y.ndim), key=lambda axis: (y.shape[axis] > 1, -y.strides[axis]))
    operands = [
        np.broadcast_to(x if array is None else array, y.shape).transpose(order) for array in (x, scale, offset)
    ]
    if y.size > 1 and y.strides[order[-1]] != y.itemsize:  # no axis has room for a vector
        y, operands, order = y[..., None], [array[..., None] for array in operands], [*order, y.ndim]
    elif y.size > 1:
        operands = [array if array.strides[-1] in (0, y.itemsize) else make_dense(array) for array in operands]
    arrays = y.transpose(order), *operands
    strides = tuple(tuple(stride // y.itemsize for stride in array.strides) for array in arrays)
    _plan_launch(y.dtype, arrays[0].shape, strides, scale is not None, make_epilogue(offset is not None, activation))(
        *arrays
    )


@cache_plans
def _plan_launch(
    dtype: np.dtype, shape: Shape, strides: tuple[Shape, ...], has_scale: bool, epilogue: Epilogue
) -> KernelLaunch:
    axes = [_Axis(1, 1, (0,) * len(strides))] * 2
    for size, axis_strides in zip(shape, zip(*strides)):
        is_mergeable = axes[-1].strides == tuple(size * stride for stride in axis_strides) and axes[-1].size > 1
        axes.append(_Axis(size * axes.pop().size if is_mergeable else size, 1, axis_strides))
    *outer_axes, rows, columns = axes
    columns = columns._replace(task_size=get_even_part_size(columns.size, TASK_ELEMENTS // 4, 64))
    rows = rows._replace(task_size=get_even_part_size(rows.size, max(1, TASK_ELEMENTS // 4 // columns.task_size)))
    table = np.array([(axis.size, *axis.strides) for axis in reversed(outer_axes)], np.int64)
    return KernelLaunch(
        _apply_affine,
        dtype,
        task_count=math.prod(ceil_div(axis.size, axis.task_size) for axis in (*outer_axes, rows, columns)),
        cost=math.prod(shape) / 4,
        plan=_Plan(rows, columns, table, epilogue, int(has_scale), TileShape(1, 4), TileShape(1, 1)),
    )


@inline
def _advance(arrays: _Arrays, index: int, strides: Shape) -> _Arrays:
    y, x, scale, offset = arrays
    return _Arrays(
        y + index * strides[0], x + index * strides[1], scale + index * strides[2], offset + index * strides[3]
    )


@inline
def _load_operand(pointer: Pointer, column: int, stride: int, shape: TileShape, count: int | None) -> Tile:
    return load(pointer, column, shape, count) if stride else full(pointer, shape, broadcast(pointer, 0))


@inline
def _apply_to_tile(arrays: _Arrays, column: int, shape: TileShape, count: int | None, plan: _Plan) -> None:
    (y, x, scale, offset), strides = arrays, plan.columns.strides
    z = _load_operand(x, column, strides[1], shape, count)
    if plan.has_scale:
        z *= _load_operand(scale, column, strides[2], shape, count)
    if plan.epilogue.has_bias:
        z += _load_operand(offset, column, strides[3], shape, count)
    store(y, column, activate_tile(z, plan.epilogue), count)


def _apply_affine(task: int, arrays: _Arrays, plan: _Plan) -> None:
    rows, columns, outer_axes = plan.rows, plan.columns, plan.outer_axes
    task, column_part = divmod(task, ceil_div(columns.size, columns.task_size))
    task, row_part = divmod(task, ceil_div(rows.size, rows.task_size))
    while task:
        task, index = divmod(task, outer_axes[0])
        arrays, outer_axes = _advance(arrays, index, outer_axes + 1), outer_axes + 5
    start, stop = column_part * columns.task_size, min(columns.size, (column_part + 1) * columns.task_size)
    tail_start = stop - (stop - start) % get_tile_width(arrays.y, plan.shape)
    for row in range(row_part * rows.task_size, min(rows.size, (row_part + 1) * rows.task_size)):
        row_arrays = _advance(arrays, row, rows.strides)
        for column in range(start, tail_start, get_tile_width(arrays.y, plan.shape)):
            _apply_to_tile(row_arrays, column, plan.shape, None, plan)
        for column in range(tail_start, stop, get_tile_width(arrays.y)):
            _apply_to_tile(row_arrays, column, plan.tail_shape, stop - column, plan)
