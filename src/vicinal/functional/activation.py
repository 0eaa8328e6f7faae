"""The activations that can follow a convolution."""

import numbers
from typing import get_args

from vicinal.frameworks.base import Framework
from vicinal.functional.arguments import convert_array
from vicinal.ops.activation import RECTIFY, Rectifier, Rectify
from vicinal.ops.argument_types import Activation, ArrayLike, Real
from vicinal.ops.layout import Layout
from vicinal.ops.op import Array

_NAMES = get_args(Activation)
_DEFAULT_SLOPE = 0.2


def parse_activation(activation: Activation | None, alpha: Real | ArrayLike | None) -> Rectifier | str | None:
    """A Rectifier where a kernel can fuse the activation, None for no activation, else its name."""
    if activation is not None and activation not in _NAMES:
        raise ValueError(f"activation is {activation!r}; it must be None or one of {', '.join(map(repr, _NAMES))}")
    if activation == "leakyrelu":
        if not isinstance(alpha, numbers.Real | None):
            raise TypeError(f"alpha is a {type(alpha).__name__}; 'leakyrelu' takes a number, and 'prelu' an array")
        return Rectifier(slope=_DEFAULT_SLOPE if alpha is None else float(alpha))
    if activation == "prelu" and alpha is None:
        raise ValueError("activation 'prelu' needs its slopes in alpha")
    if activation != "prelu" and alpha is not None:
        raise ValueError(f"alpha is only for 'leakyrelu' and 'prelu', but activation is {activation!r}")
    if activation in ("relu", "relu6"):
        return Rectifier(cap=6.0) if activation == "relu6" else Rectifier()
    return None if activation == "linear" else activation


def apply_activation(
    framework: Framework, z: Array, activation: Rectifier | str, alpha: Real | ArrayLike | None, layout: Layout
) -> Array:
    if isinstance(activation, Rectifier):
        return framework.call(RECTIFY, Rectify(layout, activation), z)
    if activation == "sigmoid":
        return framework.sigmoid(z)
    is_positive = z > 0
    negative_part = framework.where(is_positive, 0, z)
    if activation == "elu":
        return framework.where(is_positive, z, framework.expm1(negative_part))
    return framework.where(is_positive, z, negative_part * convert_broadcastable(framework, "alpha", alpha, z, layout))


def convert_broadcastable(
    framework: Framework, name: str, value: Real | ArrayLike | None, z: Array, layout: Layout
) -> Array:
    """The argument `name`, shaped to broadcast against `z`. A vector has one value per channel, in either layout."""
    array = convert_array(framework, name, value, framework.get_dtype_name(z))
    given_shape = framework.get_shape(array)
    if array.ndim == 1 and layout.channels_first:
        array = framework.reshape(array, given_shape + (1,) * layout.spatial_dims)
    sizes = zip(framework.get_shape(array)[::-1], framework.get_shape(z)[::-1])
    if array.ndim > z.ndim or any(size not in (1, z_size) for size, z_size in sizes):
        raise ValueError(
            f"{name} has shape {given_shape}; give one value per channel, or broadcast to {tuple(z.shape)}"
        )
    return framework.broadcast_like(array, z)
