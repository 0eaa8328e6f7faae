"""Calls of a few microseconds, where the cost of the interface counts as much as the kernel."""

import copy

import cv2
import numpy as np
import torch
import torch.nn.functional as F

import vicinal as vc
import vicinal.nn
from benchmarks.harness import RNG, BenchmarkCase, format_shape, make_random_array

GROUP = "small calls"
CHANNELS_FIRST = "channels_first"


def make_image_case(name, function, opencv_function, image, footprint):
    tensor, kernel = torch.tensor(image), footprint.astype(np.uint8)
    ours = {
        "numpy": lambda: function(image, footprint=footprint),
        "torch": lambda: function(tensor, footprint=footprint),
    }
    label = f"{name} {image.dtype} {format_shape(image.shape)} k={len(footprint)}"
    return BenchmarkCase(GROUP, label, ours, {"opencv": lambda: opencv_function(image, kernel)})


def make_tensor_case(name, function, torch_function, *arrays):
    tensors = list(map(torch.tensor, arrays))
    ours = {"numpy": lambda: function(*arrays), "torch": lambda: function(*tensors)}
    return BenchmarkCase(GROUP, f"{name} {format_shape(arrays[0].shape)}", ours, {"pytorch": torch_function(*tensors)})


def make_layer_cases(shape, output_channels):
    plain = torch.nn.Conv2d(shape[1], output_channels, 3, padding=1)
    layer = vicinal.nn.Conv2d(shape[1], output_channels, 3, padding=1)
    layer.load_state_dict(plain.state_dict())
    accelerated, x = vicinal.nn.accelerate(copy.deepcopy(plain)), torch.randn(shape, requires_grad=True)
    grad_output = torch.randn(shape[0], output_channels, *shape[2:])

    def bind_forward(module):
        return torch.no_grad()(lambda: module(x))

    def bind_backward(module):
        inputs = x, *module.parameters()
        return lambda: torch.autograd.grad(module(x), inputs, grad_output)

    for name, bind in (("Conv2d", bind_forward), ("Conv2d with gradients", bind_backward)):
        ours = {"torch": bind(layer), "accelerate": bind(accelerated)}
        yield BenchmarkCase(GROUP, f"{name} {format_shape(shape)}", ours, {"pytorch": bind(plain)})


def generate_cases():
    def bind_opencv(operation):
        return lambda image, kernel: cv2.morphologyEx(image, operation, kernel)

    def bind_convolution(x, filter):
        weight = filter.permute(3, 2, 0, 1).contiguous()
        return lambda: F.conv2d(x, weight, padding=1)

    for shape in ((64, 64), (57, 71)):
        for image in (RNG.integers(0, 256, shape, np.uint8), make_random_array(*shape)):
            yield make_image_case("dilation", vc.dilation2d, cv2.dilate, image, vc.box(3, 3))
            yield make_image_case("erosion", vc.erosion2d, cv2.erode, image, vc.disk(3))
            yield make_image_case("opening", vc.opening, bind_opencv(cv2.MORPH_OPEN), image, vc.box(5, 5))
            yield make_image_case("top_hat", vc.top_hat, bind_opencv(cv2.MORPH_TOPHAT), image, vc.disk(2))
    for shape in ((1, 16, 12, 12), (1, 3, 64, 64)):
        x, filter = make_random_array(*shape), make_random_array(3, 3, shape[1], 16)
        yield make_tensor_case(
            "max_pool2d",
            lambda x: vc.max_pool2d(x, 2, data_format=CHANNELS_FIRST),
            lambda x: lambda: F.max_pool2d(x, 2),
            x,
        )
        yield make_tensor_case(
            "avg_pool2d",
            lambda x: vc.avg_pool2d(x, 2, data_format=CHANNELS_FIRST),
            lambda x: lambda: F.avg_pool2d(x, 2),
            x,
        )
        yield make_tensor_case(
            "conv2d",
            lambda x, filter: vc.conv2d(x, filter, 1, 1, data_format=CHANNELS_FIRST),
            bind_convolution,
            x,
            filter,
        )
        yield from make_layer_cases(shape, 16)
