"""Every algorithm of convolution and its gradients: forced, selected by default, and replayed."""

import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.replay import assert_same_bits, disable_prepared_calls, verify_replay
from vicinal.runtime import host

FORWARD, INPUT_GRADIENT, FILTER_GRADIENT = FAMILIES = (
    "convolution",
    "convolution_input_gradient",
    "convolution_filter_gradient",
)


class Case(NamedTuple):
    x_shape: tuple
    filter_shape: tuple
    strides: int = 1
    dilations: int = 1


DEPTHWISE = Case((2, 9, 11, 19), (3, 3, 1, 19))
SMALL_CASES = {
    "narrow_groups": Case((2, 9, 11, 6), (3, 3, 2, 9)),
    "depthwise_rows": DEPTHWISE,
    "winograd_3d": Case((2, 5, 6, 7, 16), (3, 3, 3, 16, 16)),
    "pixelwise": DEPTHWISE,
    "depthwise": DEPTHWISE,
    "dilated_lattices": Case((2, 9, 11, 16), (3, 3, 16, 16), dilations=2),
    "strided_phases": Case((2, 9, 11, 16), (3, 3, 16, 16), strides=2),
    "winograd": Case((2, 9, 11, 16), (3, 3, 16, 16)),
    "direct": Case((2, 9, 11, 16), (3, 3, 16, 16)),
    "merged_phases": Case((2, 9, 11, 3), (3, 3, 3, 16), strides=2),
    "phases": Case((2, 9, 11, 16), (3, 3, 16, 16), strides=2),
    "mirrored": Case((2, 9, 11, 16), (3, 3, 16, 3)),
}
TABLE_ENTRIES = [(family, name) for family in FAMILIES for name in vc.get_algorithms()[family]]


def to_planar(array):
    return np.moveaxis(np.moveaxis(array, -1, 1).copy(), 1, -1)


def to_torch_order(filter):
    return np.moveaxis(np.moveaxis(filter, (-1, -2), (0, 1)).copy(), (0, 1), (-1, -2))


def make_call(family, case, is_planar=False):
    """The family's public function, and its array arguments."""
    x_shape, filter_shape, strides, dilations = case
    options = {"strides": strides, "padding": "same", "dilations": dilations}
    x, filter = make_normal(*x_shape), make_normal(*filter_shape)
    dy = make_normal(x_shape[0], *(-(-size // strides) for size in x_shape[1:-1]), filter_shape[-1], seed=1)
    if is_planar:
        x, dy, filter = to_planar(x), to_planar(dy), to_torch_order(filter)

    def convolve(x, filter, bias):
        return getattr(vc, f"conv{x.ndim - 2}d")(x, filter, bias=bias, activation="leakyrelu", **options)

    def transpose(dy, filter, bias):
        return vc.conv2d_transpose(dy, filter, output_shape=x_shape, bias=bias, **options)

    return {
        FORWARD: (convolve, [x, filter, make_normal(filter_shape[-1])]),
        INPUT_GRADIENT: (transpose, [dy, filter, make_normal(x_shape[-1])]),
        FILTER_GRADIENT: (functools.partial(vc.conv2d_backprop_filter, filter_shape=filter_shape, **options), [x, dy]),
    }[family]


def compute_reference(function, arrays):
    with vc.use_backend("reference"):
        return function(*(array.astype(np.float64) for array in arrays))


def call_replayed(function, ordinary_arrays, arrays):
    """`function(*arrays)`, from a recording that has seen only `ordinary_arrays`."""
    for _ in range(3):
        function(*ordinary_arrays)
    with mock.patch.object(host, "run_unprepared", side_effect=AssertionError("the call was not replayed")):
        return function(*arrays)


@pytest.mark.parametrize("is_planar", [False, True], ids=["channels_last", "planar"])
@pytest.mark.parametrize(("family", "name"), TABLE_ENTRIES)
def test_forced_algorithm_matches_the_reference(family, name, is_planar):
    function, arrays = make_call(family, SMALL_CASES[name], is_planar)
    with vc.use_algorithm(family, name), vc.report_algorithms() as report:
        actual = function(*arrays)
    is_applicable = not (family == FORWARD and is_planar and name in ("strided_phases", "depthwise_rows"))
    assert (name in report[family]) == is_applicable
    assert_close(actual, compute_reference(function, arrays), 1e-5)


@pytest.mark.parametrize("is_planar", [False, True], ids=["channels_last", "planar"])
@pytest.mark.parametrize(("family", "name"), TABLE_ENTRIES)
def test_forced_algorithm_is_recordable(family, name, is_planar):
    function, arrays = make_call(family, SMALL_CASES[name], is_planar)
    _, new_arrays = make_call(family, SMALL_CASES[name], is_planar)
    for array in new_arrays:
        array *= -1.5
    with vc.use_algorithm(family, name):
        actual = call_replayed(function, arrays, new_arrays)
        with disable_prepared_calls():
            assert_same_bits(actual, function(*new_arrays))


@pytest.mark.parametrize(("family", "name"), TABLE_ENTRIES)
@pytest.mark.parametrize("case", sorted({case for case in SMALL_CASES.values() if len(case.x_shape) == 4}), ids=str)
def test_forcing_an_algorithm_is_correct_for_any_problem(case, family, name):
    function, arrays = make_call(family, case)
    with vc.use_algorithm(family, name), verify_replay() as failures:
        assert_close(function(*arrays), compute_reference(function, arrays), 1e-5)
    assert not failures


@pytest.mark.parametrize(
    ("family", "case", "expected"),
    [
        (FORWARD, Case((1, 24, 24, 64), (3, 3, 64, 64)), {"winograd"}),
        (FORWARD, Case((1, 24, 24, 64), (1, 1, 64, 64)), {"direct"}),
        (FORWARD, Case((1, 24, 24, 64), (3, 3, 1, 64), strides=2), {"depthwise_rows"}),
        (FORWARD, Case((1, 24, 24, 64), (4, 4, 1, 64), strides=2), {"pixelwise"}),
        (FORWARD, Case((1, 24, 24, 64), (9, 9, 1, 64)), {"depthwise"}),
        (FORWARD, Case((1, 16, 16, 16, 32), (3, 3, 3, 32, 32)), {"winograd_3d"}),
        (FORWARD, Case((1, 24, 24, 32), (3, 3, 1, 64)), {"narrow_groups", "depthwise"}),
        (INPUT_GRADIENT, Case((1, 24, 24, 2), (3, 3, 2, 64), strides=2), {"merged_phases"}),
        (INPUT_GRADIENT, Case((1, 24, 24, 64), (3, 3, 64, 64), strides=2), {"phases"}),
        (FILTER_GRADIENT, Case((1, 24, 24, 64), (3, 3, 64, 64)), {"winograd"}),
        (FILTER_GRADIENT, Case((1, 24, 24, 64), (1, 1, 64, 2)), {"mirrored", "direct"}),
    ],
)
def test_default_selection(family, case, expected):
    function, arrays = make_call(family, case)
    with vc.report_algorithms() as report:
        function(*arrays)
    assert report[family] == expected


@pytest.mark.parametrize(
    ("family", "name", "operand_index"),
    [
        (INPUT_GRADIENT, "merged_phases", 0),
        (FILTER_GRADIENT, "direct", 1),
        (FILTER_GRADIENT, "depthwise", 1),
        (FILTER_GRADIENT, "narrow_groups", 1),
        (FILTER_GRADIENT, "winograd", 1),
        (FORWARD, "winograd", 0),
        (FORWARD, "winograd_3d", 0),
        (FORWARD, "depthwise_rows", 0),
    ],
)
def test_replayed_call_confines_nan_to_its_windows(family, name, operand_index):
    function, arrays = make_call(family, SMALL_CASES[name])
    special_arrays = [array.copy() for array in arrays]
    special_arrays[operand_index][0, 0, 0] = np.nan
    with vc.use_algorithm(family, name):
        actual = call_replayed(function, arrays, special_arrays)
    assert np.isnan(actual).any() and not np.isnan(actual).all()
    assert_close(actual, compute_reference(function, special_arrays), 1e-5)


@pytest.mark.parametrize("channels", [slice(None), [5, 11]], ids=["all_channels", "two_channels"])
def test_replayed_winograd_filter_gradient_recomputes_inaccurate_inputs(channels):
    function, (x, dy) = make_call(FILTER_GRADIENT, SMALL_CASES["winograd"])
    special_x, masked_dy = x.copy(), dy.copy()
    special_x[0, 4, 5, channels], masked_dy[0, 3:6, 4:7] = -1e9, 0
    with vc.use_algorithm(FILTER_GRADIENT, "winograd"):
        actual = call_replayed(function, [x, dy], [special_x, masked_dy])
    assert_close(actual, compute_reference(function, [special_x, masked_dy]), 1e-5)


def test_replay_transforms_a_modified_winograd_filter_again():
    function, arrays = make_call(FORWARD, Case((2, 64, 64, 16), (3, 3, 16, 16)))  # enough tiles to share the transform
    with vc.use_algorithm(FORWARD, "winograd"):
        call_replayed(function, arrays, arrays)
        arrays[1][1, 1] += 1
        assert_close(function(*arrays), compute_reference(function, arrays), 1e-5)


@pytest.mark.parametrize("family", [FORWARD, INPUT_GRADIENT])
def test_repeated_call_with_float64_accumulation(family):
    function, arrays = make_call(family, Case((1, 34, 34, 1), (33, 33, 1, 1)))
    expected = compute_reference(function, arrays)
    for _ in range(4):
        assert_close(function(*arrays), expected, 1e-6)
