"""Convolution and pooling, against PyTorch on the same memory."""

import functools
import math

import torch
from torch.nn import functional

import vicinal as vc
from benchmarks.sweep.cases import SweepCase, adapt_layout, make_torch_peer, register_sampler


def _parse_dims(name):
    return int(next(letter for letter in name if letter.isdigit()))


def _to_torch_layout(filter):
    """Return the same filter in the memory layout of a PyTorch weight."""
    return torch.from_numpy(filter).movedim((-1, -2), (0, 1)).contiguous().movedim((0, 1), (-1, -2)).numpy()


def _view_as_weight(filter):
    return filter.movedim((-1, -2), (0, 1))


def _sample_layer(sampler, dims, groups, in_channels, out_channels):
    """Return an input, a filter, the window arguments and a label. The channel counts are per group."""
    kernel_size, dtype = sampler.choose(1, 3, 3, 3, 5, 7 if dims < 3 else 2), sampler.sample_float_dtype()
    stride, dilation = sampler.choose((1, 1), (1, 1), (1, 1), (2, 1), (1, 2))
    cost_per_pixel = groups * (
        in_channels * out_channels * kernel_size**dims / stride**dims + 30 * (in_channels + out_channels)
    )
    pixel_count = sampler.sample_log_uniform(1e5, 1e9 if dtype == "float32" else 1e8) / cost_per_pixel
    x, layout, label = sampler.sample_image(*sampler.sample_grid(dims, pixel_count, 2), groups * in_channels, dtype)
    filter = sampler.sample_array((*[kernel_size] * dims, in_channels, groups * out_channels), dtype) / math.sqrt(
        in_channels * kernel_size**dims
    )
    label += f" > {groups * out_channels} k={kernel_size} s={stride} d={dilation} g={groups}"
    return x, filter, layout, stride, kernel_size // 2 * dilation, dilation, label


@register_sampler("convolution", "conv1d", "conv2d", "conv3d", "depthwise_conv2d", "separable_conv2d")
def sample_convolution(sampler, name):
    dims, groups = (
        _parse_dims(name),
        sampler.choose(*[1] * 5, sampler.sample_log_uniform(2, 16))
        if name[0] == "c"
        else sampler.sample_channel_count(),
    )
    sizes = (
        [sampler.sample_channel_count(256 // groups) for _ in range(2)]
        if name[0] == "c"
        else [1, sampler.choose(1, 1, 1, 2)]
    )
    x, filter, layout, stride, pad, dilation, label = _sample_layer(sampler, dims, groups, *sizes)
    filters = [filter if name[0] == "c" else filter.reshape(*filter.shape[:2], groups, -1)]
    if name[0] == "s":
        filters.append(
            sampler.sample_array((1, 1, filter.shape[-1], sampler.sample_channel_count()), str(x.dtype))
            / math.sqrt(groups)
        )
        label += f" > {filters[1].shape[-1]}"

    def run_peer(x, first_filter, *pointwise_filter):
        weight = _view_as_weight(first_filter.reshape(filter.shape))
        y = getattr(functional, f"conv{dims}d")(x, weight, None, stride, pad, dilation, groups)
        return functional.conv2d(y, _view_as_weight(*pointwise_filter)) if pointwise_filter else y

    ours = functools.partial(getattr(vc, name), strides=stride, padding=pad, dilations=dilation, data_format=layout)
    peer_arrays = [x, _to_torch_layout(filter).reshape(filters[0].shape), *map(_to_torch_layout, filters[1:])]
    return SweepCase(
        label,
        ours,
        [x, *filters],
        len(peer_arrays),
        {"torch": make_torch_peer(adapt_layout(run_peer, layout), peer_arrays, len(peer_arrays))},
    )


@register_sampler("convolution", "conv1d_transpose", "conv2d_transpose", "conv3d_transpose", "conv2d_backprop_input")
def sample_transpose(sampler, name):
    dims = _parse_dims(name)
    x, filter, layout, stride, pad, dilation, label = _sample_layer(
        sampler, dims, 1, sampler.sample_channel_count(), sampler.sample_channel_count()
    )
    filter, pad = filter.swapaxes(-1, -2).copy(), (len(filter) - 1) // 2 * dilation

    def run_peer(x, filter):
        return getattr(functional, f"conv_transpose{dims}d")(
            x, _view_as_weight(filter), None, stride, pad, 0, 1, dilation
        )

    ours = functools.partial(getattr(vc, name), strides=stride, padding=pad, dilations=dilation, data_format=layout)
    if "backprop" in name:
        ours = functools.partial(ours, input_shape=vc.conv2d_transpose(x, filter, **ours.keywords).shape)
    return SweepCase(
        label,
        ours,
        [x, filter],
        2,
        {"torch": make_torch_peer(adapt_layout(run_peer, layout), [x, _to_torch_layout(filter)], 2)},
    )


@register_sampler("convolution", "conv2d_backprop_filter")
def sample_filter_gradient(sampler, name):
    x, filter, layout, stride, pad, dilation, label = _sample_layer(
        sampler, 2, 1, sampler.sample_channel_count(), sampler.sample_channel_count()
    )
    options = {"strides": stride, "padding": pad, "dilations": dilation, "data_format": layout}
    arrays, shape = [x, vc.conv2d(x, filter, **options) / 64], _view_as_weight(torch.from_numpy(filter)).shape

    def run_peer(*tensors):
        x, dy = (tensor if layout == "channels_first" else tensor.movedim(-1, 1) for tensor in tensors)
        return torch.nn.grad.conv2d_weight(x, shape, dy, stride, pad, dilation).movedim((0, 1), (-1, -2))

    ours = functools.partial(vc.conv2d_backprop_filter, filter_shape=filter.shape, **options)
    return SweepCase(label, ours, arrays, 0, {"torch": make_torch_peer(run_peer, arrays, 0)})


@register_sampler("pooling", *(f"{kind}_pool{dims}d" for kind in ("max", "avg") for dims in (1, 2, 3)))
def sample_pooling(sampler, name):
    dims, channels, (kernel_size, stride) = (
        _parse_dims(name),
        sampler.sample_channel_count(),
        sampler.choose((2, 2), (3, 2), (3, 1), (5, 1), (4, 4)),
    )
    dtype = (
        sampler.sample_float_dtype() if dims < 3 or name[0] == "m" else "float32"
    )  # PyTorch's 3-D average does not support float16
    x, layout, label = sampler.sample_image(
        *sampler.sample_grid(dims, sampler.sample_log_uniform(1e3, 4e6) / channels, kernel_size), channels, dtype
    )
    pad, peer_options = (kernel_size - 1) // 2, {} if name[0] == "m" else {"count_include_pad": False}
    run_peer = adapt_layout(lambda x: getattr(functional, name)(x, kernel_size, stride, pad, **peer_options), layout)
    ours = functools.partial(getattr(vc, name), window=kernel_size, strides=stride, padding=pad, data_format=layout)
    return SweepCase(f"{label} k={kernel_size} s={stride}", ours, [x], 1, {"torch": make_torch_peer(run_peer, [x], 1)})
