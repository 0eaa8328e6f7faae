"""The GPU benchmark cases. Every implementation of a case takes the same arguments and returns the same result."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32
from torch.nn.functional import avg_pool2d, max_pool2d

import vicinal as vc
from benchmarks.gpu import peers
from benchmarks.gpu.mode import DEVICE, make_random_tensor, select_for_mode
from benchmarks.gpu.peers import COMPILED, compile_lazily
from vicinal.nn.pyramid import compute_spatial_order

CHANNELS_FIRST = {"data_format": "channels_first"}


class GpuBenchmarkCase(NamedTuple):
    """The backward pass differentiates the inputs that have `requires_grad`."""

    make_inputs: Callable
    ours: Callable
    peers: dict[str, Callable]
    has_many_ties: bool = False  # as a maximum of 16-bit floats has; the gradients then cannot be compared


def _make_image(shape, dtype=float32, channels_last=False):
    x = make_random_tensor(*select_for_mode(shape, (1, min(2, shape[1]), *(4,) * (len(shape) - 2))), dtype=dtype)
    return x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def make_dilation_case(shape, kernel_size, dtype=float32, channels_last=False):
    """All channels share the heights, because most peers do not support per-channel heights."""

    def make_inputs():
        heights = make_random_tensor(*(kernel_size,) * (len(shape) - 2), dtype=dtype)
        return _make_image(shape, dtype, channels_last).requires_grad_(), heights.requires_grad_()

    operator = vc.dilation2d if len(shape) == 4 else vc.dilation3d
    functions = {COMPILED: compile_lazily(peers.dilate_with_shifts), "CuPy": peers.dilate_with_cupy}
    if len(shape) == 4:
        functions |= {"kornia": peers.dilate_with_kornia, "serron": peers.dilate_with_serron}
    return GpuBenchmarkCase(
        make_inputs, lambda x, heights: operator(x, heights[..., None], **CHANNELS_FIRST), functions, dtype != float32
    )


def make_flat_case(shape, footprint):
    """The peers get the footprint on the GPU, as heights of 0 and −∞."""

    def make_inputs():
        return _make_image(shape).requires_grad_(), torch.where(torch.tensor(footprint, device=DEVICE), 0.0, -math.inf)

    functions = {
        **({COMPILED: compile_lazily(peers.dilate_separably)} if footprint.all() else {}),
        "CuPy": partial(peers.dilate_with_cupy, element="box" if footprint.all() else "footprint"),
        "cuCIM": peers.dilate_with_cucim,
        "kornia": partial(peers.dilate_with_kornia, is_flat=True),
        "serron": peers.dilate_with_serron,
    }
    return GpuBenchmarkCase(make_inputs, lambda x, _: vc.dilation2d(x, footprint, **CHANNELS_FIRST), functions)


def make_reconstruction_case(size):
    def make_inputs():
        mask = avg_pool2d(_make_image((1, 1, size, size)), 15, 1, 7)
        return mask - mask.std(), mask

    return GpuBenchmarkCase(
        make_inputs,
        partial(vc.reconstruction, footprint=vc.box(3, 3), **CHANNELS_FIRST),
        {"cuCIM": peers.reconstruct_with_cucim, "serron": peers.reconstruct_with_serron},
    )


def make_pooling_case(shape, dtype=float32):
    return GpuBenchmarkCase(
        lambda: (_make_image(shape, dtype, channels_last=True).requires_grad_(),),
        lambda x: vc.max_pool2d(x, 3, 2, 1, **CHANNELS_FIRST),
        {COMPILED: compile_lazily(lambda x: max_pool2d(x, 3, 2, 1))},
        dtype != float32,
    )


def _make_positions(point_count):
    return torch.rand(select_for_mode(point_count, 20), 3, device=DEVICE)


def _make_cloud(point_count, is_ordered):
    positions = _make_positions(point_count)
    positions = positions[compute_spatial_order(positions, None)] if is_ordered else positions
    return positions, vc.knn(positions, select_for_mode(16, 2))[0]


def make_flex_pool_case(point_count, is_ordered, dtype=float32):
    def make_inputs():
        _, neighbors = _make_cloud(point_count, is_ordered)
        return make_random_tensor(len(neighbors), 64, dtype=dtype).requires_grad_(), neighbors

    peer = compile_lazily(lambda features, neighbors: features[neighbors].max(1).values)
    return GpuBenchmarkCase(make_inputs, vc.flex_pool, {COMPILED: peer}, dtype != float32)


def make_flex_conv_case(point_count, is_ordered, dtype=float32):
    def make_inputs():
        (positions, neighbors), channel_count = _make_cloud(point_count, is_ordered), select_for_mode(64, 3)
        shapes = (len(positions), channel_count), (3, channel_count, channel_count), (channel_count, channel_count)
        features, theta, beta = (make_random_tensor(*shape, dtype=dtype).requires_grad_() for shape in shapes)
        return features, positions, neighbors, theta, beta

    return GpuBenchmarkCase(make_inputs, vc.flex_conv, {COMPILED: compile_lazily(peers.convolve_with_moments)})


def make_knn_case(point_count, k):
    functions = {"jztree": peers.search_with_jztree, "cupy-knn": peers.search_with_cupy_knn}
    if point_count <= 100_000:
        functions[COMPILED] = peers.search_brute_force
    return GpuBenchmarkCase(
        lambda: (_make_positions(point_count), select_for_mode(k, 2)),
        lambda positions, k: vc.knn(positions, k)[1],
        functions,
    )


def make_farthest_points_case(point_count, sample_count):
    return GpuBenchmarkCase(
        lambda: (_make_positions(point_count), select_for_mode(sample_count, 3)),
        vc.farthest_point_sample,
        {
            COMPILED: peers.sample_iteratively,
            "torch-fps": peers.sample_with_torch_fps,
            "torch-quickfps": peers.sample_with_quickfps,
        },
    )


CORE_CASES = {
    "dilation 3×3, 32×64×112² channels last": make_dilation_case((32, 64, 112, 112), 3, channels_last=True),
    "dilation 3×3, 16×3×1024²": make_dilation_case((16, 3, 1024, 1024), 3),
    "flex_pool, 1M×64 in spatial order": make_flex_pool_case(1_000_000, True),
    "flex_conv, 1M×64 in spatial order": make_flex_conv_case(1_000_000, True),
    "knn, 100k, k=16": make_knn_case(100_000, 16),
    "box 15×15, 8×3×512²": make_flat_case((8, 3, 512, 512), vc.box(15, 15)),
    "box 63×63, 8×3×512²": make_flat_case((8, 3, 512, 512), vc.box(63, 63)),
    "max pool 3×3 stride 2, 64×64×112²": make_pooling_case((64, 64, 112, 112)),
    "flex_pool, 100k×64 shuffled": make_flex_pool_case(100_000, False),
    "flex_conv, 100k×64 shuffled": make_flex_conv_case(100_000, False),
    "farthest points, 2,000 of 100k": make_farthest_points_case(100_000, 2000),
    "dilation 3×3×3, 2×8×96³": make_dilation_case((2, 8, 96, 96, 96), 3),
    "dilation 7×7, 16×64×56² channels last": make_dilation_case((16, 64, 56, 56), 7, channels_last=True),
}
GPU_CASES = CORE_CASES | {
    "flex_conv, 1M×64 in order, bfloat16": make_flex_conv_case(1_000_000, True, bfloat16),
    "flex_conv, 100k×64 shuffled, float16": make_flex_conv_case(100_000, False, float16),
    "flex_pool, 1M×64 in order, bfloat16": make_flex_pool_case(1_000_000, True, bfloat16),
    "dilation 3×3, 32×64×112², float16": make_dilation_case((32, 64, 112, 112), 3, float16, channels_last=True),
    "max pool 3×3 stride 2, bfloat16": make_pooling_case((64, 64, 112, 112), bfloat16),
    "farthest points, 25k of 100k": make_farthest_points_case(100_000, 25_000),
    "knn, 1M, k=30": make_knn_case(1_000_000, 30),
    "disk of radius 7, 2048²": make_flat_case((1, 1, 2048, 2048), vc.disk(7)),
    "disk of radius 25, 2048²": make_flat_case((1, 1, 2048, 2048), vc.disk(25)),
    "reconstruction, 2048²": make_reconstruction_case(2048),
}
