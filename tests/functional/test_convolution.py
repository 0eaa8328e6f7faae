import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import vicinal as vc
from tests.support.arrays import get_image_shape, make_integers, make_normal, make_row
from tests.support.assertions import assert_close, assert_matches_reference
from tests.support.frameworks import NumPy, Torch
from tests.support.strategies import channel_counts, data_formats, dtypes, geometries


def convolve_with_torch(x, filter, bias, strides, dilations, padding, data_format):
    dims, is_channels_last = x.ndim - 2, data_format == "channels_last"
    x = (x.movedim(-1, 1) if is_channels_last else x).clone(memory_format=torch.contiguous_format)
    x = F.pad(x, [pad for pair in padding[::-1] for pad in pair])
    weight = filter.permute(-1, -2, *range(dims)).clone(memory_format=torch.contiguous_format)
    y = getattr(F, f"conv{dims}d")(x, weight, bias, strides, 0, dilations, x.shape[1] // weight.shape[1])
    return y.movedim(1, -1) if is_channels_last else y


@st.composite
def convolutions(draw, dims):
    sizes, taps, options = draw(geometries(dims))
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 20, 37]))
    counts = channel_counts if groups < 4 else st.sampled_from([1, 1, 1, 2])
    in_channels, out_channels, data_format = draw(counts), draw(counts), draw(data_formats)
    x = make_normal(
        *get_image_shape(draw(st.integers(1, 2)), sizes, groups * in_channels, data_format), dtype=np.float64
    )
    weights = (
        make_normal(*taps, in_channels, groups * out_channels, dtype=np.float64),
        make_normal(groups * out_channels, dtype=np.float64),
    )
    return [x, *weights], options | {"data_format": data_format}


@pytest.mark.parametrize("dims", [1, 2, 3])
@given(data=st.data(), dtype=dtypes)
def test_value_and_gradients_match_pytorch_in_float64(dims, data, dtype):
    arrays, options = data.draw(convolutions(dims))
    convolve = getattr(vc, f"conv{dims}d")
    dy = make_normal(*convolve(*arrays[:2], **options).shape, dtype=np.float64)
    y, gradients = Torch.value_and_grads(lambda *tensors: convolve_with_torch(*tensors, **options), arrays, dy)
    cast_arrays = [array.astype(dtype) for array in arrays]
    results = NumPy.value_and_grads(lambda x, w, bias: convolve(x, w, bias=bias, **options), cast_arrays, dy)
    for actual, expected in zip([results[0], *results[1]], [y, *gradients]):
        assert actual.dtype == dtype
        assert_close(actual, expected, 3e-5 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("dims", [1, 2, 3])
@given(data=st.data())
def test_transpose_matches_the_pytorch_input_gradient(dims, data):
    (x, filter, _), options = data.draw(convolutions(dims))
    dy = make_normal(*getattr(vc, f"conv{dims}d")(x, filter, **options).shape, dtype=np.float64)
    _, (dx, _) = Torch.value_and_grads(lambda x, w: convolve_with_torch(x, w, None, **options), [x, filter], dy)
    assert_close(getattr(vc, f"conv{dims}d_transpose")(dy, filter, x.shape, **options), dx, 1e-12)


@given(data=st.data(), activation=st.sampled_from([None, "relu", "relu6", "leakyrelu"]))
def test_cpu_matches_the_reference(data, activation):
    arrays, options = data.draw(convolutions(2))
    assert_matches_reference(
        lambda x, w, bias: vc.conv2d(x, w, bias=bias, activation=activation, **options), arrays, 1e-12
    )


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("sizes", "filter_shape", "channels", "strides"),
    [
        ((60, 70), (3, 3, 300, 65), 300, 1),  # several chunks, a shared transformed filter, uneven panels
        ((9, 10), (3, 3, 150, 200), 150, 1),  # few tiles
        ((30, 33), (3, 3, 700, 20), 700, 2),
        ((75, 81), (5, 4, 40, 70), 40, 2),  # Winograd on each phase of the stride
        ((50, 61), (7, 7, 3, 40), 3, 2),  # too few channels for a vector
        ((32, 32), (8, 8, 3, 48), 3, 8),
        ((40, 37), (15, 13, 1, 70), 70, 1),  # tall depthwise windows
        ((130, 300), (3, 3, 1, 40), 40, 1),
        ((90, 100), (3, 3, 33, 2), 33, 1),
    ],
)
def test_shapes_that_span_several_blocks(sizes, filter_shape, channels, strides, data_format):
    arrays = [make_normal(*get_image_shape(2, sizes, channels, data_format)), make_normal(*filter_shape)]
    assert_matches_reference(lambda x, w: vc.conv2d(x, w, strides, "same", data_format=data_format), arrays, 1e-5)


@pytest.mark.parametrize("order", [(3, 2, 0, 1), (3, 0, 1, 2), (1, 0, 3, 2)])
@pytest.mark.parametrize("strides", [1, 2])
def test_filters_in_any_memory_order(order, strides):
    filter = make_normal(3, 3, 70, 90).transpose(order).copy().transpose(np.argsort(order))
    assert_matches_reference(lambda x, w: vc.conv2d(x, w, strides, 1), [make_normal(2, 13, 14, 70), filter], 1e-5)


@pytest.mark.parametrize(
    ("name", "alpha", "function"),
    [
        ("linear", None, lambda z: z),
        ("relu", None, F.relu),
        ("relu6", None, F.relu6),
        ("leakyrelu", None, lambda z: F.leaky_relu(z, 0.2)),
        ("leakyrelu", -0.5, lambda z: F.leaky_relu(z, -0.5)),
        ("prelu", np.arange(5.0), lambda z: F.prelu(z, torch.arange(5.0).double())),
        ("elu", None, F.elu),
        ("sigmoid", None, torch.sigmoid),
    ],
)
def test_activations(name, alpha, function, backend, framework):
    arrays = [make_normal(*shape, dtype=np.float64) for shape in [(2, 4, 6, 7), (3, 3, 4, 5), (5,)]]

    def convolve_fused(x, w, bias):
        return vc.conv2d(x, w, data_format="NCHW", bias=bias, activation=name, alpha=alpha)

    y, gradients = Torch.value_and_grads(lambda x, w, bias: function(F.conv2d(x, w.permute(3, 2, 0, 1), bias)), arrays)
    assert_close(convolve_fused(*map(framework.array, arrays)), y, 1e-12)
    for actual, expected in zip(framework.value_and_grads(convolve_fused, arrays)[1], gradients):
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize(
    ("name", "slopes"), [("relu", [0, 0, 1, 1]), ("relu6", [0, 0, 1, 0]), ("leakyrelu", [0.2, 0.2, 1, 1])]
)
def test_activation_derivatives_at_breakpoints(name, slopes, backend):
    dx = vc.grad(lambda x: vc.conv2d(x, np.ones((1, 1, 1, 1)), activation=name))(make_row([-1, 0, 6, 7]))
    assert_close(dx, make_row(slopes), 1e-7)


def test_activations_propagate_nan_and_have_finite_gradients(backend):
    x, one = make_row([np.nan, -np.inf, -200, 200]), np.ones((1, 1, 1, 1))
    np.testing.assert_array_equal(vc.conv2d(x, one, activation="relu"), make_row([np.nan, 0, 0, 200]))
    for name, expected in (("elu", [0, 1]), ("sigmoid", [0, 0])):
        dx = vc.grad(lambda x, name=name: vc.conv2d(x, one, activation=name))(x[:, 2:])
        np.testing.assert_allclose(dx, make_row(expected), atol=1e-6)


def test_prelu_slopes_get_gradients(framework):
    x = make_row([-2, 3, -4])
    _, (dalpha,) = framework.value_and_grads(
        lambda alpha: vc.conv2d(x, np.ones((1, 1, 1, 1)), activation="prelu", alpha=alpha), [np.ones(1, np.float32)]
    )
    assert dalpha == [-6]


def test_separable_is_depthwise_then_pointwise(backend):
    x = make_normal(2, 9, 8, 3)
    depthwise = make_normal(3, 2, 3, 2)
    pointwise = make_normal(1, 1, 6, 4)
    bias = make_normal(4)
    intermediate = F.conv2d(
        torch.tensor(x).movedim(-1, 1),
        torch.tensor(depthwise).reshape(3, 2, 6, 1).permute(2, 3, 0, 1),
        stride=2,
        groups=3,
    )
    expected = intermediate.movedim(1, -1).numpy() @ pointwise[0, 0] + bias
    assert_close(vc.separable_conv2d(x, depthwise, pointwise, 2, bias=bias), expected, 1e-5)


@pytest.mark.parametrize(
    ("padding", "taps", "size"), [("same", 2, 12), ("valid", 2, 12), ("valid", 5, 14), (0, 2, 11), ((1, 2), 5, 11)]
)
def test_default_size_of_a_transpose(padding, taps, size):
    assert vc.conv1d_transpose(make_normal(4, 2), make_normal(taps, 5, 2), strides=3, padding=padding).shape == (
        size,
        5,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_accumulate_in_float32(dtype):
    x = torch.ones(1, 3, 3, 1024, dtype=dtype, requires_grad=True)
    filter = torch.ones(3, 3, 1024, 2, requires_grad=True)
    y = vc.conv2d(x, filter)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == dtype and filter.grad.dtype == torch.float32
    assert y.flatten().tolist() == [9216, 9216]
    assert vc.conv2d(np.ones((3, 3, 1024), np.float16), np.ones((3, 3, 1024, 1))).item() == 9216


def test_strided_same(backend):
    np.testing.assert_array_equal(vc.conv2d(make_row([1, 2, 3, 4]), np.ones((1, 3, 1, 1)), 2, "same"), make_row([6, 7]))


def test_dilated_gradients(backend, framework):
    arrays = [make_row([1, 2, 3, 4, 5]), make_row([10, 1])[..., None]]
    y, (dx, dfilter) = framework.value_and_grads(lambda x, w: vc.conv2d(x, w, dilations=2), arrays)
    assert [array.ravel().tolist() for array in (y, dx, dfilter)] == [[13, 24, 35], [10, 10, 11, 1, 1], [6, 12]]


@pytest.mark.parametrize(("rounding", "size"), [("floor", 2), ("round", 3), ("ceil", 3)])
def test_round_mode_rounds_half_up(rounding, size, backend):
    assert vc.conv1d(np.ones((5, 1)), np.ones((2, 1, 1)), 2, 0, rounding=rounding).ravel().tolist() == [2, 2, 1][:size]


def test_equivalent_geometry_arguments():
    x, filter = make_integers(2, 3, 9, 8), make_integers(3, 2, 3, 4)
    expected = vc.conv2d(x, filter, (2, 1), ((1, 1), (2, 2)), data_format="channels_first")
    for strides, padding in [([1, 1, 2, 1], [[0, 0], [0, 0], [1, 1], [2, 2]]), (np.array([2, 1]), (1, 2))]:
        np.testing.assert_array_equal(vc.conv2d(x, filter, strides, padding, data_format="NCHW"), expected)
    np.testing.assert_array_equal(
        vc.conv2d(x[0], filter, 2, "SAME", data_format="NCHW"), vc.conv2d(x, filter, 2, "same", data_format="NCHW")[0]
    )


@pytest.mark.parametrize("filter_shape", [(3, 3, 40, 40), (3, 3, 40, 2), (3, 3, 1, 40), (3, 3, 4, 30)])
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("nan_operand", [0, 1], ids=["x", "dy"])
def test_corner_nan_affects_only_overlapping_filter_taps(nan_operand, padding, filter_shape):
    size = 20 if padding == "same" else 18
    arrays = [make_normal(1, 20, 20, 40), make_normal(1, size, size, filter_shape[-1])]
    arrays[nan_operand][0, 0, 0, 1] = np.nan
    with vc.use_backend("reference"):
        expected = vc.conv2d_backprop_filter(*arrays, filter_shape, 1, padding)
    assert_close(vc.conv2d_backprop_filter(*arrays, filter_shape, 1, padding), expected, 1e-5)


@pytest.mark.parametrize("shape", [(1, 901, 700, 3), (5, 301, 300, 3)])
def test_few_channel_input_gradient_in_several_slabs(shape):
    filter = make_normal(5, 4, 3, 8)
    dy = make_normal(*vc.conv2d(np.zeros(shape, np.float32), filter, (2, 3), 1).shape)
    with vc.use_backend("reference"):
        expected = vc.conv2d_backprop_input(dy, filter, shape, (2, 3), 1)
    assert_close(vc.conv2d_backprop_input(dy, filter, shape, (2, 3), 1), expected, 1e-5)


@pytest.mark.parametrize(("strides", "padding"), [(1, "same"), (2, "same"), ((3, 1), [(9, 0), (1, 4)])])
@pytest.mark.parametrize("shape", [(2, 37, 150, 19), (3, 70, 7, 6), (1, 16, 300, 41)])
def test_planar_depthwise_in_bands(shape, strides, padding):
    arrays = [make_integers(*shape), make_integers(5, 3, shape[1], 1), make_integers(shape[1])]
    assert_matches_reference(
        lambda x, w, bias: vc.depthwise_conv2d(x, w, strides, padding, data_format="NCHW", bias=bias), arrays, 1e-6
    )


@pytest.mark.parametrize("taps", [(1, 1), (3, 3), (2, 7)])
@pytest.mark.parametrize(("shape", "out_channels"), [((3, 5, 60, 17), 7), ((1, 130, 5, 4), 70), ((2, 3, 300, 35), 20)])
def test_nan_in_short_planar_rows_affects_only_its_windows(shape, out_channels, taps):
    x, weight = make_integers(*shape), make_integers(out_channels, shape[1], *taps)
    x[0, 0, 2, 0] = x[0, 1, 3, -1] = np.nan
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), padding=2)
    assert_close(vc.conv2d(x, weight.transpose(2, 3, 1, 0), 1, 2, data_format="NCHW"), expected, 1e-5)


@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((2, 33, 31, 40), (3, 3), {"dilations": 12, "padding": "same"}),
        ((5, 13, 12, 30), (7, 6), {"dilations": 2, "padding": "same"}),
        ((9, 8, 9, 70), (5, 5), {"strides": 2, "padding": [(9, 3), (0, 8)]}),
        ((6, 3, 4, 5, 33), (3, 3, 3), {"dilations": (1, 2, 3), "padding": "same"}),
    ],
)
def test_windows_dominated_by_padding(shape, taps, options):
    convolve = getattr(vc, f"conv{len(taps)}d")
    arrays = [make_integers(*shape), make_integers(*taps, shape[-1], 80), make_integers(80)]
    assert_matches_reference(lambda x, w, bias: convolve(x, w, bias=bias, **options), arrays, 1e-5)


@pytest.mark.parametrize("bias_shape", [(), (1,), (2, 4, 5, 6), (4, 5, 6), (4, 1, 1), (2, 1, 1, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_bias_broadcasts_to_the_result(bias_shape, is_transposed, framework):
    arrays = [make_normal(2, 4, 5, 6), make_normal(3, 3, 4, 4), np.asarray(make_normal(*bias_shape))]
    vicinal_conv, torch_conv = (
        (vc.conv2d_transpose, torch.conv_transpose2d) if is_transposed else (vc.conv2d, torch.conv2d)
    )
    y, gradients = framework.value_and_grads(
        lambda x, filter, bias: vicinal_conv(x, filter, padding=1, bias=bias, activation="relu", data_format="NCHW"),
        arrays,
    )
    expected_y, expected_gradients = Torch.value_and_grads(
        lambda x, filter, bias: (torch_conv(x, filter.permute(3, 2, 0, 1), padding=1) + bias).relu(), arrays
    )
    for actual, expected in zip((y, *gradients), (expected_y, *expected_gradients)):
        assert_close(actual, expected, 1e-5)
