"""Average pooling, and the indices of max pooling. Max pooling itself is a dilation."""

from vicinal.kernels.cpu.pooling import argmax, average
from vicinal.runtime.registry import Kernel

KERNELS: dict[str, Kernel] = {
    "winner_index": argmax.compute_flat_indices,
    "avg_pool": average.compute_average,
    "avg_pool_grad": average.compute_average_gradient,
}
