"""Meta tensors, on which the public functions launch their kernels without values."""

import torch

FIRST = {"data_format": "channels_first"}


def make_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def run_backward(y):
    y.backward(torch.empty_like(y))
