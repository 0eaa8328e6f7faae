"""The time that a convolution layer spends outside native code inside MobileNetV2, where the caches are cold."""

import statistics
import time
from unittest import mock

import torch
from torch import nn

import vicinal.nn
from vicinal.kernels.cpu.parallel import program

# The expansion, output channels, block count and first stride of each stage (Sandler et al., 2018).
STAGES = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)


def make_block(input_channels, output_channels, size=1, stride=1, groups=1):
    convolution = nn.Conv2d(input_channels, output_channels, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(output_channels), nn.ReLU6(inplace=True)]


def make_layers():
    """MobileNetV2's feature extractor, without the residual additions."""
    layers, channels = make_block(3, 32, 3, 2), 32
    for expansion, output_channels, block_count, stride in STAGES:
        for index in range(block_count):
            hidden = channels * expansion
            layers += make_block(channels, hidden) if expansion > 1 else []
            layers += make_block(hidden, hidden, 3, 1 if index else stride, hidden)
            layers += make_block(hidden, output_channels)[:2]
            channels = output_channels
    return nn.Sequential(*layers, *make_block(channels, 1280)).eval()


@torch.no_grad()
def main():
    get_native_function, native_times = program.get_native_function, []

    def get_timed_function(function):
        native_function = get_native_function(function)

        def call_timed(frame):
            start = time.perf_counter()
            native_function(frame)
            native_times.append(time.perf_counter() - start)

        return call_timed

    def measure_pass(model, x):
        """The mean seconds per convolution layer outside native code, the timers included."""
        native_times.clear()
        layer_times = []
        for layer in model:
            start = time.perf_counter()
            y = layer(x)
            if isinstance(layer, nn.Conv2d):
                layer_times.append(time.perf_counter() - start)
            x = y
        return (sum(layer_times) - sum(native_times)) / len(layer_times)

    with mock.patch.object(program, "get_native_function", get_timed_function):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            model = vicinal.nn.accelerate(make_layers().to(memory_format=memory_format))
            x = torch.randn(1, 3, 224, 224).to(memory_format=memory_format)
            times = [measure_pass(model, x) for _ in range(45)][5:]
            print(
                f"MobileNetV2, {memory_format}: {statistics.median(times) * 1e6:.0f} µs per layer outside native code"
            )
