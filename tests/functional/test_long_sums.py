"""Sums of very many equal float32 terms, whose rounding errors all have the same sign."""

import numpy as np
import pytest

import vicinal as vc
from tests.conformance import drivers
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close

LAST = {"data_format": "channels_last"}
POINT_COUNT = 100_000
SHARED_NEIGHBORS = np.zeros((POINT_COUNT, 2), np.int32)  # point 0 is the neighbor of every point
POSITIONS = make_normal(POINT_COUNT, 3) + 3 * (np.arange(POINT_COUNT) > 0)[:, None]


def make_tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def assert_accurate(function, *arrays):
    """Compare the float32 result and gradients with float64."""
    dy = make_tenths(*function(*arrays).shape)
    y, gradients = vc.value_and_grads(function)(arrays, dy)
    exact_y, exact_gradients = vc.value_and_grads(function)([array.astype(np.float64) for array in arrays], dy)
    for actual, expected in zip((y, *gradients), (exact_y, *exact_gradients)):
        assert actual.dtype == np.float32
        assert_close(actual, expected, 1e-5)


def test_bias_gradient_of_a_mean_loss():
    x, filter = make_tenths(32, 224, 224, 2), make_tenths(1, 1, 2, 2)
    dbias = vc.grad(lambda bias: vc.conv2d(x, filter, bias=bias).mean())(make_tenths(2))
    assert_close(dbias, [0.5, 0.5], 1e-5)


@pytest.mark.parametrize("driver", [drivers.NumPy(), drivers.Torch(), drivers.Jax(), drivers.TensorFlow()])
def test_gradients_of_a_broadcast_bias_and_of_slopes(driver):
    def differentiate(arrays):
        def convolve(bias, alpha):
            return vc.conv1d(arrays["x"], np.eye(2)[None], bias=bias, activation="prelu", alpha=alpha)

        return dict(enumerate(driver.vjp(convolve, [arrays["bias"], arrays["alpha"]], arrays["dy"])[1]))

    x = np.full((1, 500_000, 2), -1, np.float32)
    gradients = driver.run(
        differentiate, {"x": x, "dy": make_tenths(*x.shape), "bias": 0 * make_tenths(1, 2), "alpha": make_tenths(2)}
    )
    assert_close(gradients[0], [[5000, 5000]], 1e-5)
    assert_close(gradients[1], [-50_000, -50_000], 1e-5)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("channels", [1, 16])
def test_one_large_average(channels, data_format, framework):
    shape = (1, 724, 724, channels) if data_format == "channels_last" else (1, channels, 724, 724)
    y = np.asarray(vc.avg_pool2d(framework.array(make_tenths(*shape)), 724, data_format=data_format))
    assert_close(y.ravel(), [0.1] * channels, 1e-5)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: vc.avg_pool1d(x, 5000, 1, **LAST), [(1, 10_000, 1)]),
        (lambda x: vc.avg_pool1d(x, 5000, 1, **LAST), [(1, 10_000, 16)]),
        (lambda x: vc.avg_pool2d(x, 200, dilations=2), [(400, 400)]),
        (lambda x: vc.avg_pool3d(x, 64), [(64, 64, 64)]),
        (vc.conv1d, [(20_010, 2), (20_000, 2, 4)]),
        (vc.depthwise_conv2d, [(201, 201, 2), (200, 200, 2, 1)]),
        (vc.depthwise_conv2d, [(16, 224, 224, 3), (3, 3, 3, 1)]),
        (vc.dilation2d, [(8, 224, 224, 32), (3, 3, 32)]),
        (lambda x: vc.dilation2d(x + np.pad(np.float32([[1]]), 100), vc.box(201, 201)), [(201, 201)]),
        (lambda x: vc.flex_pool(x, SHARED_NEIGHBORS), [(POINT_COUNT, 4)]),
        (
            lambda x, *weights: vc.flex_conv(x, POSITIONS, SHARED_NEIGHBORS, *weights),
            [(POINT_COUNT, 4), (3, 4, 4), (4, 4)],
        ),
        (lambda x: vc.knn_interpolate(x, POSITIONS[:2], POSITIONS, 1), [(2, 4)]),
    ],
)
def test_long_sums_and_their_gradients(function, shapes):
    assert_accurate(function, *(make_tenths(*shape) for shape in shapes))
