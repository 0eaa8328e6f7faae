"""Accelerated models on tensor subclasses."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.support.acceleration import assert_same_tensors, compute_gradients, make_input, make_model
from vicinal.nn import accelerate


def test_meta_tensor_keeps_its_metadata(kernel_calls):
    monai_data = pytest.importorskip("monai.data")
    images = [
        monai_data.MetaTensor(torch.randn(2, 6, 6, 6), affine=torch.eye(4) * index, meta={"subject": index})
        for index in (1, 2)
    ]
    x = monai_data.list_data_collate(images)
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.MaxPool3d(2), nn.ConvTranspose3d(4, 2, 2, 2))
    expected, *expected_gradients = compute_gradients(model, x)
    actual, *actual_gradients = compute_gradients(accelerate(model), x)
    assert type(actual) is monai_data.MetaTensor and actual.is_batch and actual.meta.keys() == expected.meta.keys()
    assert torch.equal(actual.affine, expected.affine) and actual.meta["subject"].tolist() == [1, 2]
    assert_same_tensors([actual.as_tensor(), *actual_gradients], [expected.as_tensor(), *expected_gradients])
    assert len(kernel_calls) == 8


@pytest.mark.parametrize("subclassed", ["input", "weight"])
def test_subclass_sees_the_same_calls(subclassed, kernel_calls):
    calls = []

    class LoggingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append((func, types, [type(value) for value in args], kwargs or {}))
            return super().__torch_function__(func, types, args, kwargs)

    model, x = make_model().extend([nn.MaxPool2d(2), nn.AvgPool2d(2)]), make_input()
    if subclassed == "input":
        x = x.as_subclass(LoggingTensor)
    else:
        model[0].weight = nn.Parameter(model[0].weight.detach().as_subclass(LoggingTensor))
    calls.clear()
    expected, expected_calls = model(x), calls.copy()
    calls.clear()
    actual = accelerate(model)(x)
    assert calls == expected_calls and type(actual) is LoggingTensor and len(kernel_calls) == 4
    assert_same_tensors(actual, expected)


def test_subclass_redefines_the_convolution(kernel_calls):
    class ShapeTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return args[1].shape if func is torch.conv2d else NotImplemented

    x = make_input().as_subclass(ShapeTensor)
    assert accelerate(nn.Conv2d(3, 4, 3))(x) == (4, 3, 3, 3) and not kernel_calls
    with pytest.raises(TypeError, match="__torch_function__"):
        accelerate(nn.ConvTranspose2d(3, 4, 3))(x)


def test_dispatch_subclass_runs_in_pytorch(kernel_calls):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)), make_input()
    actual = accelerate(copy.deepcopy(model))(TwoTensor(x, -x))
    assert torch.equal(actual.a, model(x)) and torch.equal(actual.b, model(-x)) and not kernel_calls
