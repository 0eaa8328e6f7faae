"""FlexSegNet's forward pass: against the same network on plain PyTorch operators, and scaled to 7 million points."""

import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

from benchmarks.flex_conv import convolve_with_embedding_bag, convolve_with_gather
from benchmarks.harness import RNG, BenchmarkCase, get_peak_memory, run_cases
from vicinal import nn
from vicinal.nn import blocks, networks, pyramid

FEATURE_COUNT, CLASS_COUNT = 7, 8


def make_terrain(point_count):
    """Return features and shuffled positions: a sinusoidal surface, 20 points per unit area, 30% of them above it."""
    xy = RNG.random((point_count, 2)) * (point_count / 20) ** 0.5
    heights = 3 * np.sin(xy / 17).sum(1) + RNG.exponential(3, point_count) * (RNG.random(point_count) < 0.3)
    return torch.randn(point_count, FEATURE_COUNT), torch.tensor(np.column_stack([xy, heights]), dtype=torch.float32)


def _measure_forward_pass(point_count):
    network = nn.FlexSegNet(FEATURE_COUNT, CLASS_COUNT).eval()
    with torch.no_grad():
        network(*make_terrain(20_000))  # compile the kernels
        cloud, start = make_terrain(point_count), time.perf_counter()
        assert network(*cloud).isfinite().all()
    return time.perf_counter() - start, get_peak_memory()


def _search_with_cdist(points, k, batch, queries=None, query_batch=None):
    query_blocks = (points if queries is None else queries).split(1024)
    distances, indices = zip(*(torch.cdist(block, points).topk(k, largest=False) for block in query_blocks))
    return torch.cat(indices), torch.cat(distances)


def _pool_with_embedding_bag(features, neighbors):
    return torch.nn.functional.embedding_bag(neighbors, features, mode="max")


def _patch_operators(call, convolve, replaces_search):
    def convolve_at_centers(*arrays, centers):
        return convolve(*arrays, centers)

    def run_patched():
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(nn.FlexConv, "_operator", staticmethod(convolve_at_centers)))
            stack.enter_context(mock.patch.object(networks, "flex_pool", _pool_with_embedding_bag))
            stack.enter_context(mock.patch.object(blocks, "apply_linear", torch.nn.functional.linear))
            for module in (networks, pyramid) if replaces_search else ():
                stack.enter_context(mock.patch.object(module, "find_neighbors", _search_with_cdist))
            return call()

    return run_patched


def _generate_cases():
    for group, replaces_search, point_counts in (
        ("plain layers, our search", False, (50_021, 300_007)),
        ("all plain", True, (20_011,)),
    ):
        for point_count in point_counts:
            network, cloud = nn.FlexSegNet(FEATURE_COUNT, CLASS_COUNT).eval(), make_terrain(point_count)
            call = torch.no_grad()(lambda network=network, cloud=cloud: network(*cloud))
            peers = {
                name: _patch_operators(call, convolve, replaces_search)
                for name, convolve in (("gather", convolve_with_gather), ("bag", convolve_with_embedding_bag))
            }
            # cdist rounds distances, which changes some neighbours and therefore the subsampling.
            yield BenchmarkCase(
                group, f"{point_count} points", {"torch": call}, peers, None if replaces_search else 1e-4
            )


def main():
    run_cases(_generate_cases())
    for point_count in (700_000, 7_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(_measure_forward_pass, point_count).result()
        print(f"{point_count} points in one pass: {seconds:.1f} s, peak resident memory {peak / 1e9:.1f} GB")
