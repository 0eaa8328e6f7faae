"""Deterministic input arrays."""

import numpy as np


def make_normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def make_integers(*shape, seed=0, dtype=np.float32):
    """Integers from -3 to 3, so that ties are frequent and sums are exact."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def make_row(values, dtype=np.float32):
    """A one-row, one-channel image."""
    return np.array(values, dtype).reshape(1, -1, 1)


def get_image_shape(batch, sizes, channels, data_format):
    return (batch, channels, *sizes) if data_format == "channels_first" else (batch, *sizes, channels)


def copy_with_strides(array, order, element_strides, allocate=np.empty):
    """Copy `array` to a buffer with no trailing padding, in axis order `order` and with `element_strides`."""
    sizes = [max(0, (size - 1) * abs(stride) + 1) for size, stride in zip(array.shape, element_strides)]
    storage = allocate([sizes[axis] for axis in order], array.dtype).transpose(np.argsort(order))
    view = storage[tuple(slice(None, None, stride) for stride in element_strides)]
    view[...] = array
    return view
