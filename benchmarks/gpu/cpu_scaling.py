"""The CPU kernels beside their peers, from one thread to all cores."""

from functools import partial

import torch
from torch import nn

import vicinal as vc
from benchmarks.flex_conv import convolve_with_embedding_bag, convolve_with_gather
from benchmarks.gpu.cases import CHANNELS_FIRST
from benchmarks.gpu.measurement import OURS
from benchmarks.gpu.mode import select_for_mode
from benchmarks.gpu.peers import dilate_separably, dilate_with_shifts
from benchmarks.harness import BenchmarkCase, check_results, measure_median_times

POINT_COUNT = select_for_mode(100_000, 100)


def _make_images(*shape):
    shape = select_for_mode(shape, (1, shape[1], 8, 8))
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def make_convolution_calls(output_channels, kernel_size):
    x, weight = _make_images(8, 64, 56, 56), torch.randn(output_channels, 64, kernel_size, kernel_size)
    filter, weight = weight.permute(2, 3, 1, 0).contiguous(), weight.contiguous(memory_format=torch.channels_last)
    return {
        OURS: lambda: vc.conv2d(x, filter, 1, kernel_size // 2, **CHANNELS_FIRST),
        "PyTorch": lambda: torch.conv2d(x, weight, None, 1, kernel_size // 2),
    }


def make_dilation_calls():
    x, heights = _make_images(8, 64, 56, 56), torch.randn(3, 3)
    filter = heights[..., None]
    return {OURS: lambda: vc.dilation2d(x, filter, **CHANNELS_FIRST), "PyTorch": lambda: dilate_with_shifts(x, heights)}


def make_box_calls():
    image, box = _make_images(1, 1, 2048, 2048)[0, 0], vc.box(15, 15)

    def dilate_with_opencv():
        import cv2

        if cv2.getNumThreads() != torch.get_num_threads():
            cv2.setNumThreads(torch.get_num_threads())
        return cv2.dilate(image.numpy(), box.astype("uint8"))

    return {
        OURS: lambda: vc.dilation2d(image, box),
        "PyTorch": lambda: dilate_separably(image[None], box)[0],
        "OpenCV": dilate_with_opencv,
    }


def make_knn_calls():
    positions = torch.rand(POINT_COUNT, 3)

    def search_with_scipy():
        from scipy.spatial import KDTree

        return KDTree(positions.numpy()).query(positions.numpy(), 16, workers=torch.get_num_threads())[0]

    return {OURS: lambda: vc.knn(positions, 16)[1], "SciPy": search_with_scipy}


def make_flex_conv_calls():
    positions, weights = torch.rand(POINT_COUNT, 3), (torch.randn(3, 64, 64), torch.randn(64, 64))
    inputs = torch.randn(POINT_COUNT, 64), positions, vc.knn(positions, 16)[0], *weights
    functions = {OURS: vc.flex_conv, "gather": convolve_with_gather, "embedding_bag": convolve_with_embedding_bag}
    return {name: partial(function, *inputs) for name, function in functions.items()}


class ResidualStage(nn.Module):
    """A strided convolution, then a residual block."""

    def __init__(self, input_channels, channels):
        super().__init__()
        self.entry, self.first, self.second = (
            nn.Sequential(nn.Conv2d(size, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels))
            for size, stride in ((input_channels, 2), (channels, 1), (channels, 1))
        )

    def forward(self, x):
        x = self.entry(x).relu_()
        return (self.second(self.first(x).relu_()) + x).relu_()


def make_network_calls():
    from vicinal.nn.compiler import compile_graph  # the name "vicinal" is registered only if the package is installed

    widths, x = select_for_mode((3, 32, 64, 128, 256), (3, 4)), _make_images(4, 3, 224, 224)
    model = nn.Sequential(*map(ResidualStage, widths, widths[1:])).eval().to(memory_format=torch.channels_last)
    torch.compiler.reset()  # Dynamo compiles once per thread count, up to its recompile limit
    frozen = torch.compile(model, dynamic=False, backend=compile_graph, options={"freeze": True})
    return {OURS: lambda: frozen(x), "PyTorch": lambda: model(x)}


CPU_CASES = {
    "CPU convolution 3×3, 8×56²×64": partial(make_convolution_calls, 64, 3),
    "CPU convolution 1×1, 8×56²×64→256": partial(make_convolution_calls, 256, 1),
    "CPU dilation 3×3, 8×56²×64": make_dilation_calls,
    "CPU box 15×15, 2048²": make_box_calls,
    "CPU knn, 100k, k=16": make_knn_calls,
    "CPU flex_conv, 100k×64": make_flex_conv_calls,
    "CPU frozen residual network, 4×224²": make_network_calls,
}


def list_thread_counts(core_count):
    return sorted({core_count, *(1 << exponent for exponent in range(core_count.bit_length()))})


@torch.no_grad()
def compile_cpu_case(name):
    """Fill the kernels' disk cache. The third call is the first replay."""
    torch.set_num_threads(min(2, vc.get_num_threads()))
    call = CPU_CASES[name]()[OURS]
    for _ in range(3):
        call()


@torch.no_grad()
def measure_cpu_case(name, missing_peers):
    """Return a record for each thread count."""
    records = []
    for thread_count in list_thread_counts(vc.get_num_threads()):
        torch.set_num_threads(thread_count)
        calls = {key: call for key, call in CPU_CASES[name]().items() if key not in missing_peers}
        check_results(BenchmarkCase("", name, calls, {}))
        calls[OURS]()  # records the call
        records.append({"thread_count": thread_count, "seconds": measure_median_times(calls, round_count=3)})
    return records
