"""The lowering of convolutions, linear layers, pooling and resampling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from vicinal.kernels.cpu.layers.resampling import resample
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY
from vicinal.kernels.cpu.primitives import pixelwise
from vicinal.kernels.cpu.primitives.precision import MAX_SEQUENTIAL_TERMS
from vicinal.nn.compiler.builder import RULES, Builder, register_rule, require
from vicinal.nn.compiler.operators import INTERPOLATE
from vicinal.nn.compiler.steps import Call, Convolution
from vicinal.nn.compiler.views import View, allocate_channels_last, allocate_view, get_channels_last_order
from vicinal.ops.layout import Shape
from vicinal.ops.window import Axes, Axis, count_taps, make_pointwise_axis

aten = torch.ops.aten

_MIN_CHANNEL_COUNT = 4  # fewer leave the vectors almost empty


def _make_axes(sizes: Shape, output_sizes: Shape, *parameters: int | Sequence[int]) -> Axes:
    """`parameters` are the taps, strides, dilations and leading pads."""
    columns = (np.broadcast_to(values, len(sizes)).tolist() for values in parameters)
    return tuple(map(Axis, sizes, *columns, output_sizes))


def _remove_zero_padding(builder: Builder, x: Any, dims: int) -> tuple[Node, np.ndarray]:
    """If `x` is zero-padded along its spatial axes, the unpadded node and the leading pads."""
    if x.target is aten.constant_pad_nd.default and x in builder.views and x.args[2:] in ((), (0,)) and not x.kwargs:
        source, pads = x.args[0], [builder.constants.get(pad, pad) for pad in x.args[1]]
        if len(pads) <= 2 * dims and min(pads) >= 0:
            return source, np.array([0] * (dims - len(pads) // 2) + pads[-2::-2])
    return x, np.zeros(dims, int)


@register_rule(aten.convolution.default, torch.ops.vicinal.convolution.default)
def _lower_convolution(
    builder: Builder,
    shape: Shape,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    is_transposed: bool,
    output_padding: Shape,
    group_count: int,
    extra_padding: Shape = (),
    backend: str = "",
) -> View:
    filter, dims, output = builder.get_weight(weight), len(shape) - 2, allocate_channels_last(shape)
    require(backend in ("", "cpu") and filter.ndim == len(shape) and 1 <= dims <= 3)
    x, before = (x, np.zeros(dims, int)) if is_transposed else _remove_zero_padding(builder, x, dims)
    view, before = builder.get_view(x), before + padding + (extra_padding[-2::-2] or 0)
    sizes = (view.shape[2:], shape[2:])[:: -1 if is_transposed else 1]
    axes = _make_axes(*sizes, filter.shape[2:], stride, dilation, before)
    require(count_taps(axes) <= MAX_SEQUENTIAL_TERMS)
    offsets = None if bias is None else builder.get_weight(bias)
    builder.add_step(
        Convolution(
            output.move_channels_last(), [view.move_channels_last()], filter, offsets, axes, group_count, is_transposed
        )
    )
    return output


@register_rule(aten.mm.default)
def _lower_product(builder: Builder, shape: Shape, x: Node, weight: Node, bias: np.ndarray | None = None) -> View:
    """Each row is a sample of one pixel."""
    rows, filter, output = builder.get_view(x), builder.get_weight(weight).T[..., None], allocate_view(shape)
    pixels = [view.reshape(shape[0], 1, -1) for view in (output, rows)]
    builder.add_step(Convolution(pixels[0], [pixels[1]], filter, bias, (make_pointwise_axis(1),)))
    return output


@register_rule(aten.addmm.default)
def _lower_linear(
    builder: Builder, shape: Shape, bias: Node, x: Node, weight: Node, beta: float = 1, alpha: float = 1
) -> View:
    require(beta == alpha == 1 and builder.get_weight(bias).shape == shape[1:])
    return _lower_product(builder, shape, x, weight, builder.get_weight(bias))


def _get_channels_last_input(builder: Builder, x: Node, dims: int) -> View:
    """`[batch, *spatial, channels]`, with contiguous channels."""
    view = builder.get_view(x)
    require(len(view.shape) == dims + 2 and view.shape[1] >= _MIN_CHANNEL_COUNT)
    return (
        view if view.strides[1] == 1 else builder.make_dense(view, get_channels_last_order(dims + 2))
    ).move_channels_last()


def _add_pooling(builder: Builder, shape: Shape, view: View, axes: Axes, is_max: bool) -> View:
    def pool(y: np.ndarray, x: np.ndarray) -> None:
        pixelwise.compute_max(axes, x, y, NULL_ARRAY) if is_max else pixelwise.compute_mean(axes, x, y, backward=False)

    require(all(axis.dilation == 1 for axis in axes))
    output = allocate_channels_last(shape)
    builder.add_step(Call(output.move_channels_last(), [view], pool))
    return output


def _lower_max_pooling(
    dims: int,
    builder: Builder,
    shape: Shape,
    x: Node,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> View:
    view = _get_channels_last_input(builder, x, dims)
    axes = _make_axes(view.shape[1:-1], shape[2:], taps, stride or taps, dilation, padding)
    return _add_pooling(builder, shape, view, axes, is_max=True)


def _lower_average_pooling(
    dims: int,
    builder: Builder,
    shape: Shape,
    x: Node,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    view = _get_channels_last_input(builder, x, dims)
    axes = _make_axes(view.shape[1:-1], shape[2:], taps, stride or taps, 1, padding)
    if not divisor_override and not (count_include_pad and np.any(padding)):
        return _add_pooling(builder, shape, view, axes, is_max=False)
    require(count_taps(axes) <= MAX_SEQUENTIAL_TERMS and (divisor_override or not ceil_mode))
    filter = np.full(
        (shape[1], 1, *(axis.taps for axis in axes)), 1 / (divisor_override or count_taps(axes)), np.float32
    )
    output = allocate_channels_last(shape)
    builder.add_step(Convolution(output.move_channels_last(), [view], filter, None, axes, shape[1]))
    return output


def _lower_adaptive_pooling(dims: int, builder: Builder, shape: Shape, x: Node, output_size: Any) -> View:
    taps, remainders = np.divmod(builder.get_view(x).shape[-dims:], shape[-dims:])
    require(not remainders.any())
    return _lower_average_pooling(dims, builder, shape, x, taps.tolist())


for _dims in (2, 3):
    RULES[getattr(aten, f"max_pool{_dims}d_with_indices").default] = functools.partial(_lower_max_pooling, _dims)
    RULES[getattr(aten, f"avg_pool{_dims}d").default] = functools.partial(_lower_average_pooling, _dims)
    RULES[getattr(aten, f"_adaptive_avg_pool{_dims}d").default] = functools.partial(_lower_adaptive_pooling, _dims)


def _add_resampling(
    builder: Builder, shape: Shape, x: Node, function: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> View:
    """PyTorch's own `function` resamples each axis's coordinates, which gives the positions that it reads."""
    dims, output = len(shape) - 2, allocate_channels_last(shape)
    view = _get_channels_last_input(builder, x, dims)
    require(max(view.shape[1:-1]) < 2**24)  # so that float32 holds the coordinates
    grid = torch.stack(
        torch.meshgrid(*(torch.arange(size, dtype=dtype, device="cpu") for size in view.shape[1:-1]), indexing="ij")
    )
    resampled = function(grid[None])[0].numpy()
    positions = [
        resampled[axis].swapaxes(0, axis)[:, *[0] * (dims - 1)].astype(float).round(9).clip(0, size - 1)
        for axis, size in enumerate(view.shape[1:-1])
    ]
    kernel = functools.partial(resample, positions=positions)
    builder.add_step(Call(output.move_channels_last(), [view], kernel, needs_dense_output=False))
    return output


@register_rule(INTERPOLATE)
def _lower_interpolation(
    builder: Builder, shape: Shape, x: Node, size: Any, scale: Any, mode: str, aligned: Any
) -> View:
    """A nearest index depends on float32 rounding, and a linear weight would suffer from it."""
    require(mode.startswith("nearest") or mode.endswith("linear"))
    dtype = torch.float32 if mode.startswith("nearest") else torch.float64
    return _add_resampling(builder, shape, x, lambda grid: F.interpolate(grid, size, scale, mode, aligned), dtype)


def _lower_border_padding(mode: str, builder: Builder, shape: Shape, x: Node, pads: Shape) -> View:
    require(len(shape) == len(pads) // 2 + 2)
    return _add_resampling(builder, shape, x, lambda grid: F.pad(grid, pads, mode), torch.float32)


for _dims in (1, 2, 3):
    RULES[getattr(aten, f"reflection_pad{_dims}d").default] = functools.partial(_lower_border_padding, "reflect")
    RULES[getattr(aten, f"replication_pad{_dims}d").default] = functools.partial(_lower_border_padding, "replicate")
