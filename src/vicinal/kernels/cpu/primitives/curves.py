"""The activations that are not piecewise linear, on float32 tiles. Each is a specialisation of its kernel."""

import math
from collections.abc import Callable
from typing import NamedTuple

from vicinal.kernels.cpu.compiler.jit import inline, overload_inline
from vicinal.kernels.cpu.compiler.simd import StaticType, Tile, make_power_of_two, maximum, minimum

_LOG2_E = math.log2(math.e)
_ROUNDING_OFFSET = 1.5 * 2**23  # adding it to a float32 leaves no fractional bits


class Curve(NamedTuple):
    name: str  # a key of `_FORMULAS`

    def compiled_in(self) -> None: ...


@inline
def _compute_exp2(t: Tile) -> Tile:
    """With a relative error of 2e-7. It overflows to infinity, but never underflows to a denormal."""
    t = maximum(minimum(t, 128.0), -125.0)
    r = t - ((t + _ROUNDING_OFFSET) - _ROUNDING_OFFSET)
    polynomial = (((r * 0.00133813025 + 0.00966636852) * r + 0.0555038101) * r + 0.240223490) * r + 0.693147181
    return (polynomial * r + 1.0) * make_power_of_two(t + _ROUNDING_OFFSET)


@inline
def _multiply_by_sigmoid(values: Tile, logit: Tile) -> Tile:
    return values / (_compute_exp2(logit * -_LOG2_E) + 1.0)


@inline
def _compute_hard_sigmoid(z: Tile) -> Tile:
    return minimum(maximum(z + 3.0, 0.0), 6.0) * (1 / 6)


def _compute_gelu(z: Tile, curve: Curve) -> Tile:
    """The polynomial is a minimax fit of the normal distribution's logit; it adds an error of 7e-8."""
    s = z * z
    polynomial = ((s * 3.61872824e-9 - 2.6729381e-7) * s + 7.94622759e-6) * s - 1.10555892e-4
    return _multiply_by_sigmoid(z, z * (((polynomial * s - 6.59094928e-5) * s + 0.0726678227) * s + 1.59576899))


_FORMULAS: dict[str, Callable[[Tile, Curve], Tile]] = {
    "identity": lambda z, curve: z,
    "sigmoid": lambda z, curve: _multiply_by_sigmoid(1.0, z),
    "silu": lambda z, curve: _multiply_by_sigmoid(z, z),
    "gelu": _compute_gelu,
    "gelu_tanh": lambda z, curve: _multiply_by_sigmoid(z, z * (z * z * 0.0713548163 + 1.59576912)),
    "hardsigmoid": lambda z, curve: _compute_hard_sigmoid(z),
    "hardswish": lambda z, curve: z * _compute_hard_sigmoid(z),
}


def apply_curve(z: Tile, curve: Curve) -> Tile:
    """Exists only in compiled code."""


@overload_inline(apply_curve)
def _select_formula(z: Tile, curve: StaticType) -> Callable[[Tile, Curve], Tile]:
    return _FORMULAS[curve.value.name]
