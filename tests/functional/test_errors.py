"""An error message names the operator, the argument, its value and the accepted values."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import vicinal as vc
from tests.support.arrays import make_normal

X, FILTER, HEIGHTS = make_normal(1, 4, 4, 2), make_normal(3, 3, 2, 5), make_normal(3, 3, 2)
POINTS, NEIGHBORS = make_normal(4, 3), np.zeros((4, 2), np.int64)
LAST = {"data_format": "NHWC"}


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("conv2d", (X[0, 0], FILTER), {}, ValueError, r"x has shape \(4, 2\)"),
        ("conv2d", (X, HEIGHTS), {}, ValueError, r"filter has shape \(3, 3, 2\)"),
        ("conv2d", (X, make_normal(3, 3, 3, 5)), {}, ValueError, "x has 2 channels"),
        ("conv2d", (X, make_normal(3, 3, 1, 5)), {}, ValueError, "divides 5"),
        ("conv2d", (X, make_normal(5, 5, 2, 5)), {}, ValueError, "window spans 5 pixels"),
        ("conv2d", (X, make_normal(0, 3, 2, 5)), {}, ValueError, "window has shape"),
        ("conv2d", (X[:, :0], FILTER, 1, 2), {}, ValueError, "at least 1 pixel"),
        ("conv2d", (X.astype(int), FILTER), {}, TypeError, "x has dtype int64"),
        ("conv2d", (X.astype(np.complex64), FILTER), {}, TypeError, "x has dtype complex64"),
        ("conv2d", (X, FILTER.astype(np.complex64)), {}, TypeError, "filter has dtype complex64"),
        ("conv2d", (X, FILTER, 0), {}, ValueError, "strides holds 0"),
        ("conv2d", (X, FILTER, 1.5), {}, ValueError, "strides holds 1.5"),
        ("conv2d", (X, FILTER, "same"), {}, TypeError, "strides holds 'same'"),
        ("conv2d", (X, FILTER, (1, 1, 1)), {}, ValueError, "one per spatial axis"),
        ("conv2d", (X, FILTER, (2, 1, 1, 1)), {}, ValueError, "batch and channel"),
        ("conv2d", (X, FILTER, 1, -1), {}, ValueError, "padding holds -1"),
        ("conv2d", (X, FILTER, 1, 10**400), {}, ValueError, "padding holds 1000"),
        ("conv2d", (X, FILTER, 1, "full"), {}, ValueError, "padding is 'full'"),
        ("conv2d", (X, FILTER, 1, [[0, 0], [1, 1], [1, 1], [0, 1]]), {}, ValueError, "batch and channel"),
        ("conv2d", (X, FILTER, 1, [[1, 1, 1], [1, 1]]), {}, ValueError, "pair"),
        ("conv2d", (X, FILTER), {"dilations": 0}, ValueError, "dilations holds 0"),
        ("conv2d", (X, FILTER), {"rounding": "floor"}, ValueError, "numeric padding"),
        ("conv2d", (X, FILTER, 1, 0), {"rounding": "up"}, ValueError, "rounding is 'up'"),
        ("conv2d", (X, FILTER), {"data_format": "NCW"}, ValueError, "data_format is 'NCW'"),
        ("conv2d", (X, FILTER), {"bias": make_normal(4)}, ValueError, r"bias has shape \(4,\); expected shape \(5,\)"),
        ("conv2d", (X, FILTER), {"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ("conv2d", (X, FILTER), {"activation": "prelu"}, ValueError, "needs its slopes"),
        ("conv2d", (X, FILTER), {"activation": "prelu", "alpha": make_normal(4)}, ValueError, "alpha has shape"),
        ("conv2d", (X, FILTER), {"alpha": 0.1}, ValueError, "alpha is only for"),
        ("conv2d_backprop_input", (X, FILTER, X.shape), {}, ValueError, r"expected shape \(1, 2, 2, 5\)"),
        ("conv2d_backprop_input", (X, FILTER, (1, -4, 4, 2)), {}, ValueError, "input_shape holds -4"),
        ("conv2d_backprop_filter", (X, X, FILTER.shape), {}, ValueError, r"expected shape \(1, 2, 2, 5\)"),
        ("conv2d_transpose", (X, make_normal(2, 2, 3, 2), (1, 9, 9, 3)), {}, ValueError, "output_shape is"),
        ("conv2d_transpose", (X, FILTER), {}, ValueError, "x has 2 channels"),
        ("conv2d_transpose", (X, make_normal(2, 2, 3, 2), None, 1, 3), {}, ValueError, "at least 1 pixel"),
        ("depthwise_conv2d", (X, make_normal(3, 3, 1, 2)), {}, ValueError, r"must be \(kh, kw, 2, M\)"),
        ("separable_conv2d", (X, FILTER, make_normal(3, 3, 10, 1)), {}, ValueError, "pointwise_filter has shape"),
        ("dilation2d", (X,), {}, ValueError, "a footprint, or both"),
        ("dilation2d", (X, np.ones((3, 3))), {}, ValueError, "footprint="),
        ("dilation2d", (X, make_normal(3, 3, 3)), {}, ValueError, "x has 2 channels"),
        ("dilation2d", (X, HEIGHTS), {"footprint": np.ones((2, 2))}, ValueError, r"footprint has shape \(2, 2\)"),
        ("dilation2d", (X.astype(np.uint8), HEIGHTS), {}, ValueError, "integers"),
        ("dilation2d", (np.ones((2, 2), int), np.full((1, 1, 1), 2**52 + 1)), {}, ValueError, r"2\*\*52"),
        ("erosion2d", (X.astype(np.complex64), HEIGHTS), {}, TypeError, "x has dtype complex64"),
        ("dilation2d_backprop_input", (X, HEIGHTS, make_normal(16)), {}, ValueError, r"expected shape \(1, 4, 4, 2\)"),
        ("dilation2d_backprop_filter", (X, HEIGHTS, make_normal(16)), {}, ValueError, r"expected shape \(1, 4, 4, 2\)"),
        ("max_pool2d", (X, 0), LAST, ValueError, "window holds 0"),
        ("max_pool2d", (X, 10**6, 1, "same"), LAST, ValueError, "window has shape"),
        ("avg_pool2d", (X.astype(int), 2), LAST, TypeError, "x has dtype int64"),
        ("flex_pool", (POINTS, NEIGHBORS.astype(float)), {}, TypeError, "neighbors has dtype float64"),
        ("flex_pool", (POINTS, NEIGHBORS[None]), {}, ValueError, "same batch axis"),
        ("flex_pool", (POINTS[0], NEIGHBORS), {}, ValueError, r"features has shape \(3,\)"),
        ("flex_pool_grad", (POINTS, NEIGHBORS, 4), {}, ValueError, r"expected shape \(4, 2\)"),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray, tf.constant])
def test_invalid_call(name, arguments, options, error, message, convert):
    with jax.enable_x64(True), pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(vc, name)(
            *(convert(value) if isinstance(value, np.ndarray) else value for value in arguments), **options
        )


def test_unsupported_arrays_are_rejected():
    with pytest.raises(ValueError, match=r"^conv2d: the tensors are on cpu and meta"):
        vc.conv2d(torch.ones(4, 4, 2, device="meta"), torch.tensor(FILTER))
    with pytest.raises(TypeError, match="only dense"):
        vc.conv2d(torch.tensor(X).to_sparse(), FILTER)
    with pytest.raises(TypeError, match="masked entries"):
        vc.conv2d(np.ma.masked_less(X, 0), FILTER)
    with pytest.raises(TypeError, match="CuPy arrays"):
        vc.conv2d(type("Array", (), {"__module__": "cupy"})(), FILTER)
    with pytest.raises(TypeError, match=r"^dilation2d: a Keras Variable .*convert_to_tensor"):
        vc.dilation2d(torch.tensor(X), type("Variable", (), {"__module__": "keras.src.backend.torch.core"})())
