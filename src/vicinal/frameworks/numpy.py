"""NumPy arrays, differentiated by the autograd package."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import Box, defvjp, defvjp_argnums, primitive
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval

from vicinal.forking import import_lazily
from vicinal.frameworks.base import Vjp, draw_seeded_noise
from vicinal.frameworks.op_graph import OpCall, OpGraph, trace_graph
from vicinal.frameworks.signatures import (
    PREPARED_CALLERS,
    Function,
    are_sequences_static,
    call_substituted,
    freeze_argument,
    is_footprint,
)
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Call, Op
from vicinal.runtime import host
from vicinal.runtime.executables import call_prepared, executables, should_record, store_entry
from vicinal.runtime.recording import is_symbolic, make_constant
from vicinal.runtime.registry import active_backend
from vicinal.runtime.symbolic import NotRecordable, SymbolicArray

PREFERS_CHANNELS_FIRST = False
_FLOAT16_AND_FLOAT32 = {"float16", "float32"}
_MIN_KERNEL_CONVERSION_SIZE = 4096
_MAX_FLOAT32_TERMS = 256

where = anp.where
clip = anp.clip
expm1 = anp.expm1
swapaxes = anp.swapaxes
reshape = anp.reshape


def sigmoid(array: Array) -> Array:
    return anp.exp(-anp.logaddexp(0, -array))


def sum(array: Array, axes: Shape) -> Array:
    """NumPy adds pairwise only along a contiguous axis, so a long float32 sum is accumulated in float64."""
    if array.dtype != np.float32 or math.prod(array.shape[axis] for axis in axes) <= _MAX_FLOAT32_TERMS:
        return anp.sum(array, axes)
    return anp.sum(array, axes, dtype=np.float64).astype(np.float32)


def broadcast_like(array: Array, like: Array) -> Array:
    return _broadcast_to(array, like.shape) if isinstance(array, Box) else array


def _sum_to_shape(gradient: Array, shape: Shape) -> Array:
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    return anp.reshape(sum(gradient, tuple(axis for axis, size in enumerate(sizes) if size == 1)), shape)


_broadcast_to = primitive(np.broadcast_to)
defvjp(_broadcast_to, lambda result, array, shape: lambda gradient: _sum_to_shape(gradient, array.shape))


def find_nonzero(mask: Array) -> Array:
    return mask.nonzero()[0].astype(np.int32)


def asarray(name: str, value: Any) -> Array:
    if type(value) is not np.ndarray:
        if isinstance(value, Box):
            return value
        if is_symbolic(value) and value.dtype.isnative:
            return value
        if np.ma.is_masked(value):
            raise TypeError(f"{name} has masked entries; fill them first, as in {name}.filled(value)")
        value = np.asarray(value)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def get_concrete_value(array: Array) -> Array:
    if is_symbolic(array):
        raise NotRecordable("the call depends on an argument's values")
    return getval(array)


def is_differentiated(array: Array) -> bool:
    return isinstance(array, Box)


def get_shape(array: Array) -> Shape:
    return array.shape


def resolve_sizes(value: Any) -> Any:
    return value


def draw_noise(seed: Any, like: Array) -> Array:
    if is_symbolic(like):
        raise NotRecordable("a recording would repeat one random sample")
    return draw_seeded_noise(seed, like.shape[:-1])


def take_rows(array: Array, indices: Array) -> Array:
    return array[indices] if array.ndim == 2 else array[np.arange(len(array))[:, None, None], indices]


def get_compute_dtype(input_dtype: str) -> str:
    return input_dtype if input_dtype == "float64" else "float32"


def get_product_dtype(input_dtype: str) -> str:
    return input_dtype


def get_widest_float() -> str:
    return "float64"


def get_dtype_name(array: Array) -> str:
    return _get_cached_dtype_name(array.dtype)


_get_cached_dtype_name = functools.cache(lambda dtype: dtype.name)  # NumPy recomputes it on each access


def astype(array: Array, name: str) -> Array:
    input_dtype = get_dtype_name(array)
    if input_dtype == name:
        return array
    if (
        {input_dtype, name} == _FLOAT16_AND_FLOAT32
        and isinstance(getval(array), np.ndarray | SymbolicArray)
        and (array.size >= _MIN_KERNEL_CONVERSION_SIZE or is_symbolic(array))
    ):
        return _convert_float_width(array, name)
    return array.astype(name)


@primitive
def _convert_float_width(array: np.ndarray, name: str) -> np.ndarray:
    return import_lazily("vicinal.kernels.cpu.primitives.elementwise").convert_float_width(array, np.dtype(name))


defvjp(_convert_float_width, lambda result, array, name: lambda gradient: astype(gradient, get_dtype_name(array)))


def call(op: Op, attrs: Any, *inputs: Array) -> Any:
    return _call(active_backend.get(), op, attrs, *inputs)


def _call(backend: str | None, op: Op, attrs: Any, *inputs: Array) -> Any:
    for array in inputs:
        if isinstance(array, Box):
            return _trace(backend, op, attrs, inputs)
    outputs = host.run(op, attrs, backend, inputs)[1]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@functools.cache
def make_caller(backend: str | None) -> Call:
    return Call(functools.partial(_call, backend), lambda array: sys.modules[__name__], sum)


class _TracedCall:
    """One call of an op. Only its float outputs are on the tape; its indices are constants."""

    def __init__(self, backend: str | None, op: Op, attrs: Any, inputs: Sequence[Array]) -> None:
        self.backend, self.op = backend, op
        self.plan, self.outputs = host.run(op, attrs, backend, [getval(array) for array in inputs])
        self.traced = [index for index, y in enumerate(self.outputs) if y is not None and y.dtype.kind == "f"]


def _trace(backend: str | None, op: Op, attrs: Any, inputs: Sequence[Array]) -> Any:
    if not op.has_gradient(inputs[0] is None or inputs[0].dtype.kind == "f"):
        return _call(backend, op, attrs, *map(getval, inputs))
    if op.decompose:
        return op.decompose(make_caller(backend), attrs, *inputs)
    outputs = _run_on_tape(backend, op, attrs, inputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _run_on_tape(backend: str | None, op: Op, attrs: Any, inputs: Sequence[Array]) -> list[Array]:
    run = _TracedCall(backend, op, attrs, inputs)
    traced = _record(*inputs, run=run)
    outputs = list(run.outputs)
    for position, index in enumerate(run.traced):
        outputs[index] = traced if len(run.traced) == 1 else traced[position]
    return outputs


@primitive
def _record(*inputs: Array, run: _TracedCall) -> Any:
    values = tuple(run.outputs[index] for index in run.traced)
    return values[0] if len(values) == 1 else values


def _make_vjp(argnums: Sequence[int], result: Any, inputs: Sequence[Array], kwargs: Any) -> Callable[[Any], Any]:
    run = kwargs["run"]
    backend, op, plan, traced = run.backend, run.op, run.plan, run.traced
    saved = op.save(inputs, run.outputs)
    rule = Vjp(op, plan, backend, tuple(index in argnums for index in range(len(inputs))))

    def vjp(cotangent: Any) -> Any:
        cotangents = [None] * len(plan.outputs)
        for position, index in enumerate(traced):
            # autograd may pass a wider dtype than the output's.
            part, spec = asarray("dy", cotangent if len(traced) == 1 else cotangent[position]), plan.outputs[index]
            cotangents[index] = part if part.dtype == spec.dtype else astype(part, get_dtype_name(spec))
        arrays, evaluate = (*saved, *cotangents), functools.partial(rule.evaluate, make_caller(backend))
        is_plain = all(array is None or type(array) is np.ndarray for array in arrays)
        gradients = call_prepared(rule, evaluate, arrays) if is_plain else evaluate(*arrays)
        return [anp.zeros_like(inputs[i]) if gradients[i] is None else gradients[i] for i in argnums]

    return vjp


defvjp_argnums(_record, _make_vjp)


def _call_with_boxes(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A public function whose first argument is being differentiated."""
    signature: list[object] = [OpGraph, function, backend := active_backend.get()]
    arrays = []
    try:
        for value in (*args, *kwargs.values()):
            if type(value) is ArrayBox and type(value._value) is np.ndarray:
                signature += True, value._value.shape, value._value.dtype
                arrays.append(value)
            elif type(value) is np.ndarray and not is_footprint(value, kwargs):
                signature += False, value.shape, value.dtype
                arrays.append(value)
            else:
                signature.append(freeze_argument(value, kwargs))
        graph = executables.get(key := (len(args), *signature, *kwargs))
    except (NotRecordable, TypeError):
        key, graph = (), None
    if graph:
        return graph.run(_run_step, arrays)
    result = function(*args, **kwargs)
    if key and should_record(key) and are_sequences_static(args, kwargs):
        substituted = functools.partial(call_substituted, function, args, kwargs, arrays)
        needs_grad = [isinstance(array, Box) for array in arrays]
        store_entry(key, trace_graph(substituted, backend, list(map(getval, arrays)), needs_grad, make_constant))
    return result


def _run_step(call: OpCall, needs_grad: bool, inputs: list[Array]) -> Sequence[Array]:
    if needs_grad:
        return _run_on_tape(call.backend, call.op, call.attrs, inputs)
    return host.run(call.op, call.attrs, call.backend, list(map(getval, inputs)))[1]


PREPARED_CALLERS[ArrayBox] = _call_with_boxes
