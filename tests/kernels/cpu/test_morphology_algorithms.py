"""The dispatch tables of dilation, its gradient and average pooling, and the replay of their calls."""

from functools import partial

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import get_image_shape, make_integers, make_normal
from tests.support.assertions import assert_matches_reference
from tests.support.replay import verify_replay

DATA_FORMATS = ["channels_last", "channels_first"]
SIZES, CHANNEL_COUNT = (11, 13), 16
RING = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool)


def make_image(data_format="channels_last", sizes=SIZES, channel_count=CHANNEL_COUNT, dtype=np.float32):
    return make_integers(*get_image_shape(2, sizes, channel_count, data_format), dtype=dtype)


def assert_forced_call_matches_reference(family, name, function, arrays, tolerance=0.0):
    with vc.use_algorithm(family, name), vc.report_algorithms() as report:
        assert_matches_reference(function, arrays, tolerance)
    assert name in report[family]


def compute_reference(function, *arrays):
    with vc.use_backend("reference"):
        return function(*arrays)


@pytest.mark.parametrize("data_format", DATA_FORMATS)
@pytest.mark.parametrize("strides", [1, 2])
@pytest.mark.parametrize("name", vc.get_algorithms()["dilation"])
def test_each_dilation_algorithm_matches_the_reference(name, strides, data_format):
    x = make_image(data_format, dtype=np.int16 if name == "integer" else np.float32)
    pool = partial(vc.max_pool2d, window=(3, 4), strides=strides, padding="same", data_format=data_format)
    with vc.use_algorithm("dilation", name), vc.report_algorithms() as report:
        actual = pool(x), *pool(x, return_argmax=True)
    assert name in report["dilation"]
    y, argmax = compute_reference(partial(pool, return_argmax=True), x)
    np.testing.assert_array_equal(actual, [y, y, argmax])


@pytest.mark.parametrize("name", ["flat_blocked", "flat_streaming", "pixelwise"])
def test_forcing_an_inapplicable_algorithm_selects_the_default(name):
    x, heights = make_image(), make_normal(3, 3, CHANNEL_COUNT)
    with vc.use_algorithm("dilation", name), vc.report_algorithms() as report:
        y = vc.dilation2d(x, heights)
    assert report["dilation"] == {"weighted"}
    np.testing.assert_array_equal(y, compute_reference(vc.dilation2d, x, heights))


@pytest.mark.parametrize("window", [3, (5, 7)])
@pytest.mark.parametrize("name", vc.get_algorithms()["dilation_gradient"])
def test_each_gradient_algorithm_matches_the_reference(name, window):
    pool = partial(vc.max_pool2d, window=window, strides=1, padding="same")
    assert_forced_call_matches_reference("dilation_gradient", name, pool, [make_image()])


@pytest.mark.parametrize("data_format", DATA_FORMATS)
@pytest.mark.parametrize("operator", [vc.dilation2d, vc.erosion2d])
@pytest.mark.parametrize("height_channel_count", [1, 19])
@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_height_gradients_match_the_reference(name, height_channel_count, operator, data_format):
    arrays = make_image(data_format, (37, 41), 19), make_integers(2, 3, height_channel_count)
    assert_forced_call_matches_reference("dilation_gradient", name, partial(operator, data_format=data_format), arrays)


@pytest.mark.parametrize("data_format", DATA_FORMATS)
@pytest.mark.parametrize("name", vc.get_algorithms()["average_pooling"])
def test_each_average_pooling_algorithm_matches_the_reference(name, data_format):
    windows = [(SIZES, 1, "valid")] if name == "broadcast" else [(3, 1, "same"), ((4, 5), 2, 5), ((25, 2), 1, "same")]
    for window, strides, padding in windows:
        pool = partial(vc.avg_pool2d, window=window, strides=strides, padding=padding, data_format=data_format)
        assert_forced_call_matches_reference("average_pooling", name, pool, [make_image(data_format)], 1e-6)


@pytest.mark.parametrize("data_format", DATA_FORMATS)
@pytest.mark.parametrize("family", ["dilation", "dilation_gradient", "average_pooling"])
def test_float_calls_are_recordable_under_each_algorithm(family, data_format):
    x, heights = make_image(data_format), make_normal(CHANNEL_COUNT, 3, 3).transpose(1, 2, 0)
    for name in vc.get_algorithms()[family]:
        with vc.use_algorithm(family, name), verify_replay() as failures:
            vc.max_pool2d(x, 2, return_argmax=True, data_format=data_format)
            vc.grads(partial(vc.erosion2d, data_format=data_format))([x, heights])
            for pool in (vc.max_pool2d, vc.avg_pool2d):
                vc.grads(partial(pool, window=3, strides=1, padding="same", data_format=data_format))([x])
                vc.grads(partial(pool, window=SIZES, data_format=data_format))([x])
        assert not failures


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("operator", [vc.dilation2d, vc.erosion2d])
def test_replay_follows_heights_that_change_in_place(operator, convert):
    x, heights = make_image(sizes=(40, 50), channel_count=1), np.empty((3, 3, 1), np.float32)
    learned, ring = make_normal(3, 3, 1), np.where(RING, 0, -np.inf)[..., None]
    for values in (learned, learned, learned, ring, 0, -np.inf, learned):
        heights[...] = values
        np.testing.assert_array_equal(operator(convert(x), convert(heights)), compute_reference(operator, x, heights))


@pytest.mark.parametrize("special_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["flat_streaming", "pixelwise", "weighted"])
def test_replay_handles_non_finite_pixels(name, special_value):
    x, pool = make_image(), partial(vc.max_pool2d, window=3, strides=2, padding="same", return_argmax=True)
    with vc.use_algorithm("dilation", name):
        for _ in range(3):
            pool(x)
        x[:, :4, :5] = special_value
        np.testing.assert_array_equal(pool(x), compute_reference(pool, x))


def test_flat_tensor_heights_of_a_large_window_never_plan_the_weighted_kernel(monkeypatch):
    x, heights = make_image(sizes=(60, 70), channel_count=1), np.zeros((41, 41, 1), np.float32)
    expected = vc.dilation2d(x, vc.box(41, 41))
    monkeypatch.setattr("vicinal.kernels.cpu.morphology.weighted.dilate", None)
    for _ in range(4):
        np.testing.assert_array_equal(vc.dilation2d(torch.from_numpy(x), torch.from_numpy(heights)), expected)


def test_reconstruction_follows_a_footprint_that_changes_in_place():
    mask, footprint = make_image(channel_count=1), np.zeros((3, 3), bool)
    marker = np.where(make_normal(*mask.shape) > 1.5, mask, mask.min())
    for values in (RING, RING, np.eye(3), RING):
        footprint[...] = values
        expected = compute_reference(vc.reconstruction, marker, mask, footprint)
        np.testing.assert_array_equal(vc.reconstruction(marker, mask, footprint), expected)


def test_the_pixelwise_gradient_is_not_forced_on_a_single_channel():
    pool, x = partial(vc.max_pool2d, window=3, strides=2, padding=1), make_normal(45, 34)
    with vc.use_algorithm("dilation_gradient", "pixelwise"), vc.report_algorithms() as report:
        assert_matches_reference(pool, [x])
    assert report["dilation_gradient"] == {"scatter"}
