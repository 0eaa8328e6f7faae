import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import vicinal as vc
from tests.support.arrays import get_image_shape, make_integers, make_normal
from tests.support.assertions import assert_close, assert_matches_reference
from tests.support.frameworks import NumPy, Torch
from tests.support.strategies import channel_counts, data_formats, dtypes, geometries


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("kind", ["max", "avg"])
@given(data=st.data(), channels=channel_counts, is_interleaved=st.booleans())
def test_value_and_gradient_match_pytorch_in_float64(kind, dims, data, channels, is_interleaved):
    sizes, taps, options = data.draw(geometries(dims))
    sizes, pads = np.maximum(sizes, taps), [count // 2 for count in taps]
    x, name = make_integers(2, channels, *sizes, dtype=np.float64), f"{kind}_pool{dims}d"
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_interleaved else x

    def pool_with_vicinal(x):
        return getattr(vc, name)(x, taps, options["strides"], pads, data_format="channels_first")

    def pool_with_torch(x):
        return getattr(F, name)(
            x, taps, options["strides"], pads, **({"count_include_pad": False} if kind == "avg" else {})
        )

    dy = make_normal(*pool_with_vicinal(x).shape, dtype=np.float64)
    (y, (dx,)) = NumPy.value_and_grads(pool_with_vicinal, [x], dy)
    (expected_y, (expected_dx,)) = Torch.value_and_grads(pool_with_torch, [x], dy)
    assert_close(y + 9, expected_y + 9, 1e-12)
    assert_close(dx, expected_dx, 1e-12)


@pytest.mark.parametrize("dims", [1, 2, 3])
@given(
    data=st.data(),
    channels=channel_counts,
    data_format=data_formats,
    dtype=dtypes,
    special_value=st.sampled_from([2, np.nan, -np.inf]),
)
def test_cpu_matches_the_reference(dims, data, channels, data_format, dtype, special_value):
    sizes, taps, options = data.draw(geometries(dims))
    options |= {"data_format": data_format, "rounding": data.draw(st.sampled_from(["floor", "round", "ceil"]))}
    x = make_integers(*get_image_shape(2, sizes, channels, data_format), dtype=dtype)
    x[x < -1] = special_value
    max_pool, avg_pool = (getattr(vc, f"{kind}_pool{dims}d") for kind in ("max", "avg"))
    assert_matches_reference(lambda x: max_pool(x, taps, **options), [x])
    assert_matches_reference(lambda x: avg_pool(x, taps, **options), [x + 9], 1e-5)

    y, argmax = max_pool(x, taps, return_argmax=True, include_batch_in_index=True, **options)
    with vc.use_backend("reference"):
        _, expected = max_pool(x, taps, return_argmax=True, include_batch_in_index=True, **options)
    np.testing.assert_array_equal(argmax, expected)
    np.testing.assert_array_equal(np.append(x, -np.inf)[argmax], y)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_argmax_is_a_per_sample_index_in_the_call_layout(memory_format, backend):
    x = torch.tensor(make_integers(2, 20, 9, 8)).contiguous(memory_format=memory_format)
    _, argmax = vc.max_pool2d(x, 3, 2, 1, data_format="NCHW", return_argmax=True)
    _, within_plane = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    assert torch.equal(argmax, within_plane + 72 * torch.arange(20)[:, None, None])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("pool", [vc.max_pool2d, vc.avg_pool2d])
def test_global_pooling(pool, data_format):
    x = make_integers(*get_image_shape(3, (17, 19), 70, data_format))
    assert_matches_reference(lambda x: pool(x + 9, (17, 19), data_format=data_format), [x], 1e-5)


@pytest.mark.parametrize("pool", [vc.max_pool2d, vc.avg_pool2d])
def test_nan_propagates_by_one_window(pool, backend):
    assert np.isnan(pool([[1, 2, np.nan, 4, 5]], (1, 3), 1, "same")).tolist() == [[False, True, True, True, False]]


def test_padding_is_excluded_from_max_and_average(backend):
    assert vc.max_pool1d([-1.0, -2, -3], 2, 1, "same", dilations=2).tolist() == [-2, -1, -2]
    assert vc.grad(lambda x: vc.avg_pool1d(x, 2, 1, "same"))(np.array([1.0, 2, 3])).tolist() == [0.5, 1, 1.5]


def test_empty_windows(backend):
    x = np.arange(9.0).reshape(3, 3)
    y, argmax = vc.max_pool2d(x, 2, 2, 1, rounding="ceil", return_argmax=True)
    assert y[2].tolist() == [-np.inf] * 3 and argmax.tolist() == [[0, 2, -1], [6, 8, -1], [-1, -1, -1]]
    assert vc.avg_pool2d(x, 2, 2, 1, rounding="ceil").tolist() == [[0, 1.5, 0], [4.5, 6, 0], [0, 0, 0]]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64, np.float16])
def test_max_pooling_keeps_any_dtype(dtype, framework):
    x = (make_integers(6, 8) > 1).astype(dtype)
    y = np.asarray(vc.max_pool2d(framework.array(x), 2))
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, x.reshape(3, 2, 4, 2).max((1, 3)))


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("sizes", "channels", "window", "strides"),
    [
        ((131, 90), 21, 3, 2),  # several bands, and a last group of few planes
        ((40, 700), 17, (2, 5), (7, 3)),  # bands with rows that no window reads
        ((9001,), 13, 4, 4),
        ((21, 30, 33), 9, 3, 2),
        ((150, 170), 3, 4, 4),  # separable: one pass per axis
        ((15, 40, 37), 1, 5, 1),
        ((60, 70), 40, 9, 1),
    ],
)
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_large_images(kind, sizes, channels, window, strides, data_format):
    pool, x = getattr(vc, f"{kind}_pool{len(sizes)}d"), make_integers(*get_image_shape(2, sizes, channels, data_format))
    assert_matches_reference(lambda x: pool(x, window, strides, "same", data_format=data_format), [x], 1e-5)
