"""A report of which layers of a model run on vicinal's kernels."""

import contextlib
import functools
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vicinal.frameworks.torch.convolution.routing import active_decisions
from vicinal.nn.acceleration import find_layers, is_accelerated
from vicinal.runtime.dispatch import report_algorithms

_UNSUPPORTED_REASON = "unsupported device, dtype, argument, tensor subclass or active mode"


class LayerRecord(NamedTuple):
    name: str
    layer_class: type[nn.Module]
    runs_on: Literal["vicinal", "pytorch"]
    algorithms: tuple[str, ...]  # on vicinal's "cpu" back end, as "family/algorithm"
    reason: str | None  # why it runs in PyTorch


class LayerReport(list[LayerRecord]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = [("layer", "class", "runs on", "algorithms or reason")]
        for name, layer_class, runs_on, algorithms, reason in self:
            rows.append((name or "(model)", layer_class.__name__, runs_on, reason or ", ".join(algorithms)))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def report_layers(model: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> LayerReport:
    """Run one eager forward pass, and return a record for each call of a convolution or pooling layer, in order.

    The model's buffers and attributes, the tensor arguments and the global random generators keep their state.
    """
    layers, report = find_layers("report_layers", model), LayerReport()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_preserve_state(model))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it costs a second
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, layer in layers.items():
            vars(layer)["forward"] = functools.partial(_record_call, report, name, layer, layer.forward)
        kwargs = {name: _copy_tensor(value) for name, value in example_kwargs.items()}
        model(*map(_copy_tensor, example_args), **kwargs)
    return report


def _record_call(report: LayerReport, name: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    decisions: list[str | None] = []
    token = active_decisions.set(decisions)
    try:
        with report_algorithms() as families:
            output = forward(*args, **kwargs)
    finally:
        active_decisions.reset(token)
    if None in decisions:
        algorithms = sorted(f"{family}/{algorithm}" for family in families for algorithm in families[family])
        report.append(LayerRecord(name, type(layer), "vicinal", tuple(algorithms), None))
    else:
        default_reason = _UNSUPPORTED_REASON if is_accelerated(layer) else "not accelerated"
        report.append(LayerRecord(name, type(layer), "pytorch", (), decisions[0] if decisions else default_reason))
    return output


def _copy_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


@contextlib.contextmanager
def _preserve_state(model: nn.Module) -> Iterator[None]:
    """The block runs on copies of the buffers, so a pending backward pass sees no in-place change."""
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"report_layers: {name} is uninitialized; call the model once to initialize it")
    states = [(module, dict(vars(module))) for module in model.modules()]
    buffers = [(module, name, buffer) for module, _ in states for name, buffer in module._buffers.items()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for module, name, buffer in buffers:
            module._buffers[name] = _copy_tensor(buffer)
        with torch.random.fork_rng({tensor.device for tensor in tensors.values() if tensor.is_cuda}):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, state in states:
            vars(module).clear()
            vars(module).update(state)
        for module, name, buffer in buffers:
            module._buffers[name] = buffer
