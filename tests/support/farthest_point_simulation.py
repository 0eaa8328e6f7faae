"""A Numba simulation of the rounds of the Triton farthest point sampling, for clouds too large for the interpreter."""

import numba
import numpy as np


def simulate_rounds(positions, order, sample_count, leaf_size, tile_leaves):
    """The samples of one cloud from index 0, and the number of rounds they need. `order` sorts it into leaves."""
    indices = np.pad(order, (0, -len(order) % (leaf_size * tile_leaves)), "edge").reshape(-1, tile_leaves, leaf_size)
    points = positions[indices]
    leaf_boxes, tile_boxes = (np.stack([points.min(axes), points.max(axes)], -1) for axes in (2, (1, 2)))
    gaps = tile_boxes[:, None, :, 0] - tile_boxes[:, :, 1]
    tile_distances = _sum_squares(np.maximum(gaps, gaps.swapaxes(0, 1)).clip(0))
    distances = np.where(indices == 0, -np.inf, _sum_squares(points - positions[0]))
    distances.flat[len(order) :] = 0
    max_distances = distances.max(-1)
    argmax = np.where(distances == max_distances[..., None], indices, len(order)).min(-1)
    round_count = settled_count = 0
    while settled_count < sample_count and (bound := max_distances.max()) > 0:
        _run_round(positions, indices, points, leaf_boxes, tile_distances, distances, max_distances, argmax)
        round_count, settled_count = round_count + 1, np.count_nonzero(distances < -bound)
    return order[np.lexsort((order, distances.ravel()[: len(order)].clip(max=0)))[:sample_count]], round_count


def _sum_squares(offsets):
    """In axis order, as the kernels do."""
    return sum(np.square(offsets[..., axis]) for axis in range(offsets.shape[-1]))


@numba.njit
def _run_round(positions, indices, points, leaf_boxes, tile_distances, distances, max_distances, argmax):
    samples = []
    for tile in range(len(points)):
        near_tiles = np.flatnonzero(tile_distances[tile] < max_distances[tile].max())
        for leaf in range(points.shape[1]):
            radius, sample = max_distances[tile, leaf], argmax[tile, leaf]
            if radius > 0 and not _has_conflict(
                positions, sample, radius, near_tiles, leaf_boxes, max_distances, argmax
            ):
                samples.append((sample, radius, near_tiles))
    for sample, radius, near_tiles in samples:
        for tile in near_tiles:
            for leaf in range(points.shape[1]):
                if _compute_box_distance(positions, sample, leaf_boxes, tile, leaf) >= radius:
                    continue
                max_distances[tile, leaf] = -np.inf
                for slot in range(points.shape[2]):
                    distance = positions.dtype.type(0)
                    for axis in range(points.shape[3]):
                        distance += np.square(points[tile, leaf, slot, axis] - positions[sample, axis])
                    index, old_distance = indices[tile, leaf, slot], distances[tile, leaf, slot]
                    if distance < min(radius, old_distance):
                        distances[tile, leaf, slot] = -radius if index == sample else distance
                    if _is_farther(distances[tile, leaf, slot], index, max_distances[tile, leaf], argmax[tile, leaf]):
                        max_distances[tile, leaf], argmax[tile, leaf] = distances[tile, leaf, slot], index


@numba.njit(inline="always")
def _has_conflict(positions, sample, radius, near_tiles, leaf_boxes, max_distances, argmax):
    for tile in near_tiles:
        for leaf in range(argmax.shape[1]):
            is_farther = _is_farther(max_distances[tile, leaf], argmax[tile, leaf], radius, sample)
            if is_farther and _compute_box_distance(positions, sample, leaf_boxes, tile, leaf) < radius:
                return True
    return False


@numba.njit(inline="always")
def _compute_box_distance(positions, sample, leaf_boxes, tile, leaf):
    total = zero = positions.dtype.type(0)
    for axis in range(positions.shape[1]):
        coordinate = positions[sample, axis]
        total += np.square(
            max(leaf_boxes[tile, leaf, axis, 0] - coordinate, coordinate - leaf_boxes[tile, leaf, axis, 1], zero)
        )
    return total


@numba.njit(inline="always")
def _is_farther(distance, index, other_distance, other_index):
    return distance > other_distance or (distance == other_distance and index < other_index)
