"""Flat elements on the CPU, which have a dedicated algorithm."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import vicinal as vc
from tests.support.arrays import get_image_shape, make_integers
from tests.support.assertions import assert_matches_reference
from tests.support.strategies import data_formats, dtypes, geometries

OPERATORS = {2: (vc.dilation2d, vc.erosion2d), 3: (vc.dilation3d, vc.erosion3d)}
seeds = st.integers(0, 999)
densities = st.sampled_from([0.1, 0.6, 0.9, 1.0, 1.0])


def make_pixels(shape, dtype, seed):
    """Values from the dtype's full range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.standard_normal(shape) * 10.0 ** rng.integers(-4, 4, shape)).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < rng.choice([0.02, 0.98])
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@given(geometries(2, 14) | geometries(3, 6), densities, st.integers(1, 3), data_formats, dtypes, seeds)
def test_ties_and_extremes_match_the_reference(geometry, density, channel_count, data_format, dtype, seed):
    (sizes, taps, options), rng = geometry, np.random.default_rng(seed)
    x = make_integers(*get_image_shape(2, sizes, channel_count, data_format), dtype=dtype)
    footprint = rng.random(taps) < density
    is_special = rng.random(x.shape) < rng.choice([0, 0.01, 0.95])
    x[is_special] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0][seed % 5 :][: 1 + seed % 3], is_special.sum())
    operator = OPERATORS[len(taps)][seed % 2]
    assert_matches_reference(lambda x: operator(x, footprint, data_format=data_format, **options), [x])


@given(
    geometries(2, 9) | geometries(3, 4), densities, st.integers(1, 5), data_formats, st.sampled_from("?bBhHiIqQ"), seeds
)
def test_integers_match_the_reference(geometry, density, channel_count, data_format, dtype, seed):
    sizes, taps, options = geometry
    x = make_pixels(get_image_shape(2, sizes, channel_count, data_format), dtype, seed)
    x = x[..., ::-1] if seed % 3 == 0 else x
    footprint, operator = np.random.default_rng(seed).random(taps) < density, OPERATORS[len(taps)][seed % 2]
    with vc.use_backend("reference"):
        expected = operator(x, footprint, data_format=data_format, **options)
    assert operator(x, footprint, data_format=data_format, **options).tobytes() == expected.tobytes()


@given(st.tuples(st.integers(1, 40), st.integers(1, 40)), densities, st.sampled_from("BHhfd"), seeds)
def test_wide_images_match_opencv(taps, density, dtype, seed):
    x = make_pixels((90, 1100 + seed, 1 + seed % 3), dtype, seed)
    footprint = np.random.default_rng(seed).random(taps) < density
    footprint[taps[0] // 2, taps[1] // 2] = True
    pads, element = [(size // 2, (size - 1) // 2) for size in taps], footprint.astype(np.uint8)
    assert vc.dilation2d(x, footprint, padding=pads).tobytes() == cv2.dilate(x, element).tobytes()
    assert vc.erosion2d(x, np.flip(footprint), padding=pads).tobytes() == cv2.erode(x, element).tobytes()


@pytest.mark.parametrize("footprint", [vc.ball(2), vc.ball(4), vc.box(9, 8, 7)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_volumes_of_several_blocks_match_scipy(footprint, dtype):
    x = make_pixels((21, 131, 333), dtype, 0)
    expected = ndimage.grey_dilation(x, footprint=footprint, mode="constant", cval=x.min())
    np.testing.assert_array_equal(vc.dilation3d(x, np.flip(footprint)), expected)


@pytest.mark.parametrize("footprint", [vc.box(23, 30), vc.disk(9)])
def test_gradients_across_blocks(footprint):
    assert_matches_reference(
        lambda x: vc.erosion2d(x, footprint), [make_integers(150, 1400) + make_integers(150, 1400, seed=3) * 7]
    )


def test_many_interleaved_channels_under_a_large_box():
    x = make_integers(2, 40, 45, 130) + make_integers(2, 40, 45, 130, seed=3) * 7

    def dilate(x, data_format):
        return vc.value_and_grads(lambda x: vc.dilation2d(x, vc.box(31, 33), data_format=data_format))([x])

    (y, (dx,)), (planar_y, (planar_dx,)) = dilate(x, "NHWC"), dilate(np.moveaxis(x, 3, 1).copy(), "NCHW")
    np.testing.assert_array_equal(y, ndimage.maximum_filter(x, (1, 31, 33, 1), mode="nearest"))
    np.testing.assert_array_equal([y, dx], np.moveaxis([planar_y, planar_dx], 2, 4))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32])
def test_a_window_far_larger_than_the_image(dtype):
    x = make_pixels((30, 40), dtype, 0)
    assert (vc.dilation2d(x, vc.box(2001, 2001)) == x.max()).all()
    y, argmax = vc.max_pool2d(x, 101, 1, "same", return_argmax=True)
    assert (y == x.max()).all() and (argmax == x.argmax()).all()
