"""Search, flex pooling and a flex convolution over the Middlebury motorcycle scene that scikit-image ships."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from skimage import data, util

import vicinal as vc
from vicinal.ops.op import Array

NEIGHBOR_COUNT = 24
# The pair's calibration, from scikit-image's documentation: pixels, and metres for the baseline.
_FOCAL_LENGTH, _CENTRE, _DISPARITY_OFFSET, _BASELINE = 994.978, (311.193, 254.877), 31.086, 0.193001


class FilteredCloud(NamedTuple):
    positions: np.ndarray
    colours: np.ndarray
    brightest: np.ndarray
    edges: np.ndarray
    milliseconds: dict[str, float]


def filter_stereo_pair() -> FilteredCloud:
    left, _, disparity = data.stereo_motorcycle()
    valid_pixels = rows, columns = np.nonzero(np.isfinite(disparity))
    depth = _FOCAL_LENGTH * _BASELINE / (disparity[valid_pixels] + _DISPARITY_OFFSET)
    rays = np.stack([columns - _CENTRE[0], _CENTRE[1] - rows, np.full(len(rows), _FOCAL_LENGTH)], 1)
    positions, colours = rays * depth[:, None] / _FOCAL_LENGTH, util.img_as_float32(left[valid_pixels])
    _filter_cloud(positions[:1000], colours[:1000])  # compiles the kernels, so that the timings exclude compilation
    return _filter_cloud(positions, colours)


def _filter_cloud(positions: np.ndarray, colours: np.ndarray) -> FilteredCloud:
    milliseconds = {}

    def run_timed(function: Callable[..., Array], *arguments: object) -> Array:
        start = time.perf_counter()
        result = function(*arguments)
        milliseconds[function.__name__] = 1e3 * (time.perf_counter() - start)
        return result

    neighbors, distances = run_timed(vc.knn, positions, NEIGHBOR_COUNT)
    brightest = run_timed(vc.flex_pool, colours, neighbors)
    # These weights sum each channel times each offset, which makes a Sobel filter in 3-D.
    brightness = colours.mean(1, keepdims=True)
    features = np.hstack([brightness, np.ones_like(brightness)])
    sums = run_timed(vc.flex_conv, features, positions, neighbors, np.eye(6).reshape(3, 2, 6), np.zeros((2, 6)))
    edges = np.linalg.norm(sums[:, ::2] - brightness * sums[:, 1::2], axis=1) / distances.sum(1)
    return FilteredCloud(positions, colours, brightest, edges, milliseconds)
