"""Pointer arithmetic, and loads and stores of tiles."""

import operator
from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, type_callable

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.simd.tiles import (
    I32,
    I64,
    StaticType,
    TileType,
    call_llvm,
    emit_broadcast,
    emit_splat,
    get_broadcast_type,
    get_tile_type,
)
from vicinal.kernels.cpu.compiler.target import TARGET


@type_callable(operator.add)
def _type_pointer_sum(typing_context: TypingContext) -> Callable[..., types.Type | None]:
    """A pointer plus an integer is a pointer. A pointer plus a tuple of offsets is a tuple of pointers."""

    def get_result_type(left: types.Type, right: types.Type) -> types.Type | None:
        if isinstance(left, types.CPointer) and isinstance(right, types.UniTuple):
            return types.UniTuple(left, right.count)
        return left if isinstance(left, types.CPointer) and isinstance(right, types.Integer) else None

    return get_result_type


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _emit_pointer_sum(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@lower_builtin(operator.add, types.CPointer, types.UniTuple)
def _emit_pointer_sums(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    offsets = cgutils.unpack_tuple(builder, values[1])
    return cgutils.pack_array(builder, [builder.gep(values[0], [offset]) for offset in offsets])


def _emit_row_offsets(builder: ir.IRBuilder, offsets: ir.Value, count: ir.Value, row_count: int) -> list[ir.Value]:
    """`offsets` is a table or a stride."""
    last_row, results = builder.sub(count, I64(1)), []
    for index in range(row_count):
        row = I64(index)
        row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row) if index else row
        is_stride = isinstance(offsets.type, ir.IntType)
        results.append(builder.mul(offsets, row) if is_stride else builder.load(builder.gep(offsets, [row])))
    return results


@intrinsic
def get_row_offsets(
    typing_context: TypingContext, table: types.CPointer, count: types.Type, shape: StaticType
) -> Intrinsic:
    """The offsets that `get_row_pointers` would add, for use with several pointers."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return cgutils.pack_array(builder, _emit_row_offsets(builder, values[0], values[1], shape.value.rows))

    return types.UniTuple(types.int64, shape.value.rows)(table, types.int64, shape), emit


@intrinsic
def get_row_pointers(
    typing_context: TypingContext,
    pointer: types.CPointer,
    offsets: types.Type,
    count: types.Type,
    shape: types.Type = types.none,
) -> Intrinsic:
    """The pointers to a tile's rows, from a table of offsets or a stride. Without a shape, there is a row per lane.

    Rows from index `count` on repeat the last valid address, so that a partial tile needs no separate code.
    """
    row_count = shape.value.rows if isinstance(shape, StaticType) else get_tile_type(pointer).lanes

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        row_offsets = _emit_row_offsets(builder, values[1], values[2], row_count)
        return cgutils.pack_array(builder, [builder.gep(values[0], [offset]) for offset in row_offsets])

    return types.UniTuple(pointer, row_count)(pointer, types.unliteral(offsets), types.int64, shape), emit


def _emit_addresses(builder: ir.IRBuilder, pointers: ir.Value, offset: ir.Value, tile: TileType) -> list[ir.Value]:
    """The address of each vector of the tile."""
    builder.function.attributes.add("optsize")  # as on an entry point: keeps LLVM from unrolling an inlined function
    rows = cgutils.unpack_tuple(builder, pointers) if isinstance(pointers.type, ir.ArrayType) else [pointers]
    starts = [builder.gep(row, [offset]) for row in rows]
    return [builder.gep(starts[row], [I64(column * tile.lanes)]) for row, column in tile.indices]


def _emit_masks(builder: ir.IRBuilder, count: ir.Value, tile: TileType) -> list[ir.Value]:
    """For each vector, the lanes that are among the first `count` of its row."""
    width = I64(tile.lanes * tile.vectors)
    count = builder.trunc(builder.select(builder.icmp_signed("<", count, width), count, width), I32)
    limit, index_type = emit_splat(builder, count, tile.lanes), ir.VectorType(I32, tile.lanes)
    indices = [index_type([column * tile.lanes + lane for lane in range(tile.lanes)]) for column in range(tile.vectors)]
    return [builder.icmp_signed("<", vector, limit) for vector in indices] * tile.rows


def _emit_access(
    builder: ir.IRBuilder,
    tile: TileType,
    count: ir.Value,
    emit_unmasked: Callable[[], None],
    emit_masked: Callable[[Values], None],
) -> None:
    """Masked memory access is slow outside AVX-512, so only partial rows use it."""
    if not isinstance(count.type, ir.IntType):  # None, or omitted
        return emit_unmasked()
    is_full = builder.icmp_signed(">=", count, I64(tile.lanes * tile.vectors))
    with builder.if_else(is_full, likely=True) as (full_branch, partial_branch):
        with full_branch:
            emit_unmasked()
        with partial_branch:
            emit_masked(_emit_masks(builder, count, tile))


def _get_count_type(count: types.Type) -> types.Type:
    return types.int64 if isinstance(count, types.Integer) else count


@intrinsic
def mask_first_lanes(typing_context: TypingContext, like: TileType, count: types.Type) -> Intrinsic:
    """A mask of the first `count` elements of each row."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return cgutils.pack_array(builder, _emit_masks(builder, values[1], like))

    return get_broadcast_type(like, dtype=types.boolean)(like, types.int64), emit


@intrinsic
def load(
    typing_context: TypingContext,
    pointers: types.Type,
    offset: types.Type,
    shape: types.Type = types.none,
    count: types.Type = types.none,
) -> Intrinsic:
    """Rows of `shape.vectors` vectors, or of one. Elements from index `count` on are zero, and are not read."""
    tile = get_tile_type(pointers, shape)

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return _emit_load(context, builder, tile, _emit_addresses(builder, values[0], values[1], tile), values[3])

    return tile(pointers, types.int64, shape, _get_count_type(count)), emit


def _emit_load(context: Context, builder: ir.IRBuilder, tile: TileType, addresses: Values, count: ir.Value) -> ir.Value:
    vector_type = context.get_value_type(tile).element
    addresses = [builder.bitcast(address, vector_type.as_pointer()) for address in addresses]
    result = cgutils.alloca_once(builder, context.get_value_type(tile))

    def emit_unmasked() -> None:
        builder.store(cgutils.pack_array(builder, [builder.load(address, align=1) for address in addresses]), result)

    def emit_masked(masks: Values) -> None:
        vectors = [
            call_llvm(builder, "masked.load", vector_type, vector_type, address, I32(1), mask, vector_type(None))
            for address, mask in zip(addresses, masks)
        ]
        builder.store(cgutils.pack_array(builder, vectors), result)

    _emit_access(builder, tile, count, emit_unmasked, emit_masked)
    return builder.load(result)


@intrinsic
def load_equal_mask(
    typing_context: TypingContext,
    like: TileType,
    pointers: types.Type,
    offset: types.Type,
    value: types.Type,
    count: types.Type = types.none,
) -> Intrinsic:
    """A mask with the shape of `like`, which is set where the integer that `load` would read equals `value`."""
    tile = get_broadcast_type(like, dtype=get_tile_type(pointers).dtype)

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        expected = emit_broadcast(context, builder, types.int64, values[3], tile)[0]
        loaded = _emit_load(context, builder, tile, _emit_addresses(builder, values[1], values[2], tile), values[4])
        masks = [builder.icmp_signed("==", vector, expected) for vector in cgutils.unpack_tuple(builder, loaded)]
        return cgutils.pack_array(builder, masks)

    mask_type = get_broadcast_type(like, dtype=types.boolean)
    return mask_type(like, pointers, types.int64, types.int64, _get_count_type(count)), emit


@intrinsic
def store(
    typing_context: TypingContext,
    pointers: types.Type,
    offset: types.Type,
    tile: TileType,
    count: types.Type = types.none,
) -> Intrinsic:
    """Write the first `count` elements of each row, or all. Integers are truncated to the pointers' dtype.

    The last row is written first, so that a valid row overwrites the surplus rows that share its address.
    """

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        vector_type = ir.VectorType(context.get_value_type(get_tile_type(pointers).dtype), tile.lanes)
        addresses = _emit_addresses(builder, values[0], values[1], tile)
        addresses = [builder.bitcast(address, vector_type.as_pointer()) for address in addresses]
        vectors = cgutils.unpack_tuple(builder, values[2])
        vectors = [vector if vector.type == vector_type else builder.trunc(vector, vector_type) for vector in vectors]
        order = sorted(range(len(vectors)), key=lambda index: -tile.indices[index][0])

        def emit_unmasked() -> None:
            for index in order:
                builder.store(vectors[index], addresses[index], align=1)

        def emit_masked(masks: Values) -> None:
            for index in order:
                arguments = vectors[index], addresses[index], I32(1), masks[index]
                call_llvm(builder, "masked.store", vector_type, ir.VoidType(), *arguments)

        _emit_access(builder, tile, values[3], emit_unmasked, emit_masked)

    return types.none(pointers, types.int64, tile, _get_count_type(count)), emit


@intrinsic
def broadcast(typing_context: TypingContext, pointers: types.Type, offset: types.Type) -> Intrinsic:
    """One element of each row, in every lane."""
    tile = get_tile_type(pointers)

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        addresses = _emit_addresses(builder, values[0], values[1], tile)
        vectors = [emit_splat(builder, builder.load(address), tile.lanes) for address in addresses]
        return cgutils.pack_array(builder, vectors)

    return tile(pointers, types.int64), emit


@intrinsic
def prefetch(
    typing_context: TypingContext, pointers: types.Type, offset: types.Type, shape: types.Type = types.none
) -> Intrinsic:
    """Start fetching what `load` would read. Any address is safe."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        tile = get_tile_type(pointers, shape)
        addresses = _emit_addresses(builder, values[0], values[1], tile)
        for address in (a for a, (_, column) in zip(addresses, tile.indices) if column * TARGET.vector_bytes % 64 == 0):
            builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), I32(0), I32(3), I32(1)])

    return types.none(pointers, types.int64, shape), emit
