"""Two primitives implement every op: the op itself, and its tangent.

The tangent is a primitive so that its transpose can be the op's `vjp` in one piece. Transposing the calls of its `jvp`
one by one would split a fused backward kernel.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from vicinal.frameworks import get_framework
from vicinal.frameworks.base import drop_none, restore_none
from vicinal.frameworks.jax import execution
from vicinal.frameworks.jax.execution import (
    Request,
    infer_result_types,
    make_array_type,
    run_eagerly,
    run_on_accelerator,
)
from vicinal.frameworks.jax.sharding import find_explicit_mesh, match_varying_axes, run_mapped_shards, run_sharded
from vicinal.frameworks.jax.symbolic import make_sizes_atomic
from vicinal.ops.batching import can_fold_batch, run_folded
from vicinal.ops.op import Array, Arrays, Call, Flags, Op, Plan, Spec

_op_primitive = Primitive("vicinal")
_tangent_primitive = Primitive("vicinal_tangent")
_op_primitive.multiple_results = _tangent_primitive.multiple_results = True


def call(backend: str | None, op: Op, attrs: Any, *inputs: Array) -> Any:
    outputs = _bind(backend, op, attrs, *inputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _bind(backend: str | None, op: Op, attrs: Any, *inputs: Array) -> Arrays:
    request, arrays = Request(backend, op, attrs, _get_presence(inputs)), match_varying_axes(drop_none(inputs))
    if mesh := find_explicit_mesh(arrays):
        outputs = run_sharded(_op_primitive.bind, mesh, request, *arrays)
    else:
        outputs = _op_primitive.bind(*arrays, request=request)
    return restore_none(outputs, request.get_plan(arrays).outputs)


def _get_presence(arrays: Arrays) -> tuple[bool, ...]:
    return tuple(array is not None for array in arrays)


def _make_caller(request: Request) -> Call:
    return Call(functools.partial(call, request.backend), get_framework)


def _zeros_to_none(derivatives: Arrays) -> list[Array]:
    return [None if type(array) is ad.Zero or array.dtype == jax.dtypes.float0 else array for array in derivatives]


def _make_zero(primal: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


@functools.partial(jax.jit, static_argnames="request")
def _run_jitted(*arrays: Array, request: Request) -> Arrays:
    return _op_primitive.bind(*arrays, request=request)


@_op_primitive.def_impl
def _run_op(*arrays: Array, request: Request) -> Arrays:
    device_arrays = [array for array in arrays if isinstance(array, jax.Array)]
    devices = {device for array in device_arrays for device in array.devices()}
    if len(devices) == 1 and (device := devices.pop()).platform == "cpu":
        return run_eagerly(arrays, request, device, any(array.committed for array in device_arrays))
    with jax.disable_jit(False):
        return _run_jitted(*arrays, request=request)  # which also raises for arrays on different devices


def _compute_op_jvp(arrays: Arrays, tangents: Arrays, *, request: Request) -> tuple[Arrays, Arrays]:
    op, plan, inputs = request.op, request.get_plan(arrays), restore_none(arrays, request.presence)
    input_tangents = restore_none(_zeros_to_none(tangents), request.presence)
    is_constant = not (op.has_gradient(arrays[0].dtype.kind == "f") and any(_get_presence(input_tangents)))
    if op.decompose and not is_constant:
        decomposed = functools.partial(op.decompose, _make_caller(request), request.attrs)
        return _compute_sparse_jvp(
            lambda *arrays: [decomposed(*restore_none(arrays, request.presence))], arrays, tangents
        )
    outputs = _op_primitive.bind(*arrays, request=request)
    if is_constant:
        return outputs, [_make_zero(output) for output in outputs]
    saved = op.save(inputs, restore_none(outputs, plan.outputs))
    # JAX passes a NumPy argument of `jax.vjp` through, and the caller may change it before the backward pass.
    saved = [array.copy() if isinstance(array, np.ndarray) else array for array in saved]
    linearization = _Linearization(request, plan, _get_presence(saved), _get_presence(input_tangents))
    results = iter(_tangent_primitive.bind(*drop_none(saved), *drop_none(input_tangents), linearization=linearization))
    return outputs, [next(results) if output.dtype.kind == "f" else _make_zero(output) for output in outputs]


def _compute_sparse_jvp(function: Callable[..., Arrays], arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """`jax.jvp` that omits the arrays whose tangent is zero."""
    nonzero = {index: tangent for index, tangent in enumerate(_zeros_to_none(tangents)) if tangent is not None}

    def run_perturbed(values: dict[int, Array]) -> Arrays:
        return function(*(values.get(index, array) for index, array in enumerate(arrays)))

    return jax.jvp(run_perturbed, ({index: arrays[index] for index in nonzero},), (nonzero,))


def _transpose_op(cotangents: Arrays, *arrays: Array, request: Request) -> Arrays:
    """For an op that is linear in its undefined inputs, whose values then do not matter."""
    is_undefined = [ad.is_undefined_primal(array) for array in arrays]
    values = [ad.zeros_like_aval(array.aval) if flag else array for array, flag in zip(arrays, is_undefined)]
    op, plan = request.op, request.get_plan(values)
    saved = op.save(restore_none(values, request.presence), [NotImplemented] * len(plan.outputs))
    if op.vjp is None or any(array is NotImplemented for array in saved):
        raise NotImplementedError(f"{op.name} is not linear, so it has no transpose")
    needs_grad = [bool(flag) for flag in restore_none(is_undefined, request.presence)]
    gradients = _pull_back(request, plan, saved, restore_none(_zeros_to_none(cotangents), plan.outputs), needs_grad)
    return list(itertools.compress(gradients, request.presence))


def _pull_back(request: Request, plan: Plan, saved: Arrays, cotangents: Arrays, needs_grad: Flags) -> Arrays:
    if request.op.vjp is None or not any(_get_presence(cotangents)):
        return [None] * len(needs_grad)
    gradients = request.op.vjp(_make_caller(request), plan, saved, cotangents, needs_grad)
    return [gradient if flag else None for gradient, flag in zip(gradients, needs_grad)]


def _batch_op(arrays: Arrays, axes: Sequence[int | None], *, request: Request) -> tuple[Arrays, list[int]]:
    arrays = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes)]
    is_mapped = tuple(axis is not None for axis in axes)
    if mesh := find_explicit_mesh(arrays):
        outputs = run_mapped_shards(_run_examples, mesh, request, is_mapped, *arrays)
    else:
        outputs = _run_examples(request, is_mapped, *arrays)
    return outputs, [0] * len(outputs)


def _run_examples(request: Request, is_mapped: Flags, *arrays: Array) -> Arrays:
    """The op for each index of the mapped arrays' leading axis."""
    mapped_arrays = {index: array for index, array in enumerate(arrays) if is_mapped[index]}
    (size,) = {array.shape[0] for array in mapped_arrays.values()}
    op, plan = request.op, request.get_example_plan(arrays, is_mapped)
    mapped = restore_none(is_mapped, request.presence)

    def run_example(values: dict[int, Array]) -> Arrays:
        return _op_primitive.bind(*(values.get(index, array) for index, array in enumerate(arrays)), request=request)

    if not can_fold_batch(op, plan, mapped):
        return jax.lax.map(run_example, mapped_arrays)
    run = functools.partial(_bind, request.backend, op)
    return drop_none(run_folded(run, jnp, op, plan, restore_none(arrays, request.presence), mapped, size))


class _Linearization(NamedTuple):
    """The static part of a tangent, whose operands are the saved arrays and then the inputs' tangents."""

    request: Request
    plan: Plan
    saved_presence: tuple[bool, ...]
    tangent_presence: tuple[bool, ...]

    def split_operands(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        tangents = arrays[sum(self.saved_presence) :]
        return restore_none(arrays, self.saved_presence), restore_none(tangents, self.tangent_presence)

    def get_float_outputs(self) -> list[Spec | None]:
        return [spec if spec and spec.dtype.kind == "f" else None for spec in self.plan.outputs]

    def __str__(self) -> str:
        return str(self.request)


def _push_forward(*arrays: Array, linearization: _Linearization) -> Arrays:
    request = linearization.request
    tangents = request.op.jvp(_make_caller(request), linearization.plan, *linearization.split_operands(arrays))
    return [
        jnp.zeros_like(arrays[0], spec.dtype, spec.shape) if tangent is None else jnp.broadcast_to(tangent, spec.shape)
        for spec, tangent in zip(linearization.get_float_outputs(), tangents)
        if spec
    ]


def _infer_tangent_types(*arrays: Array, linearization: _Linearization) -> Arrays:
    return [make_array_type(spec, arrays) for spec in drop_none(linearization.get_float_outputs())]


def _transpose_tangent(cotangents: Arrays, *arrays: Array, linearization: _Linearization) -> Arrays:
    saved, tangents = linearization.split_operands(arrays)
    grad_outputs = restore_none(_zeros_to_none(cotangents), linearization.get_float_outputs())
    needs_grad = list(map(ad.is_undefined_primal, tangents))
    gradients = _pull_back(linearization.request, linearization.plan, saved, grad_outputs, needs_grad)
    saved_count = sum(linearization.saved_presence)
    return [None] * saved_count + list(itertools.compress(gradients, linearization.tangent_presence))


def _compute_tangent_jvp(arrays: Arrays, tangents: Arrays, *, linearization: _Linearization) -> tuple[Arrays, Arrays]:
    return _compute_sparse_jvp(functools.partial(_push_forward, linearization=linearization), arrays, tangents)


def _batch_tangent(
    arrays: Arrays, axes: Sequence[int | None], *, linearization: _Linearization
) -> tuple[Arrays, list[int]]:
    outputs = jax.vmap(functools.partial(_push_forward, linearization=linearization), tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)


def _lower_op(context: mlir.LoweringRuleContext, *operands: object, request: Request, is_cpu: bool = False) -> Any:
    """An exported program cannot contain a call into Python, so it gets JAX's operations on the CPU too."""
    uses_callback = is_cpu and not context.module_context.lowering_parameters.for_export
    implementation = execution.run_on_cpu if uses_callback else run_on_accelerator
    plan = make_sizes_atomic(request.get_plan(context.avals_in))
    types = [aval.update(shape=spec.shape) for aval, spec in zip(context.avals_in, drop_none(plan.inputs))]
    return mlir.lower_fun(implementation)(context.replace(avals_in=types), *operands, request=request, plan=plan)


_op_primitive.def_abstract_eval(infer_result_types)
mlir.register_lowering(_op_primitive, _lower_op)
mlir.register_lowering(_op_primitive, functools.partial(_lower_op, is_cpu=True), platform="cpu")
ad.primitive_jvps[_op_primitive] = _compute_op_jvp
ad.primitive_transposes[_op_primitive] = _transpose_op
batching.primitive_batchers[_op_primitive] = _batch_op

_tangent_primitive.def_impl(_push_forward)
_tangent_primitive.def_abstract_eval(_infer_tangent_types)
mlir.register_lowering(_tangent_primitive, mlir.lower_fun(_push_forward))
ad.primitive_jvps[_tangent_primitive] = _compute_tangent_jvp
ad.primitive_transposes[_tangent_primitive] = _transpose_tangent
batching.primitive_batchers[_tangent_primitive] = _batch_tangent
