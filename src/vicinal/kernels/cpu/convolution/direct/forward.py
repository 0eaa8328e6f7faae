"""The direct convolution, with vectors along the output channels or along the pixels."""

from collections.abc import Callable

from vicinal.kernels.cpu.convolution.direct import along_channels, along_pixels
from vicinal.kernels.cpu.convolution.direct.partition import choose_partition
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem, merge_pointwise_axes, merge_samples


def prepare_correlation(problem: ConvolutionProblem, thread_count: int) -> Callable[..., None]:
    """The function (x, filter, bias, y).

    Only the chunk size and the vectorization determine the order of a sum, and neither depends on `thread_count`.
    """
    problem = merge_samples(merge_pointwise_axes(problem))
    partition = choose_partition(problem, thread_count)
    return (along_pixels if partition.vectorization.is_along_pixels else along_channels).prepare_launch(
        problem, partition
    )
