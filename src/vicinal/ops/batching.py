"""The batching rule: to map an op over a leading axis, fold that axis into the batch if possible, else loop."""

from collections.abc import Callable
from typing import Any

from vicinal.ops.layout import Layout, Shape
from vicinal.ops.op import Arrays, Flags, Op, Plan


def can_fold_batch(op: Op, plan: Plan, mapped: Flags) -> bool:
    """Whether one call on a larger batch gives the results of all the mapped calls of `plan`."""
    has_weights = any(mapped[op.data_input_count :]) or any(spec and spec.is_weight for spec in plan.outputs)
    return not has_weights and op.is_per_sample(plan)


def run_folded(
    run: Callable[..., Arrays], xp: Any, op: Op, plan: Plan, inputs: Arrays, mapped: Flags, size: int
) -> Arrays:
    """Call `run(attrs, *inputs)` once for `size` examples. `xp` provides `reshape` and `broadcast_to`."""
    attrs, folded = replace_x_shape(plan.attrs, lambda shape: _fold_shape(plan.layout, shape, size)), list(inputs)
    for index, spec in enumerate(plan.inputs[: op.data_input_count]):
        if spec:
            stacked = inputs[index] if mapped[index] else xp.broadcast_to(inputs[index], (size, *spec.shape))
            folded[index] = xp.reshape(stacked, _fold_shape(plan.layout, spec.shape, size))
    outputs = run(attrs, *folded)
    return [spec and xp.reshape(output, (size, *spec.shape)) for spec, output in zip(plan.outputs, outputs)]


def replace_x_shape(attrs: Any, transform: Callable[[Shape], Shape]) -> Any:
    """The attributes for another batch size. Only `x_shape`, where an op has one, includes the batch axis."""
    shape = getattr(attrs, "x_shape", ())
    return attrs._replace(x_shape=transform(shape)) if shape else attrs


def _fold_shape(layout: Layout, shape: Shape, size: int) -> Shape:
    batch, spatial, channels = layout.split("x", shape, bare=True)
    return (size * batch, channels, *spatial) if layout.channels_first else (size * batch, *spatial, channels)
