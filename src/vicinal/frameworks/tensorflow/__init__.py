"""TensorFlow tensors and variables, eager or in a graph."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from vicinal.frameworks import numpy
from vicinal.frameworks.base import draw_seeded_noise, make_missing_seed_error, parse_seed
from vicinal.frameworks.tensorflow import differentiation
from vicinal.frameworks.tensorflow.execution import copy_to_tensor, has_several_devices
from vicinal.frameworks.tensorflow.interfaces import EagerTensor
from vicinal.frameworks.tensorflow.sizes import get_shape, resolve_sizes, unwrap_sizes  # noqa: F401 (adapter members)
from vicinal.kernels.reference.namespaces.tensorflow import TensorFlowNamespace
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Op
from vicinal.runtime.registry import active_backend

PREFERS_CHANNELS_FIRST = False

get_compute_dtype = numpy.get_compute_dtype
get_product_dtype = numpy.get_product_dtype
get_widest_float = numpy.get_widest_float

clip = tf.clip_by_value
expm1 = tf.math.expm1
sigmoid = tf.sigmoid
sum = tf.reduce_sum

_NAMESPACE = TensorFlowNamespace()


class _DeviceAdapter:
    """This adapter with its operations pinned to one device. Otherwise TensorFlow would use its default device."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __getattr__(self, name: str) -> Any:
        member = globals()[name]
        return functools.partial(self._run_on_device, member) if callable(member) else member

    def _run_on_device(self, function: Callable[..., Array], *arguments: object) -> Array:
        with tf.device(self.device):
            return function(*arguments)


def bind_device(values: Sequence[object]) -> Any:
    """The adapter for the arguments' device. In a graph, TensorFlow assigns the devices."""
    if not has_several_devices() or not tf.executing_eagerly():
        return sys.modules[__name__]
    device, *others = sorted({value.device for value in values if isinstance(value, tf.Tensor | tf.Variable)} or {""})
    if others:
        raise ValueError(f"the arguments are on {device} and {others[0]}; move them to one device, as by tf.identity")
    return _DeviceAdapter(device)


def call(op: Op, attrs: Any, *inputs: Array) -> Any:
    return differentiation.run_op(active_backend.get(), op, attrs, *inputs)


def asarray(name: str, value: Array) -> Array:
    if type(value) is EagerTensor:
        return value
    if type(value) is np.ndarray or not tf.is_tensor(value):
        return copy_to_tensor(numpy.asarray(name, value))
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(f"{name} is a {type(value).__name__}; only dense tensors are supported")
    value = tf.convert_to_tensor(value)
    if value.shape.rank is None:
        raise ValueError(f"{name} has an unknown number of axes; declare its shape, as by tf.ensure_shape")
    return value


def get_concrete_value(array: Array) -> Array:
    return tf.get_static_value(array)


def is_differentiated(array: Array) -> bool:
    return not tf.executing_eagerly() or differentiation.is_watched(array)


def draw_noise(seed: Any, like: Array) -> Array:
    if seed is None:
        if not tf.executing_eagerly():
            raise make_missing_seed_error()
        seed = int(tf.random.uniform((), maxval=2**62, dtype=tf.int64))
    if not tf.is_tensor(seed):
        if like.shape.is_fully_defined():
            return tf.constant(draw_seeded_noise(seed, tuple(like.shape[:-1])))
        seed = tf.constant(np.random.default_rng(parse_seed(seed)).integers(2**62, size=2))
    if seed.shape != (2,):
        raise ValueError(f"seed has shape {seed.shape}; as for TensorFlow's stateless functions, it takes two integers")
    return -tf.math.log1p(-tf.random.stateless_uniform(tf.shape(like)[:-1], seed, dtype=tf.float64))


def get_dtype_name(array: Array) -> str:
    return array.dtype.name


def astype(array: Array, dtype_name: str) -> Array:
    return array if array.dtype.name == dtype_name else tf.cast(array, dtype_name)


def where(condition: Array, if_true: Array | float, if_false: Array | float) -> Array:
    if not (tf.is_tensor(if_true) or tf.is_tensor(if_false)):
        if_true = tf.constant(if_true)
    return _NAMESPACE.where(condition, if_true, if_false)


def _can_use_numpy(array: Array) -> bool:
    """Whether NumPy can replace TensorFlow, whose eager operations each cost as much as a small kernel."""
    return not (has_several_devices() or is_differentiated(array))


def reshape(array: Array, shape: Shape) -> Array:
    if _can_use_numpy(array):
        return copy_to_tensor(np.asarray(array).reshape(shape))
    return _NAMESPACE.reshape(array, unwrap_sizes(shape))


def broadcast_like(array: Array, like: Array) -> Array:
    """TensorFlow sums a broadcast's gradient sequentially, so a watched array is broadcast in float64."""
    if array.dtype != tf.float32 or not differentiation.is_watched(array):
        return array
    return tf.cast(tf.broadcast_to(tf.cast(array, tf.float64), tf.shape(like)), tf.float32)


def swapaxes(array: Array, a: int, b: int) -> Array:
    order = list(range(array.ndim))
    order[a], order[b] = order[b], order[a]
    return tf.transpose(array, order)


def take_rows(array: Array, indices: Array) -> Array:
    return tf.gather(array, tf.maximum(indices, 0), batch_dims=array.ndim - 2)


def find_nonzero(mask: Array) -> Array:
    if _can_use_numpy(mask):
        return copy_to_tensor(numpy.find_nonzero(np.asarray(mask)))
    return tf.cast(tf.where(mask)[:, 0], tf.int32)
