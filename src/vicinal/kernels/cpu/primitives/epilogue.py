"""Bias and activations as the epilogue of a kernel, and rectifiers as ops of their own."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Offsets, Pointer, bind, inline
from vicinal.kernels.cpu.compiler.simd import Tile, broadcast, get_tile_width, load, maximum, minimum, select, store
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, get_elementwise_launch
from vicinal.kernels.cpu.parallel.partition import get_element_range
from vicinal.kernels.cpu.primitives.copy import make_dense
from vicinal.kernels.cpu.primitives.curves import Curve, apply_curve
from vicinal.kernels.cpu.primitives.layout import is_planar
from vicinal.ops.activation import Rectifier
from vicinal.ops.layout import Shape
from vicinal.ops.op import Plan
from vicinal.runtime.recording import recordable

Activation: TypeAlias = Rectifier | Curve | None


class Epilogue(NamedTuple):
    """What a kernel applies to a finished sum, in this order."""

    has_bias: int
    has_rectifier: int
    rectifier: Rectifier
    curve: Curve


def make_epilogue(has_bias: bool = False, activation: Activation = None) -> Epilogue:
    if isinstance(activation, Rectifier):
        return Epilogue(has_bias, True, activation, Curve("identity"))
    return Epilogue(has_bias, False, Rectifier(1.0, math.inf), activation or Curve("identity"))


NO_EPILOGUE = make_epilogue()


@inline
def _apply_slope(z: Tile, values: Tile, rectifier: Rectifier) -> Tile:
    """Scale `values` where `z` is not positive. A slope of 0 gives 0 even for an infinite value."""
    return select(z <= 0.0, values * rectifier.slope, values) if rectifier.slope else select(z <= 0.0, 0.0, values)


@inline
def _rectify_tile(z: Tile, rectifier: Rectifier) -> Tile:
    z = _apply_slope(z, z, rectifier) if rectifier.slope else maximum(z, 0.0)
    return minimum(z, rectifier.cap) if rectifier.cap < math.inf else z


@inline
def activate_tile(z: Tile, epilogue: Epilogue) -> Tile:
    return apply_curve(_rectify_tile(z, epilogue.rectifier) if epilogue.has_rectifier else z, epilogue.curve)


@recordable
def rectify(plan: Plan, z: np.ndarray, y: np.ndarray) -> None:
    _launch_rectifier(plan.attrs.rectifier, make_dense(z, is_planar(y)), NULL_ARRAY, y)


@recordable
def rectify_grad(plan: Plan, z: np.ndarray, dy: np.ndarray, dz: np.ndarray) -> None:
    _launch_rectifier(plan.attrs.rectifier, make_dense(z, is_planar(dz)), make_dense(dy, is_planar(dz)), dz)


def _launch_rectifier(rectifier: Rectifier, z: np.ndarray, dy: np.ndarray, result: np.ndarray) -> None:
    constants = {"rectifier": rectifier, "is_gradient": dy is not NULL_ARRAY}
    get_elementwise_launch(_rectify, result.size, 1 / 8, result.dtype, **constants)(z, dy, result)


def _rectify(
    task: int, z: Pointer, dy: Pointer, result: Pointer, size: int, rectifier: Rectifier, is_gradient: bool
) -> None:
    for offset in get_element_range(task, size, get_tile_width(z)):
        values = load(z, offset, None, size - offset)
        if is_gradient:
            gradient = _apply_slope(values, load(dy, offset, None, size - offset), rectifier)
            store(result, offset, select(values > rectifier.cap, 0.0, gradient), size - offset)
        else:
            store(result, offset, _rectify_tile(values, rectifier), size - offset)


def bind_epilogue(dtype: np.dtype, epilogue: Epilogue, is_bias_per_row: bool) -> CompiledFunction:
    """The function ((matrix, row offsets), row_count, column_count, bias) that applies `epilogue` in place."""
    flags = {"is_needed": int(epilogue != NO_EPILOGUE), "is_bias_per_row": int(is_bias_per_row)}
    return bind(_apply_epilogue, dtype, epilogue=epilogue, **flags)


def _apply_epilogue(
    result: tuple[Pointer, Offsets],
    row_count: int,
    column_count: int,
    bias: Pointer,
    epilogue: Epilogue,
    is_needed: int,
    is_bias_per_row: int,
) -> None:
    matrix, row_offsets = result
    for row in range(row_count if is_needed else 0):
        values = matrix + row_offsets[row]
        for column in range(0, column_count, get_tile_width(matrix)):
            z = load(values, column, None, column_count - column)
            if epilogue.has_bias:
                z += broadcast(bias, row) if is_bias_per_row else load(bias, column, None, column_count - column)
            store(values, column, activate_tile(z, epilogue), column_count - column)


def bind_add(dtype: np.dtype, dst_strides: Shape, src_strides: Shape, epilogue: Epilogue) -> CompiledFunction:
    """As `bind_copy`, but it adds to dst and applies the activation. The last axis must be contiguous on both sides."""
    return bind(_add_rows, dtype, strides=(dst_strides[:2], src_strides[:2]), epilogue=epilogue)


def _add_rows(
    dst: Pointer, src: Pointer, size0: int, size1: int, size2: int, strides: tuple[Shape, Shape], epilogue: Epilogue
) -> None:
    for layer in range(size0):
        for row in range(size1):
            dst_row = dst + (layer * strides[0][0] + row * strides[0][1])
            src_row = src + (layer * strides[1][0] + row * strides[1][1])
            for column in range(0, size2, get_tile_width(dst)):
                total = load(dst_row, column, None, size2 - column) + load(src_row, column, None, size2 - column)
                store(dst_row, column, activate_tile(total, epilogue), size2 - column)
