"""The loop nest of the stencil kernels, for each kind of segment with and without an output buffer."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.arrays import copy_with_strides, make_integers
from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution import depthwise
from vicinal.kernels.cpu.morphology.backward_gather import gather_gradient
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.epilogue import make_epilogue
from vicinal.kernels.cpu.primitives.layout import get_layout
from vicinal.kernels.cpu.primitives.stencil import CHANNEL_SEGMENTS, LINE_SEGMENTS, PIXEL_SEGMENTS, plan_stencil
from vicinal.ops.window import Axis

CHANNELS_LAST, PLANAR = (0, 1, 2, 3), (0, 3, 1, 2)
LANE_COUNT = get_lane_count(np.dtype(np.float32))
# The shape, axis order and element strides, followed by the expected segment kind and use of an output buffer.
LAYOUTS = {
    "planar": ((2, 11, 37, 3), PLANAR, (1, 1, 1, 1), CHANNEL_SEGMENTS, False),
    "planar_buffered": ((2, 11, 37, 3), PLANAR, (1, 1, 2, 1), CHANNEL_SEGMENTS, True),
    "line": ((2, 11, 37, 3), CHANNELS_LAST, (1, 1, 1, 1), LINE_SEGMENTS, False),
    "line_buffered": ((2, 11, 37, 3), CHANNELS_LAST, (1, 1, 1, 2), LINE_SEGMENTS, True),
    "pixel": ((2, 11, 7, LANE_COUNT + 3), CHANNELS_LAST, (1, 1, 2, 1), PIXEL_SEGMENTS, False),
    "pixel_buffered": ((1, 6, 5, 701), CHANNELS_LAST, (1, 1, 1, 2), PIXEL_SEGMENTS, True),
    "several_flushes": ((1, 1500, 1500, 1), CHANNELS_LAST, (1, 1, 1, 1), CHANNEL_SEGMENTS, False),
}


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def problem(request):
    """x and y in one layout, and the axes of a 3×3 window with "same" padding."""
    shape, order, element_strides, segment_kind, has_output_buffer = request.param
    x, y = (copy_with_strides(make_integers(*shape, seed=seed), order, element_strides) for seed in (0, 1))
    axes = tuple(Axis(size, taps=3, stride=1, dilation=1, before=1, out=size) for size in shape[1:3])
    stencil = plan_stencil(get_layout(x), get_layout(y), axes, None).stencil
    assert (stencil.segment_kind, stencil.has_output_buffer) == (segment_kind, has_output_buffer)
    return x, y, axes


def get_tap_inputs(x):
    """For each tap of the 3×3 window, the zero-padded pixels that it reads."""
    padded, (height, width) = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), x.shape[1:3]
    return [padded[:, a : a + height, b : b + width] for a, b in itertools.product(range(3), repeat=2)]


def test_correlation_writes_every_output(problem):
    x, y, axes = problem
    weights, bias = make_integers(9, x.shape[-1]), make_integers(x.shape[-1])
    launch = depthwise.prepare_correlation(get_layout(x), get_layout(weights), get_layout(y), axes, make_epilogue(True))
    launch(x, weights, bias, y)
    np.testing.assert_array_equal(y, bias + sum(pixels * weight for pixels, weight in zip(get_tap_inputs(x), weights)))


def test_filter_gradient_sums_every_output_once(problem):
    x, dy, axes = problem
    launch, split_count = depthwise.prepare_filter_gradient(get_layout(x), get_layout(dy), axes)
    sums = np.zeros((split_count, 9, x.shape[-1]))
    launch(x, dy, sums)
    np.testing.assert_array_equal(sums.sum(0), [(pixels * dy).sum((0, 1, 2)) for pixels in get_tap_inputs(x)])


def test_backward_gather_routes_dy_to_each_argmax(problem):
    dy, dx, axes = problem
    argmax = np.random.default_rng(0).integers(0, 9, dy.shape, np.uint8)
    argmax[:, [0, -1]] = argmax[:, :, [0, -1]] = 4  # the centre, so that no argmax is out of bounds
    sums = gather_gradient(axes, argmax, dy, dx, True)
    terms = [np.where(argmax == tap, dy, 0) for tap in range(9)]
    np.testing.assert_array_equal(dx, sum(get_tap_inputs(terms[tap])[8 - tap] for tap in range(9)))
    np.testing.assert_array_equal(sums.sum(0), [term.sum((0, 1, 2)) for term in terms])


class _GatherOperands(NamedTuple):
    src: Pointer
    indices: Offsets
    dst: Pointer
    scratch: Pointer


def _gather_element(task: int, operands: _GatherOperands, factor: int):
    operands.scratch[0] = operands.src[operands.indices[task]]
    operands.dst[task] = factor * operands.scratch[0]


def test_a_record_parameter_takes_consecutive_arrays_and_scratch_buffers():
    launch = KernelLaunch(_gather_element, np.int16, np.float64, task_count=3, cost=1, scratch_sizes=[8], factor=2)
    src, indices, dst = np.array([5, 6, 7], np.int16), np.array([2, 0, 1]), np.zeros(3)
    launch(src, indices, dst)
    assert dst.tolist() == [14, 10, 12]
    with pytest.raises(TypeError, match="2 arrays"):
        launch(src, indices)
