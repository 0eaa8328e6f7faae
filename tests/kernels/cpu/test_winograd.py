"""Winograd convolution stays accurate for every output whose own window contains no outlier."""

import functools
from unittest import mock

import numpy as np
import pytest

import vicinal as vc
from tests.support.arrays import make_normal
from vicinal.kernels.cpu.convolution import filter_gradient
from vicinal.ops.window import parse_window

OUTLIERS = [np.nan, np.inf, -3.4e38, -32768, -9999, -300, -60]


def compute_reference(function, *arrays):
    with vc.use_backend("reference"):
        return function(*(array.astype(np.float64) for array in arrays))


def convolve(x, filter):
    return vc.conv2d(x, filter, padding="same")


def compute_filter_gradient(x, dy):
    return vc.conv2d_backprop_filter(x, dy, (3, 3, 64, 64), padding="same")


def compute_rms(array):
    return np.sqrt(np.mean(array**2))


@pytest.mark.parametrize("taps", [(3, 3), (5, 5), (2, 2), (4, 4), (1, 3), (3, 5)])
def test_relative_error(taps):
    x, filter, dy = make_normal(2, 24, 27, 256), make_normal(*taps, 256, 128), make_normal(2, 24, 27, 128)

    def compute_results(x, filter, dy):
        y, gradients = vc.value_and_grads(convolve)([x, filter], dy)
        return y, *gradients

    with vc.report_algorithms() as report:
        results = compute_results(x, filter, dy)
    assert report["convolution"] == report["convolution_filter_gradient"] == {"winograd"}
    for actual, expected in zip(results, compute_reference(compute_results, x, filter, dy)):
        assert np.abs(actual - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize(("dilations", "padding"), [(2, "same"), ((1, 3), "valid"), ((3, 2), [(7, 0), (1, 4)])])
def test_dilated_windows_are_split_into_lattices(dilations, padding):
    x, filter, bias = make_normal(3, 55, 62, 72), make_normal(3, 3, 72, 96), make_normal(96)
    axes = parse_window(2, 1, padding, dilations, None).compute_axes((55, 62), (3, 3))

    def compute_results(*arrays):
        y, gradients = vc.value_and_grads(lambda x, w, b: vc.conv2d(x, w, 1, padding, dilations=dilations, bias=b))(
            arrays, np.sin(np.arange(3 * axes[0].out * axes[1].out * 96)).reshape(3, axes[0].out, -1, 96)
        )
        return y, *gradients[:2]

    with vc.report_algorithms() as report:
        results = compute_results(x, filter, bias)
    assert report["convolution"] & report["convolution_filter_gradient"] >= {"dilated_lattices", "winograd"}
    for actual, expected in zip(results, compute_reference(compute_results, x, filter, bias)):
        assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("scale", [1, 1e-25, 1e12])
@pytest.mark.parametrize("channels", [slice(None), 5], ids=["all channels", "one channel"])
@pytest.mark.parametrize("outlier", OUTLIERS)
def test_outlier_affects_only_its_windows(outlier, channels, scale):
    x, filter = scale * (1 + 0.1 * make_normal(1, 24, 24, 64)), make_normal(3, 3, 64, 64)
    expected = compute_reference(convolve, x, filter)
    x[0, 8, 11, channels] = outlier if abs(outlier) > 1e30 else outlier * scale
    is_unaffected = np.ones((1, 24, 24), bool)
    is_unaffected[0, 7:10, 10:13] = False
    planar = np.moveaxis(np.moveaxis(x, -1, 1).copy(), 1, -1)
    for y in (convolve(x, filter), convolve(planar, filter)):
        assert np.abs(y - expected)[is_unaffected].max() < 1e-4 * compute_rms(expected)
        assert not np.isclose(y, expected, rtol=0, atol=1e-2 * compute_rms(expected))[~is_unaffected].all(-1).any()


@pytest.mark.parametrize("zero_plane", [None, 0, 1, 2])
@pytest.mark.parametrize("is_whole_plane", [False, True])
@pytest.mark.parametrize("outlier", [-9999, 1e8, np.nan])
def test_depth_transform_is_accurate_near_an_outlier(outlier, is_whole_plane, zero_plane):
    """A zero plane of the filter removes the outlier from an output whose products contain it."""
    x, filter = make_normal(1, 7, 12, 12, 16), make_normal(3, 3, 3, 16, 16)
    if zero_plane is not None:
        filter[zero_plane] = 0
    x[(0, 3) if is_whole_plane else (0, 3, 5, 6)] = outlier
    convolve_volume = functools.partial(vc.conv3d, padding="same")
    with vc.use_algorithm("convolution", "winograd_3d"):
        actual = convolve_volume(x, filter)
    expected = compute_reference(convolve_volume, x, filter)
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert not (np.abs(actual - expected) > 1e-4 * np.sqrt(np.square(expected).mean(-1, keepdims=True))).any()


@pytest.mark.parametrize("mixes_channels", [True, False])
@pytest.mark.parametrize("outlier_channels", [slice(32, None), 63], ids=["many channels", "one channel"])
@pytest.mark.parametrize("outlier", [-300, -9999, -1e6])
@pytest.mark.parametrize(("large_count", "large_value"), [(0, 1), (1, 1e5), (8, 1e3), (32, 1e5)])
def test_large_channels_do_not_hide_an_outlier(large_count, large_value, outlier, outlier_channels, mixes_channels):
    x, filter, large = 1 + 0.1 * make_normal(1, 24, 24, 64), make_normal(3, 3, 64, 64), np.arange(large_count)
    filter *= 1 if mixes_channels else np.eye(64)
    filter[:, :, large] = filter[..., large] = 0
    filter[1, 1, large, large] = 1
    x[..., large] *= large_value
    expected = compute_reference(convolve, x, filter)[..., large_count:]
    x[0, 8, 11, outlier_channels] = outlier
    errors = np.abs(convolve(x, filter)[..., large_count:] - expected)
    errors[0, 7:10, 10:13] = 0
    assert errors.max() < 1e-4 * compute_rms(expected)


def test_large_weights_do_not_hide_an_outlier():
    x, filter = 1 + 0.1 * make_normal(1, 24, 24, 64), make_normal(3, 3, 64, 64)
    filter[..., 0] = 0
    filter[1, 1, 0, 0] = 1e5
    expected = compute_reference(convolve, x, filter)[..., 1:]
    x[0, 8, 11, 1:] = -9999
    errors = np.abs(convolve(x, filter)[..., 1:] - expected)
    errors[0, 7:10, 10:13] = 0
    assert errors.max() < 1e-4 * compute_rms(expected)


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_valid_region_surrounded_by_nodata_is_accurate(outlier):
    x, filter, bias = np.full((1, 40, 40, 48), outlier, np.float32), make_normal(3, 3, 48, 48), make_normal(48)
    x[0, 14:23, 9:19] = 1 + 0.1 * make_normal(9, 10, 48)
    expected = np.maximum(0, compute_reference(vc.conv2d, x[:, 14:23, 9:19], filter) + bias)
    y = vc.conv2d(x, filter, padding="same", bias=bias, activation="relu")
    assert np.abs(y[:, 15:22, 10:18] - expected).max() < 1e-4 * compute_rms(expected)


def test_windows_of_zeros_give_exact_zeros():
    x = np.zeros((1, 24, 24, 64), np.float32)
    x[0, 9, 9] = make_normal(64)
    assert np.count_nonzero(convolve(x, make_normal(3, 3, 64, 64)).any(-1)) == 9


@pytest.mark.parametrize("channels", [slice(None), [5, 40, 63]], ids=["all channels", "three channels"])
@pytest.mark.parametrize("outlier", [-3.4e38, -32768, -9999])
def test_masked_nodata_does_not_affect_the_filter_gradient(outlier, channels):
    x, dy = make_normal(1, 24, 24, 64), make_normal(1, 24, 24, 64, seed=1)
    x[0, 8, 11, channels], dy[0, 7:10, 10:13] = outlier, 0

    expected = compute_reference(compute_filter_gradient, x, dy)
    assert np.abs(compute_filter_gradient(x, dy) - expected).max() < 1e-4 * compute_rms(expected)


@pytest.mark.parametrize(("filter_shape", "strides"), [((3, 3, 64, 64), 1), ((3, 3, 64, 64), 2), ((7, 7, 3, 64), 2)])
@pytest.mark.parametrize("outlier", [np.nan, np.inf])
def test_non_finite_grad_output_affects_only_its_window(outlier, filter_shape, strides):
    dy = make_normal(1, 32 // strides, 32 // strides, 64)
    dy[0, 6, 7] = outlier
    dx = vc.conv2d_backprop_input(dy, make_normal(*filter_shape), (1, 32, 32, filter_shape[2]), strides, "same")
    assert np.count_nonzero(~np.isfinite(dx).all(-1)) == filter_shape[0] * filter_shape[1]


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_strided_phases_are_accurate_near_an_outlier(outlier):
    x, filter, bias = 1 + 0.1 * make_normal(1, 60, 60, 96), make_normal(3, 3, 96, 96), make_normal(96)

    def convolve_strided(x, filter):
        return vc.conv2d(x, filter, 2, 1, bias=bias, activation="leakyrelu")

    expected = compute_reference(convolve_strided, x, filter)
    x[0, 21, 21] = outlier
    with vc.use_algorithm("convolution", "strided_phases"), vc.report_algorithms() as report:
        errors = np.abs(convolve_strided(x, filter) - expected)
    assert report["convolution"] >= {"strided_phases", "winograd"}
    errors[0, 10:12, 10:12] = 0
    assert errors.max() < 1e-4 * compute_rms(expected)


def test_constant_grad_output_rarely_fails_the_accuracy_check():
    """A loss that sums the result gives every output the same partial sums, of which some are small by chance."""
    x = make_normal(8, 56, 56, 64)
    dy = np.ones_like(x)
    expected = compute_reference(compute_filter_gradient, x, dy)
    spy = mock.patch.object(filter_gradient, "_run_direct", wraps=filter_gradient._run_direct)
    with spy as run_direct, vc.report_algorithms() as report:
        actual = compute_filter_gradient(x, dy)
    assert report["convolution_filter_gradient"] == {"winograd"}
    assert np.abs(actual - expected).max() < 1e-4 * compute_rms(expected)
    assert sum(call.args[0].input_count for call in run_direct.call_args_list) < 32
