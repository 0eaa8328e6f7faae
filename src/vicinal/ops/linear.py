"""The derivative rules of an op that is linear in all its inputs except an index array."""

from collections.abc import Callable
from typing import Any

from vicinal.ops.op import OPS, Arrays, Call, Flags, Op, Plan


def make_linear_op(
    name: str,
    transpose: str,
    plan: Callable[..., Plan],
    indices: slice = slice(0, 0),
    transpose_attrs: Callable[[Plan, Flags], Any] = lambda plan, needed: plan.attrs,
    **fields: Any,
) -> Op:
    """An op whose jvp is the op itself and whose vjp is `transpose`. Both take `inputs[indices]` as the index array."""

    def run(call: Call, op: str, attrs: Any, saved: Arrays, values: Arrays) -> Arrays:
        results = call(OPS[op], attrs, *values[: indices.start], *saved, *values[indices.start :])
        return results if isinstance(results, tuple) else (results,)

    def vjp(call: Call, plan: Plan, saved: Arrays, cotangents: Arrays, needed: Flags) -> Arrays:
        gradients = list(run(call, transpose, transpose_attrs(plan, needed), saved, cotangents))
        gradients[indices.start : indices.start] = [None] * len(saved)
        return [gradient if needs_grad else None for gradient, needs_grad in zip(gradients, needed)]

    def jvp(call: Call, plan: Plan, saved: Arrays, tangents: Arrays) -> Arrays:
        return run(call, name, plan.attrs, saved, [*tangents[: indices.start], *tangents[indices.stop :]])

    return Op(name, plan, save=lambda inputs, outputs: inputs[indices], vjp=vjp, jvp=jvp, **fields)
