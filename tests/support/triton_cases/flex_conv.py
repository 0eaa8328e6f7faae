"""Flex convolution. It changes global settings, so it runs last."""

import itertools

import torch

import vicinal as vc
from tests.support.triton_cases.meta import FIRST, make_meta, run_backward

ATOMIC_KERNELS = {"_scatter_edge_gradients"}
EXACT_KERNELS = set()


def run_flex_conv(dtype, input_channels, output_channels, dims=3, position_dtype=torch.float32):
    weights = (
        make_meta(dims, input_channels, output_channels, dtype=dtype),
        make_meta(input_channels, output_channels, dtype=dtype),
    )
    cloud = make_meta(4096, dims, dtype=position_dtype), make_meta(4096, 16, dtype=torch.int32)
    run_backward(vc.flex_conv(make_meta(4096, input_channels, dtype=dtype), *cloud, *weights))


def run_each_variant(point_count):
    """Both operators, in both layouts, with and without channel alignment and deterministic algorithms."""
    for operator, channel_count, options, is_deterministic in itertools.product(
        (vc.flex_conv, vc.flex_conv_transpose), (3, 32), ({}, FIRST), (False, True)
    ):
        columns = (channel_count, torch.float16), (3, torch.float32), (8, torch.int32)
        shapes = [((2, size, point_count) if options else (2, point_count, size), dtype) for size, dtype in columns]
        shapes += [((*dims, channel_count, channel_count), torch.float16) for dims in ((3,), ())]
        torch.use_deterministic_algorithms(is_deterministic)
        run_backward(operator(*(make_meta(*shape, dtype=dtype) for shape, dtype in shapes), **options))


def run_operators():
    run_flex_conv(torch.float32, 64, 64)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.use_deterministic_algorithms(True)
    run_flex_conv(torch.float32, 32, 48, position_dtype=torch.float64)
