import autograd.numpy as anp
import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.differentiable_cases import CASES, make_arguments


def assert_matches_finite_differences(f, arrays, order):
    """Compare the directional derivatives of the scalar function `f`, recursively up to `order`."""
    directions = [make_normal(*array.shape, seed=order, dtype=float) for array in arrays]

    def compute_directional_derivative(*arrays):
        return sum(anp.sum(gradient * direction) for gradient, direction in zip(vc.grads(f)(arrays), directions))

    upper, lower = (
        f(*(array + step * direction for array, direction in zip(arrays, directions))) for step in (1e-6, -1e-6)
    )
    assert compute_directional_derivative(*arrays) == pytest.approx((upper - lower) / 2e-6, rel=1e-5)
    if order > 1:
        assert_matches_finite_differences(compute_directional_derivative, arrays, order - 1)


@pytest.mark.parametrize("name", CASES)
def test_numpy_to_third_order(name, backend):
    f, arrays = CASES[name][0], make_arguments(name)
    assert_matches_finite_differences(lambda *arrays: anp.sum(anp.sin(f(*arrays))), arrays, 3)


@pytest.mark.parametrize("name", CASES)
def test_torch_to_second_order(name, backend):
    f, tensors = CASES[name][0], [torch.tensor(array, requires_grad=True) for array in make_arguments(name)]
    assert torch.autograd.gradcheck(f, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *tensors: f(*tensors).sin(), tensors, fast_mode=True)


def test_gradient_dtype_matches_its_argument():
    arrays = [make_normal(4, 4, 2), make_normal(3, 3, 2, 2, dtype=np.float64), make_normal(2, dtype=np.float16)]
    gradients = vc.grads(lambda x, w, b: vc.conv2d(x, w, bias=b) * np.ones(2))(arrays)
    assert [(g.shape, g.dtype) for g in gradients] == [(a.shape, a.dtype) for a in arrays]


def test_gradients_accumulate_and_do_not_alias():
    x, dy = make_normal(3), make_normal(3, seed=1)
    assert_close(vc.grad(lambda x: x * x + x)(x, dy), (2 * x + 1) * dy, 1e-6)
    first, second = vc.grads(lambda a, b: a + b)([x, x], dy)
    assert not (np.shares_memory(first, second) or np.shares_memory(first, dy) or np.shares_memory(second, dy))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: vc.grads(lambda x, w: x * 2)([make_normal(2), make_normal(2)]),
            ValueError,
            "argument 1 does not reach",
        ),
        (lambda: vc.grad(lambda x: np.ones(2))(make_normal(2)), ValueError, "argument 0 does not reach"),
        (lambda: vc.grad(lambda x: x)(np.arange(3)), TypeError, "dtype int64"),
        (lambda: vc.grad(lambda x: x)(make_normal(3), make_normal(2)), ValueError, r"expected shape \(3,\)"),
        (lambda: vc.grad(lambda x: (x, x))(make_normal(3)), TypeError, "one array"),
        (lambda: vc.grads(lambda x: x)(make_normal(3)), TypeError, "in a list"),
        (lambda: vc.grad(lambda x: x)(torch.ones(2)), TypeError, "own framework"),
        (lambda: vc.grad(lambda x: vc.conv2d(x, torch.ones(1, 1, 1, 1)))(make_normal(2, 2, 1)), TypeError, "mix torch"),
    ],
)
def test_invalid_gradient_calls_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
