"""How a filter's channels are split among matrix products, and the offsets of its weights.

One product takes a chunk of a group's inputs and a panel of its outputs.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, inline
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.primitives.layout import compute_grid_offsets
from vicinal.ops.rounding import ceil_div


class Channels(NamedTuple):
    """Strides and offsets are in elements."""

    group_count: int
    input_count: int  # per group
    output_count: int  # per group
    chunk_size: int
    chunk_count: int
    panel_width: int
    input_stride: int  # in the filter, as are the next three
    group_stride: int
    output_stride: int
    tap_offsets: Offsets
    filter_size: int
    x_stride: int  # between channels
    y_stride: int


def plan_channels(problem: ConvolutionProblem, chunk_size: int, panel_width: int) -> Channels:
    filter = problem.filter
    *tap_strides, input_stride, group_stride, output_stride = (
        stride // filter.dtype.itemsize for stride in filter.strides
    )
    return Channels(
        group_count=problem.group_count,
        input_count=problem.input_count,
        output_count=problem.output_count,
        chunk_size=chunk_size,
        chunk_count=ceil_div(problem.input_count, chunk_size),
        panel_width=panel_width,
        input_stride=input_stride,
        group_stride=group_stride,
        output_stride=output_stride,
        tap_offsets=compute_grid_offsets([np.arange(size) * stride for size, stride in zip(filter.shape, tap_strides)]),
        filter_size=math.prod(filter.shape),
        x_stride=problem.x.channel_stride,
        y_stride=problem.y.channel_stride,
    )


@inline
def get_weight_offset(channels: Channels, input: int, group: int, output: int) -> int:
    return input * channels.input_stride + group * channels.group_stride + output * channels.output_stride


@inline
def get_chunk_size(channels: Channels, first_input: int) -> int:
    """The last chunk may be shorter than the others."""
    return min(channels.chunk_size, channels.input_count - first_input)


def compute_term_offsets(tap_offsets: np.ndarray, channel_count: int, channel_stride: int) -> np.ndarray:
    """The offset of each term of a product. Taps vary fastest, so the terms of a short chunk are a prefix."""
    return compute_grid_offsets([np.arange(channel_count) * channel_stride, tap_offsets])
