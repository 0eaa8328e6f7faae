"""The point clouds that the benchmarks share."""

import os
from pathlib import Path

import numpy as np

from benchmarks.harness import RNG
from vicinal.files.clouds import read_cloud

SCANS = {
    "LiDAR tile": "ign_tiles/test_data_77050_627755_LA93_IGN69.laz",
    "laser scan": "lone-star.laz",
    "room": "room_scan1.pcd",
    "table": "table_scene_mug_stereo_textured.pcd",
}


def load_cloud(name, point_count=None, dims=3):
    """Return float32 positions: uniform random ones for "shuffled", otherwise a scan's first points, centred.

    Returns None for a scan if VICINAL_DATA is unset.
    """
    if name == "shuffled":
        return RNG.random((point_count, dims), np.float32)
    if "VICINAL_DATA" not in os.environ:
        print(f"skipping the {name}: VICINAL_DATA is not set")
        return None
    positions = read_cloud(Path(os.environ["VICINAL_DATA"], SCANS[name])).positions
    positions = positions[np.isfinite(positions).all(1)][:point_count]
    return (positions - positions.mean(0)).astype(np.float32)


def load_clouds(rows):
    """Yield `(label, positions, *parameters)` for each row `(name, point_count, *parameters)` whose cloud loads."""
    for name, point_count, *parameters in rows:
        if (positions := load_cloud(name, point_count)) is not None:
            yield f"{name} {len(positions)}", positions, *parameters
