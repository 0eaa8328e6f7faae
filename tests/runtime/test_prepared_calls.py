"""A replayed call against the same call with its Python code: identical results, and nothing stale."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import vicinal as vc
import vicinal.nn
from tests import conformance
from tests.support.arrays import make_normal
from tests.support.differentiable_cases import CASES, make_arguments
from tests.support.replay import assert_same_bits, disable_prepared_calls, verify_replay
from vicinal.kernels.cpu.morphology import dispatch
from vicinal.kernels.cpu.parallel.program import Program
from vicinal.runtime import executables, host, registry, threads

FORMAT = {"data_format": "channels_last"}
PUBLIC_CALLS = {
    "conv2d": (lambda x, w, b: vc.conv2d(x, w, 1, "same", bias=b, activation="relu"), [(3, 3, 4, 5), (5,)]),
    "separable_conv2d": (lambda x, a, b: vc.separable_conv2d(x, a, b, [2, 1]), [(3, 3, 4, 1), (1, 1, 4, 6)]),
    "conv2d_transpose": (lambda x, w: vc.conv2d_transpose(x, w, None, 2), [(3, 3, 2, 4)]),
    "dilation2d": (vc.dilation2d, [(3, 3, 4)]),
    "top_hat": (lambda x: vc.top_hat(x, footprint=vc.disk(2), **FORMAT), []),
    "max_pool2d": (lambda x: vc.max_pool2d(x, 2, return_argmax=True, **FORMAT), []),
    "avg_pool2d": (lambda x: vc.avg_pool2d(x, 3, 2, "same", **FORMAT), []),
}
WARMUP_COUNT = 2


@pytest.fixture(autouse=True)
def clear_cache():
    executables.clear_executables()


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def convert(request):
    return request.param


@contextlib.contextmanager
def expect_replays(program_count):
    """The block runs `program_count` native programs, and no kernel's Python code."""
    with (
        mock.patch.object(host, "run_unprepared", side_effect=AssertionError("the call was not replayed")),
        mock.patch.object(Program, "_resume", side_effect=AssertionError("the program returned to Python")),
        mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run,
    ):
        yield
    assert run.call_count == program_count


def assert_same_results(actual, expected):
    actual, expected = (results if isinstance(results, tuple | list) else [results] for results in (actual, expected))
    for first, second in zip(actual, expected, strict=True):
        assert type(first) is type(second)
        if isinstance(first, torch.Tensor):
            assert first.stride() == second.stride()
            first, second = first.detach().numpy(), second.detach().numpy()
        assert first.strides == second.strides
        assert_same_bits(first, second)


def warm_up(function, *args, **kwargs):
    for _ in range(WARMUP_COUNT + 1):
        function(*args, **kwargs)


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("name", PUBLIC_CALLS)
def test_a_repeated_call_is_one_native_program(name, is_planar, convert):
    function, shapes = PUBLIC_CALLS[name]

    def make_inputs(seed):
        x = np.moveaxis(make_normal(2, 4, 9, 8, seed=seed), 1, -1) if is_planar else make_normal(2, 9, 8, 4, seed=seed)
        return [convert(array) for array in (x, *(make_normal(*shape, seed=seed + 1) for shape in shapes))]

    for seed in range(WARMUP_COUNT):
        function(*make_inputs(seed))
    with expect_replays(2):
        first, second = function(*make_inputs(7)), function(*make_inputs(8))
    with disable_prepared_calls():
        assert_same_results(first, function(*make_inputs(7)))
        assert_same_results(second, function(*make_inputs(8)))


@pytest.mark.parametrize("name", CASES)
def test_replayed_gradients_are_identical(name, framework):
    for seed in range(WARMUP_COUNT + 2):
        actual = framework.value_and_grads(CASES[name][0], make_arguments(name, seed))
    with disable_prepared_calls():
        expected = framework.value_and_grads(CASES[name][0], make_arguments(name, seed))
    assert_same_results([actual[0], *actual[1]], [expected[0], *expected[1]])


@pytest.mark.parametrize("driver", [conformance.NumPy(), conformance.Torch()], ids=["numpy", "torch"])
def test_every_recorded_conformance_case_replays_identically(driver):
    with verify_replay() as failures:
        for case in conformance.RECORDED:
            conformance.check_case(case, driver)
    assert not failures


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: vicinal.nn.Conv2d(16, 16, 3, padding=1),
        lambda: vicinal.nn.Conv2d(16, 8, 1, bias=False),
        lambda: vicinal.nn.Conv2d(16, 16, 3, 2, 1, groups=16),
        lambda: vicinal.nn.accelerate(torch.nn.ConvTranspose2d(16, 4, 2, 2)),
    ],
)
def test_a_layer_replays_its_forward_and_its_backward_pass(make_layer, memory_format):
    torch.manual_seed(0)
    layer = make_layer().to(memory_format=memory_format)

    def run_step():
        y = layer(x)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())

    x = torch.randn(1, 16, 12, 12).to(memory_format=memory_format).requires_grad_()
    warm_up(run_step)
    layer.weight.data.mul_(-2)  # which no version counter shows
    with expect_replays(2):
        actual = run_step()
    with disable_prepared_calls():
        assert_same_results(actual, run_step())


@pytest.mark.parametrize("dtype", [bool, np.uint8])
@pytest.mark.parametrize("side", [3, 131])
def test_a_footprint_that_changes_in_place_is_seen(side, dtype, convert):
    x, footprint = convert(make_normal(12, 12)), convert(np.ones((side, side), dtype))
    warm_up(vc.opening, x, footprint=footprint)
    footprint[: side // 2] = 0
    with vc.use_backend("reference"):
        expected = vc.opening(x, footprint=footprint)
    for _ in range(WARMUP_COUNT + 1):
        assert_same_results(vc.opening(x, footprint=footprint), expected)


@pytest.mark.parametrize("height", [0.0, -math.inf, math.nan, math.inf, 2.0])
def test_heights_that_change_in_place_are_seen(height, convert):
    x, heights = convert(make_normal(1, 12, 12, 2)), convert(make_normal(3, 3, 2))
    warm_up(vc.dilation2d, x, heights)
    heights[...] = 0
    heights[0, 1] = height
    with vc.use_backend("reference"):
        expected = vc.dilation2d(x, heights)
    np.testing.assert_array_equal(vc.dilation2d(x, heights), expected)


def test_checks_of_values_run_on_every_call(convert):
    features, neighbors = convert(make_normal(5, 3)), convert(np.zeros((5, 2), np.int64))
    warm_up(vc.flex_pool, features, neighbors)
    neighbors[3, 1] = 5
    with pytest.raises(IndexError, match="flex_pool: neighbors"):
        vc.flex_pool(features, neighbors)

    x, heights = convert(np.ones((1, 6, 6, 1), np.int16)), convert(np.full((3, 3, 1), 2.0))
    warm_up(vc.dilation2d, x, heights)
    heights[0, 0] = 0.5
    with pytest.raises(ValueError, match="dilation2d: x has dtype int16"):
        vc.dilation2d(x, heights)


def test_a_list_that_changes_in_place_is_seen():
    x, strides = make_normal(8, 8), [1, 1]
    warm_up(vc.max_pool2d, x, 2, strides)
    strides[0] = 2
    assert vc.max_pool2d(x, 2, strides).shape == (4, 7)


def test_aliased_arguments_are_recorded_separately(convert):
    x, other = convert(make_normal(3, 3, 2)), convert(make_normal(3, 3, 2, seed=1))
    warm_up(vc.dilation2d, x, x)
    with disable_prepared_calls():
        expected = vc.dilation2d(x, other)
    assert_same_results(vc.dilation2d(x, other), expected)


def test_a_misaligned_array_is_not_replayed():
    x = make_normal(6, 6)
    misaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    misaligned[...] = x
    for array in (x, misaligned):
        executables.clear_executables()
        warm_up(vc.avg_pool2d, array, 2)
        assert_same_results(vc.avg_pool2d(misaligned, 2), vc.avg_pool2d(x, 2))


def test_tensor_state_outside_the_layout_is_seen():
    x, filter = torch.randn(1, 6, 6, 2), torch.randn(3, 3, 2, 2)
    warm_up(vc.conv2d, x, filter)
    expected = vc.conv2d(x, filter)
    torch.testing.assert_close(vc.conv2d(torch._neg_view(x), filter), -expected)
    assert not vc.conv2d(torch._efficientzerotensor(x.shape), filter).any()
    assert vc.conv2d(x.clone().requires_grad_(), filter).requires_grad
    assert vc.conv2d(x.to("meta"), filter.to("meta")).is_meta
    with torch.autocast("cpu"):
        assert vc.conv2d(x, filter).dtype == torch.bfloat16
    torch.testing.assert_close(torch.func.jvp(lambda x: vc.conv2d(x, filter), (x,), (x,))[1], expected)
    with pytest.raises(TypeError, match="sparse"):
        vc.conv2d(x.to_sparse(), filter)


def test_a_back_end_or_kernel_that_is_set_later_is_used(monkeypatch, convert):
    monkeypatch.setattr(registry, "_registered", {})
    x = convert(make_normal(6, 6))
    vc.register_kernel("avg_pool", "constant")(lambda plan, x, y: y.fill(7))
    warm_up(vc.avg_pool2d, x, 2)
    with vc.use_backend("constant"):
        assert (vc.avg_pool2d(x, 2) == 7).all()
    vc.register_kernel("avg_pool", "cpu")(lambda plan, x, y: y.fill(9))
    assert all((vc.avg_pool2d(x, 2) == 9).all() for _ in range(WARMUP_COUNT + 1))


def test_concurrent_replays_do_not_share_temporary_arrays(convert):
    images = [convert(make_normal(150, 140, seed=seed)) for seed in range(4)]
    expected = [vc.top_hat(x, footprint=vc.disk(3)) for x in images]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda x: vc.top_hat(x, footprint=vc.disk(3)), images * 20))
    assert_same_results(results, expected * 20)


def test_sizes_that_never_repeat_are_not_recorded():
    for size in range(4, 40):
        vc.avg_pool1d(make_normal(size), 2)
    assert not executables.executables


@pytest.mark.parametrize(("limit", "value"), [("_MAX_ENTRY_COUNT", 8), ("_MAX_TOTAL_BYTES", 4000)])
def test_the_cache_is_bounded(limit, value, monkeypatch):
    monkeypatch.setattr(executables, limit, value)
    for size in range(4, 60):
        warm_up(vc.avg_pool1d, make_normal(size), 2)
        assert 0 < len(executables.executables) <= executables._MAX_ENTRY_COUNT
        assert sum(executables._entry_bytes.values()) <= executables._MAX_TOTAL_BYTES
    assert len(executables.executables) < 56


@pytest.mark.parametrize("function", [partial(vc.knn, k=4), partial(vc.farthest_point_sample, count=20)])
def test_search_and_sampling_replay_on_other_points(function, convert):
    warm_up(function, convert(make_normal(2, 90, 3)))
    points = convert(make_normal(2, 90, 3, seed=1))
    with expect_replays(1):
        actual = function(points)
    with disable_prepared_calls():
        assert_same_results(actual, function(points))
    points[1, 7, 0] = math.nan
    with pytest.raises(ValueError, match="holds nan in row 7 of cloud 1"):
        function(points)


def test_a_cached_graph_supports_higher_derivatives_and_other_gradient_flags():
    x, heights = (
        torch.tensor(make_normal(*shape, dtype=float), requires_grad=True) for shape in ((5, 4, 2), (2, 3, 2))
    )

    def function(x, heights):
        return vc.top_hat(x, heights) ** 2

    warm_up(function, x, heights.detach())
    warm_up(function, x, heights)
    with mock.patch("vicinal.functional.composites.parse_window", side_effect=AssertionError("parsed again")):
        function(x, heights)
    assert torch.autograd.gradcheck(function, (x, heights)) and torch.autograd.gradgradcheck(function, (x, heights))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_repeated_random_sampling_draws_new_samples(requires_grad):
    positions = torch.tensor(make_normal(200, 3), requires_grad=requires_grad)
    neighbors = vc.knn(positions, 4)[0]
    assert len({tuple(vc.idiss_sample(positions, neighbors, 20).tolist()) for _ in range(6)}) == 6


def test_a_python_step_of_a_replay_uses_the_thread_count_of_torch(monkeypatch):
    x, heights, thread_counts = torch.randn(1, 12, 12, 2), torch.randn(3, 3, 2), []
    warm_up(vc.dilation2d, x, heights)
    monkeypatch.setattr(threads, "_count", torch.get_num_threads() + 1)
    monkeypatch.setattr(dispatch, "_dilate_by_element", lambda *_: thread_counts.append(threads.get_thread_count()))
    vc.dilation2d(x, heights.zero_())
    assert thread_counts == [torch.get_num_threads()]


def test_a_compiled_function_may_start_a_prepared_backward_pass():
    layer, x = vicinal.nn.Conv2d(2, 2, 3), torch.randn(1, 2, 8, 8, requires_grad=True)

    def compute_loss():
        return vc.max_pool2d(layer(x), 2, data_format="channels_first").sum()

    expected = [torch.autograd.grad(compute_loss(), x)[0] for _ in range(WARMUP_COUNT + 2)][-1]
    run_backward = torch.compile(lambda loss: (2 * loss).backward(), backend="eager")
    for _ in range(2):
        x.grad = None
        run_backward(compute_loss())
        torch.testing.assert_close(x.grad, 2 * expected)
    torch.compiler.reset()
