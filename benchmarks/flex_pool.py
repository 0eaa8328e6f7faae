"""Flex pooling against the fastest plain PyTorch implementations, eager and compiled."""

import torch

import vicinal as vc
from benchmarks.clouds import load_clouds
from benchmarks.harness import BenchmarkCase, make_random_array

WORKLOADS = [  # cloud, point count, neighbour count, channels
    ("shuffled", 100_000, 16, 64),
    ("shuffled", 61_003, 9, 37),
    ("shuffled", 20_011, 24, 130),
    ("shuffled", 150_001, 8, 16),
    ("LiDAR tile", None, 16, 64),
    ("laser scan", 200_000, 8, 32),
]


def pool_with_indexing(features, neighbors):
    return features[neighbors].max(1).values


def pool_with_index_select(features, neighbors):
    return features.index_select(0, neighbors.flatten()).unflatten(0, neighbors.shape).max(1).values


def pool_with_amax(features, neighbors):
    return features[neighbors].amax(1)


def pool_with_embedding_bag(features, neighbors):
    return torch.nn.functional.embedding_bag(neighbors, features, mode="max")


def generate_cases():
    for label, positions, neighbor_count, channels in load_clouds(WORKLOADS):
        yield from _generate_cloud_cases(
            f"{label} K={neighbor_count} C={channels}", vc.knn(positions, neighbor_count)[0].astype("int64"), channels
        )


def _generate_cloud_cases(label, neighbors, channels):
    features, dy = make_random_array(len(neighbors), channels), make_random_array(len(neighbors), channels)
    torch_features, torch_neighbors, torch_dy = map(torch.tensor, (features, neighbors, dy))
    leaf = torch_features.clone().requires_grad_()
    torch.compiler.reset()
    peers = {"select": pool_with_index_select, "bag": pool_with_embedding_bag}
    peers |= {
        "max, jit": torch.compile(pool_with_indexing, dynamic=False),
        "amax, jit": torch.compile(pool_with_amax, dynamic=False),
    }

    def make_forward_call(pool):
        return lambda: pool(torch_features, torch_neighbors)

    def make_gradient_call(pool):
        return lambda: torch.autograd.grad(pool(leaf, torch_neighbors), leaf, torch_dy)

    ours = {"numpy": lambda: vc.flex_pool(features, neighbors), "torch": make_forward_call(vc.flex_pool)}
    yield BenchmarkCase(
        "flex_pool forward", label, ours, {name: make_forward_call(pool) for name, pool in peers.items()}
    )
    ours = {
        "numpy": lambda: vc.grad(lambda x: vc.flex_pool(x, neighbors))(features, dy),
        "torch": make_gradient_call(vc.flex_pool),
    }
    # amax splits the gradient among tied maxima, and random floats contain a few ties.
    yield BenchmarkCase(
        "flex_pool with gradient", label, ours, {name: make_gradient_call(pool) for name, pool in peers.items()}, 2e-3
    )
