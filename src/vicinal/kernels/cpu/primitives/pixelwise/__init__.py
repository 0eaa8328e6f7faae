"""Pooling and depthwise convolution over many channels, with vectors along a pixel's channels.

A strided or small window reads each input only a few times, so packing the input would cost more than the reduction.
"""

from vicinal.kernels.cpu.primitives.pixelwise.operations import (
    compute_filter_gradient,
    compute_max,
    compute_max_gradient,
    compute_mean,
    compute_weighted_sum,
)
from vicinal.kernels.cpu.primitives.pixelwise.suitability import Suitability, prefers_row_vectors, rate_suitability

__all__ = [
    "Suitability",
    "compute_filter_gradient",
    "compute_max",
    "compute_max_gradient",
    "compute_mean",
    "compute_weighted_sum",
    "prefers_row_vectors",
    "rate_suitability",
]
