"""Compiles Python functions to native closures, which threads and other such closures call without the GIL.

Every one has the C signature `void(arguments *, constants *)`, where both blocks consist of 64-bit words. So it is
compiled once, separately, and a kernel selects its parts (a copy loop, a micro-kernel) without recompiling.
"""

import functools
import inspect
import signal
import struct
import threading
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, compiler, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from vicinal.kernels.cpu.compiler import cache
from vicinal.kernels.cpu.compiler.intrinsics import Context, Intrinsic, Signature, TypingContext, Values
from vicinal.kernels.cpu.compiler.simd import StaticType
from vicinal.kernels.cpu.compiler.target import CODEGEN
from vicinal.ops.rounding import ceil_div, round_up

Pointer = Annotated[Any, "to elements of a dtype given to `bind`"]
Offsets = Annotated[Any, "to int64"]
Int4 = Annotated[tuple[int, ...], "batch, depth, height and width"]

_INLINE_OPTIONS = {"forceinline": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
inline = numba.njit(no_cpython_wrapper=True, **_INLINE_OPTIONS)
"""Marks a helper of compiled functions."""
overload_inline = functools.partial(overload, jit_options=_INLINE_OPTIONS, strict=False)
"""As `inline`, for a helper whose implementation depends on the types of its arguments."""
register_jitable(**_INLINE_OPTIONS)(ceil_div)
register_jitable(**_INLINE_OPTIONS)(round_up)

_INTEGER_TYPES = int, np.integer
_WORD = ir.IntType(64)
_ENTRY = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD.as_pointer()])


class CompiledFunction(NamedTuple):
    address: int
    constants: int  # the address of their block
    parameters: tuple[Any, ...]  # the kinds of the arguments
    owned: list[Any]  # whatever the constants point into


def bind(function: Callable[..., None], *dtypes: Any, **constants: Any) -> CompiledFunction:
    """Compile `function` with its last parameters fixed to `constants`.

    The other parameters are typed by their annotations. Each `Pointer` takes the next of `dtypes`, and the
    last dtype repeats. A constant is a number, an array, a CompiledFunction or a (named) tuple of these. A bool, and
    a value with a `compiled_in` method, is part of the type: each value of it is a specialisation.
    """
    parameters, names = _parse_signature(function, dtypes, len(constants))
    words: list[int] = []
    owned: list[Any] = []
    kinds = tuple(
        value if isinstance(value := constants[name], bool) else _flatten(value, words, owned) for name in names
    )
    block = np.array(words, np.int64)
    return CompiledFunction(_compile(function, parameters, kinds), block.ctypes.data, parameters, [*owned, block])


@functools.cache
def _parse_signature(
    function: Callable[..., None], dtypes: tuple[Any, ...], constant_count: int
) -> tuple[Any, list[str]]:
    declared = list(inspect.signature(function).parameters.values())
    argument_count, pending = len(declared) - constant_count, list(dtypes)

    def get_kind(annotation: Any) -> Any:
        if annotation is int:
            return "int"
        if annotation == Int4:
            return tuple, ("int",) * 4
        if typing.get_origin(annotation) is tuple:
            return tuple, tuple(map(get_kind, typing.get_args(annotation)))
        if hasattr(annotation, "_fields"):
            return annotation, tuple(map(get_kind, annotation.__annotations__.values()))
        dtype = np.int64 if annotation == Offsets else pending.pop(0) if pending else dtypes[-1]
        return "*uint8" if np.dtype(dtype) == bool else f"*{np.dtype(dtype).name}"  # LLVM's booleans are bits

    kinds = tuple(get_kind(parameter.annotation) for parameter in declared[:argument_count])
    return kinds, [parameter.name for parameter in declared[argument_count:]]


def _flatten(value: Any, words: list[int], owned: list[Any]) -> Any:
    """Append a constant's words, and return its kind: a hashable description of its Numba type."""
    if isinstance(value, _INTEGER_TYPES):
        words.append(int(value))
        return "int"
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return "float"
    if isinstance(value, np.ndarray):
        owned.append(np.ascontiguousarray(value))
        words.append(owned[-1].ctypes.data)
        return f"*{value.dtype.name}"
    if isinstance(value, CompiledFunction):
        owned.append(value)
        words += value.address, value.constants
        return CompiledFunction, value.parameters
    if hasattr(value, "compiled_in"):
        words.append(0)
        return StaticType, value
    return type(value), tuple([_flatten(member, words, owned) for member in value])


@functools.cache
def count_words(kinds: tuple[Any, ...]) -> int:
    """The size of the argument block for parameters of these kinds. A tuple has the words of its members."""
    return sum(1 if isinstance(kind, str) else count_words(kind[1]) for kind in kinds)


def _to_numba_type(kind: Any) -> types.Type:
    if isinstance(kind, bool):
        return types.boolean
    if isinstance(kind, str):
        return types.CPointer(getattr(types, kind[1:])) if kind[0] == "*" else getattr(types, f"{kind}64")
    container, content = kind
    if container is StaticType:
        return StaticType(content)
    members = [_to_numba_type(member) for member in content]
    return (
        CompiledFunctionType(members)
        if container is CompiledFunction
        else types.BaseTuple.from_types(members, container)
    )


def _describe(kind: Any) -> Any:
    """A description of the kind that is the same in every process."""
    if isinstance(kind, tuple):
        return [_describe(member) for member in kind]
    return (kind.__module__, kind.__qualname__, getattr(kind, "_fields", ())) if callable(kind) else kind


_libraries: dict[str, Any] = {}


@functools.cache
def _compile(function: Callable[..., None], parameters: tuple[Any, ...], constants: tuple[Any, ...]) -> int:
    name = f"{function.__name__.strip('_')}_{cache.compute_digest(_describe((function, parameters, constants)))}"
    with _defer_interrupts(), global_compiler_lock:
        if name not in _libraries:
            if entry := cache.load_entry(name):
                _libraries[name] = CODEGEN.unserialize_library(entry)
            else:
                _libraries[name] = _build(name, function, parameters, constants)
                cache.save_entry(name, _libraries[name].serialize_using_object_code())
        return _libraries[name].get_pointer_to_function(name)


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """LLVM calls back into Python, where a KeyboardInterrupt would be dropped together with the machine code."""
    handler, signals = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: signals.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if signals:
            handler(*signals[0])


def _build(name: str, function: Callable[..., None], parameters: tuple[Any, ...], constants: tuple[Any, ...]) -> Any:
    """One library with the function's body inlined into its entry point, so that LLVM optimises it once."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but the kernels of the back end 'cpu' cannot run uncompiled; "
            'unset it, or make the call under vicinal.use_backend("reference")'
        )
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.nrt = "numpy", False
    library = CODEGEN.create_library(name)
    library.enable_object_caching()
    signature = tuple(map(_to_numba_type, parameters + constants))
    typing_context, context = cpu_target.typing_context, cpu_target.target_context
    body = compiler.compile_extra(typing_context, context, function, signature, types.none, flags, {}, library)

    module = context.create_module(name)
    entry = ir.Function(module, _ENTRY, name)
    entry.attributes.add("optsize")  # kernels are vectorised by hand, and further unrolling spills registers
    builder = ir.IRBuilder(entry.append_basic_block())
    values = []
    for block, kinds in zip(entry.args, (parameters, constants)):
        stored = [context.get_value_type(_to_numba_type(kind)) for kind in kinds if not isinstance(kind, bool)]
        words = builder.load(builder.bitcast(block, ir.LiteralStructType(stored).as_pointer())) if stored else None
        members = (builder.extract_value(words, index) for index in range(len(stored)))
        values += [ir.IntType(1)(kind) if isinstance(kind, bool) else next(members) for kind in kinds]
    context.call_conv.call_function(
        builder, context.declare_function(module, body.fndesc), types.none, signature, values
    )
    builder.ret_void()
    library.add_ir_module(module)
    library.get_function(body.fndesc.mangled_name).linkage = "internal"
    library.finalize()
    return library


class CompiledFunctionType(types.Type):
    def __init__(self, parameters: list[Any]) -> None:
        self.parameters = parameters
        super().__init__(f"CompiledFunction({', '.join(map(str, parameters))})")


@register_model(CompiledFunctionType)
class _CompiledFunctionModel(models.StructModel):
    def __init__(self, manager: Any, kind: CompiledFunctionType) -> None:
        super().__init__(manager, kind, [("address", types.int64), ("constants", types.int64)])


def _emit_call(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value, constants: ir.Value) -> None:
    blocks = [builder.bitcast(arguments, _WORD.as_pointer()), builder.inttoptr(constants, _WORD.as_pointer())]
    builder.call(builder.inttoptr(address, _ENTRY.as_pointer()), blocks)


@intrinsic
def call(typing_context: TypingContext, function_type: types.Type, *arguments: types.Type) -> Intrinsic:
    """call(compiled_function, *arguments)"""
    if len(arguments) != len(function_type.parameters):
        raise TypeError(f"{function_type} was given {len(arguments)} arguments")

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        typed_arguments = zip(cgutils.unpack_tuple(builder, values[1]), signature.args[1], function_type.parameters)
        block = cgutils.make_anonymous_struct(
            builder, [context.cast(builder, *argument) for argument in typed_arguments]
        )
        address, constants = cgutils.unpack_tuple(builder, values[0], 2)
        _emit_call(builder, address, cgutils.alloca_once_value(builder, block), constants)

    return types.none(function_type, types.StarArgTuple.from_types(arguments)), emit


@intrinsic
def call_address(
    typing_context: TypingContext, address: types.Type, arguments: types.Type, constants: types.Type
) -> Intrinsic:
    """Call a compiled function whose types are known only at run time."""

    def emit(context: Context, builder: ir.IRBuilder, signature: Signature, values: Values) -> None:
        _emit_call(builder, *values)

    return types.none(types.int64, arguments, types.int64), emit
