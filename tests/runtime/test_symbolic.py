import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vicinal as vc
from vicinal.kernels.cpu.parallel.linker import _assign_offsets, _Lifetime
from vicinal.kernels.cpu.primitives.copy import allocate_flag, clear, copy_into
from vicinal.runtime.allocator import empty
from vicinal.runtime.executables import record_call
from vicinal.runtime.recording import call_if
from vicinal.runtime.symbolic import Buffer, NotRecordable, SymbolicArray, can_reshape_without_copy


@st.composite
def draw_view(draw, max_rank=4):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=max_rank))
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    index = tuple(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape)
    return array[index].transpose(draw(st.permutations(range(len(shape)))))


@given(draw_view(), st.data())
def test_reshape_prediction_matches_numpy(array, data):
    first = data.draw(st.sampled_from([size for size in range(1, array.size + 1) if array.size % size == 0]))
    for shape in ((first, -1), (1, -1, first), (array.size,)):
        assert can_reshape_without_copy(array, shape) == np.may_share_memory(array, array.reshape(shape))


@pytest.mark.parametrize(
    "access",
    [
        np.asarray,
        np.sum,
        np.ascontiguousarray,
        bool,
        lambda x: x + 1,
        lambda x: x[[0]],
        lambda x: x.transpose().reshape(-1),
    ],
)
def test_any_access_to_values_raises(access):
    with pytest.raises(NotRecordable):
        access(SymbolicArray(np.ones((2, 3))))


def test_a_launch_rejects_a_writable_constant():
    with pytest.raises(NotRecordable, match="read-only"):
        record_call(lambda x: copy_into(np.empty(3), x), [np.ones(3)])


@given(draw_view(6))
def test_a_recorded_copy_matches_numpy(array):
    executable = record_call(lambda x: copy_into(empty(x.shape, x.dtype), x), [array])
    np.testing.assert_array_equal(executable.run_on_arrays([array]), array)


def test_call_if_takes_the_branch_of_each_replay():
    def select(x, condition):
        y, flag = empty(x.shape, x.dtype), copy_into(allocate_flag(), condition)
        call_if(flag, np.negative, x[::-1], y, otherwise=lambda: clear(y))
        return y

    x = np.arange(4.0)
    executable = record_call(select, [x, np.zeros(1, np.int64)])
    for condition, expected in ((1, [-3, -2, -1, 0]), (0, [0] * 4), (256, [-3, -2, -1, 0])):
        assert executable.run_on_arrays([x, np.array([condition])]).tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3), st.integers(1, 500)), max_size=12))
def test_buffers_with_overlapping_lifetimes_do_not_overlap(entries):
    lifetimes = {Buffer(0, size): _Lifetime(first, first + length) for first, length, size in entries}
    offsets = _assign_offsets(lifetimes, 128)
    for step in range(10):
        live = [buffer for buffer, (first, last) in lifetimes.items() if first <= step <= last]
        ranges = sorted((offsets[buffer], offsets[buffer] + buffer.byte_count) for buffer in live)
        bounds = [128, *(bound for pair in ranges for bound in pair)]
        assert bounds == sorted(bounds)


@pytest.mark.parametrize(
    ("family", "name", "message"), [("fft", "direct", "family is"), ("convolution", "", "name is")]
)
def test_an_unknown_algorithm_is_rejected(family, name, message):
    with pytest.raises(ValueError, match=message), vc.use_algorithm(family, name):
        pass
