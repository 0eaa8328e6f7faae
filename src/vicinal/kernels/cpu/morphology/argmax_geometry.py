"""The mapping from an output of a dilation and its argmax to an offset in the dense input."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.primitives.layout import compute_dense_strides, compute_grid_offsets, expand_to_4d
from vicinal.ops.window import Axes, get_output_shape

_INVALID_OFFSET = 2**62


class ArgmaxGeometry(NamedTuple):
    """An array is a sequence of planes: the channels of its samples if it is planar, or else the samples."""

    planes_per_sample: int
    pixel_size: int  # elements per pixel of a plane
    plane_size: int  # elements per plane of the input
    output_sizes: tuple[int, ...]  # depth, height and width
    window_strides: tuple[int, ...]  # in the input, between the windows of adjacent outputs on those axes
    tap_offsets: np.ndarray  # by argmax; that of the invalid index is outside every plane


def compute_argmax_geometry(axes: Axes, channel_count: int, planar: bool) -> ArgmaxGeometry:
    grid, pixel_size = expand_to_4d(1, axes), 1 if planar else channel_count
    strides = compute_dense_strides(tuple(axis.size for axis in grid), pixel_size)
    offsets = [axis.get_tap_offset(np.arange(axis.taps)) * stride for axis, stride in zip(grid, strides)]
    return ArgmaxGeometry(
        planes_per_sample=channel_count if planar else 1,
        pixel_size=pixel_size,
        plane_size=strides[0],
        output_sizes=get_output_shape(grid[1:]),
        window_strides=tuple(axis.stride * stride for axis, stride in zip(grid[1:], strides[1:])),
        tap_offsets=np.append(compute_grid_offsets(offsets), _INVALID_OFFSET),
    )
