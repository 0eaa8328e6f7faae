"""The Triton morphology kernels against the cpu back end."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import vicinal as vc
from tests.support.arrays import make_integers, make_normal
from tests.support.processes import start_python, wait_for_output
from tests.support.triton_kernels import DEVICE, FIRST, LAST, assert_matches_cpu, insert_special_values, interpreter
from vicinal.kernels.triton.morphology import chords, layout

requires_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="instruments the interpreter")
RING = vc.disk(9) & ~np.pad(vc.disk(3), ((4, 8), (7, 5)))  # asymmetric, with two chords in some rows


@pytest.fixture
def reverse_program_order(monkeypatch):
    builder = interpreter.interpreter_builder
    set_grid_index = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_grid_index(builder.grid_dim[0] - 1 - x, y, z))


def make_sparse_peaks(*shape):
    """Ties in most windows, windows of only −∞ and of only +∞, and adjacent NaNs."""
    x = (make_integers(*shape) + 7 * (make_normal(*shape) > 2)).astype(np.float32)
    x.flat[: x.size // 4], x.flat[-x.size // 4 :], x.flat[x.size // 2 : x.size // 2 + 9 : 4] = -np.inf, np.inf, np.nan
    return x


def count_loads_per_output(monkeypatch, operator, x, *arguments):
    """The result, and the number of values of the image's dtype that all passes load for each of its elements."""
    builder, sizes = interpreter.interpreter_builder, []
    load = builder.create_masked_load

    def count_load(pointers, mask, *options):
        values = load(pointers, mask, *options)
        sizes.append(np.count_nonzero(mask.data) * (values.data.dtype == x.dtype))
        return values

    with monkeypatch.context() as patch, vc.use_backend("triton"):
        patch.setattr(builder, "create_masked_load", count_load)
        y = operator(torch.tensor(x), *arguments).numpy()
    return y, sum(sizes) / y.size


@pytest.mark.parametrize(
    ("operator", "shape", "taps", "options"),
    [
        (vc.dilation2d, (2, 5, 9, 35), (3, 3, 35), LAST),
        (vc.erosion2d, (2, 2, 9, 70), (2, 3, 2), FIRST | {"strides": (2, 1), "dilations": (1, 3)}),
        (vc.erosion2d, (7, 8, 3), (4, 9, 1), LAST | {"strides": 3, "padding": ((5, 0), (2, 12))}),
        (vc.erosion3d, (1, 3, 4, 5, 2), (2, 3, 2, 2), LAST | {"strides": (2, 1, 1)}),
    ],
)
def test_morphology_with_ties_and_special_values(operator, shape, taps, options, determinism_mode):
    x, heights = insert_special_values(make_integers(*shape)), insert_special_values(make_integers(*taps), [-np.inf])
    assert_matches_cpu(lambda x, heights: operator(x, heights, **options), x, heights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_morphology_in_other_floats(dtype, determinism_mode):
    x, heights = torch.tensor(make_normal(2, 9, 11)).to(dtype), torch.tensor(make_normal(4, 8, 2)).to(dtype)
    assert_matches_cpu(lambda x, heights: vc.dilation2d(x, heights, **FIRST), x, heights)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_saturate(dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.random.default_rng(0).choice(np.array([low, low + 1, high // 2, high - 1, high], dtype), (6, 7, 3))
    heights = np.array([[[2, -(2**40), -np.inf], [-np.inf, -3, -np.inf], [-1, 2**52, -np.inf]]])

    def run_operators(x):
        pooled = vc.max_pool2d(x, 2, padding=2, return_argmax=True, **LAST)
        return vc.dilation2d(x, heights, 1, 3), vc.erosion2d(x, heights, 1, 3), *pooled

    assert_matches_cpu(run_operators, x)


@pytest.mark.parametrize(
    ("shape", "window", "options", "pass_count"),
    [
        ((2, 12, 13), (7, 9), FIRST | {"padding": "same"}, 2),
        ((5, 90, 2), (2, 67), LAST | {"padding": ((3, 1), (70, 80))}, 3),
        ((120, 9), (70, 6), {"padding": "same", "dilations": (1, 2)}, 3),
        ((4, 5, 6), (4, 4, 5), {"padding": 2}, 3),
    ],
)
def test_boxes_are_separable_and_keep_the_first_argmax(shape, window, options, pass_count, monkeypatch):
    pool, launches, launch = vc.max_pool2d if len(window) == 2 else vc.max_pool3d, [], layout.launch
    monkeypatch.setattr(layout, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
    x = make_integers(*shape) + 7 * (make_normal(*shape) > 2)
    x.flat[: x.size // 3], x.flat[-2:] = -np.inf, np.nan
    assert_matches_cpu(lambda x: pool(x, window, 1, **options), x.astype(np.float32))
    assert len(launches) == pass_count + 1  # and one for the gradient


@pytest.mark.parametrize(
    ("operator", "shape", "taps", "options"),
    [
        (vc.dilation2d, (2, 19, 9), (11, 2, 2), FIRST),  # the second group exceeds the window
        (vc.erosion2d, (21, 5, 3), (9, 2, 3), LAST | {"dilations": (3, 1), "padding": ((30, 2), (1, 3))}),
        (vc.dilation2d, (2, 20, 4, 1), (5, 2, 1), LAST | {"strides": 2}),
        (vc.erosion2d, (37, 4, 1), (3, 2, 1), LAST | {"strides": (4, 1), "dilations": (6, 1)}),
        (vc.erosion3d, (2, 3, 5, 4), (2, 3, 2, 2), FIRST),
    ],
)
def test_row_blocks_keep_the_first_argmax(operator, shape, taps, options, reverse_program_order):
    x, heights = make_sparse_peaks(*shape), insert_special_values(make_integers(*taps) // 2, [-np.inf])
    assert_matches_cpu(lambda x, heights: operator(x, heights, **options), x, heights)


def test_non_finite_heights_over_padding_are_ignored():
    heights = np.array([[np.nan, 1], [0, -np.inf], [2, np.inf]], np.float32)[..., None]
    assert_matches_cpu(lambda x, heights: vc.dilation2d(x, heights, 1, 3), make_sparse_peaks(4, 5), heights)


@requires_interpreter
def test_a_loaded_row_serves_several_outputs(monkeypatch):
    x, heights = make_integers(16, 64, dtype=np.int16), make_integers(7, 7, 1)
    y, load_count = count_loads_per_output(monkeypatch, vc.dilation2d, x, heights)
    np.testing.assert_array_equal(y, vc.dilation2d(x, heights))
    assert 1 <= load_count <= 2 * 7


@pytest.mark.parametrize(
    ("operator", "shape", "footprint", "options", "table_count"),
    [
        (vc.dilation2d, (2, 12, 30), vc.disk(7), FIRST, 1),
        (vc.erosion2d, (14, 40, 2), RING, LAST | {"dilations": (1, 2), "padding": ((22, 3), (2, 45))}, 2),
        (vc.dilation2d, (9, 33), RING, {"strides": (1, 2)}, 1),
        (vc.erosion2d, (9, 5), vc.disk(7), {}, 1),  # chords longer than the image
        (vc.dilation2d, (6, 3), vc.disk(2), {"dilations": (1, 4), "padding": (2, 9)}, 0),  # with empty windows
        (vc.erosion3d, (4, 5, 9), vc.ball(3), {}, 1),
    ],
)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_chords_keep_the_first_argmax(operator, shape, footprint, options, table_count, needs_grad, monkeypatch):
    passes, run_pass = [], chords.run_pass
    monkeypatch.setattr(chords, "run_pass", lambda *arguments: passes.append(run_pass(*arguments)))
    assert_matches_cpu(lambda x: operator(x, footprint, **options), make_sparse_peaks(*shape), needs_grad=needs_grad)
    assert len(passes) == table_count


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint32, torch.uint64, torch.bfloat16])
def test_chords_in_other_dtypes(dtype, reverse_program_order):
    values = np.random.default_rng(0).integers(0, 256, (5, 20, 8 * dtype.itemsize), np.uint8)
    if dtype == torch.bool:
        values *= (values > 200) | (np.arange(20)[:, None] > 6)  # true is any non-zero byte
    x, footprint = torch.tensor(values).view(dtype), np.tri(5, 16, 11, bool)

    def run_operators(x):
        return tuple(operator(x, footprint, 1, (6, 4), **LAST) for operator in (vc.dilation2d, vc.erosion2d))

    assert_matches_cpu(run_operators, x, needs_grad=False)


def test_empty_footprint():
    assert_matches_cpu(lambda x: vc.erosion2d(x, np.zeros((2, 3), bool)), make_normal(3, 4))


@requires_interpreter
@pytest.mark.parametrize(
    ("operator", "shape", "footprint"),
    [
        (vc.dilation2d, (64, 64), vc.disk(4)),
        (vc.dilation2d, (64, 64), vc.disk(12)),
        (vc.dilation3d, (1, 16, 64), vc.ball(6)[6:7]),
    ],
)
def test_loads_grow_with_the_chords_and_not_the_area(operator, shape, footprint, monkeypatch):
    x, chord_count = make_normal(*shape), np.count_nonzero(footprint.any(-1))
    y, load_count = count_loads_per_output(monkeypatch, operator, x, footprint)
    np.testing.assert_array_equal(y, ndimage.grey_dilation(x, footprint=footprint, mode="constant", cval=-np.inf))
    assert chord_count <= load_count <= 3 * chord_count + 4


@pytest.mark.parametrize("footprint", [vc.disk(30), vc.disk(200), vc.ball(20), np.tri(300, dtype=bool)])
def test_large_elements_need_few_tables_and_terms(footprint):
    width = footprint.shape[-1]
    run_lengths, taps, term_offsets = chords._decompose_mask(footprint.tobytes(), width, width.bit_length(), 1)
    is_covered = np.zeros(footprint.size, bool)
    for run_length, first_taps in zip(run_lengths, np.split(taps, term_offsets[1:-1]), strict=True):
        is_covered[first_taps[:, None] + np.arange(run_length)] = True
    np.testing.assert_array_equal(is_covered, footprint.ravel())
    assert len(run_lengths) <= 4 and len(taps) <= 4 * np.count_nonzero(footprint.any(-1))


def test_padding_beyond_32_bit_offsets():
    x, heights = make_integers(2, 3, 64), make_integers(1, 3, 64)
    assert_matches_cpu(lambda x: vc.dilation2d(x, heights, dilations=(1, 2**25), **LAST), x)


@pytest.mark.parametrize(("length", "max_read_count"), [(1, 1), (4, 4), (300, 25)])
def test_reconstruction_rarely_reads_the_convergence_flag(length, max_read_count, monkeypatch):
    """The marker's only peak advances one pixel in each pass, and so does its source."""
    marker, mask = np.zeros((1, length), np.float32), np.full((1, length), 2, np.float32)
    marker[0, -1], reads, read_flag = 1, [], torch.Tensor.__bool__

    def reconstruct(marker, mask):
        reads.clear()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "__bool__", lambda flag: reads.append(1) or read_flag(flag))
            y = vc.reconstruction(marker, mask, np.ones((1, 3), bool))
        assert len(reads) <= 1 + 2 * max_read_count  # the check of the marker, then the values and the sources
        return y

    assert_matches_cpu(reconstruct, marker, mask)


def test_a_new_image_or_batch_size_compiles_nothing():
    code = """
from tests.support.triton_cases.morphology import run_each_algorithm
from tests.support.triton_compilation import list_specializations

keys = list_specializations(lambda: run_each_algorithm(8, 128, 128))
for sizes in [(1, 97, 131), (3, 1000, 65), (16, 255, 256)]:
    assert list_specializations(lambda: run_each_algorithm(*sizes)) == keys, sizes
print(*sorted({name for name, _ in keys}))
"""
    names = wait_for_output(start_python(code, TRITON_INTERPRET="0")).split()
    assert {"_dilate", "_reduce_terms", "_gather_input_gradient", "_scatter_input_gradient", "_sum_by_tap"} <= {*names}


def test_repeated_calls_follow_the_image_and_the_footprint(monkeypatch):
    """Later calls of each footprint are replays, which skip the planning."""
    calls, dilate = [], chords.dilate
    monkeypatch.setattr(chords, "dilate", lambda *arguments: calls.append(dilate(*arguments)))
    triangle = np.tri(4, 16, 12, bool)
    for seed, footprint in enumerate([triangle, triangle[::-1].copy()] * 4):
        x = make_normal(5, 21, seed=seed)
        assert_matches_cpu(lambda x, footprint=footprint: vc.dilation2d(x, footprint), x, needs_grad=False)
    assert 2 <= len(calls) < 8
