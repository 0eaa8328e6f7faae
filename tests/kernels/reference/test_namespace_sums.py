"""Sums of many float32 terms in the back ends built from native framework operations."""

import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vicinal as vc
from tests.support.arrays import make_normal

SIZE = 724
TENTH = np.float32(0.1)


@pytest.fixture(params=["reference", "torch", "tensorflow", "jax"])
def differentiate(request):
    """(function, array) -> the result, and the gradient of a tenth of its sum."""

    def run_with_jax(function, array):
        def evaluate(array):
            y, pull_back = jax.vjp(function, array)
            return y, pull_back(jnp.full_like(y, TENTH))[0]

        return jax.export.export(jax.jit(evaluate))(array).call(array)

    def run_with_backend(function, array):
        with vc.use_backend(request.param):
            return function(array), vc.grad(lambda array: TENTH * anp.sum(function(array)))(array)

    return run_with_jax if request.param == "jax" else run_with_backend


@pytest.mark.parametrize("shape", [(SIZE, SIZE), (1, 20000)])
def test_one_large_average(differentiate, shape):
    y, dx = differentiate(lambda x: vc.avg_pool2d(x, shape), np.full(shape, TENTH))
    np.testing.assert_allclose(y, 0.1, 1e-5)
    np.testing.assert_allclose(dx, 0.1 / np.prod(shape), 1e-5)


def test_large_padded_windows_match_the_cpu_kernel(differentiate):
    def pool(x):
        return vc.avg_pool2d(x, (13, 12), (2, 3), [(5, 2), (0, 9)], dilations=(1, 2))

    x = make_normal(2, 16, 25, 2)
    y, dx = differentiate(pool, x)
    np.testing.assert_allclose(y, pool(x), atol=1e-6)
    np.testing.assert_allclose(dx, 0.1 * vc.grad(pool)(x), atol=1e-6)


def test_height_gradient(differentiate):
    x = np.zeros((1, SIZE, SIZE, 1), np.float32)
    gradient = differentiate(lambda heights: vc.dilation2d(x, heights), np.zeros((1, 1, 1), np.float32))[1]
    np.testing.assert_allclose(gradient, 0.1 * SIZE**2, 1e-5)


def test_filter_gradient_without_a_native_kernel(differentiate):
    """A stride far beyond the axis length selects the matrix product per tap."""
    x = np.ones((1, SIZE**2, 1, 2), np.float32)
    gradient = differentiate(lambda filter: vc.conv2d(x, filter, (1, 100)), np.ones((1, 1, 2, 2), np.float32))[1]
    np.testing.assert_allclose(gradient, 0.1 * SIZE**2, 1e-5)


def test_gradients_of_a_neighbor_shared_by_all_rows(differentiate):
    ones, neighbors = np.ones((1, 1), np.float32), np.zeros((SIZE**2, 1), np.int32)
    centers = np.zeros((SIZE**2, 1), np.float32)
    for function in (
        lambda features: vc.flex_pool(features, neighbors),
        lambda features: vc.flex_conv(features, 0 * ones, neighbors, ones[None], ones, centers=centers),
        lambda beta: vc.flex_conv(ones, 0 * ones, neighbors, ones[None], beta, centers=centers),
    ):
        np.testing.assert_allclose(differentiate(function, ones)[1], 0.1 * SIZE**2, 1e-5)
