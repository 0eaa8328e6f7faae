"""Deterministic inverse density sampling, in which each point is selected from its own neighbourhood alone."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

KEEP_RATIO = 0.25
_FACTOR_RANGE = 0.5, 1.25
_CAPACITY_RATIO = 0.36  # the largest factor, and a margin for relative weights whose mean exceeds 1
_MEAN_DISTANCE_PER_SPACING = 0.92
_NOISE_NEIGHBOR_COUNT = 6
_PHASE_SCALE = 100 * math.pi
_PHASE_TOLERANCE, _TIE_TOLERANCE = 0.1, 1e-4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_HASH_MULTIPLIER = -0x61C8864680B583EB  # 2**64 over the golden ratio
_HASH_BITS = 24
_BLOCK_ROW_COUNT = 1 << 15


def compute_noise(positions: Tensor, neighbors: Tensor, distances: Tensor) -> Tensor:
    """A pseudo-random variate in [0, 1) for each point, which does not depend on the row index.

    It is the fractional part of a ratio of neighbour distances, and so is invariant to translation and scaling.
    That ratio repeats on a regular grid, where a hash of the coordinates replaces it.
    """
    slots = slice(1, _NOISE_NEIGHBOR_COUNT + 1)
    neighbors, distances = neighbors[:, slots], distances[:, slots]
    all_phases = _map_rows(_compute_phases, distances)
    rounded_phases = all_phases.float()

    def compute_rows(rows: Tensor, positions: Tensor, neighbors: Tensor, distances: Tensor, phases: Tensor) -> Tensor:
        noise, phases, distances = phases.frac().float(), phases.float(), distances.float()
        differences = _gather_neighbors(rounded_phases, neighbors, rows).sub_(phases[:, None])
        equal_phase_counts = differences.abs_().lt_(_PHASE_TOLERANCE).sum(1)
        tie_counts = (distances[:, :-1] > distances[:, 1:] * (1 - _TIE_TOLERANCE)).sum(1, dtype=torch.uint8)
        is_regular = (equal_phase_counts >= neighbors.shape[1] // 2) | (tie_counts >= 2) | phases.isnan()
        # Duplicates have equal distances and coordinates. Those past the last slot have no rank, and are never kept.
        duplicate_ranks = ((distances == 0) & (neighbors < rows[:, None])).sum(1, dtype=torch.uint8)
        noise = _hash_positions(positions).where(is_regular, noise).add_(duplicate_ranks * _GOLDEN_RATIO).frac_()
        return noise.masked_fill_(duplicate_ranks == max(neighbors.shape[1], 1), math.inf)

    return _map_rows(compute_rows, _make_row_indices(neighbors), positions, neighbors, distances, all_phases)


def _compute_phases(distances: Tensor) -> Tensor:
    distances = distances.float()
    return (distances.sum(1).double() / distances.norm(dim=1)).mul_(_PHASE_SCALE)  # NaN in a tiny cloud


def compute_keys(
    noise: Tensor, neighbors: Tensor, distances: Tensor, spacing: Tensor, batch: Tensor, cloud_count: int
) -> Tensor:
    """A point is kept if its key is below 1. The keys of the kept points are uniform: the next level's `noise`.

    The probability is proportional to a point's mean neighbour distance, relative to its neighbours' means.
    A bounded factor moves the density towards that of training, whose `spacing` is 0 if there was none.
    Each of the first `cloud_count` clouds keeps at least one point, and the padding keeps none.
    """
    rows = _make_row_indices(neighbors)
    weights = _map_rows(lambda block: block.nan_to_num(posinf=0).mean(1).float(), distances)
    local_weights = _map_rows(lambda *blocks: _gather_neighbors(weights, *blocks).mean(1), neighbors, rows)
    factors = (local_weights / spacing / _MEAN_DISTANCE_PER_SPACING).clamp_(*_FACTOR_RANGE).where(spacing > 0, 1)
    probabilities = (weights / local_weights).nan_to_num_(1).mul_(factors).mul_(KEEP_RATIO).clamp_(max=1)
    keys = (noise / probabilities).nan_to_num_(math.inf, math.inf)

    def compute_cloud_minima(values: Tensor) -> Tensor:
        return values.new_zeros(cloud_count + 1).scatter_reduce_(0, batch, values, "amin", include_self=False)[batch]

    is_argmin = rows == compute_cloud_minima(rows.where(keys == compute_cloud_minima(keys), len(rows)))
    return keys.masked_fill_(is_argmin & (keys >= 1), 0).masked_fill_(batch == cloud_count, math.inf)


def compute_capacity(cloud_sizes: np.ndarray, depth: int) -> int:
    """A bound on the number of points at `depth`: over six standard deviations above the mean for every cloud."""
    means = cloud_sizes * _CAPACITY_RATIO**depth
    return int(np.minimum(cloud_sizes, means + 6 * np.sqrt(means) + 4).sum())


def _map_rows(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`. On a CPU it takes a block of rows at a time, so that its temporaries stay in the cache."""
    if not tensors[0].is_cpu:
        return function(*tensors)
    return torch.cat([function(*blocks) for blocks in zip(*(tensor.split(_BLOCK_ROW_COUNT) for tensor in tensors))])


def _make_row_indices(neighbors: Tensor) -> Tensor:
    return torch.arange(len(neighbors), dtype=neighbors.dtype, device=neighbors.device)


def _gather_neighbors(values: Tensor, neighbors: Tensor, rows: Tensor) -> Tensor:
    """`values[neighbors]`, where an empty slot takes the value of the row's own point."""
    indices = neighbors.where(neighbors >= 0, rows[:, None])
    return values.index_select(0, indices.flatten()).view(indices.shape)


def _hash_positions(positions: Tensor) -> Tensor:
    hashes = torch.zeros(len(positions), dtype=torch.int64, device=positions.device)
    for column in positions.unbind(1):
        hashes += column.double().view(torch.int64)
        for _ in range(2):
            hashes.bitwise_xor_(hashes >> 32).mul_(_HASH_MULTIPLIER)
    return (hashes >> 64 - _HASH_BITS).bitwise_and_(2**_HASH_BITS - 1).float().div_(2**_HASH_BITS)
