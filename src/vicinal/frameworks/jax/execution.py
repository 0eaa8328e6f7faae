"""Runs an op: as a kernel on XLA's buffers on the CPU, and as JAX's operations on an accelerator."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from vicinal.frameworks.base import drop_none, prefix_error, restore_none
from vicinal.frameworks.jax.interfaces import buffer_callback, collect_garbage
from vicinal.frameworks.jax.shutdown import register_exit_handler
from vicinal.frameworks.jax.symbolic import map_plan_sizes, unwrap_sizes, wrap_sizes
from vicinal.kernels.reference import evaluate_op
from vicinal.kernels.reference.namespaces.jax import JaxNamespace
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Arrays, Flags, Op, Plan, Spec
from vicinal.runtime import host

_MIN_HUGE_PAGE_BYTES = 4 << 20


class Request(NamedTuple):
    """The static part of a call. A primitive takes and returns only the arrays that are not None."""

    backend: str | None
    op: Op
    attrs: Any
    presence: tuple[bool, ...]  # for each input, whether it is not None

    def get_plan(self, arrays: Arrays) -> Plan:
        return _get_plan(self, *[(array.shape, array.dtype) for array in arrays])

    def get_example_plan(self, arrays: Arrays, is_mapped: Flags) -> Plan:
        """The plan for one index of the mapped arrays' leading axis."""
        return _get_plan(self, *[(array.shape[flag:], array.dtype) for array, flag in zip(arrays, is_mapped)])

    def __str__(self) -> str:
        return self.op.name


@functools.lru_cache(maxsize=4096)
def _get_plan(request: Request, *specs: tuple[Shape, np.dtype]) -> Plan:
    inputs = restore_none([Spec(*spec) for spec in wrap_sizes(specs)], request.presence)
    plan = request.op.plan(wrap_sizes(request.attrs), *inputs)
    return map_plan_sizes(unwrap_sizes, plan)


def make_array_type(spec: Spec, operands: Sequence[jax.core.ShapedArray]) -> jax.core.ShapedArray:
    """It has the operands' mesh and varying `shard_map` axes. Without jax_enable_x64, indices are int32."""
    like = next((operand for operand in operands if not operand.sharding.mesh.empty), operands[0])
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
    return like.update(spec.shape, dtype, weak_type=False, sharding=like.sharding.update(spec=jax.P()))


def infer_result_types(*arrays: jax.core.ShapedArray, request: Request) -> list[jax.core.ShapedArray]:
    plan = request.get_plan(arrays)
    specs = drop_none(plan.outputs)
    types = [make_array_type(spec, arrays) for spec in specs]
    is_narrowed = any(spec.dtype != result.dtype for spec, result in zip(specs, types))
    if is_narrowed and math.prod(wrap_sizes(getattr(plan.attrs, "x_shape", arrays[0].shape))) >= 2**30:
        raise ValueError("the input is too large for int32 indices; enable jax_enable_x64")
    return types


def run_eagerly(arrays: Arrays, request: Request, device: jax.Device, is_committed: bool) -> list[Array]:
    """Compiles nothing, and raises the kernel's errors unwrapped."""
    collect_garbage()  # JAX defers freeing earlier results, whose memory is still in the cache
    inputs = restore_none(map(np.asarray, arrays), request.presence)
    outputs = drop_none(host.run(request.op, request.attrs, request.backend, inputs)[1])
    with jax.default_device(device):
        return [jax.device_put(output, device if is_committed else None, may_alias=True) for output in outputs]


def run_on_cpu(*arrays: Array, request: Request, plan: Plan) -> list[Array]:
    register_exit_handler()
    callback = functools.partial(_run_callback, request, plan)
    return buffer_callback(callback, infer_result_types(*map(jax.typeof, arrays), request=request))(*arrays)


def _run_callback(request: Request, plan: Plan, context: object, results: Arrays, *buffers: Array) -> None:
    results, specs = [np.asarray(result) for result in results], drop_none(plan.outputs)
    outputs = [
        result if result.dtype == spec.dtype else np.empty(spec.shape, spec.dtype)
        for result, spec in zip(results, specs)
    ]
    for result in results:
        _advise_huge_pages(result)
    inputs = restore_none(map(np.asarray, buffers), request.presence)
    try:
        host.run_serialized(request.op, request.attrs, request.backend, inputs, restore_none(outputs, plan.outputs))
    except (ValueError, IndexError) as error:
        raise prefix_error(error, request.op.name) from None
    for result, output in zip(results, outputs):
        if result is not output:
            result[...] = output


def _advise_huge_pages(array: np.ndarray) -> None:
    """As NumPy does. XLA's large results are newly mapped, and their page faults can take longer than the kernel."""
    if array.nbytes >= _MIN_HUGE_PAGE_BYTES and sys.platform == "linux":
        start = -array.ctypes.data % mmap.PAGESIZE
        address, length = ctypes.c_void_p(array.ctypes.data + start), ctypes.c_size_t(array.nbytes - start)
        _load_libc().madvise(address, length, mmap.MADV_HUGEPAGE)


_load_libc = functools.cache(lambda: ctypes.CDLL(None))


def run_on_accelerator(*arrays: Array, request: Request, plan: Plan) -> list[Array]:
    if request.backend is not None:
        raise NotImplementedError(
            f"the back end {request.backend!r} takes JAX arrays on the CPU only, and cannot be exported; "
            "move the arrays there, or use the default back end"
        )
    namespace = JaxNamespace(jax.typeof(arrays[0]).manual_axis_type.varying)
    return drop_none(evaluate_op(namespace, request.op, plan, restore_none(arrays, request.presence)))
