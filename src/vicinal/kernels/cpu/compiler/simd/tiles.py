"""The Numba types of tiles and of compile-time constants, and the intrinsics that create tiles."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import DataModelManager
from numba.extending import intrinsic, models, register_model

from vicinal.kernels.cpu.compiler.intrinsics import Codegen, Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.target import TARGET, TileShape, get_lane_count

Tile: TypeAlias = Any
"""A value of a TileType. It exists only in compiled code, so it has no Python class."""
BinaryEmitter: TypeAlias = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]
I32, I64 = ir.IntType(32), ir.IntType(64)


class StaticType(types.Dummy):
    """A constant that intrinsics read at compile time."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(repr(value))


class TileType(types.Type):
    """`rows` by `vectors` native vectors of `lanes` elements. `indices` has each vector's row and column."""

    def __init__(self, dtype: types.Type, lanes: int, rows: int, vectors: int) -> None:
        self.dtype, self.lanes, self.rows, self.vectors = dtype, lanes, rows, vectors
        self.indices = [(row, column) for row in range(rows) for column in range(vectors)]
        super().__init__(f"Tile({dtype}, {lanes}, {rows}, {vectors})")


register_model(StaticType)(models.OpaqueModel)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, tile: TileType) -> None:
        vector_type = ir.VectorType(manager.lookup(tile.dtype).get_value_type(), tile.lanes)
        super().__init__(manager, tile, ir.ArrayType(vector_type, len(tile.indices)))


def get_tile_type(pointers: types.Type, shape: types.Type = types.none) -> TileType:
    """The type that `load` returns for these arguments."""
    pointer, row_count = (pointers.dtype, pointers.count) if isinstance(pointers, types.UniTuple) else (pointers, 1)
    _, vector_count, is_packed = shape.value if isinstance(shape, StaticType) else TileShape(1, 1)
    lane_count = TARGET.vector_bytes * 8 // pointer.dtype.bitwidth if is_packed else get_lane_count(pointer.dtype.name)
    return TileType(pointer.dtype, lane_count, row_count, vector_count)


def get_broadcast_type(*operands: types.Type, dtype: types.Type | None = None) -> TileType:
    """The tile to which the operands broadcast. By default it has the dtype of the last tile among them."""
    tiles = [operand for operand in operands if isinstance(operand, TileType)]
    row_count, vector_count = max(tile.rows for tile in tiles), max(tile.vectors for tile in tiles)
    return TileType(dtype or tiles[-1].dtype, tiles[0].lanes, row_count, vector_count)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    vector = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(vector, undefined, ir.VectorType(I32, lane_count)(None))


def emit_broadcast(
    context: Context, builder: ir.IRBuilder, value_type: types.Type, value: ir.Value, result: TileType
) -> list[ir.Value]:
    """The vectors of a tile or a scalar, broadcast to the shape of `result`. A scalar is cast to its dtype."""
    if not isinstance(value_type, TileType):
        scalar = context.cast(builder, value, value_type, result.dtype)
        return [emit_splat(builder, scalar, result.lanes)] * len(result.indices)
    vectors, row_count, column_count = cgutils.unpack_tuple(builder, value), value_type.rows, value_type.vectors
    return [vectors[row % row_count * column_count + column % column_count] for row, column in result.indices]


def make_elementwise_codegen(emit_vector: Callable[..., ir.Value]) -> Codegen:
    """Applies `emit_vector(builder, *vectors)` to corresponding vectors of the broadcast operands."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        tile = get_broadcast_type(*signature.args)
        operands = [emit_broadcast(context, builder, *operand, tile) for operand in zip(signature.args, values)]
        return cgutils.pack_array(builder, [emit_vector(builder, *vectors) for vectors in zip(*operands)])

    return emit


def type_elementwise(emit_vector: Callable[..., ir.Value], *operands: types.Type) -> Intrinsic:
    return get_broadcast_type(*operands)(*operands), make_elementwise_codegen(emit_vector)


def call_llvm(
    builder: ir.IRBuilder, name: str, vector_type: ir.VectorType, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Call the overload for `vector_type` of the intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    suffix = f"v{vector_type.count}{vector_type.element.intrinsic_name}{'.p0' if 'masked' in name else ''}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}"), arguments
    )


def _type_fill(tile: TileType, *arguments: types.Type) -> Intrinsic:
    """The last argument is the fill value."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return cgutils.pack_array(builder, emit_broadcast(context, builder, arguments[-1], values[-1], tile))

    return tile(*arguments), emit


@intrinsic
def full(typing_context: TypingContext, pointers: types.Type, shape: types.Type, value: types.Type) -> Intrinsic:
    """A tile of the type that `load` returns for `pointers` and `shape`, filled with a scalar or a smaller tile."""
    return _type_fill(get_tile_type(pointers, shape), pointers, shape, value)


@intrinsic
def full_indices(typing_context: TypingContext, like: TileType, value: types.Type) -> Intrinsic:
    """A tile of integers as wide as the elements of `like`, so that the same masks apply to both."""
    return _type_fill(get_broadcast_type(like, dtype=types.Integer.from_bitwidth(like.dtype.bitwidth)), like, value)


def type_constant(value: int, *arguments: types.Type) -> Intrinsic:
    return types.int64(*arguments), lambda *_: I64(value)


@intrinsic
def get_tile_width(typing_context: TypingContext, pointers: types.Type, shape: types.Type = types.none) -> Intrinsic:
    """The number of elements in a tile's row."""
    tile = get_tile_type(pointers, shape)
    return type_constant(tile.lanes * tile.vectors, pointers, shape)


@intrinsic
def get_tile_height(typing_context: TypingContext, shape: StaticType) -> Intrinsic:
    return type_constant(shape.value.rows, shape)
