"""A thread's floating-point control register, which holds flush-to-zero and the rounding mode.

A new thread inherits it, and XLA sets flush-to-zero around its callbacks. On other processors these do nothing.
"""

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.target import CODEGEN, IS_ARM

_IS_X86 = CODEGEN.magic_tuple()[0].startswith("x86_64")
_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()


def _call_llvm(builder: ir.IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


@intrinsic
def get_float_mode(typing_context: TypingContext) -> Intrinsic:
    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        if not _IS_X86:
            return _call_llvm(builder, "aarch64.get.fpcr", _I64) if IS_ARM else _I64(0)
        slot = cgutils.alloca_once(builder, _I32)
        _call_llvm(builder, "x86.sse.stmxcsr", _VOID, slot)
        return builder.zext(builder.load(slot), _I64)

    return types.int64(), emit


@intrinsic
def set_float_mode(typing_context: TypingContext, mode: types.Type) -> Intrinsic:
    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        if _IS_X86:
            slot = cgutils.alloca_once_value(builder, builder.trunc(values[0], _I32))
            _call_llvm(builder, "x86.sse.ldmxcsr", _VOID, slot)
        elif IS_ARM:
            _call_llvm(builder, "aarch64.set.fpcr", _VOID, values[0])

    return types.none(types.int64), emit
