import numpy as np
import pytest
import skimage.morphology
import torch
from hypothesis import given
from hypothesis import strategies as st

import vicinal as vc
from tests.support.arrays import get_image_shape, make_integers, make_normal
from tests.support.assertions import assert_matches_reference
from tests.support.strategies import data_formats

methods = st.sampled_from(["dilation", "erosion"])
seeds = st.integers(0, 99)


def make_marker(mask, method, seed):
    """A marker that equals the mask at a few pixels and is bounded by it elsewhere."""
    rng = np.random.default_rng(seed)
    bound, extreme = (np.minimum, mask.min()) if method == "dilation" else (np.maximum, mask.max())
    other = rng.permuted(mask, axis=None).reshape(mask.shape) if seed % 2 else extreme
    return np.where(rng.random(mask.shape) < 0.02, mask, bound(mask, other))


@given(methods, st.sampled_from([(3, 3), (5, 3), (1, 7), (3, 3, 3)]), st.sampled_from("BhqQfd?"), seeds)
def test_matches_scikit_image(method, taps, dtype, seed):
    mask = (60 + 20 * make_normal(*(9, 23, 31)[-len(taps) :], seed=seed)).clip(0)
    mask = mask > 55 if dtype == "?" else mask.astype(dtype)
    marker, footprint = make_marker(mask, method, seed), np.random.default_rng(seed).random(taps) < 0.6
    expected = skimage.morphology.reconstruction(marker.astype(float), mask.astype(float), method, footprint)
    y = vc.reconstruction(marker, mask, np.flip(footprint) if method == "dilation" else footprint, method=method)
    assert y.dtype == mask.dtype
    np.testing.assert_array_equal(y, expected)


@given(methods, st.lists(st.integers(1, 4), min_size=2, max_size=3), st.integers(1, 3), data_formats, seeds)
def test_cpu_matches_the_reference(method, taps, channels, data_format, seed):
    rng = np.random.default_rng(seed)
    mask = make_integers(*get_image_shape(2, rng.integers(1, 12, len(taps)), channels, data_format), seed=seed)
    footprint, options = rng.random(taps) < 0.7, {"method": method, "data_format": data_format}
    assert_matches_reference(
        lambda marker, mask: vc.reconstruction(marker, mask, footprint, **options),
        [make_marker(mask, method, seed), mask],
    )


@given(methods, st.tuples(st.integers(1, 4), st.integers(1, 4)), seeds)
def test_result_is_the_fixed_point_of_the_geodesic_step(method, taps, seed):
    mask, footprint = make_normal(9, 14, seed=seed), np.random.default_rng(seed).random(taps) < 0.6
    mask[0, :2] = -np.inf, np.inf
    limit = marker = make_marker(mask, method, seed)
    for _ in range(mask.size):
        if method == "dilation":
            limit = np.minimum(np.maximum(limit, vc.dilation2d(limit, footprint)), mask)
        else:
            limit = np.maximum(np.minimum(limit, vc.erosion2d(limit, footprint)), mask)
    np.testing.assert_array_equal(vc.reconstruction(marker, mask, footprint, method=method), limit)


def test_gradient_goes_to_the_source_pixel(backend, framework):
    marker, mask = np.array([[0.0, 5, 1, 0, 0]]), np.array([[9.0, 8, 7, 3, 6]])
    y, (dmarker, dmask) = framework.value_and_grads(lambda *a: vc.reconstruction(*a, vc.box(1, 3)), [marker, mask])
    assert [a.tolist() for a in (y, dmarker, dmask)] == [[[5, 5, 5, 3, 3]], [[0, 3, 0, 0, 0]], [[0, 0, 0, 2, 0]]]


def test_gradients_match_finite_differences():
    mask = make_normal(2, 6, 7, dtype=np.float64)
    arrays = [torch.tensor(array, requires_grad=True) for array in (mask - 0.1 - abs(mask[::-1]), mask)]
    assert torch.autograd.gradcheck(lambda *a: vc.reconstruction(*a, vc.diamond(1), data_format="NCHW"), arrays)


def test_serpentine_path_that_needs_more_than_two_scans():
    mask = np.zeros((41, 41), np.uint8)
    mask[:, ::2] = mask[0, 1::4] = mask[-1, 3::4] = 1
    marker = np.zeros_like(mask)
    marker[-1, 0] = 1
    np.testing.assert_array_equal(vc.reconstruction(marker, mask, vc.diamond(1)), mask)


@pytest.mark.parametrize(
    ("marker", "mask", "options", "error", "message"),
    [
        ([[2.0, 0]], [[1.0, 1]], {}, ValueError, "marker is above mask at 1 of"),
        ([[2.0, 0]], [[1.0, 1]], {"method": "erosion"}, ValueError, "marker is below mask"),
        ([[0.0, 0]], [[1.0, np.nan]], {}, ValueError, "mask holds NaN"),
        ([[0.0, 0]], [[1.0]], {}, ValueError, r"mask has shape \(1, 1\)"),
        ([[0, 0]], [[0.5, 1]], {}, TypeError, "convert one to the other"),
        ([[0.0]], [[1.0]], {"method": "opening"}, ValueError, "method is 'opening'"),
    ],
)
def test_invalid_calls(marker, mask, options, error, message):
    with pytest.raises(error, match=f"^reconstruction: .*{message}"):
        vc.reconstruction(marker, mask, vc.box(3, 3), **options)
