"""conv2d and its gradients against oneDNN, through the faster of PyTorch (channels last) and TensorFlow."""

import tensorflow as tf
import torch

import vicinal as vc
from benchmarks.harness import BenchmarkCase, PostprocessedCall, format_shape, make_random_array

# group, (batch, height, width, channels), output channels, kernel size, stride, groups
WORKLOADS = [
    ("3x3", (8, 56, 56, 64), 64, 3, 1, 1),
    ("3x3", (8, 28, 28, 128), 128, 3, 1, 1),
    ("3x3", (8, 14, 14, 256), 256, 3, 1, 1),
    ("3x3", (8, 7, 7, 512), 512, 3, 1, 1),
    ("3x3", (1, 256, 256, 32), 32, 3, 1, 1),
    ("other", (8, 32, 32, 64), 64, 5, 1, 1),
    ("other", (8, 56, 56, 128), 128, 3, 2, 1),
    ("other", (8, 224, 224, 3), 64, 7, 2, 1),
    ("other", (8, 56, 56, 64), 256, 1, 1, 1),
    ("other", (8, 14, 14, 1024), 256, 1, 1, 1),
    ("depthwise", (8, 56, 56, 144), 144, 3, 1, 144),
    ("depthwise", (8, 56, 56, 96), 96, 7, 1, 96),
    ("depthwise", (4, 32, 32, 64), 64, 31, 1, 64),
    ("odd 3x3", (3, 45, 61, 48), 80, 3, 1, 1),
    ("odd 3x3", (5, 19, 23, 150), 110, 3, 1, 1),
    ("odd other", (3, 41, 37, 40), 56, 5, 1, 1),
    ("odd other", (6, 37, 49, 72), 100, 3, 2, 1),
    ("odd other", (2, 201, 183, 3), 24, 3, 1, 1),
    ("odd other", (7, 23, 29, 200), 88, 1, 1, 1),
    ("odd other", (4, 33, 33, 128), 128, 3, 1, 8),
    ("odd depthwise", (5, 47, 39, 100), 100, 5, 2, 100),
]


def generate_cases():
    for workload in WORKLOADS:
        yield from _generate_layer_cases(*workload)


def _generate_layer_cases(group, shape, out_channels, kernel_size, stride, groups):
    pad, channels = kernel_size // 2, shape[-1]
    x, filter = make_random_array(*shape), make_random_array(kernel_size, kernel_size, channels // groups, out_channels)
    dy = make_random_array(*vc.conv2d(x, filter, stride, pad).shape)

    def make_calls(x, filter, dy):
        return {
            "forward": lambda: vc.conv2d(x, filter, stride, pad),
            "input": lambda: vc.conv2d_backprop_input(dy, filter, x.shape, stride, pad),
            "filter": lambda: vc.conv2d_backprop_filter(x, dy, filter.shape, stride, pad),
        }

    interfaces = {"numpy": make_calls(x, filter, dy), "torch": make_calls(*map(torch.tensor, (x, filter, dy)))}
    peers = {"pytorch": _make_pytorch_calls(x, filter, dy, stride, pad, groups)}
    if groups in (1, channels):
        peers["tensorflow"] = _make_tensorflow_calls(x, filter, dy, stride, pad, groups)
    label = f"{format_shape(shape)}>{out_channels} k{kernel_size} s{stride}"
    for direction in ("forward", "input", "filter"):
        implementations = (
            {name: calls[direction] for name, calls in named_calls.items()} for named_calls in (interfaces, peers)
        )
        yield BenchmarkCase(
            f"conv {group}",
            f"{label} {direction}",
            *implementations,
            parent_group="conv, all odd" if "odd" in group else "conv, all standard",
        )


def _make_pytorch_calls(x, filter, dy, stride, pad, groups):
    x, dy = (torch.tensor(array).permute(0, 3, 1, 2) for array in (x, dy))
    weight = torch.tensor(filter).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def compute_gradient(index):
        geometry = [stride] * 2, [pad] * 2, [1, 1], False, [0, 0], groups
        return torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, [index == 0, index == 1, False])[
            index
        ]

    def to_channels_last(array):
        return [array.transpose(0, 2, 3, 1)]

    return {
        "forward": PostprocessedCall(lambda: torch.conv2d(x, weight, None, stride, pad, 1, groups), to_channels_last),
        "input": PostprocessedCall(lambda: compute_gradient(0), to_channels_last),
        "filter": PostprocessedCall(lambda: compute_gradient(1), lambda array: [array.transpose(2, 3, 1, 0)]),
    }


def _make_tensorflow_calls(x, filter, dy, stride, pad, groups):
    ops, shape = tf.raw_ops, filter.shape
    forward, backprop_input, backprop_filter = ops.Conv2D, ops.Conv2DBackpropInput, ops.Conv2DBackpropFilter
    if groups > 1:
        forward, filter = ops.DepthwiseConv2dNative, filter.swapaxes(2, 3)
        backprop_input, backprop_filter = (
            ops.DepthwiseConv2dNativeBackpropInput,
            ops.DepthwiseConv2dNativeBackpropFilter,
        )
    x, filter, dy, x_shape, filter_shape = map(tf.constant, (x, filter, dy, x.shape, filter.shape))
    padding = (
        {"padding": "SAME"} if stride == 1 else {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *[pad] * 4, 0, 0]}
    )
    geometry = {"strides": [1, stride, stride, 1], **padding}
    return {
        "forward": lambda: forward(input=x, filter=filter, **geometry),
        "input": lambda: backprop_input(input_sizes=x_shape, filter=filter, out_backprop=dy, **geometry),
        "filter": PostprocessedCall(
            lambda: backprop_filter(input=x, filter_sizes=filter_shape, out_backprop=dy, **geometry),
            lambda array: [array.reshape(shape)],
        ),
    }
