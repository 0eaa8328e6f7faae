"""The operators that stand for a convolution and its gradients in a graph. Saved programs depend on their schemas."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vicinal.frameworks.torch import internals
from vicinal.frameworks.torch.convolution.autograd import (
    autocast_tensors,
    run_backward,
    run_differentiably,
    run_forward,
)
from vicinal.frameworks.torch.convolution.fallback import Geometry, compute_gradients_in_torch, run_in_torch
from vicinal.frameworks.torch.convolution.planning import (
    DTYPES,
    TRACED_TYPES,
    allocate_grad_weight,
    allocate_tensor,
    are_dense_on_cpu,
    plan_call,
)
from vicinal.frameworks.torch.library import LIBRARY
from vicinal.runtime.registry import active_backend


def _differentiate_operator(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: str | None
) -> Tensor:
    """A graph may run on other tensors, and under other transforms, than it was traced with."""
    is_observed = internals.is_transformed() or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()
    if is_observed or not are_dense_on_cpu(input, weight, bias, TRACED_TYPES):
        return run_in_torch(input, weight, bias, geometry)
    return run_differentiably(input, weight, bias, geometry, backend)


def _autocast_operator(input: Tensor, weight: Tensor, bias: Tensor | None, *attributes: Any) -> Tensor:
    tensors = autocast_tensors(input, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return torch.ops.vicinal.convolution(*tensors, *attributes)


def _compute_output(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: str | None
) -> Tensor:
    """For fake tensors, it only allocates the output."""
    call = plan_call(input, weight, bias, geometry, backend) if input.is_cpu and input.dtype in DTYPES else None
    if call is None:
        return run_in_torch(input, weight, bias, geometry)
    if internals.is_fake(input):
        return allocate_tensor(call.plan.output_shape, input.dtype, call.is_channels_last)
    return run_forward(input, weight, bias, call)


def _compute_gradients(
    grad_output: Tensor, input: Tensor, weight: Tensor, mask: Sequence[bool], geometry: Geometry, backend: str | None
) -> list[Tensor]:
    """For fake tensors, it only allocates the gradients."""
    call = plan_call(input, weight, None, geometry, backend)
    if call is None:
        return compute_gradients_in_torch(grad_output, input, weight, geometry, mask)
    if internals.is_fake(input):
        gradients = allocate_tensor(input.shape, input.dtype, call.is_channels_last), allocate_grad_weight(weight, call)
        return list(itertools.compress(gradients, mask))
    return run_backward(grad_output, input, weight, call, mask)


def _make_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a function whose last parameters are `geometry` and `backend` to the flat arguments of the schema."""

    def run_kernel(*arguments: Any) -> Any:
        start = -len(Geometry._fields) - 1
        geometry = Geometry._make(tuple(value) if isinstance(value, list) else value for value in arguments[start:-1])
        return function(*arguments[:start], geometry, arguments[-1] or active_backend.get())

    return run_kernel


def _define_operator(name: str, parameters: str, result: str, function: Callable[..., Any]) -> None:
    attributes = (
        "int[] stride, int[] padding, int[] dilation, bool transposed, SymInt[] output_padding, int groups, "
        "SymInt[] extra_padding, str backend"
    )
    LIBRARY.define(f"{name}({parameters}, {attributes}) -> {result}", tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, _make_kernel(function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"vicinal::{name}", _make_kernel(function), lib=LIBRARY)


_define_operator("convolution", "Tensor input, Tensor weight, Tensor? bias", "Tensor", _compute_output)
_define_operator(
    "convolution_backward",
    "Tensor grad_output, Tensor input, Tensor weight, bool[2] mask",
    "Tensor[]",
    _compute_gradients,
)
for _key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
    LIBRARY.impl("convolution", _make_kernel(_differentiate_operator), _key)
LIBRARY.impl("convolution", _autocast_operator, "AutocastCPU")
