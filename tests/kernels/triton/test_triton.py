"""The Triton kernels against the cpu back end: on a GPU if there is one, and otherwise under the interpreter."""

import functools
import re

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

import vicinal as vc
from tests import conformance
from tests.support.arrays import make_integers, make_normal
from tests.support.triton_kernels import (
    DEVICE,
    FIRST,
    LAST,
    assert_matches_cpu,
    compute_results,
    insert_special_values,
    make_batch,
    make_neighbors,
    use_determinism,
)
from vicinal.kernels.triton.points import bvh, knn
from vicinal.nn import FlexSegNet

TORCH_OPERATORS = re.compile(r"conv\dd|avg_pool")


@pytest.mark.parametrize(
    "case", [case for case in conformance.CASES if not TORCH_OPERATORS.search(case.operator)], ids=lambda case: case.id
)
def test_conformance(case):
    with vc.use_backend("triton"):
        conformance.check_case(case, conformance.Torch(DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_flex_pool(dtype, layout, determinism_mode):
    arrays = (
        torch.tensor(insert_special_values(make_integers(2, 23, 70))).to(dtype),
        torch.tensor(make_neighbors(23, 2, 19, 5, dtype=np.int64)),
    )
    arrays = [array.mT.contiguous() if layout is FIRST else array for array in arrays]
    assert_matches_cpu(lambda *arrays: vc.flex_pool(*arrays, return_argmax=True, **layout), *arrays)


@pytest.mark.parametrize(
    ("f", "arrays"),
    [
        (lambda p: vc.knn(p, 3), [make_integers(70, 3)]),
        (lambda p: vc.knn(p, 6, include_self=False, **FIRST), [make_normal(2, 5, 17, dtype=float)]),
        (lambda p, b: vc.knn(p, 3, batch=b, radius=2**0.5), [make_integers(45, 2), make_batch(30, 0, 2, 13)]),
        (
            lambda p, q, b, c: vc.knn(p, 2, queries=q, batch=b, query_batch=c),
            [make_normal(40, 1), 3 * make_normal(20, 1), make_batch(0, 39, 1), make_batch(3, 12, 2, 3)],
        ),
    ],
)
def test_knn(f, arrays, search_algorithm):
    assert_matches_cpu(f, *arrays, needs_grad=False)


@pytest.mark.parametrize(
    ("f", "arrays"),
    [
        (lambda p, n: vc.idiss_sample(p, n, 20, seed=1), [make_integers(2, 21, 1), make_neighbors(21, 2, 21, 2)]),
        (
            lambda p, n, b: vc.idiss_sample(p, n, ratio=0.07, batch=b, seed=2),
            [make_normal(140, 3), make_neighbors(140, 140, 4), make_batch(100, 1, 0, 39)],
        ),
    ],
)
def test_samplers(f, arrays, search_algorithm):
    assert_matches_cpu(f, *arrays, needs_grad=False)


def test_coincident_points_prune_the_tree(monkeypatch):
    """Each packet of queries visits a few leaves, not every leaf at distance 0."""
    if DEVICE == "cuda":
        pytest.skip("counts calls in the interpreter")
    visits, compute_distances = [], knn.compute_point_distances
    monkeypatch.setattr(knn, "compute_point_distances", lambda *a: visits.append(1) or compute_distances(*a))
    points = np.tile(np.eye(3, dtype=np.float32)[:2], (2048, 1))
    assert_matches_cpu(lambda p: vc.knn(p, 3), points, needs_grad=False)
    assert len(visits) <= 8 * len(points) / knn._PACKET_SIZE


def test_consecutive_hilbert_cells_are_adjacent():
    cells = torch.cartesian_prod(*[torch.arange(8.0)] * 3)
    softsign = (cells - 3.5) / 4
    points, quantiles = softsign / (1 - softsign.abs()), torch.tensor([-0.5, 0, 0.5]).expand(3, 3).T
    order = bvh.sort_points(points[None].to(DEVICE), None, quantiles.to(DEVICE), 16).point_indices.cpu()
    assert cells[order].diff(dim=0).abs().sum(1).eq(1).all()


def test_deterministic_results_do_not_depend_on_the_order_of_programs(monkeypatch):
    """A GPU schedules programs in any order. The interpreter is patched to run them in reverse."""

    def f(x, heights, features, positions, theta):
        pooled = vc.flex_pool(features, make_neighbors(3, 140, 2))
        y = vc.flex_conv(features, positions, make_neighbors(140, 140, 3) % 5, theta, theta[0])
        return torch.cat([result.flatten() for result in (vc.erosion2d(x, heights), pooled, y)]).sin()

    arrays = (
        make_normal(18, 66, 1),
        make_normal(4, 7, 1),
        make_normal(140, 9),
        make_normal(140, 2),
        make_normal(2, 9, 2),
    )
    builder, runs = interpreter.interpreter_builder, []
    with vc.use_backend("triton"), use_determinism(True):
        runs.append(compute_results(f, arrays, DEVICE, needs_grad=True))
        set_grid_index = builder.set_grid_idx
        monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_grid_index(builder.grid_dim[0] - 1 - x, y, z))
        runs.append(compute_results(f, arrays, DEVICE, needs_grad=True))
    assert all(map(torch.equal, *runs))


def test_second_derivatives():
    def compute_gradient_norm(x, heights, positions, neighbors, theta, beta):
        y = vc.flex_pool(vc.dilation2d(x, heights).flatten(0, 1), neighbors)
        y = vc.knn_interpolate(vc.flex_conv(y, positions, neighbors, theta, beta), positions, positions[:5] + 0.1)
        gradients = torch.autograd.grad(y.square().sum(), (x, heights, positions, theta, beta), create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    make_doubles = functools.partial(make_normal, dtype=float)
    arrays = (
        make_doubles(3, 4, 2),
        make_doubles(2, 2, 2),
        make_doubles(12, 2),
        make_neighbors(12, 12, 3),
        make_doubles(2, 2, 3),
        make_doubles(2, 3),
    )
    assert_matches_cpu(compute_gradient_norm, *arrays, tolerance=1e-12)


@pytest.mark.parametrize(
    ("points", "rows", "slots", "input_channels"), [(0, 3, 2, 2), (4, 0, 2, 2), (4, 3, 0, 2), (4, 3, 2, 0)]
)
def test_empty_axes(points, rows, slots, input_channels, determinism_mode):
    def f(features, positions, centers, theta, beta, neighbors):
        return vc.flex_conv(features, positions, neighbors, theta, beta, centers=centers), vc.flex_pool(
            features, neighbors
        )

    shapes = (points, input_channels), (points, 3), (rows, 3), (3, input_channels, 2), (input_channels, 2)
    assert_matches_cpu(f, *(make_normal(*shape) for shape in shapes), np.full((rows, slots), -1))


def test_offsets_beyond_32_bits():
    """The views span 4 GiB of address space, of which only a few pages are touched."""
    memory = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    x = memory.as_strided((3, 4, 2), (2**30, 2, 1)).copy_(torch.tensor(make_integers(3, 4, 2)))
    heights, neighbors = make_integers(3, 2, 2), np.array([[2, 0], [1, 2]])
    theta, positions = make_integers(1, 8, 2), make_integers(3, 1)

    def run_operators(x):
        features = x.flatten(1)
        flex = vc.flex_conv(features, positions, neighbors, theta, theta[0], centers=make_integers(2, 1))
        return vc.dilation2d(x, heights), vc.flex_pool(features, neighbors), flex

    with vc.use_backend("triton"):
        actual_results = run_operators(x)
    assert all(map(torch.equal, (y.cpu() for y in actual_results), run_operators(x.contiguous().cpu())))


def test_network_logits_and_gradients_match_the_cpu():
    def compute_logits(features, positions):
        torch.manual_seed(0)
        model = FlexSegNet(2, 3, widths=(4, 5), k=4).to(features)
        return model(features, positions.detach(), make_batch(20, 9)) + 0 * positions

    assert_matches_cpu(compute_logits, make_normal(29, 2, dtype=float), make_normal(29, 3, dtype=float), tolerance=1e-9)
