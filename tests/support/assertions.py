"""Comparisons with expected values and with the reference back end."""

import numpy as np

import vicinal as vc
from tests.support.arrays import make_integers


def assert_close(actual, expected, tolerance):
    """`tolerance` is relative to the largest finite expected magnitude. NaN and infinities must match."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-300).astype(float)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_matches_reference(f, arrays, tolerance=0.0):
    """Compare the result with and without differentiation, and the first- and second-order gradients."""
    y = f(*arrays)
    dy = make_integers(*y.shape, seed=1, dtype=y.dtype)
    directions = [make_integers(*a.shape, seed=2, dtype=a.dtype) for a in arrays]

    def compute_results():
        value, gradients = vc.value_and_grads(f)(arrays, dy)
        second = vc.grad(lambda dy: sum((a * b).sum() for a, b in zip(vc.grads(f)(arrays, dy), directions)))(dy)
        return f(*arrays), value, *gradients, second

    with vc.use_backend("reference"):
        expected_results = compute_results()
    for actual, expected in zip(compute_results(), expected_results, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)
