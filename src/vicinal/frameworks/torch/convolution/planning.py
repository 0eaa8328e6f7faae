"""Decides whether vicinal's kernels take a convolution, and which memory formats PyTorch would give its results."""

from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from vicinal.frameworks.torch import internals
from vicinal.frameworks.torch.convolution import routing
from vicinal.frameworks.torch.convolution.fallback import Geometry
from vicinal.frameworks.torch.replay import PLAIN_TYPES, make_key
from vicinal.ops.convolution import Convolution
from vicinal.ops.layout import Shape
from vicinal.ops.window import parse_window

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
TRACED_TYPES = (*PLAIN_TYPES, internals.FakeTensor, internals.FunctionalTensor)
_MAX_CALL_PLAN_COUNT = 4096
_SLOW_BACKENDS = (internals.ConvBackend.Slow2d, internals.ConvBackend.SlowTranspose2d)


def are_dense_on_cpu(input: Tensor, weight: Tensor, bias: Tensor | None, types: tuple[type, ...]) -> bool:
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) not in types or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return False
    return input.dtype in DTYPES


class _ShapePlan(NamedTuple):
    attrs: Convolution  # with the shapes of the filter and of the input, or of the output if transposed
    output_shape: Shape
    padded_shape: Shape  # of the input that PyTorch's kernel would get
    geometry: tuple[Any, ...]  # as `select_conv_backend` takes it, without an extra padding


def _convert_integers(value: Any) -> Any:
    """Layers accept NumPy's integers."""
    if isinstance(value, tuple):
        return tuple(map(_convert_integers, value))
    return int(value) if isinstance(value, np.integer) else value


def _plan_shapes(input: Shape, weight: Shape, bias: Shape | None, geometry: Geometry) -> _ShapePlan | None:
    """None if PyTorch should take the call, to raise its error or because the call is degenerate."""
    stride, padding, dilation, transposed, output_padding, groups, extra = _convert_integers(geometry)
    (batch, channels, *sizes), taps = input, weight[2:]
    if not len(weight) == len(input) == len(stride) + 2 or 0 in (*input, *weight):
        return None
    if groups < 1 or weight[0] % groups or min(padding) < 0:
        return None
    extra = extra[::-1] or (0, 0) * len(sizes)
    pads = [(pad + before, pad + after) for pad, before, after in zip(padding, extra[1::2], extra[::2], strict=True)]
    window = parse_window(len(sizes), stride, 0, dilation, "channels_first")._replace(pads=tuple(pads))
    if transposed:
        if not all(0 <= pad < max(limits) for pad, *limits in zip(output_padding, stride, dilation, strict=True)):
            return None
        window = window._replace(pads=tuple((pair[0], pair[1] - pad) for pair, pad in zip(pads, output_padding)))
        expected_channels, output = (
            weight[0],
            (batch, weight[1] * groups, *window.compute_transposed_sizes(input[2:], taps)),
        )
        window.compute_axes(output[2:], taps)  # raises if the padding leaves no output
    else:
        axes = window.compute_axes(input[2:], taps)
        expected_channels, output = weight[1] * groups, (batch, weight[0], *(axis.out for axis in axes))
    # With one pixel per image or one element per filter, PyTorch's strides depend on the internals of its kernels.
    shapes = input[2:], output[2:], weight[1:]
    is_degenerate = any(all(type(size) is int and size == 1 for size in shape) for shape in shapes)
    if is_degenerate or channels != expected_channels or bias not in (None, output[1:2]):
        return None
    attrs = Convolution(window, output if transposed else tuple(input), (*taps, weight[1], weight[0]))
    if not transposed:
        sizes = [size + before + after for size, before, after in zip(sizes, extra[1::2], extra[::2])]
    arguments = stride, padding, dilation, transposed, output_padding, groups
    return _ShapePlan(attrs, output, (batch, channels, *sizes), arguments)


@dataclass(frozen=True, eq=False)
class CallPlan:
    """It hashes by identity. For plain tensors it is unique to the signature, so it identifies the prepared call."""

    geometry: Geometry
    backend: str | None
    plan: _ShapePlan
    torch_backend: Any  # the kernel that PyTorch would choose, which determines the memory formats
    is_channels_last: bool
    is_half: bool  # the kernels then run on float32 copies
    # Why PyTorch's kernel computes the output, the input's gradient and the weight's gradient; None for vicinal's.
    routes: tuple[str | None, ...]


_call_plans: dict[object, CallPlan | None] = {}


def plan_call(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: str | None
) -> CallPlan | None:
    """None if the call should run in PyTorch."""
    if type(input) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES:  # symbolic sizes do not hash
        return _plan_call(input, weight, bias, geometry, backend)
    key = make_key(
        (geometry, backend, internals.is_onednn_enabled(), internals.is_nnpack_enabled()), (input, weight, bias)
    )
    try:
        return _call_plans[key]
    except TypeError:  # an invalid argument
        return None
    except KeyError:
        if len(_call_plans) >= _MAX_CALL_PLAN_COUNT:
            _call_plans.clear()
    _call_plans[key] = call = _plan_call(input, weight, bias, geometry, backend)
    return call


def _plan_call(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: str | None
) -> CallPlan | None:
    if weight.dtype != input.dtype or (bias is not None and bias.dtype != input.dtype):
        return None
    try:
        plan = _plan_shapes(input.shape, weight.shape, bias if bias is None else bias.shape, geometry)
        if plan is None:
            return None
        padded = input.new_empty(()).expand(plan.padded_shape) if geometry.extra_padding else input
        torch_backend = internals.select_conv_backend(padded, weight, None, *plan.geometry)
    except (TypeError, ValueError, RuntimeError):  # an invalid argument, or a size that depends on data
        return None
    # PyTorch copies a 1-D input to the contiguous format, unless it has that format already.
    is_copied = input.ndim == 3 and (bool(geometry.extra_padding) or not input.is_contiguous())
    is_channels_last = _selects_channels_last(weight if is_copied else input, weight, torch_backend)
    routes: tuple[str | None, ...] = None, None, None
    if type(input) in PLAIN_TYPES and routing.is_enabled(backend):  # a graph's operator is routed when it runs
        shapes = tuple(input.shape), tuple(weight.shape), plan.output_shape
        problem = routing.ConvolutionProblem(
            *shapes, geometry, input.dtype, is_channels_last, internals.is_onednn_enabled()
        )
        processor = routing.detect_processor()
        routes = tuple(routing.route_convolution(problem, name, processor) for name in get_args(routing.Direction))
    return CallPlan(geometry, backend, plan, torch_backend, is_channels_last, input.dtype.itemsize == 2, routes)


def _view_1d_as_2d(tensor: Tensor) -> Tensor:
    """PyTorch runs a 1-D convolution as a 2-D one with a single row."""
    return tensor.unsqueeze(2) if tensor.ndim == 3 else tensor


def _selects_channels_last(input: Tensor, weight: Tensor, torch_backend: Any) -> bool:
    memory_format = internals.get_conv_memory_format(_view_1d_as_2d(input), _view_1d_as_2d(weight), torch_backend)
    return memory_format != torch.contiguous_format


def allocate_tensor(shape: Shape, dtype: torch.dtype, is_channels_last: bool) -> Tensor:
    axes = (0, *range(2, len(shape)), 1) if is_channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, axes, dtype=dtype, device="cpu")


def allocate_grad_weight(weight: Tensor, call: CallPlan) -> Tensor:
    is_channels_last = call.is_channels_last
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    if call.torch_backend in _SLOW_BACKENDS and _view_1d_as_2d(weight).is_contiguous(memory_format=memory_format):
        # With axes of size 1, a weight is contiguous in both formats. These kernels then keep its own format.
        is_channels_last = _selects_channels_last(weight, weight, call.torch_backend)
    return allocate_tensor(weight.shape, weight.dtype, is_channels_last)
