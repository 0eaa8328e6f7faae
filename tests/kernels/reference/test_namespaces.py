"""The "torch", "tensorflow" and "reference" back ends, in random and extreme geometries."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vicinal as vc
from tests.support.arrays import get_image_shape, make_integers, make_normal
from tests.support.assertions import assert_close
from tests.support.strategies import data_formats, dtypes, geometries

BACKENDS = ["torch", "tensorflow"]


def assert_matches_cpu(backend, f, arrays):
    dy = make_integers(*f(*arrays).shape, dtype=arrays[0].dtype)
    y, gradients = vc.value_and_grads(f)(arrays, dy)
    with vc.use_backend(backend):
        value, backend_gradients = vc.value_and_grads(f)(arrays, dy)
    for actual, expected in zip((value, *backend_gradients), (y, *gradients), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.integers(1, 3), dtypes, data_formats, st.sampled_from(["floor", "round", "ceil"]))
def test_convolution_and_average_pooling_in_any_geometry(backend, data, dims, dtype, data_format, rounding):
    sizes, taps, options = data.draw(geometries(dims, max_taps=3))
    groups, group_in, group_out = data.draw(st.tuples(*[st.integers(1, 2)] * 3))
    x = make_normal(*get_image_shape(2, sizes, groups * group_in, data_format), dtype=dtype)
    options |= {"data_format": data_format, "rounding": rounding}
    convolve = functools.partial(getattr(vc, f"conv{dims}d"), **options)
    assert_matches_cpu(backend, convolve, [x, make_normal(*taps, group_in, groups * group_out, dtype=dtype)])
    assert_matches_cpu(backend, functools.partial(getattr(vc, f"avg_pool{dims}d"), window=taps, **options), [x])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("batch", "channels", "filters"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_operands(backend, batch, channels, filters):
    assert_matches_cpu(backend, vc.conv2d, [make_normal(batch, 4, 4, channels), make_normal(2, 2, channels, filters)])


def test_convolution_calls_the_native_kernel():
    x, filter = make_normal(1, 6, 6, 2), make_normal(3, 3, 2, 2)
    compute_gradients = vc.grads(functools.partial(vc.conv2d, padding="same", dilations=2))
    with vc.use_backend("torch"), torch.profiler.profile(acc_events=True) as profile:
        compute_gradients([x, filter])
    assert {"aten::convolution", "aten::convolution_backward"} <= {event.name for event in profile.events()}
    with vc.use_backend("tensorflow"):
        traced = tf.function(lambda x: vc.conv2d(x, filter, dilations=2)).get_concrete_function(x)
    assert "Conv2D" in {operation.type for operation in traced.graph.get_operations()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_torch_backend_accepts_half_floats(dtype):
    x, filter = torch.tensor(make_integers(2, 5, 5, 3)).to(dtype), make_integers(2, 2, 3, 1)
    for f in (
        lambda: vc.conv2d(x, filter, activation="relu"),
        lambda: vc.dilation2d(x, filter[..., 0]),
        lambda: vc.avg_pool2d(x * 2**14, 4, data_format="channels_last"),
    ):
        with vc.use_backend("torch"):
            y = f()
        assert y.dtype == dtype and torch.equal(y, f())


def test_host_arrays_are_computed_eagerly_during_a_trace():
    @tf.function
    def f():
        with vc.use_backend("tensorflow"):
            y = vc.max_pool1d(np.float32([1, 3, 2, 0]), 2)
        assert isinstance(y, np.ndarray)
        return y

    assert f().numpy().tolist() == [3, 2]


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize(
    "options",
    [{"dilations": 2**31 - 1, "padding": "same"}, {"strides": 2**31 - 1}, {"strides": 10**9, "padding": 10**9}],
)
def test_largest_geometries_need_no_memory(backend, options):
    for f, filter in ((vc.conv2d, make_integers(3, 3, 2, 2)), (vc.dilation2d, make_integers(3, 3, 2))):
        assert_matches_cpu(backend, functools.partial(f, **options), [make_integers(1, 4, 5, 2), filter])
