"""Redirects calls of PyTorch's convolution and pooling functions to vicinal's kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vicinal.frameworks.torch import internals
from vicinal.frameworks.torch.convolution import convolve, is_intercepted, is_supported
from vicinal.frameworks.torch.convolution.fallback import Geometry
from vicinal.frameworks.torch.convolution.replay import make_convolution_key, replay_convolution, store_convolution
from vicinal.frameworks.torch.replay import PLAIN_TYPES
from vicinal.nn.pooling import PoolingOptions, try_pooling
from vicinal.ops.layout import Shape

Sizes = int | Sequence[int]
_PLAIN_TYPES = frozenset(PLAIN_TYPES)


def call_redirected(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, running its supported calls of convolution and pooling functions on vicinal's kernels."""
    if torch.compiler.is_dynamo_compiling():
        from vicinal.frameworks.torch.dynamo import allow_side_effects

        # In `checkpoint` or `cond`, Dynamo rejects a graph's first change of the mode stack, even a temporary one.
        allow_side_effects(_enter_and_exit_mode)
    with _RedirectMode():
        return function(*args, **kwargs)


def _enter_and_exit_mode() -> None:
    with _RedirectMode():
        pass


class _RedirectMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS:
            is_traced = torch.compiler.is_dynamo_compiling()
            if not is_traced and not internals.is_subclass_dispatch_enabled():
                # Inside `__torch_function__`, PyTorch treats the subclass as a plain tensor.
                plain_kwargs = {name: _view_as_plain(value) for name, value in kwargs.items()}
                output = _HANDLERS[func](*map(_view_as_plain, args), **plain_kwargs)
            elif is_traced or _PLAIN_TYPES.issuperset(types):
                output = _HANDLERS[func](*args, **kwargs)
            else:
                output = self._call_subclass(func, types, args, kwargs)
            if output is not None:
                return output
        return func(*args, **kwargs)

    def _call_subclass(self, func: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Dispatch to a tensor subclass as PyTorch would, with this mode active for the subclass's call of `func`."""
        overriding = [value for value in (*args, *kwargs.values()) if type(value) in types and _is_subclass(value)]
        if not overriding or len(set(types) - _PLAIN_TYPES) > 1 or is_intercepted():
            return None
        with self:
            output = overriding[0].__torch_function__(func, types, args, kwargs)
        return None if output is NotImplemented else output


def _is_subclass(value: object) -> bool:
    """Whether it is an instance of a tensor subclass whose operators, below `__torch_function__`, are PyTorch's."""
    kind = type(value)
    return kind not in PLAIN_TYPES and issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _view_as_plain(value: Any) -> Any:
    return Tensor.as_subclass(value, Tensor) if _is_subclass(value) and value.layout == torch.strided else value


def _try_convolution(
    spatial_dims: int,
    is_transposed: bool,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    key = None if kwargs else make_convolution_key(input, weight, bias, (spatial_dims, is_transposed, args))
    if key is not None and (output := replay_convolution(key, input, weight, bias)) is not None:
        return output
    if not is_supported(input, weight, bias) or weight.ndim != spatial_dims + 2:
        return None
    geometry = (_parse_transposed if is_transposed else _parse_geometry)(weight, *args, **kwargs)
    if geometry is None or len(geometry.stride) != spatial_dims:
        return None
    output = convolve(input, weight, bias, geometry)
    if key is not None:
        store_convolution(key, input, weight, bias, geometry)
    return output


def _parse_geometry(
    weight: Tensor, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1
) -> Geometry | None:
    dims = weight.ndim - 2
    stride, dilation = _expand_sizes(dims, stride), _expand_sizes(dims, dilation)
    extra_padding: Shape = ()
    if isinstance(padding, str):
        if padding == "same" and stride == (1,) * dims and len(dilation) == dims:
            totals = [int(dilation[axis] * (weight.shape[2 + axis] - 1)) for axis in range(dims)]
            padding = [total // 2 for total in totals]
            if any(total % 2 for total in totals):
                extra_padding = tuple(pad for total in reversed(totals) for pad in (0, total % 2))
        elif padding == "valid":
            padding = 0
        else:
            return None
    return Geometry(stride, _expand_sizes(dims, padding), dilation, False, (0,) * dims, groups, extra_padding)


def _parse_transposed(
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Geometry:
    stride, padding, dilation, output_padding = (
        _expand_sizes(weight.ndim - 2, sizes) for sizes in (stride, padding, dilation, output_padding)
    )
    return Geometry(stride, padding, dilation, True, output_padding, groups, ())


def _try_max_pooling(
    spatial_dims: int,
    /,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    if torch.compiler.is_compiling():
        return None
    sizes = _expand_pooling_sizes(spatial_dims, kernel_size, stride, padding, dilation)
    return try_pooling(input, PoolingOptions("max", spatial_dims, *sizes, ceil_mode, return_indices=return_indices))


def _try_average_pooling(
    spatial_dims: int,
    /,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    if torch.compiler.is_compiling():
        return None
    sizes = _expand_pooling_sizes(spatial_dims, kernel_size, stride, padding, 1)
    options = PoolingOptions("average", spatial_dims, *sizes, ceil_mode, count_include_pad, divisor_override)
    return try_pooling(input, options)


def _expand_pooling_sizes(
    spatial_dims: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> tuple[Shape, Shape, Shape, Shape]:
    taps = _expand_sizes(spatial_dims, kernel_size)
    strides = () if stride is None else _expand_sizes(spatial_dims, stride)
    return taps, strides or taps, _expand_sizes(spatial_dims, padding), _expand_sizes(spatial_dims, dilation)


def _expand_sizes(spatial_dims: int, sizes: Sizes) -> Shape:
    """One size per spatial axis."""
    if not isinstance(sizes, (tuple, list)):
        return (sizes,) * spatial_dims  # type: ignore[return-value]
    return tuple(sizes) * (spatial_dims if len(sizes) == 1 else 1)


def _redirect_function(function: Callable[..., Any]) -> Callable[..., Any]:
    try_function = _HANDLERS[function]

    def call_function(*args: Any, **kwargs: Any) -> Any:
        output = try_function(*args, **kwargs)
        return function(*args, **kwargs) if output is None else output

    # Not `functools.wraps`: FX would resolve a function with PyTorch's `__module__` to the original.
    call_function.__name__ = call_function.__qualname__ = function.__name__
    return call_function


def _make_handlers(dims: int) -> dict[Callable[..., Any], Callable[..., Tensor | None]]:
    """A handler takes the arguments of PyTorch's function, and returns None if the call must run in PyTorch."""
    return {
        getattr(torch, f"conv{dims}d"): functools.partial(_try_convolution, dims, False),
        getattr(torch, f"conv_transpose{dims}d"): functools.partial(_try_convolution, dims, True),
        getattr(torch, f"max_pool{dims}d"): functools.partial(_try_max_pooling, dims),
        getattr(F, f"max_pool{dims}d"): functools.partial(_try_max_pooling, dims),
        getattr(F, f"avg_pool{dims}d"): functools.partial(_try_average_pooling, dims),
    }


_HANDLERS = _make_handlers(1) | _make_handlers(2) | _make_handlers(3)
REDIRECTED_FUNCTIONS = {function: _redirect_function(function) for function in _HANDLERS}
"""For each of PyTorch's functions, one with the same signature that runs on vicinal's kernels where it can."""
