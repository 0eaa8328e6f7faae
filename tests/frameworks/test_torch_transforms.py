"""`torch.func` transforms and forward mode, against NumPy calls and finite differences."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.differentiable_cases import (
    CASES,
    CROSS,
    FIRST,
    compute_central_difference,
    make_arguments,
    make_numpy_gradient_function,
)
from tests.support.torch_cases import (
    compute_value_and_gradients,
    make_loss_function,
    make_tensors,
    reset_torch,  # noqa: F401
)

parametrize_cases = pytest.mark.parametrize("name", CASES)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "error:Dynamo")


def make_gradient_function(name):
    return lambda *inputs: func.grad(make_loss_function(name), tuple(range(len(inputs))))(*inputs)


def assert_all_close(actual_arrays, expected_arrays, tolerance=1e-6):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual.detach(), expected, tolerance, tolerance)


@parametrize_cases
def test_forward_mode_and_second_derivatives(name):
    f, arrays, numpy_directions = CASES[name][0], make_arguments(name), make_arguments(name, 8)
    inputs, directions = make_tensors(arrays), make_tensors(numpy_directions)
    assert_all_close(make_gradient_function(name)(*inputs), make_numpy_gradient_function(name)(*arrays))
    assert_close(func.jvp(f, inputs, directions)[1], compute_central_difference(f, arrays, numpy_directions), 1e-6)
    with forward_ad.dual_level():
        last = forward_ad.unpack_dual(f(*inputs[:-1], forward_ad.make_dual(inputs[-1], directions[-1]))).tangent
    assert_close(
        last, compute_central_difference(lambda last: f(*arrays[:-1], last), arrays[-1:], numpy_directions[-1:]), 1e-6
    )

    def compute_loss_jvp(*inputs):
        return func.jvp(make_loss_function(name), inputs, directions)[1]

    hvp = compute_central_difference(make_numpy_gradient_function(name), arrays, numpy_directions)
    assert_all_close(func.jvp(make_gradient_function(name), inputs, directions)[1], hvp, 1e-5)
    assert_all_close(func.grad(compute_loss_jvp, tuple(range(len(inputs))))(*inputs), hvp, 1e-5)
    second_derivative = sum((component * direction).sum() for component, direction in zip(hvp, numpy_directions))
    assert_all_close([func.jvp(compute_loss_jvp, inputs, directions)[1]], [second_derivative], 1e-5)


@parametrize_cases
def test_vmap_over_the_first_argument_or_all(name):
    f, examples = CASES[name][0], [make_arguments(name, seed) for seed in (1, 2, 3)]
    stacked, shared = make_tensors([np.stack(column, -1) for column in zip(*examples)]), examples[0][1:]
    y, dx = compute_value_and_gradients(
        func.vmap(lambda x: f(x, *make_tensors(shared)), -1), stacked[0].clone().requires_grad_()
    )
    per_example_gradients = func.vmap(make_gradient_function(name), -1)(*stacked)
    for index, example in enumerate(examples):
        assert_all_close([y[index]], [f(example[0], *shared)])
        assert_all_close([dx[..., index]], make_numpy_gradient_function(name)(example[0], *shared)[:1])
        assert_all_close(
            [gradient[index] for gradient in per_example_gradients], make_numpy_gradient_function(name)(*example)
        )


def test_hessians_match_pytorch():
    def compute_hessians(conv, pool):
        def compute_loss(w):
            return pool(conv(x, w)).sin().sum()

        return func.hessian(compute_loss)(w), func.jacfwd(func.jacfwd(compute_loss))(w)

    x, w = make_tensors([make_normal(1, 2, 5, 5), make_normal(2, 2, 2, 2)])
    actual = compute_hessians(
        lambda x, w: vc.conv2d(x, w.permute(2, 3, 1, 0), **FIRST), lambda y: vc.max_pool2d(y, 2, **FIRST)
    )
    torch.testing.assert_close(
        actual, compute_hessians(torch.conv2d, lambda y: torch.max_pool2d(y, 2)), atol=1e-4, rtol=1e-4
    )


def test_integers_and_indices_pass_through_transforms():
    def f(x):
        neighbors, distances = vc.knn(x, 3, batch=torch.arange(8) // 4)
        sample_indices = vc.farthest_point_sample(x, 2, batch=torch.arange(8) // 4)
        return x[sample_indices].sum() + distances.sum() + vc.dilation2d(neighbors, CROSS).sum()

    stacked = torch.randn(3, 8, 2)
    expected = torch.stack(
        [compute_value_and_gradients(lambda x: f(x).asinh(), x.clone().requires_grad_())[1] for x in stacked]
    )
    torch.testing.assert_close(func.vmap(func.grad(lambda x: f(x).asinh().sin()))(stacked), expected)


def test_unsupported_transform_raises():
    def f(x):
        return vc.avg_pool2d(x, 2)

    with pytest.raises(RuntimeError, match="Functionalize"):
        func.functionalize(f)(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="Batching rule"):
        torch.autograd.functional.jacobian(f, torch.ones(2, 2), vectorize=True)
