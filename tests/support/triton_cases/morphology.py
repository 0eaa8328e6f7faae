"""Morphology and max pooling."""

import itertools

import torch

import vicinal as vc
from tests.support.triton_cases.meta import FIRST, make_meta, run_backward

ATOMIC_KERNELS = {"_scatter_input_gradient"}
EXACT_KERNELS = set()


def run_operators():
    run_backward(vc.dilation2d(make_meta(8, 56, 56, 64), make_meta(3, 3, 64)))
    run_backward(vc.erosion3d(make_meta(2, 3, 9, 64, 64, dtype=torch.bfloat16), make_meta(3, 5, 5, 3), **FIRST))
    run_backward(vc.max_pool2d(make_meta(8, 3, 512, 512, dtype=torch.float16), 99, 1, "same", **FIRST))
    vc.erosion2d(make_meta(999, 999, dtype=torch.uint64), vc.disk(5))
    vc.dilation3d(make_meta(2, 40, 40, 40, 32, dtype=torch.float16), vc.ball(12), data_format="channels_last")
    # The most registers: full groups of window rows, with a stride, in 64 bits.
    vc.erosion2d(make_meta(2, 99, 99, 32, dtype=torch.float64), make_meta(64, 64, 32, dtype=torch.float64), 2)
    vc.dilation2d(make_meta(999, 999, dtype=torch.int64), make_meta(16, 16, 1, dtype=torch.float64).detach(), 2)


def run_each_algorithm(batch_size, *sizes):
    for channel_count, data_format in itertools.product((1, 3, 32), ("channels_first", "channels_last")):
        shape = (channel_count, *sizes) if data_format == "channels_first" else (*sizes, channel_count)
        x = make_meta(batch_size, *shape)
        run_backward(vc.dilation2d(x, make_meta(3, 3, channel_count), 2, data_format=data_format))
        for footprint in (vc.box(15, 15), vc.disk(7)):
            run_backward(vc.erosion2d(x, footprint, data_format=data_format))
