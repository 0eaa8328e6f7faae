"""Helpers that run the differentiable cases on PyTorch tensors."""

import pytest
import torch

from tests.support.differentiable_cases import CASES


@pytest.fixture(autouse=True)
def reset_torch():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def make_tensors(arrays, **options):
    return tuple(torch.tensor(array, **options) for array in arrays)


def make_loss_function(name):
    return lambda *inputs: CASES[name][0](*inputs).sin().sum()


def compute_value_and_gradients(f, *inputs, parameters=()):
    y = f(*inputs)
    return y, *torch.autograd.grad(y.sin().sum(), [*(x for x in inputs if x.requires_grad), *parameters])
