"""Hypothesis strategies."""

import numpy as np
from hypothesis import strategies as st

from tests.support.arrays import make_normal

dtypes = st.sampled_from([np.float32, np.float64])
data_formats = st.sampled_from(["channels_last", "channels_first"])
channel_counts = st.sampled_from([1, 2, 3, 8, 16, 19, 40, 70])


@st.composite
def geometries(draw, dims, max_taps=5):
    """Spatial sizes, taps, and the keyword arguments of a window that fits in the padded input."""
    max_extra_size = {1: 150, 2: 40, 3: 11}[dims]
    taps = draw(st.tuples(*[st.integers(1, max_taps)] * dims))
    strides, dilations = (draw(st.just((1,) * dims) | st.tuples(*[st.integers(1, 3)] * dims)) for _ in range(2))
    pads = draw(st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * dims))
    min_sizes = [max(1, (k - 1) * d + 1 - sum(pad)) for k, d, pad in zip(taps, dilations, pads)]
    sizes = tuple(draw(st.integers(min_size, min_size + max_extra_size)) for min_size in min_sizes)
    return sizes, taps, {"strides": strides, "dilations": dilations, "padding": pads}


@st.composite
def clouds(draw, dims=(1, 2, 3, 3, 5, 19)):
    """Quantized positions, so that ties are frequent, and the batch vector if the batch is packed, else None."""
    count, dims, dtype = draw(st.integers(1, 40) | st.integers(1, 400)), draw(st.sampled_from(dims)), draw(dtypes)
    kind, resolution = draw(st.sampled_from(["single", "stacked", "ragged"])), draw(st.sampled_from([1e-6, 0.1, 1, 4]))
    positions = (make_normal(*(2,) * (kind == "stacked"), count, dims) / resolution).round().astype(dtype) * dtype(
        resolution
    )
    return positions, np.sort(
        np.random.default_rng(count).choice([0, 1, 3, 3, 3, 4], count)
    ) if kind == "ragged" else None
