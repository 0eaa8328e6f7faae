"""The convolution and its gradients on vicinal's kernels."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vicinal.forking import import_lazily
from vicinal.frameworks.base import restore_none
from vicinal.frameworks.torch import internals
from vicinal.frameworks.torch.convolution.fallback import Geometry, compute_gradients_in_torch, run_in_torch
from vicinal.frameworks.torch.convolution.planning import CallPlan, allocate_grad_weight, allocate_tensor, plan_call
from vicinal.frameworks.torch.convolution.routing import report_decision
from vicinal.frameworks.torch.execution import execute, run_on_arrays
from vicinal.frameworks.torch.flops import add_flop_formulas
from vicinal.frameworks.torch.library import is_plain, needs_gradient
from vicinal.frameworks.torch.replay import make_key, record_if_repeated, replay_call
from vicinal.ops.convolution import CONV, CONV_BACKPROP_FILTER, CONV_BACKPROP_INPUT
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Arrays, Op
from vicinal.runtime.allocator import empty
from vicinal.runtime.executables import executables

_OpRunner = Callable[[CallPlan, Op, Arrays, bool | None], Array]


def autocast_tensors(*tensors: Tensor | None) -> list[Any]:
    dtype = torch.get_autocast_dtype("cpu")
    return [
        tensor.to(dtype)
        if tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
        else tensor
        for tensor in tensors
    ]


def run_differentiably(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: str | None
) -> Tensor:
    call = plan_call(input, weight, bias, geometry, backend)
    report_decision(call.routes[0] if call else "an empty tensor, images of one pixel, or filters of one element")
    if call is not None and not all(call.routes):
        try:
            if needs_gradient((input, weight, bias)):
                return VicinalConvolution.apply(input, weight, bias, call)
            return run_forward(input, weight, bias, call)
        except MemoryError:  # batch size finders expect PyTorch's own error
            pass
    return run_in_torch(input, weight, bias, geometry)


def run_forward(input: Tensor, weight: Tensor, bias: Tensor | None, call: CallPlan) -> Tensor:
    if not is_plain((input, weight, bias)):
        add_flop_formulas()
        with internals.dispatch_below_autograd():
            return torch.ops.vicinal.convolution(input, weight, bias, *call.geometry, call.backend or "")
    if call.routes[0]:
        return run_in_torch(input, weight, bias, call.geometry)
    tensors = input, weight, bias
    if call.is_half:
        tensors = input.float(), weight.float(), None if bias is None else bias.float()
    if (output := replay_call(executables.get(call), tensors)) is None:
        output = _compute_output(_execute_on_tensors, call, *tensors)
        record_if_repeated(call, functools.partial(_compute_output, _execute_on_arrays, call), tensors)
    return output.to(input.dtype) if call.is_half else output


def run_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, call: CallPlan, mask: Sequence[bool]
) -> list[Tensor]:
    """The gradients of the input and the weight that `mask` selects."""
    if torch.compiler.is_dynamo_compiling():  # it traces a backward pass that a compiled function starts
        return torch.compiler.disable(run_backward)(grad_output, input, weight, call, mask)
    routed_mask = mask[0] and bool(call.routes[1]), mask[1] and bool(call.routes[2])
    if any(routed_mask):
        return _run_routed_backward(grad_output, input, weight, call, mask, routed_mask)
    if call.is_half and grad_output.dtype != torch.float32:
        gradients = run_backward(grad_output.float(), input.float(), weight.float(), call, mask)
        return [gradient.to(input.dtype) for gradient in gradients]
    tensors = grad_output, input, weight
    key = make_key((call, *mask), tensors)
    if replayed := replay_call(executables.get(key), tensors):
        return list(replayed)
    gradients = _compute_gradients(_execute_on_tensors, call, mask, *tensors)
    if mask[1]:
        gradients[-1] = allocate_grad_weight(weight, call).copy_(gradients[-1])

    def record_gradients(*arrays: Array) -> tuple[Array, ...]:
        results = _compute_gradients(_execute_on_arrays, call, mask, *arrays)
        if mask[1]:
            results[-1] = _copy_with_strides(results[-1], gradients[-1].stride())
        return tuple(results)

    record_if_repeated(key, record_gradients, tensors)
    return gradients


def _run_routed_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    call: CallPlan,
    mask: Sequence[bool],
    routed_mask: Sequence[bool],
) -> list[Tensor]:
    """PyTorch computes the gradients that `routed_mask` selects."""
    routed = compute_gradients_in_torch(grad_output, input, weight, call.geometry, routed_mask)
    if routed_mask[0] and call.geometry.extra_padding:  # it was cropped, and a compiled graph expects dense strides
        routed[0] = allocate_tensor(input.shape, input.dtype, call.is_channels_last).copy_(routed[0])
    remaining_mask = [is_needed and not is_routed for is_needed, is_routed in zip(mask, routed_mask)]
    remaining = run_backward(grad_output, input, weight, call, remaining_mask) if any(remaining_mask) else []
    return [(routed if is_routed else remaining).pop(0) for is_routed in itertools.compress(routed_mask, mask)]


def _execute_on_tensors(call: CallPlan, op: Op, inputs: Arrays, is_reordered: bool | None) -> Array:
    return execute(call.backend, op, call.plan.attrs, inputs, is_reordered)[1][0]


def _execute_on_arrays(call: CallPlan, op: Op, inputs: Arrays, is_reordered: bool | None) -> Array:
    return run_on_arrays(call.backend, op, call.plan.attrs, is_reordered, *inputs)[1]


def _permute(array: Array, *axes: int) -> Array:
    return array.permute(axes) if isinstance(array, Tensor) else array.transpose(axes)


def _view_as_filter(weight: Array) -> Array:
    return _permute(weight, *range(2, weight.ndim), 1, 0)


def _compute_output(run_op: _OpRunner, call: CallPlan, input: Array, weight: Array, bias: Array) -> Array:
    op = CONV_BACKPROP_INPUT if call.geometry.transposed else CONV
    return run_op(call, op, (input, _view_as_filter(weight), bias), call.is_channels_last)


def _compute_gradients(
    run_op: _OpRunner, call: CallPlan, mask: Sequence[bool], grad_output: Array, input: Array, weight: Array
) -> list[Array]:
    """The weight's gradient is a permuted view."""
    transposed, gradients = call.geometry.transposed, []
    if mask[0]:
        op, inputs = CONV if transposed else CONV_BACKPROP_INPUT, (grad_output, _view_as_filter(weight), None)
        gradients.append(run_op(call, op, inputs, call.is_channels_last))
    if mask[1]:
        factors = (grad_output, input) if transposed else (input, grad_output)
        axes = weight.ndim - 1, weight.ndim - 2, *range(weight.ndim - 2)
        gradients.append(_permute(run_op(call, CONV_BACKPROP_FILTER, factors, None), *axes))
    return gradients


def _copy_with_strides(array: Array, strides: Shape) -> Array:
    """A dense copy of a symbolic array. `strides` are in elements."""
    copy = empty((array.size,), array.dtype).view_strided(array.shape, strides)  # type: ignore[attr-defined]
    axes = sorted(range(array.ndim), key=lambda axis: -strides[axis])
    import_lazily("vicinal.kernels.cpu.primitives.copy").copy_into(copy.transpose(axes), array.transpose(axes))
    return copy


class VicinalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, call: CallPlan) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        return run_forward(input, weight, bias, call)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None
        input, weight = ctx.saved_tensors
        call, tensors, mask = ctx.call, (grad_output, input, weight), ctx.needs_input_grad[:2]
        is_transformed = (
            needs_gradient(tensors) or internals.is_transformed() or internals.is_legacy_batched(grad_output)
        )
        if not is_transformed and is_plain(tensors):
            gradients = run_backward(*tensors, call, mask)
        elif not is_transformed and internals.is_fake(grad_output):
            gradients = torch.ops.vicinal.convolution_backward(*tensors, mask, *call.geometry, call.backend or "")
        else:
            gradients = compute_gradients_in_torch(*tensors, call.geometry, mask)
        grad_bias = grad_output.sum((0, *range(2, input.ndim))) if ctx.needs_input_grad[2] else None
        return *restore_none(gradients, mask), grad_bias, None


apply_convolution = internals.get_native_apply(VicinalConvolution)
