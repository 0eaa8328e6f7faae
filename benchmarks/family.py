"""Pooling, and 1-D, 3-D, transposed and channels-first convolution, against PyTorch on the same tensors."""

import torch
import torch.nn.functional as F

import vicinal as vc
from benchmarks.harness import BenchmarkCase, format_shape, make_random_array

CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

# group, input shape with channels first, output channels, kernel size, stride, groups
CONVOLUTIONS = [
    ("1-D", (8, 64, 4001), 96, 3, 1, 1),
    ("1-D", (16, 128, 500), 128, 9, 2, 1),
    ("1-D", (4, 1, 48000), 32, 15, 4, 1),
    ("3-D", (2, 32, 18, 30, 31), 32, 3, 1, 1),
    ("3-D", (1, 16, 33, 40, 41), 48, 3, 2, 1),
    ("transposed", (8, 128, 17, 17), 64, 4, 2, 1),
    ("transposed", (4, 96, 40, 33), 48, 2, 2, 1),
    ("transposed", (8, 64, 32, 32), 3, 4, 2, 1),
    ("channels first", (8, 64, 56, 56), 64, 3, 1, 1),
    ("channels first", (8, 256, 14, 14), 256, 3, 1, 1),
    ("channels first", (5, 72, 37, 45), 100, 3, 2, 1),
    ("channels first", (8, 96, 28, 28), 200, 1, 1, 1),
    ("channels first", (4, 3, 161, 161), 32, 5, 2, 1),
    ("channels first", (8, 96, 56, 56), 96, 3, 1, 96),
    ("channels first", (4, 48, 45, 45), 96, 3, 2, 48),
]
# input shape with channels first, kernel size, stride, padding
POOLS = [
    ((8, 64, 112, 112), 3, 2, 1),
    ((8, 100, 46, 58), 2, 2, 0),
    ((4, 40, 61, 61), 5, 1, 2),
    ((32, 512, 7, 7), 7, 7, 0),
]
POOLS += [((8, 48, 9001), 4, 4, 0), ((2, 24, 30, 40, 42), 2, 2, 0)]


def _generate_layouts(shape, group):
    """Yield a layout name and a random tensor for each memory format that PyTorch supports at this rank."""
    x = torch.tensor(make_random_array(*shape))
    yield "first", x
    if len(shape) in CHANNELS_LAST_FORMATS and group != "channels first":
        yield "last", x.contiguous(memory_format=CHANNELS_LAST_FORMATS[len(shape)])


def _generate_forward_and_backward(group, label, ours, peer, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    dy = torch.randn_like(peer(*tensors))
    yield BenchmarkCase(
        group, f"{label} forward", {"torch": lambda: ours(*tensors)}, {"pytorch": lambda: peer(*tensors)}
    )

    def make_gradient_call(function):
        return lambda: torch.autograd.grad(function(*leaves), leaves, dy)

    yield BenchmarkCase(
        group, f"{label} with gradients", {"torch": make_gradient_call(ours)}, {"pytorch": make_gradient_call(peer)}
    )


def _generate_convolution_cases(group, shape, out_channels, kernel_size, stride, groups):
    dims, pad, transposed = len(shape) - 2, (kernel_size - 1) // 2, group == "transposed"
    channels = (shape[1], out_channels) if transposed else (out_channels, shape[1] // groups)
    ours = getattr(vc, f"conv{dims}d{'_transpose' * transposed}")
    peer = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    for layout, x in _generate_layouts(shape, group):
        weight = torch.tensor(make_random_array(*channels, *(kernel_size,) * dims))
        yield from _generate_forward_and_backward(
            f"conv {group}",
            f"{format_shape(shape)}>{out_channels} k{kernel_size} s{stride} {layout}",
            lambda x, w: ours(
                x, w.permute(*range(2, dims + 2), 1, 0), strides=stride, padding=pad, data_format="channels_first"
            ),
            lambda x, w: peer(x, w, stride=stride, padding=pad, groups=groups),
            x,
            weight.contiguous(memory_format=CHANNELS_LAST_FORMATS[dims + 2]) if layout == "last" else weight,
        )


def _generate_pooling_cases(kind, shape, kernel_size, stride, pad):
    name = f"{kind}_pool{len(shape) - 2}d"
    options = {"count_include_pad": False} if kind == "avg" else {}
    for layout, x in _generate_layouts(shape, kind):
        yield from _generate_forward_and_backward(
            f"{kind} pooling",
            f"{format_shape(shape)} k{kernel_size} s{stride} {layout}",
            lambda x: getattr(vc, name)(x, kernel_size, stride, pad, data_format="channels_first"),
            lambda x: getattr(F, name)(x, kernel_size, stride, pad, **options),
            x,
        )


def generate_cases():
    for workload in CONVOLUTIONS:
        yield from _generate_convolution_cases(*workload)
    for kind in ("max", "avg"):
        for workload in POOLS:
            yield from _generate_pooling_cases(kind, *workload)
