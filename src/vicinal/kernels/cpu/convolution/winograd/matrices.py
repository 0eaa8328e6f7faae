"""The matrices of Winograd's minimal filtering on six points.

Along an axis, m outputs of a filter of r = 7 - m taps are `E(m)ᵀ [(E(r) filter) * (D data)]`. E evaluates a
polynomial at the points, and D is the transpose of the interpolation. An axis of one tap is not transformed.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

AXIS_POINTS = 6
MAX_POINTS = AXIS_POINTS**2
_FINITE_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])  # about half the rounding error of 0, ±1, ±2

Matrix: TypeAlias = tuple[tuple[float, ...], ...]
Pair: TypeAlias = tuple[int, ...]  # for height and width


class Transform(NamedTuple):
    """A separable linear map of a tile."""

    vertical: Matrix
    horizontal: Matrix

    @property
    def input_shape(self) -> Pair:
        return len(self.vertical[0]), len(self.horizontal[0])

    @property
    def output_shape(self) -> Pair:
        return len(self.vertical), len(self.horizontal)

    def compiled_in(self) -> None: ...


def get_tile_side(tap_count: int) -> int:
    """The number of outputs in a tile, along one axis."""
    return 1 if tap_count == 1 else AXIS_POINTS + 1 - tap_count


@functools.cache
def make_data_transform(window_shape: Pair) -> Transform:
    return _make_transform(map(_compute_data_matrix, window_shape))


@functools.cache
def make_evaluation_transform(shape: Pair) -> Transform:
    return _make_transform(map(_compute_evaluation_matrix, shape))


@functools.cache
def make_output_transform(result_shape: Pair) -> Transform:
    return _make_transform(_compute_evaluation_matrix(side).T for side in result_shape)


@functools.cache
def estimate_magnitude_ratio(result_shape: Pair) -> float:
    """The typical ratio of the summed magnitudes at the points to the magnitude of one result."""
    ratio = 1.0
    for side in result_shape:
        term_count = get_tile_side(side)  # the side of the other operand: the filter, or a tile of dy
        data_norms = np.linalg.norm(_compute_data_matrix(side), axis=1)
        ratio *= data_norms @ np.linalg.norm(_compute_evaluation_matrix(term_count), axis=1) / term_count**0.5
    return float(ratio)


def _compute_evaluation_matrix(term_count: int) -> np.ndarray:
    if term_count == 1:
        return np.ones((1, 1))
    return np.vstack([np.vander(_FINITE_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


def _compute_data_matrix(tap_count: int) -> np.ndarray:
    """The Lagrange polynomials, with exact zeros and symmetries in their coefficients, then that for infinity."""
    if tap_count == 1:
        return np.ones((1, 1))
    bases = [polyfromroots(np.delete(_FINITE_POINTS, index)) for index in range(len(_FINITE_POINTS))]
    normalized = [np.append(basis / polyval(point, basis), 0) for point, basis in zip(_FINITE_POINTS, bases)]
    return np.array([*normalized, polyfromroots(_FINITE_POINTS)])


def _make_transform(matrices: Iterable[np.ndarray]) -> Transform:
    return Transform(*(tuple(map(tuple, (matrix + 0.0).tolist())) for matrix in matrices))
