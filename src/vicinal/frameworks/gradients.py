"""Gradients of functions of NumPy arrays."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.core import VJPNode, backward_pass
from autograd.extend import Box, defvjp, primitive
from autograd.tracer import getval, new_box, trace_stack

from vicinal.frameworks import get_framework, numpy
from vicinal.ops.op import Array

Function = Callable[..., Array]


def value_and_grads(f: Function) -> Callable[..., tuple[Array, list[Array]]]:
    """`value_and_grads(f)([x, w], dy)` is `f(x, w)` and the gradients of `sum(f(x, w) * dy)`.

    `f` may mix vicinal's operators with arithmetic and `autograd.numpy`, and returns one array.
    `dy` has that array's shape and defaults to ones. Each gradient has its argument's shape and dtype.
    An argument that does not reach the result is an error. Calls nest, for higher derivatives.
    """

    def evaluate(args: Sequence[Any], dy: Any = None) -> tuple[Array, list[Array]]:
        if not isinstance(getval(args), list | tuple):
            raise TypeError(f"the arguments to differentiate must be in a list, not as {type(args).__name__}")
        arrays = [_convert_argument(index, arg) for index, arg in enumerate(args)]
        gradients_by_index: dict[int, Array] = {}
        with trace_stack.new_trace() as trace:
            root = new_box(0.0, trace, VJPNode.new_root())
            result = f(
                *(_attach_argument(root, array, index, gradients_by_index) for index, array in enumerate(arrays))
            )
        if isinstance(getval(result), list | tuple | dict | None):
            raise TypeError(f"f must return one array, but returned {type(getval(result)).__name__}")
        if isinstance(result, Box) and result._trace == trace:
            backward_pass(_convert_cotangent(result._value, dy), result._node)
            result = result._value
        gradients: list[Array] = []
        for index, array in enumerate(arrays):
            if index not in gradients_by_index:
                raise ValueError(f"argument {index} does not reach the result of f, so it has no gradient")
            gradient = numpy.astype(numpy.asarray("gradient", gradients_by_index[index]), numpy.get_dtype_name(array))
            gradients.append(_copy_if_shared(gradient, [dy, *gradients]))
        return result, gradients

    return evaluate


def grads(f: Function) -> Callable[..., list[Array]]:
    """`grads(f)([x, w], dy)` is the gradients of `value_and_grads`, without the value."""
    return lambda args, dy=None: value_and_grads(f)(args, dy)[1]


def grad(f: Function) -> Callable[..., Array]:
    """`grad(f)(x, dy)` is `grads` for a function of one array."""
    return lambda x, dy=None: grads(f)([x], dy)[0]


@primitive
def _attach_argument(root: float, array: Array, index: int, gradients_by_index: dict[int, Array]) -> Array:
    """Makes an argument depend on the trace's root. Tracing a tuple instead would zero and copy every gradient."""
    return array


def _make_argument_vjp(
    result: Array, root: float, array: Array, index: int, gradients_by_index: dict[int, Array]
) -> Function:
    def vjp(gradient: Array) -> float:
        gradients_by_index[index] = gradient
        return 0.0

    return vjp


defvjp(_attach_argument, _make_argument_vjp, lambda *_: lambda gradient: gradient)


def _convert_argument(index: int, arg: Any) -> Array:
    framework = get_framework(arg)
    if framework is sys.modules.get("vicinal.frameworks.cupy"):
        raise TypeError(f"argument {index} is a CuPy array; view it with torch.from_dlpack, and use torch.autograd")
    if framework is not numpy:
        raise TypeError(f"argument {index} is a {type(arg).__name__}; use its own framework's gradients")
    array = numpy.asarray(f"argument {index}", arg)
    if array.dtype.kind != "f":
        raise TypeError(f"argument {index} has dtype {array.dtype}; only floating-point arrays have gradients")
    return array


def _convert_cotangent(value: Array, dy: Any) -> Array:
    result = np.asarray(getval(value))
    if dy is None:
        return np.ones_like(result)
    dy = numpy.asarray("dy", dy)
    if dy.shape != result.shape:
        raise ValueError(f"dy has shape {dy.shape}; expected shape {result.shape}, that of f's result")
    return numpy.astype(dy, numpy.get_dtype_name(result))


def _copy_if_shared(gradient: Array, others: list[Array]) -> Array:
    """A sum passes its cotangent on without a copy, but a caller may update each gradient in place."""
    if isinstance(gradient, Box):
        return gradient
    is_shared = any(isinstance(other, np.ndarray) and np.may_share_memory(gradient, other) for other in others)
    return gradient.copy() if is_shared or not gradient.flags.writeable else gradient
