"""Dynamic sizes, which a graph does not know until it runs."""

import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from vicinal.kernels.reference.namespaces.tensorflow import get_dynamic_shape
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array

_Operator = Callable[[object, object], "DynamicSize"]


def _make_operators(function: Callable[[Array, Array], Array]) -> tuple[_Operator, _Operator]:
    """A binary operator and its reflection."""

    def apply(a: Array, b: Array) -> "DynamicSize":
        a, b = unwrap_sizes((a, b))
        return DynamicSize(function(tf.cast(a, tf.float64) if isinstance(b, float) else a, b))

    return apply, lambda self, other: apply(other, self)


class DynamicSize:
    """A scalar tensor that passes every check of a plan: `==` is always true, and the order comparisons are false.

    A CPU kernel plans again with the actual sizes. TensorFlow's operations validate their operands at run time.
    """

    is_symbolic = True

    def __init__(self, tensor: Array) -> None:
        self.tensor = tensor

    __add__, __radd__ = _make_operators(operator.add)
    __sub__, __rsub__ = _make_operators(operator.sub)
    __mul__, __rmul__ = _make_operators(operator.mul)
    __floordiv__, __rfloordiv__ = _make_operators(operator.floordiv)

    def __neg__(self) -> "DynamicSize":
        return DynamicSize(-self.tensor)

    def __abs__(self) -> "DynamicSize":
        return DynamicSize(abs(self.tensor))

    def __ceil__(self) -> "DynamicSize":
        return DynamicSize(tf.cast(tf.math.ceil(self.tensor), tf.int64))

    def __eq__(self, other: object) -> bool:
        return True

    def __lt__(self, other: object) -> bool:
        return False

    __le__ = __gt__ = __ge__ = __lt__

    def __repr__(self) -> str:
        return "None"


def get_shape(array: Array) -> tuple[Any, ...]:
    return tuple(size if isinstance(size, int) else DynamicSize(size) for size in get_dynamic_shape(array))


def resolve_sizes(value: Any) -> Any:
    """A size or a shape that may be given as tensors, such as `tf.shape(x)`."""
    if isinstance(value, tf.TensorShape):
        return tuple(value)
    if not any(map(tf.is_tensor, tf.nest.flatten(value))):
        return value
    tensor = tf.stack([tf.cast(size, tf.int64) for size in value]) if tf.nest.is_nested(value) else value
    if (static_value := tf.get_static_value(tensor)) is not None:
        return static_value.tolist()
    vector = tf.cast(tf.reshape(tensor, [-1]) if tensor.ndim == 0 else tensor, tf.int64)
    inferred = tf.fill(vector, False).shape  # never run: shape inference tells which sizes are static
    sizes = tuple(DynamicSize(vector[axis]) if size is None else size for axis, size in enumerate(inferred))
    return sizes if tensor.ndim else sizes[0]


def get_static_shape(shape: Shape) -> list[int | None]:
    return [None if isinstance(size, DynamicSize) else size for size in shape]


def unwrap_sizes(structure: Any) -> Any:
    """Nested tuples, with each `DynamicSize` replaced by its tensor."""
    return tf.nest.map_structure(lambda value: value.tensor if isinstance(value, DynamicSize) else value, structure)
