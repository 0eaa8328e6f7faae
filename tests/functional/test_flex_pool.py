import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vicinal as vc
from tests.support.arrays import make_integers, make_normal
from tests.support.assertions import assert_close, assert_matches_reference
from tests.support.frameworks import Torch
from tests.support.strategies import channel_counts, data_formats, dtypes


@pytest.mark.parametrize("channels", [1, 3, 64, 100])
def test_matches_pytorch(channels, backend, framework):
    features = make_normal(900, channels)
    neighbors = np.random.default_rng(0).integers(0, 900, (700, 9))
    dy = make_normal(700, channels)
    y, (dx,) = framework.value_and_grads(lambda x: vc.flex_pool(x, neighbors), [features], dy)
    expected_y, (expected_dx,) = Torch.value_and_grads(
        lambda x: x[torch.tensor(neighbors)].max(1).values, [features], dy
    )
    np.testing.assert_array_equal(y, expected_y)
    assert_close(dx, expected_dx, 1e-6)
    _, argmax = vc.flex_pool(framework.array(features), neighbors, return_argmax=True)
    np.testing.assert_array_equal(vc.flex_pool_grad(dy, argmax, 900), dx)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 600), st.integers(1, 600), st.integers(0, 9)),
    channel_counts,
    data_formats,
    dtypes,
    st.sampled_from([np.int32, np.int64]),
    st.sampled_from([2, np.nan, np.inf, -np.inf]),
)
def test_cpu_matches_the_reference(sizes, channels, data_format, dtype, index_type, special_value):
    batch_size, point_count, row_count, slot_count = sizes
    features = make_integers(batch_size, point_count, channels, dtype=dtype)
    features[features == 0] = special_value
    neighbors = (
        np.random.default_rng(sizes)
        .integers(-point_count // 2, point_count, (batch_size, row_count, slot_count))
        .clip(-1)
        .astype(index_type)
    )
    if data_format == "channels_first":
        features, neighbors = (array.swapaxes(1, 2).copy() for array in (features, neighbors))
    assert_matches_reference(lambda x: vc.flex_pool(x, neighbors, data_format=data_format), [features])
    _, argmax = vc.flex_pool(features, neighbors, return_argmax=True, data_format=data_format)
    with vc.use_backend("reference"):
        np.testing.assert_array_equal(
            argmax, vc.flex_pool(features, neighbors, return_argmax=True, data_format=data_format)[1]
        )


@pytest.mark.parametrize(
    ("features", "neighbors_row", "value", "expected_argmax"),
    [
        ([5, -np.inf, -np.inf], [2, 1], -np.inf, 2),
        ([7, 7, 7], [-1, 1, 0, 2], 7, 1),
        ([9, np.nan, np.nan], [0, 2, 1], np.nan, 2),
        ([-1, -2, -3], [-1, -1], 0, -1),
    ],
)
def test_ties_extremes_and_empty_slots(features, neighbors_row, value, expected_argmax, backend):
    y, argmax = vc.flex_pool(np.array(features, float)[:, None], [neighbors_row], return_argmax=True)
    np.testing.assert_array_equal(y, [[value]])
    assert argmax.dtype == np.int32 and argmax.item() == expected_argmax
    assert vc.flex_pool_grad([[1.0]], argmax, 3).ravel().tolist() == [point == expected_argmax for point in range(3)]


@pytest.mark.parametrize("index", [4, -2, 2**32, -(2**63)])
def test_invalid_index_is_reported(index, backend, framework):
    indices = np.zeros((2, 4, 3), np.int64)
    indices[1, 2, 1] = index
    features, indices = framework.array(make_normal(2, 4, 3)), framework.array(indices)
    with pytest.raises(IndexError, match=f"flex_pool: neighbors holds {index} in row 2 of cloud 1.*from 0 to 3"):
        vc.flex_pool(features, indices)
    with pytest.raises(IndexError, match=f"flex_pool_grad: argmax holds {index}"):
        vc.flex_pool_grad(features, indices, 4)
