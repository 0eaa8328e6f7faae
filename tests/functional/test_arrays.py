"""Arrays of any memory layout are accepted, are not modified, and are never accessed out of bounds."""

import gc
import sys

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import copy_with_strides, make_normal
from tests.support.assertions import assert_close
from tests.support.guard_pages import use_guard_pages
from vicinal.frameworks import numpy

NEIGHBORS = np.random.default_rng(0).integers(-1, 21, (2, 50, 5))
LAST = {"data_format": "channels_last"}
CALLS = {
    "winograd": (lambda x, w: vc.conv2d(x, w, 1, "same"), [(2, 17, 21, 37), (3, 3, 37, 43)]),
    "direct": (lambda x, w: vc.conv2d(x, w, 2, 1), [(2, 17, 21, 37), (3, 3, 37, 43)]),
    "few channels": (lambda x, w: vc.conv2d(x, w, (1, 2)), [(2, 17, 45, 3), (3, 3, 3, 2)]),
    "depthwise": (lambda x, w: vc.depthwise_conv2d(x, w, 1, "same"), [(2, 17, 21, 37), (5, 5, 37, 1)]),
    "strided depthwise": (lambda x, w: vc.depthwise_conv2d(x, w, 2), [(2, 17, 21, 37), (3, 3, 37, 1)]),
    "dilation": (vc.dilation2d, [(2, 17, 21, 3), (3, 3, 3)]),
    "strided erosion": (lambda x, heights: vc.erosion2d(x, heights, 3), [(2, 17, 41, 19), (3, 4, 19)]),
    "max pooling": (lambda x: vc.max_pool2d(x, 3, 2, 1, **LAST), [(2, 17, 21, 37)]),
    "average pooling": (lambda x: vc.avg_pool2d(x, 3, 2, 1, **LAST), [(2, 17, 21, 37)]),
    "flat opening": (lambda x: vc.opening(x, vc.disk(5), **LAST), [(2, 17, 71, 3)]),
    "reconstruction": (lambda x: vc.reconstruction(x - 1, x, vc.box(3, 3), **LAST), [(2, 17, 21, 3)]),
    "flex pooling": (lambda x: vc.flex_pool(x, NEIGHBORS[: len(x)]), [(2, 21, 37)]),
    "flex convolution": (
        lambda x, positions, *weights: vc.flex_conv(x, positions, NEIGHBORS[: len(x), :21], *weights),
        [(2, 21, 37), (2, 21, 3), (3, 37, 43), (37, 43)],
    ),
    "interpolation": (
        lambda x: vc.knn_interpolate(x, make_normal(len(x), 21, 3), make_normal(len(x), 50, 3)),
        [(2, 21, 37)],
    ),
}


def make_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def make_planar(array):
    return np.moveaxis(np.moveaxis(array, -1, 1).copy(), 1, -1)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "planar": make_planar,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "strided": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "read-only and unaligned": make_unaligned,
    "big-endian": lambda array: array.astype(">f4"),
}


def compute_results(f, arrays, convert=np.asarray):
    dy = make_normal(*f(*arrays).shape, seed=1)
    y, gradients = vc.value_and_grads(f)([convert(array) for array in arrays], convert(dy))
    return f(*map(convert, arrays)), y, *gradients


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_any_strides(name, layout):
    f, shapes = CALLS[name]
    arrays = [make_normal(*shape) for shape in shapes]
    for actual, expected in zip(compute_results(f, arrays, LAYOUTS[layout]), compute_results(f, arrays)):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_broadcast_and_memory_mapped_inputs(name, tmp_path):
    f, shapes = CALLS[name]
    arrays = [np.broadcast_to(make_normal(shape[-2], 1), shape) for shape in shapes]
    np.save(tmp_path / "x.npy", arrays[0])
    assert_close(f(*arrays), f(np.load(tmp_path / "x.npy", mmap_mode="r"), *map(np.array, arrays[1:])), 1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_vector_tails_stay_inside_the_arrays(name, is_planar, at_end):
    def copy_to_guarded(array):
        order = [0, array.ndim - 1, *range(1, array.ndim - 1)] if is_planar else range(array.ndim)
        return copy_with_strides(array, order, [1] * array.ndim, allocate_guarded)

    f, shapes = CALLS[name]
    arrays = [make_normal(*shape) for shape in shapes]
    with use_guard_pages(at_end) as allocate_guarded:
        guarded_results = compute_results(f, arrays, copy_to_guarded)
    for actual, expected in zip(guarded_results, compute_results(f, arrays)):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_inputs_are_not_modified_or_aliased(name):
    f, shapes = CALLS[name]
    arrays = [make_normal(*shape) for shape in shapes]
    for result in compute_results(f, arrays):
        assert not any(np.shares_memory(result, array) for array in arrays)
    for array, shape in zip(arrays, shapes):
        np.testing.assert_array_equal(array, make_normal(*shape))


def test_memory_is_not_reused_while_a_view_exists():
    x, heights = make_normal(200, 200, 3), make_normal(3, 3, 3)
    expected = vc.dilation2d(x, heights).copy()
    views = [
        vc.dilation2d(x, heights)[::2].T,
        vc.dilation2d(torch.tensor(x), heights)[::2],
        memoryview(vc.dilation2d(x, heights)),
    ]
    gc.collect()
    later_results = [vc.dilation2d(x + step, heights) for step in range(1, 6)]
    for view, expected_view in zip(views, (expected[::2].T, expected[::2], expected)):
        np.testing.assert_array_equal(np.asarray(view), expected_view)
    assert len({array.ctypes.data for array in later_results}) == 5


@pytest.mark.parametrize("channels", [1, 3, 32])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_torch_results_keep_the_memory_format(memory_format, channels):
    x = torch.empty(2, channels, 9, 10, memory_format=memory_format).normal_().requires_grad_()
    for y in (
        vc.conv2d(x, make_normal(3, 3, channels, 8), data_format="NCHW"),
        vc.dilation2d(x, make_normal(3, 3, channels), data_format="NCHW"),
        vc.avg_pool2d(x, 2, data_format="NCHW"),
    ):
        assert y.is_contiguous(memory_format=memory_format)
        assert torch.autograd.grad(y.relu_(), x, torch.ones_like(y))[0].is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("name", CALLS)
def test_empty_batch(name, backend, framework):
    f, shapes = CALLS[name]
    arrays = [make_normal(0, *shape[1:]) if shape[:2] == shapes[0][:2] else make_normal(*shape) for shape in shapes]
    y, gradients = framework.value_and_grads(f, arrays)
    assert len(y) == 0
    for gradient, array in zip(gradients, arrays):
        np.testing.assert_array_equal(gradient, np.zeros_like(array))


def test_empty_channels_and_clouds(backend):
    y = vc.conv2d(make_normal(1, 4, 4, 0), make_normal(3, 3, 0, 2), bias=[-1.0, 2], activation="relu")
    assert y.tolist() == [[[[0, 2]] * 2] * 2]
    assert not vc.grad(lambda x: vc.conv2d(x, make_normal(3, 3, 2, 0)))(make_normal(4, 4, 2)).any()
    assert vc.dilation2d(make_normal(1, 4, 4, 0), make_normal(3, 3, 0)).shape == (1, 4, 4, 0)
    assert vc.flex_pool(make_normal(0, 3), np.full((2, 4), -1)).tolist() == [[0] * 3] * 2
    assert vc.grad(lambda x: vc.flex_pool(x, np.zeros((0, 4), int)))(make_normal(2, 3)).tolist() == [[0] * 3] * 2


def test_large_dilations_and_strides_need_no_extra_memory(backend):
    x, distance = make_normal(5, 6, 2), 10**9
    np.testing.assert_array_equal(vc.dilation2d(x, np.zeros((3, 3, 2)), dilations=distance), x)
    assert_close(
        vc.grad(lambda x: vc.conv2d(x, np.ones((3, 3, 2, 1)), 1, "same", dilations=distance))(x), np.ones_like(x), 0
    )
    assert_close(vc.grad(lambda x: vc.avg_pool2d(x, 1, distance).sum())(x)[0, 0], np.ones(2), 0)


@np.errstate(all="ignore")
def test_float16_conversion_matches_numpy():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 32, 32).transpose(2, 0, 1)[:, 1:, ::-1]
    singles = np.random.default_rng(0).integers(2**32, size=300_001, dtype=np.uint32).view(np.float32)
    ties = (halves.astype("f") + np.nextafter(halves, np.float16(np.inf)).astype("f")) / 2
    for array, name in ((halves, "float32"), (singles, "float16"), (ties, "float16")):
        np.testing.assert_array_equal(numpy.astype(array, name), array.astype(name), strict=True)
