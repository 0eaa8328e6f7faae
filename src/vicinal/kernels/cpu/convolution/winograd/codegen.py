"""Intrinsics that address a tile's cells, and apply a constant transform to them in registers."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.simd import CONTRACT_FLAGS, StaticType, TileType
from vicinal.kernels.cpu.convolution.winograd.matrices import AXIS_POINTS, Matrix, Pair

_I64 = ir.IntType(64)


@intrinsic
def get_input_pointers(
    typing_context: TypingContext, pointer: types.CPointer, strides: types.UniTuple, transform: StaticType
) -> Intrinsic:
    """A pointer to each cell of the input of `transform`, in row-major order."""
    shape = transform.value.input_shape

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return _emit_cell_pointers(builder, values[0], values[1], shape)

    return types.UniTuple(pointer, shape[0] * shape[1])(pointer, strides, transform), emit


@intrinsic
def get_output_pointers(
    typing_context: TypingContext,
    pointer: types.CPointer,
    strides: types.UniTuple,
    limits: types.UniTuple,
    transform: StaticType,
) -> Intrinsic:
    """A pointer to each cell of the output of `transform`. Row and column indices are clamped to below `limits`."""
    shape = transform.value.output_shape

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return _emit_cell_pointers(builder, values[0], values[1], shape, values[2])

    return types.UniTuple(pointer, shape[0] * shape[1])(pointer, strides, limits, transform), emit


@intrinsic
def apply_transform(typing_context: TypingContext, transform: StaticType, tile: TileType) -> Intrinsic:
    """`tile` and the result have one vector for each cell, in row-major order."""
    (vertical, horizontal), (_, width) = transform.value, transform.value.input_shape

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        cells = cgutils.unpack_tuple(builder, values[1], tile.rows)
        columns = [_emit_matrix_product(builder, vertical, cells[column::width]) for column in range(width)]
        rows = [_emit_matrix_product(builder, horizontal, row) for row in zip(*columns)]
        return cgutils.pack_array(builder, [cell for row in rows for cell in row])

    return TileType(tile.dtype, tile.lanes, len(vertical) * len(horizontal), 1)(transform, tile), emit


def _emit_cell_pointers(
    builder: ir.IRBuilder, pointer: ir.Value, strides: ir.Value, shape: Pair, limits: ir.Value | None = None
) -> ir.Value:
    offsets = []
    for axis, size in enumerate(shape):
        indices = [_I64(index) for index in range(size)]
        if limits:
            last = builder.sub(builder.extract_value(limits, axis), _I64(1))
            indices = [builder.select(builder.icmp_signed("<", index, last), index, last) for index in indices]
        offsets.append([builder.mul(index, builder.extract_value(strides, axis)) for index in indices])
    rows = [builder.gep(pointer, [offset]) for offset in offsets[0]]
    return cgutils.pack_array(builder, [builder.gep(row, [offset]) for row in rows for offset in offsets[1]])


def _emit_matrix_product(builder: ir.IRBuilder, matrix: Matrix, vectors: Values) -> list[ir.Value]:
    """A constant matrix times vectors. Two points of opposite sign share their even and their odd terms."""
    weights, inverse_butterflies = np.array(matrix), np.diag([1.0, 0, 0, 0, 0, 1])
    inverse_butterflies[1:3, 1:3] = inverse_butterflies[3:5, 3:5] = [[0.5, 0.5], [0.5, -0.5]]
    if len(weights) == AXIS_POINTS:
        return _emit_butterflies(builder, [_emit_dot(builder, row, vectors) for row in inverse_butterflies @ weights])
    if len(vectors) == AXIS_POINTS:
        weights, vectors = weights @ inverse_butterflies, _emit_butterflies(builder, vectors)
    return [_emit_dot(builder, row, vectors) for row in weights]


def _emit_dot(builder: ir.IRBuilder, weights: Sequence[float], vectors: Values) -> ir.Value:
    total = None
    for weight, vector in sorted(zip(weights, vectors), key=lambda term: term[0] != 1):
        if weight:
            term = vector if weight == 1 else builder.fmul(vector, vector.type(float(weight)), flags=CONTRACT_FLAGS)
            total = term if total is None else builder.fadd(total, term, flags=CONTRACT_FLAGS)
    return total


def _emit_butterflies(builder: ir.IRBuilder, vectors: Values) -> list[ir.Value]:
    first, a, b, c, d, last = vectors
    return [first, builder.fadd(a, b), builder.fsub(a, b), builder.fadd(c, d), builder.fsub(c, d), last]
