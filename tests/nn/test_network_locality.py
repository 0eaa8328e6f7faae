"""The point networks under checkpointing, and the independence of their evaluation from other points."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.assertions import assert_close
from vicinal.nn import FlexClassifier, FlexSegNet, pyramid

parametrize_networks = pytest.mark.parametrize("network_type", [FlexSegNet, FlexClassifier])
parametrize_training_state = pytest.mark.parametrize("is_trained", [False, True], ids=["untrained", "trained"])
parametrize_layouts = pytest.mark.parametrize("layout", ["random", "grid", "quantized", "duplicates"])


def make_cloud(layout, side=60):
    """A strip of `side`² points, about 1 apart, in random order."""
    positions = torch.rand(side * side, 3) * torch.tensor([4 * side, side / 4, 1])
    if layout == "grid":
        positions = torch.cartesian_prod(torch.arange(4.0 * side), torch.arange(side / 4), torch.zeros(1))
    elif layout == "quantized":
        positions = (positions * 2).round() / 2
    elif layout == "duplicates":
        positions[1::2] = positions[::2]
    return torch.randn(len(positions), 3), positions[torch.randperm(len(positions))]


def make_network(network_type, is_trained):
    network = network_type(3, 4, widths=(16, 16, 16), k=8)
    if is_trained:
        network(*make_cloud("random"))
    return network.eval().requires_grad_(False)


@parametrize_networks
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(network_type, use_reentrant):
    plain = network_type(3, 4, widths=(16, 16, 16), k=8)
    wrapped = copy.deepcopy(plain)
    for step in range(3):
        # Two calls precede each backward pass. The first has a last level of one point.
        clouds = [(torch.randn(count, 3), torch.rand(count, 3) * (1 + step)) for count in (12, 400)]
        for network in (plain, wrapped):
            torch.manual_seed(step)
            network.zero_grad()
            outputs = [
                network(x, positions)
                if network is plain
                else checkpoint(network, x.requires_grad_(), positions, use_reentrant=use_reentrant)
                for x, positions in clouds
            ]
            sum(output.square().mean() for output in outputs).backward()
        for actual, expected in zip(wrapped.parameters(), plain.parameters()):
            assert torch.equal(actual.grad, expected.grad)


@parametrize_networks
@parametrize_training_state
@parametrize_layouts
def test_logits_do_not_depend_on_other_clouds(network_type, is_trained, layout):
    network, (features, positions) = make_network(network_type, is_trained), make_cloud(layout, 20)
    others = [(torch.randn(count, 3), torch.randn(count, 3) * scale) for count, scale in ((701, 500), (3, 0.01))]
    packed = map(torch.cat, zip(others[0], (features, positions), others[1]))
    logits = network(*packed, np.repeat([0, 2, 3], [701, 400, 3]))
    expected = network(features, positions)
    assert_close(logits[701:-3] if network_type is FlexSegNet else logits[2], expected, 1e-5)
    assert_close(network(torch.stack([features] * 2), torch.stack([positions * 37, positions]))[1], expected, 1e-5)


@parametrize_training_state
@parametrize_layouts
@pytest.mark.parametrize("is_outlier", [False, True])
def test_removing_a_point_changes_only_nearby_logits(is_trained, layout, is_outlier):
    network, (features, positions) = make_network(FlexSegNet, is_trained), make_cloud(layout)
    positions[0] = torch.tensor([-5000.0, -3000, -70] if is_outlier else [-0.7, 3, 0])
    is_far = positions[1:, 0] > 90
    assert_close(network(features[1:], positions[1:])[is_far], network(features, positions)[1:][is_far], 1e-5)


@parametrize_layouts
def test_each_level_keeps_about_a_quarter(layout):
    positions = make_cloud(layout, 160)[1]
    _, levels = pyramid.Pyramid(4, 16).eval()(positions, np.array([len(positions)]))
    assert [len(level.positions) for level in levels] == pytest.approx([25_600, 6400, 1600, 400], rel=0.25)


@parametrize_networks
@parametrize_training_state
@pytest.mark.parametrize("sizes", [[3000], [900, 0, 1, 5, 2094]])
def test_fixed_size_levels_give_the_same_logits(network_type, is_trained, sizes, monkeypatch):
    """On a GPU each level is padded, so that the host need not read its size."""
    network, batch = make_network(network_type, is_trained), np.repeat(np.arange(len(sizes)), sizes)
    features, positions = torch.randn(3000, 3), torch.rand(3000, 3)
    positions[-500:] = 0
    expected = network(features, positions, batch)
    monkeypatch.setattr(pyramid, "is_synchronous", lambda tensor: False)
    assert_close(network(features, positions, batch), expected, 1e-5)


def test_evaluation_is_differentiable_in_the_positions():
    network, features = make_network(FlexSegNet, False).double(), torch.randn(40, 3, dtype=torch.float64)
    positions = torch.rand(40, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda moved: network(features, moved), positions, eps=1e-8, fast_mode=True)
