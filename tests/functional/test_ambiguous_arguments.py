"""Calls that would otherwise give a plausible but unintended result."""

import dask.array as da
import jax
import numpy as np
import pytest
import skimage.morphology
import tensorflow as tf
import torch

import vicinal as vc
from tests.support.arrays import make_integers, make_normal

CALLS = {
    1: [lambda x: vc.max_pool1d(x, 2, 1), lambda x: vc.avg_pool1d(x, 2, 1)],
    2: [
        lambda x: vc.dilation2d(x, vc.disk(2)),
        lambda x: vc.top_hat(x, np.zeros((3, 3, 1))),
        lambda x: vc.avg_pool2d(x, 2, 1),
    ],
    3: [lambda x: vc.opening(x, vc.ball(1)), lambda x: vc.max_pool3d(x, 2, 1)],
}


@pytest.mark.parametrize(
    "shape",
    [
        *[(2, 3, 64, 64), (10, 20, 512, 512), (1, 3, 480, 640), (4, 1, 28, 28), (8, 256, 14, 14), (2, 12, 300, 400)],
        *[(8, 3, 1000), (2, 12, 5000), (2, 1, 16, 64, 64), (1, 4, 240, 240, 155)],
    ],
)
def test_clearly_channels_first_batch_requires_data_format(shape):
    for x in (np.broadcast_to(np.float32(1), shape), da.ones(shape, dtype=np.float32)):
        for function in CALLS[len(shape) - 2]:
            with pytest.raises(ValueError, match="pass data_format"):
                function(x)


@pytest.mark.parametrize(
    "shape",
    [
        *[(8, 7, 7, 512), (2, 32, 32, 16), (2, 64, 64, 64), (2, 30, 40, 64), (1, 32, 64, 64), (1, 8, 300, 3)],
        *[(2, 500, 40, 32), (8, 49, 768), (2, 1000, 16), (1, 8, 32, 32, 32)],
    ],
)
def test_plausibly_channels_last_batch_does_not_require_data_format(shape):
    for function in CALLS[len(shape) - 2]:
        assert function(da.ones(shape, dtype=np.float32)).shape[-1] == shape[-1]


def test_chunk_shape_does_not_trigger_the_layout_check():
    x = make_normal(1, 40, 40, 40)
    lazy = vc.dilation2d(da.from_array(x, (1, 2, 40, 40)), vc.box(3, 3))
    np.testing.assert_array_equal(lazy, vc.dilation2d(x, vc.box(3, 3)))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray, tf.constant])
@pytest.mark.parametrize("function", [vc.opening, vc.top_hat, vc.erosion2d])
def test_uint8_mask_is_rejected_as_a_filter(function, convert):
    for x, mask in (
        (make_normal(9, 9, 3), skimage.morphology.disk(3)[..., None]),
        (make_normal(9, 9, 9), skimage.morphology.ball(1)),
        (make_normal(9, 9, 3), np.ones((3, 3, 1), np.uint8)),
    ):
        with pytest.raises(ValueError, match=r"footprint=.*float"):
            function(convert(x), convert(mask), data_format="channels_last")


@pytest.mark.parametrize(
    ("compile", "convert"),
    [
        (jax.jit, np.asarray),
        (tf.function, tf.constant),
        (lambda f: torch.compile(f, backend="aot_eager"), torch.tensor),
    ],
)
def test_traced_uint8_filter_is_checked_when_it_runs(compile, convert):
    x, heights = make_normal(9, 9), np.arange(9, dtype=np.uint8).reshape(3, 3, 1)
    compiled = compile(lambda x, heights: vc.opening(x, heights))
    np.testing.assert_array_equal(compiled(convert(x), convert(heights)), vc.opening(x, heights))
    with pytest.raises(Exception, match="zeros and ones"):
        np.asarray(compiled(convert(x), convert(heights % 2)))


def test_float_filter_of_zeros_and_ones_is_accepted():
    x = make_integers(5, 5)
    np.testing.assert_array_equal(vc.dilation2d(x, np.ones((1, 1, 1))), x + 1)


@pytest.mark.parametrize("function", [vc.dilation2d, vc.erosion3d, vc.conv1d, vc.max_pool2d, vc.conv2d_transpose])
def test_unknown_keyword_names_the_public_function(function):
    with pytest.raises(TypeError, match=rf"^{function.__name__}: got an unexpected keyword argument 'stride'"):
        function(make_normal(5, 5), stride=2)
