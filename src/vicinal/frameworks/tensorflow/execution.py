"""Runs an op: as a back end's kernel on host memory, or as TensorFlow's operations."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from vicinal.frameworks.base import drop_none, restore_none
from vicinal.frameworks.tensorflow.interfaces import in_save_context, stop_recording
from vicinal.frameworks.tensorflow.shutdown import register_exit_handler
from vicinal.frameworks.tensorflow.sizes import DynamicSize, get_shape, get_static_shape, unwrap_sizes
from vicinal.kernels.reference import evaluate_op
from vicinal.kernels.reference.namespaces.tensorflow import TensorFlowNamespace, is_in_xla_context
from vicinal.ops.op import Array, Arrays, Op, Plan, Spec
from vicinal.ops.serialization import decode, encode
from vicinal.runtime import host

_NATIVE_BACKEND = "tensorflow"
_ALIGNMENT = 64  # TensorFlow aborts the process on a less aligned buffer
_DLPACK_TYPECODES = np.typecodes["AllInteger"] + "?efd"
_UNSAVEABLE_MESSAGE = (
    "A concrete function that was traced before saving calls vicinal's CPU kernels, which a SavedModel cannot hold. "
    "Save the tf.function itself, with an input_signature, or trace it inside vicinal.use_backend('tensorflow')."
)


@functools.cache
def has_several_devices() -> bool:
    return len(tf.config.list_logical_devices()) > 1


def run_eagerly(backend: str | None, op: Op, attrs: Any, inputs: Arrays) -> tuple[Plan, list[Array]]:
    """The plan and the outputs, which stay on the inputs' device. No tape records their computation."""
    if not has_several_devices():
        return _run_on_host(backend, op, attrs, inputs)
    device = drop_none(inputs)[0].device
    with tf.device(device), stop_recording():
        if "CPU:" not in device:
            return run_as_operations(_require_native_backend(backend, f"on {device}"), op, attrs, inputs)
        plan, outputs = _run_on_host(backend, op, attrs, inputs)
        return plan, restore_none(map(tf.identity, drop_none(outputs)), plan.outputs)


def select_graph_backend(requested: str | None) -> str | None:
    """The requested back end, except that a graph that cannot call into Python needs TensorFlow's operations."""
    if is_in_xla_context():
        return _require_native_backend(requested, "under jit_compile")
    if in_save_context():
        return _require_native_backend(requested, "in a SavedModel")
    has_accelerator = any(device.device_type != "CPU" for device in tf.config.get_visible_devices())
    if has_accelerator and "CPU" not in tf.constant(0).device:
        return _require_native_backend(requested, "that may run on an accelerator, outside tf.device('CPU')")
    return requested


def _require_native_backend(requested: str | None, context: str) -> str:
    if requested not in (None, _NATIVE_BACKEND):
        raise NotImplementedError(
            f"the back end {requested!r} cannot run a call {context}; use the default, or {_NATIVE_BACKEND!r}"
        )
    return _NATIVE_BACKEND


def run_as_operations(backend: str | None, op: Op, attrs: Any, inputs: Arrays) -> tuple[Plan, list[Array]]:
    """The plan and the outputs from TensorFlow's operations, or from one that calls back into another back end."""
    plan = _make_plan(op, attrs, inputs)
    if backend == _NATIVE_BACKEND:
        tensor_plan = Plan(**unwrap_sizes(vars(plan)))
        outputs = evaluate_op(TensorFlowNamespace(), op, tensor_plan, _enforce_same_batch_size(op, plan, inputs))
    else:
        outputs = _add_callback(backend, op, plan, inputs)
    for spec, output in zip(plan.outputs, outputs):
        if spec:
            output.set_shape(get_static_shape(spec.shape))
    return plan, outputs


def _run_on_host(backend: str | None, op: Op, attrs: Any, inputs: Arrays) -> tuple[Plan, list[Array]]:
    plan, arrays = host.run(op, attrs, backend, [None if x is None else np.asarray(x) for x in inputs])
    return plan, [None if array is None else _wrap_result(array) for array in arrays]


def _make_plan(op: Op, attrs: Any, inputs: Arrays) -> Plan:
    plan = op.plan(
        attrs, *(None if x is None else Spec(get_shape(x), np.dtype(x.dtype.as_numpy_dtype)) for x in inputs)
    )
    for spec in filter(None, plan.inputs[: op.data_input_count]):
        if isinstance(plan.layout.split("x", spec.shape, bare=True)[2], DynamicSize):
            raise ValueError(f"an array has shape {spec.shape}; its channels must be known, as by tf.ensure_shape")
    for spec in filter(None, plan.inputs[op.data_input_count :]):
        if op.has_gradient(True) and None in get_static_shape(spec.shape):
            raise ValueError(f"a weight has shape {spec.shape}; all its sizes must be known, as by tf.ensure_shape")
    return plan


def _enforce_same_batch_size(op: Op, plan: Plan, inputs: Arrays) -> Arrays:
    """Dynamic batch sizes that differ would broadcast, or be clamped by XLA. A reshape raises instead."""
    rank, inputs = plan.layout.spatial_dims + 2, list(inputs)
    batched_indices = [
        index for index, spec in enumerate(plan.inputs[: op.data_input_count]) if spec and len(spec.shape) == rank
    ]
    for index in batched_indices[1:]:
        shape = plan.inputs[batched_indices[0]].shape[0], *plan.inputs[index].shape[1:]
        inputs[index] = TensorFlowNamespace().reshape(inputs[index], unwrap_sizes(shape))
    return inputs


def copy_to_tensor(array: np.ndarray) -> Array:
    """On the host, DLPack takes a tenth of the time of `tf.constant`."""
    is_exportable = array.size and array.dtype.char in _DLPACK_TYPECODES
    if not (is_exportable and tf.executing_eagerly()) or has_several_devices():
        return tf.constant(array)
    buffer = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, buffer, _get_alignment_padding(buffer))
    copy[...] = array
    return tf.experimental.dlpack.from_dlpack(copy.__dlpack__())


def _wrap_result(result: np.ndarray) -> Array:
    is_shareable = result.size and result.flags.c_contiguous and not _get_alignment_padding(result)
    return tf.experimental.dlpack.from_dlpack(result.__dlpack__()) if is_shareable else copy_to_tensor(result)


def _get_alignment_padding(array: np.ndarray) -> int:
    return -array.__array_interface__["data"][0] % _ALIGNMENT


def _add_callback(backend: str | None, op: Op, plan: Plan, inputs: Arrays) -> list[Array]:
    """Add a graph node that runs the kernel in this process, without copying its inputs."""
    encoded_attrs, dynamic_sizes = encode(plan.attrs, DynamicSize)
    size_count, presence = len(dynamic_sizes), [x is not None for x in inputs]

    def run_kernel(*arrays: np.ndarray) -> list[np.ndarray]:
        attrs = decode(encoded_attrs, [int(size) for size in arrays[:size_count]])
        return drop_none(host.run_serialized(op, attrs, backend, restore_none(arrays[size_count:], presence))[1])

    register_exit_handler()
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:  # a loop body does not propagate the mark to its outer graph
        graph.mark_as_unsaveable(_UNSAVEABLE_MESSAGE)
        graph = graph.outer_graph
    operands = [*unwrap_sizes(dynamic_sizes), *drop_none(inputs)]
    dtypes = [tf.as_dtype(spec.dtype) for spec in plan.outputs if spec]
    return restore_none(tf.numpy_function(run_kernel, operands, dtypes, stateful=False, name=op.name), plan.outputs)
