"""Freezes a model, and shows the steps that it was lowered to."""

import contextlib
from unittest import mock

import torch
from torch import nn

from vicinal.nn.compiler import freezing
from vicinal.nn.compiler.steps import KernelStep, TorchCall


class Function(nn.Module):
    """A module whose `forward` is `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def freeze(model, **options):
    return torch.compile(model, backend="vicinal", options={"freeze": True}, **options)


def randomize_model(model):
    """Normalization layers start as the identity, which would hide a wrong fold."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("running_var") else -1, 1.5)
    return model.eval()


@contextlib.contextmanager
def record_programs():
    """Yields a list with the steps of each program that the block builds."""
    programs, make_program = [], freezing.Program

    def record_steps(placeholders, steps, results):
        programs.append(steps)
        return make_program(placeholders, steps, results)

    with mock.patch.object(freezing, "Program", record_steps):
        yield programs


def get_step_names(steps):
    """The class of each kernel step, and the operator of each PyTorch call."""
    return [
        str(step.function).removeprefix("aten.").removesuffix(".default")
        if isinstance(step, TorchCall)
        else type(step).__name__
        for step in steps
        if isinstance(step, KernelStep | TorchCall)
    ]


def check_frozen(model, x, tolerance=1e-4, **options):
    """Assert that two frozen calls match eager mode, strides included. Returns the names of the steps."""
    torch.compiler.reset()
    with torch.no_grad(), record_programs() as programs:
        original, frozen = x.clone(), freeze(randomize_model(model), **options)
        results, expected = [frozen(x), frozen(x)], model(x)
    for result in results:
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
        pairs = zip(result, expected) if isinstance(result, tuple) else [(result, expected)]
        assert all(_get_significant_strides(a) == _get_significant_strides(b) for a, b in pairs)
    torch.testing.assert_close(x, original, rtol=0, atol=0, equal_nan=True)
    return [name for steps in programs for name in get_step_names(steps)]


def _get_significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
