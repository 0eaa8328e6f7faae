"""Intrinsics for raw pointers, atomic words and OpenMP."""

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values

_WORD = ir.IntType(64)


def _emit_pointer(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    return builder.inttoptr(values[0], context.get_value_type(signature.return_type))


@intrinsic
def to_pointer(typing_context: TypingContext, address: types.Type) -> Intrinsic:
    return types.CPointer(types.int64)(types.int64), _emit_pointer


@intrinsic
def to_byte_pointer(typing_context: TypingContext, address: types.Type) -> Intrinsic:
    return types.CPointer(types.uint8)(types.int64), _emit_pointer


@intrinsic
def atomic_add(typing_context: TypingContext, pointer: types.Type, amount: types.Type) -> Intrinsic:
    """Returns the previous value."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.atomic_rmw("add", values[0], values[1], "seq_cst")

    return types.int64(pointer, types.int64), emit


@intrinsic
def atomic_load(typing_context: TypingContext, pointer: types.Type) -> Intrinsic:
    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.load_atomic(values[0], "seq_cst", 8)

    return types.int64(pointer), emit


@intrinsic
def call_openmp(
    typing_context: TypingContext, address: types.Type, function: types.Type, data: types.Type, count: types.Type
) -> Intrinsic:
    """Call `GOMP_parallel`, which is at `address`, to run `function(data)` on `count` threads."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, int32, int32])
        arguments = [values[1], values[2], builder.trunc(values[3], int32), int32(0)]
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), arguments)

    return types.none(*[types.int64] * 4), emit


@intrinsic
def call_getter(typing_context: TypingContext, address: types.Type) -> Intrinsic:
    """Call the C function `int f(void)` at `address`."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(types.int64), emit
