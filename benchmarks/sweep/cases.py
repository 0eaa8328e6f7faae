"""The record of a random case, and the sampling that all families share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import format_shape

CASE_SAMPLERS = {}
"""Maps each public operator's name to its family and a function `(ShapeSampler, name) -> SweepCase`."""


class SweepCase(NamedTuple):
    """`call` takes the arrays, of which the first `grad_count` are differentiated.

    Each peer is a function of `needs_grad` that returns a call, or None if that mode is unsupported. The call returns
    the operator's result, or with `needs_grad` its gradients for a cotangent of ones.
    """

    label: str
    call: Callable
    arrays: list
    grad_count: int
    peers: dict
    tolerance: float | None = 1e-3


def register_sampler(family, *names):
    def register(sample_case):
        CASE_SAMPLERS.update(dict.fromkeys(names, (family, sample_case)))
        return sample_case

    return register


class ShapeSampler:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def sample_log_uniform(self, low, high):
        """Return an integer whose logarithm is uniformly distributed."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(high))))

    def sample_channel_count(self, max_count=256):
        return min(
            max_count,
            self.choose(
                self.choose(1, 3), self.sample_log_uniform(2, max_count), *[2 ** self.choose(4, 5, 6, 7, 8)] * 2
            ),
        )

    def sample_float_dtype(self):
        return self.choose(*["float32"] * 6, "float64", "float16")

    def sample_grid(self, dims, pixel_count, min_size=1):
        """Return a batch size and spatial sizes whose product is about `pixel_count`."""
        batch_size = self.choose(1, 1, self.sample_log_uniform(2, 16))
        side_length = (max(pixel_count, 1) / batch_size) ** (1 / dims)
        return batch_size, [max(min_size, round(side_length * self.rng.uniform(0.7, 1.4))) for _ in range(dims)]

    def sample_array(self, shape, dtype):
        if dtype == "bool":
            return self.rng.random(shape) < 0.1
        return (self.rng.standard_normal(shape) if "float" in dtype else self.rng.integers(250, size=shape)).astype(
            dtype
        )

    def sample_image(self, batch_size, sizes, channels, dtype):
        """Return an array, its layout and a label. One array in five is a non-contiguous crop of a wider one."""
        is_channels_first, margin = self.choose(False, True), self.choose(0, 0, 0, 0, 3)
        is_channels_first |= (
            channels == 1
        )  # PyTorch's strided 1×1 filter gradient corrupts the heap on a channels-last view
        padded_sizes = [*sizes[:-1], sizes[-1] + margin]
        x = self.sample_array(
            (batch_size, channels, *padded_sizes) if is_channels_first else (batch_size, *padded_sizes, channels), dtype
        )
        x = x[..., : sizes[-1]] if is_channels_first else x[..., : sizes[-1], :]
        layout = "channels_first" if is_channels_first else "channels_last"
        return x, layout, f"{format_shape(x.shape)} {dtype} {layout[9:]}{' crop' * bool(margin)}"


def make_torch_peer(function, arrays, grad_count):
    """Return a peer that runs `function` on tensors that share the arrays' memory."""

    def make_call(needs_grad):
        tensors = [
            torch.from_numpy(array).requires_grad_(needs_grad and index < grad_count)
            for index, array in enumerate(arrays)
        ]
        if not needs_grad:
            return lambda: function(*tensors)
        dy = torch.ones_like(function(*tensors))
        return lambda: torch.autograd.grad(function(*tensors), tensors[:grad_count], dy)

    return make_call


def make_forward_peer(function):
    return lambda needs_grad: None if needs_grad else function


def adapt_layout(function, layout):
    """Adapt a function of channels-first tensors to take and return `layout`, without copying."""
    if layout == "channels_first":
        return function
    return lambda x, *others: function(x.movedim(-1, 1), *others).movedim(1, -1)
