"""Accelerated pooling layers against unaccelerated ones."""

import copy
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.acceleration import CHANNELS_LAST_FORMATS, assert_same_tensors, compute_gradients, draw_tensor
from vicinal.nn import accelerate


@st.composite
def draw_layer(draw, dims):
    def draw_sizes(*values):
        return draw(st.sampled_from(values) | st.tuples(*[st.sampled_from(values)] * dims))

    options = {"kernel_size": draw_sizes(3, 2, 3, 2, 1), "stride": draw(st.none() | st.just(draw_sizes(1, 2, 3)))}
    options |= {"padding": draw_sizes(0, 1), "ceil_mode": draw(st.booleans())}
    if draw(st.booleans()):
        return getattr(nn, f"MaxPool{dims}d")(dilation=draw_sizes(1, 1, 2), **options)
    return getattr(nn, f"AvgPool{dims}d")(count_include_pad=draw(st.booleans()), **options)


@pytest.mark.parametrize("dims", [1, 2, 3])
@settings(max_examples=max(250, settings.default.max_examples))
@given(st.data())
def test_random_layers_match_in_values_strides_ties_and_errors(dims, data):
    layer, batch = data.draw(draw_layer(dims)), data.draw(st.sampled_from([(2,), (1,), ()]))
    shape = *batch, data.draw(st.sampled_from([5, 1])), *data.draw(st.tuples(*[st.sampled_from([8, 7, 3, 1])] * dims))
    x = torch.randint(-2, 2, shape).float()
    x[x == -2] = data.draw(st.sampled_from([-2, -2, math.nan, math.inf, -math.inf]))
    if data.draw(st.integers(0, 3)) == 3:
        x = torch.empty_like(draw_tensor(data.draw, shape, x.dtype)).copy_(x)
    elif x.ndim in CHANNELS_LAST_FORMATS and data.draw(st.booleans()):
        x = x.to(memory_format=CHANNELS_LAST_FORMATS[x.ndim])
    accelerated = accelerate(copy.copy(layer))
    try:
        expected = layer(x.requires_grad_())
    except RuntimeError:
        with pytest.raises(RuntimeError):
            accelerated(x)
        return
    if hasattr(layer, "dilation"):
        # A dilated window may cover only padding. PyTorch's backward pass then writes out of bounds.
        assume(layer(torch.zeros(shape)).isfinite().all())
    grad_output = draw_tensor(data.draw, expected.shape, expected.dtype)

    def compute_results(layer):
        output = layer(x)
        return output, layer(x.detach()), *torch.autograd.grad(output, x, grad_output)

    try:
        expected = compute_results(layer)
    except RuntimeError:  # PyTorch's backward pass rejects some strides of an unbatched 3-D gradient
        assume(False)
    torch.testing.assert_close(compute_results(accelerated), expected, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("layer", "expected_calls"),
    [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), ["dilation_with_winners", "dilation_scatter"]),
        (nn.AvgPool2d(2, ceil_mode=True), ["avg_pool", "avg_pool_grad"]),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), ["avg_pool", "avg_pool_grad"]),
        (nn.AvgPool2d(3, 1, 1), []),
        (nn.AvgPool2d(2, divisor_override=3), []),
    ],
)
def test_supported_options_run_on_the_kernels(layer, expected_calls, memory_format, kernel_calls):
    x = torch.randn(2, 20, 15, 16).to(memory_format=memory_format)
    assert_same_tensors(compute_gradients(accelerate(copy.copy(layer)), x), compute_gradients(layer, x))
    assert kernel_calls == expected_calls


def test_return_indices_runs_in_pytorch():
    layer, x = nn.MaxPool2d(2, return_indices=True), torch.randn(2, 3, 6, 6)
    assert_same_tensors(accelerate(copy.copy(layer))(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [nn.MaxPool2d(2), nn.AvgPool2d(2), nn.MaxPool3d(2), nn.AvgPool3d(2)])
def test_autocast_matches_pytorch(layer, dtype):
    x = torch.randint(8, (2, 4, 6, 6)).to(dtype)
    with torch.autocast("cpu"):
        assert_same_tensors(accelerate(copy.copy(layer))(x), layer(x))


@pytest.mark.parametrize(
    "attributes", [{"kernel_size": 2.0}, {"stride": 0}, {"padding": 2}, {"kernel_size": (2, 2, 2)}, {"ceil_mode": 0}]
)
@pytest.mark.parametrize("layer_class", [nn.MaxPool2d, nn.AvgPool2d])
def test_invalid_argument_raises_the_pytorch_error(layer_class, attributes):
    layer, x = layer_class(2), torch.ones(1, 2, 6, 6)
    accelerate(copy.copy(layer))(x)
    vars(layer).update(attributes)
    with pytest.raises((RuntimeError, TypeError)) as expected:
        layer(x)
    with pytest.raises(expected.type) as actual:
        accelerate(layer)(x)
    assert str(actual.value) == str(expected.value)
