"""The symbolic sizes of `jax.export`, adapted to the arithmetic and the comparisons of a plan."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from vicinal.ops.op import Plan
from vicinal.ops.window import MAX_SIZE

T = TypeVar("T")
_Operator = Callable[[object, object], "SymbolicSize | int"]
_MIN_SIZE_LIMIT = 2**30  # a constant this large is an implementation limit, not an argument such as k


def _make_operators(function: Callable[[Any, Any], Any]) -> tuple[_Operator, _Operator]:
    """A binary operator and its reflection."""

    def apply(*operands: object) -> "SymbolicSize | int":
        if any(isinstance(operand, float) for operand in operands):
            raise ValueError("ratio needs a constant number of points, but that size is symbolic; pass count")
        return wrap_sizes(function(*map(_get_expression, operands)))

    return apply, lambda self, other: apply(other, self)


class SymbolicSize:
    """Where JAX cannot decide, a size is assumed to be positive and below the limits, as JAX's operations assume.

    Any other undecidable comparison raises JAX's error, which asks for a constraint.
    """

    is_symbolic = True

    def __init__(self, expression: Any) -> None:  # JAX does not export the type of a symbolic dimension
        self.expression = expression

    __add__, __radd__ = _make_operators(operator.add)
    __sub__, __rsub__ = _make_operators(operator.sub)
    __mul__, __rmul__ = _make_operators(operator.mul)
    __floordiv__, __rfloordiv__ = _make_operators(operator.floordiv)

    def __abs__(self) -> "SymbolicSize | int":
        return wrap_sizes(jax.core.max_dim(self.expression, -self.expression))

    def __eq__(self, other: object) -> bool:
        return unwrap_sizes(self) == unwrap_sizes(other)

    def __lt__(self, other: object) -> bool:
        return _is_size_limit(other) or (other != 1 and self.expression < _get_expression(other))

    def __ge__(self, other: object) -> bool:
        return not self < other

    def __gt__(self, other: object) -> bool:
        return not _is_size_limit(other) and self.expression > _get_expression(other)

    def __le__(self, other: object) -> bool:
        return not self > other

    def __repr__(self) -> str:
        return repr(self.expression)


def _is_size_limit(value: object) -> bool:
    return isinstance(value, int) and value >= _MIN_SIZE_LIMIT


def _get_expression(value: object) -> Any:
    return value.expression if isinstance(value, SymbolicSize) else value


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Lists become tuples, and named tuples keep their type."""
    if not isinstance(value, tuple | list):
        return function(value)
    return getattr(value, "_make", tuple)([_map_leaves(function, entry) for entry in value])


def wrap_sizes(value: T) -> T:
    """Nested tuples, with each of JAX's symbolic dimensions as a `SymbolicSize`."""
    return _map_leaves(lambda leaf: SymbolicSize(leaf) if jax.export.is_symbolic_dim(leaf) else leaf, value)


def unwrap_sizes(value: T) -> T:
    """The inverse of `wrap_sizes`. As in JAX, a window that exceeds a symbolic axis leaves an axis of length 0."""
    return _map_leaves(
        lambda leaf: jax.core.max_dim(leaf.expression, 0) if isinstance(leaf, SymbolicSize) else leaf, value
    )


def map_plan_sizes(function: Callable[[Any], Any], plan: Plan) -> Plan:
    return Plan(**{name: _map_leaves(function, value) for name, value in vars(plan).items()})


def make_sizes_atomic(plan: Plan) -> Plan:
    """The plan with each symbolic axis length rewritten as a single factor that is at least 1.

    Reshapes and gathers need proofs such as `(h - 2) * (w - 2) >= 1`, which JAX cannot derive once it is expanded.
    """
    sizes = {size for spec in (*plan.inputs, *plan.outputs) if spec for size in spec.shape}
    atoms = {size: jax.core.max_dim(size % MAX_SIZE, 1) for size in sizes if jax.export.is_symbolic_dim(size)}
    return map_plan_sizes(lambda leaf: atoms.get(leaf, leaf), plan)
