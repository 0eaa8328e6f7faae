"""The record that describes an op to every back end and framework."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vicinal.ops.layout import Layout, Shape
from vicinal.ops.window import Axes

Array = Any  # an array of any framework
Arrays = Sequence[Array]
Flags = Sequence[bool]

OPS: dict[str, "Op"] = {}
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # a placeholder in plans, because NumPy has no bfloat16
_MAX_ELEMENT_COUNT = 2**56  # so that no framework's byte count overflows


class Spec(NamedTuple):
    """The shape and dtype of an array. A weight has no batch axis and ignores the layout."""

    shape: Shape
    dtype: np.dtype
    is_weight: bool = False


@dataclass(frozen=True, eq=False)
class Plan:
    """A validated call. It hashes by identity, so kernels can cache by plan cheaply."""

    attrs: Any
    layout: Layout
    inputs: tuple[Any, ...]  # Specs; None for an omitted optional array
    outputs: tuple[Any, ...]
    axes: Axes = ()

    def __post_init__(self) -> None:
        for spec in self.outputs:
            if spec and math.prod(size for size in spec.shape if type(size) is int) > _MAX_ELEMENT_COUNT:
                raise ValueError(f"the result would have shape {spec.shape}, which has more than 2**56 elements")


class Call(NamedTuple):
    """The framework operations that a derivative rule may use, in addition to arithmetic and basic indexing."""

    run: Callable[..., Any]
    get_framework: Callable[[Array], Any]
    """An array's adapter, for its `where`, `reshape` and so on."""
    sum: Callable[[Array, Shape], Array] = lambda array, axes: array.sum(axes)

    def __call__(self, op: "Op", attrs: Any, *inputs: Array) -> Any:
        """Run `op` differentiably. Multiple outputs are returned as a tuple."""
        return self.run(op, attrs, *inputs)


def _raise_missing_jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
    raise NotImplementedError("this operator has no forward-mode derivative")


@dataclass(eq=False)
class Op:
    """A named kernel with its shape rule and its gradient rule."""

    name: str
    plan: Callable[..., Plan]
    """(attrs, *input specs) -> Plan. Raises for invalid shapes or dtypes."""
    data_input_count: int = 1
    """The number of leading inputs that follow the layout. The rest are weights."""
    check: Callable[..., None] | None = None
    """(plan, *NumPy arrays or tensors, as the kernel gets them). Raises for invalid values, before the kernel runs."""
    save: Callable[[Arrays, Arrays], Arrays] = lambda inputs, outputs: inputs
    """(inputs, outputs) -> the arrays that `vjp` needs."""
    vjp: Callable[[Call, Plan, Arrays, Arrays, Flags], Arrays] | None = None
    """(call, plan, saved, output cotangents, which inputs need one) -> input cotangents."""
    decompose: Callable[..., Any] | None = None
    """(call, attrs, *inputs) -> the result from other ops. Replaces the op when a gradient is needed."""
    jvp: Callable[[Call, Plan, Arrays, Arrays], Arrays] = _raise_missing_jvp
    """(call, plan, saved, input tangents) -> output tangents, which may need broadcasting. None means zero."""
    is_per_sample: Callable[[Plan], bool] = lambda plan: True
    """Whether a sample's results are independent of its index and of the rest of the batch."""

    def has_gradient(self, takes_floats: bool) -> bool:
        """If false, as for sampling or a maximum of integers, the results are constants.

        `takes_floats` is whether the first input, if there is one, has a floating-point dtype.
        """
        return self.vjp is not None or (self.decompose is not None and takes_floats)

    def __post_init__(self) -> None:
        OPS[self.name] = self


def add_terms(*terms: Array | None) -> Array:
    """The sum of derivatives, where None means zero."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def apply_product_rule(product: Callable[[Array, Array], Array], factors: Arrays, tangents: Arrays) -> Array:
    """The tangent of a function that is linear in each of two arrays."""
    (a, b), (da, db) = factors, tangents
    return add_terms(None if da is None else product(da, b), None if db is None else product(a, db))


def check_float(name: str, spec: Spec) -> None:
    if spec.dtype.char not in "efd" and spec.dtype != BFLOAT16:
        raise TypeError(f"{name} has dtype {spec.dtype}; it must hold floats")


def check_same_type(**specs: Spec | None) -> None:
    """The public functions convert their weights, but a traced graph may be run on other dtypes."""
    (name, spec), *others = ((name, spec) for name, spec in specs.items() if spec)
    check_float(name, spec)
    for other_name, other in others:
        if other.dtype != spec.dtype:
            raise TypeError(f"{other_name} has dtype {other.dtype}; it must have that of {name}, {spec.dtype}")


def check_shape(name: str, spec: Spec, expected: Shape) -> None:
    if spec.shape != expected:
        raise ValueError(f"{name} has shape {spec.shape}; expected shape {expected}")
