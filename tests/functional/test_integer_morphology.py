"""Integer morphology with heights is exact and saturates once; any non-zero byte of a boolean is true."""

import math

import dask.array as da
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import vicinal as vc
from tests.support.arrays import make_normal

COMPOSITES = [vc.opening, vc.closing, vc.morphological_gradient, vc.top_hat, vc.black_hat]
DTYPES = [bool, np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64]


def compute_composites(x, heights, low, high):
    """Compute the composites of one row in Python integers. An empty window counts as the dtype's limit."""
    before = (len(heights) - 1) // 2

    def apply_step(values, sign):
        taps = [(sign * (tap - before), height) for tap, height in enumerate(heights) if height != -math.inf]
        return [
            sign
            * max((sign * values[i + shift] + h for shift, h in taps if 0 <= i + shift < len(x)), default=-math.inf)
            for i in range(len(x))
        ]

    def subtract(*terms):
        a, b = ([{-math.inf: low, math.inf: high}.get(value, value) for value in term] for term in terms)
        return [first - second for first, second in zip(a, b)]

    dilated, eroded = apply_step(x, 1), apply_step(x, -1)
    opened, closed = apply_step(eroded, 1), apply_step(dilated, -1)
    results = opened, closed, subtract(dilated, eroded), subtract(x, opened), subtract(closed, x)
    return [[min(max(value, low), high) for value in result] for result in results]


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_composites_saturate_once(dtype, data):
    low, high = (0, 1) if dtype is bool else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    anchors = st.sampled_from([low, high, 0, (low + high) // 2, high // 4])
    values = st.builds(lambda anchor, offset: min(max(anchor + offset, low), high), anchors, st.integers(-20, 20))
    x = data.draw(st.lists(values, min_size=1, max_size=6))
    height_values = st.integers(-30, 30) | st.sampled_from([-math.inf, 0, 300, -70_000, 2**52, -(2**52)])
    heights = data.draw(st.lists(height_values, min_size=1, max_size=4))
    convert = data.draw(st.sampled_from([np.asarray, torch.tensor]))
    arrays = convert(np.array([x], dtype)), convert(np.array(heights, float).reshape(1, -1, 1))
    for composite, expected in zip(COMPOSITES, compute_composites(x, heights, low, high)):
        y = np.asarray(composite(*arrays))
        assert y.dtype == dtype and y[0].tolist() == expected, composite.__name__


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
def test_rolling_ball_matches_scipy_in_floats(dtype):
    x = (8 * abs(make_normal(40, 50))).astype(dtype)
    heights = np.sqrt(900 - 40 * np.square(np.indices((7, 7)) - 3).sum(0)).round()
    eroded = ndimage.grey_erosion(x.astype(float), structure=heights, mode="constant", cval=np.inf)
    expected = x - ndimage.grey_dilation(eroded, structure=heights, mode="constant", cval=-np.inf)
    assert expected.any()
    for array in (x, da.from_array(x, 16)):
        np.testing.assert_array_equal(vc.top_hat(array, heights[..., None]), expected.astype(dtype), strict=True)


BOOLEAN_CALLS = [
    *(lambda x, composite=composite: composite(x, vc.box(3, 3)) for composite in COMPOSITES),
    lambda x: vc.dilation2d(x, vc.disk(1)),
    lambda x: vc.erosion2d(x, vc.disk(1), 2),
    lambda x: vc.erosion2d(x, np.eye(3)[..., None]),
    lambda x: vc.max_pool2d(x, 2),
    lambda x: vc.max_pool2d(x, 2, return_argmax=True)[1],
    lambda x: vc.soft_skeleton(x, 3, spatial_dims=2),
    lambda x: vc.reconstruction(vc.erosion2d(x, vc.box(3, 3)), x, vc.box(3, 3)),
    lambda x: vc.reconstruction(x, x, vc.box(3, 3)),
    lambda x: vc.reconstruction(x, x, vc.box(3, 3), method="erosion"),
    lambda x: vc.dilation2d(x, x[:3, :3]),
]


@pytest.mark.parametrize("backend_name", ["cpu", "reference", "torch", "tensorflow"])
@pytest.mark.parametrize("function", BOOLEAN_CALLS)
def test_any_non_zero_byte_is_true(function, backend_name):
    """Pillow's mode "1" stores 255."""
    canonical = make_normal(40, 70) > -1
    noncanonical = (
        (canonical * np.random.default_rng(0).choice([1, 2, 128, 255], canonical.shape)).astype(np.uint8).view(bool)
    )
    with vc.use_backend(backend_name):
        assert function(noncanonical).tobytes() == function(canonical).tobytes()
