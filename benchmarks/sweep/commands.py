"""The commands, each in a new process. Only `morph` has a peer: a script that does the same through OpenCV."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import measure_median_times
from benchmarks.network import make_terrain

_SCRIPT = """
import sys, cv2, numpy as np
y, x = np.ogrid[-{0}:{0} + 1, -{0}:{0} + 1]
image = cv2.imread(sys.argv[1], cv2.IMREAD_UNCHANGED)
cv2.imwrite(sys.argv[2], cv2.morphologyEx(image, cv2.MORPH_OPEN, np.uint8(x * x + y * y <= {0} ** 2)))
"""


def _make_python_call(*arguments):
    return functools.partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def measure_commands(sampler):
    """Yield each command's name, a label, and the seconds of the command and of its peer, if any."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for suffix in ("png", "tif"):
            side_length, radius = sampler.sample_log_uniform(500, 4000), sampler.sample_log_uniform(2, 30)
            paths = directory / f"in.{suffix}", directory / f"out.{suffix}"
            cv2.imwrite(paths[0], cv2.blur(sampler.sample_array((side_length, side_length, 3), "uint8"), (9, 9)))
            calls = {
                "command": _make_python_call("-m", "vicinal", "morph", "open", *paths, "--disk", radius, "--overwrite")
            }
            calls["command"]()
            calls["opencv"] = _make_python_call("-c", _SCRIPT.format(radius), *paths)
            yield (
                "vicinal morph",
                f"{side_length}x{side_length}x3 {suffix} r={radius}",
                measure_median_times(calls, round_count=3),
            )
        cloud, model, positions = (
            directory / "cloud.npy",
            directory / "model",
            make_terrain(sampler.sample_log_uniform(5e4, 5e5))[1].numpy(),
        )
        np.save(cloud, np.column_stack([positions, positions[:, 2] > 2]))
        for command, *arguments in (
            ("train", cloud, "--out", model, "--label-field", 4, "--epochs", 1),
            ("segment", model, cloud, "--out", directory / "out"),
        ):
            call = _make_python_call("-m", "vicinal", command, *arguments, "--overwrite")
            call()
            yield (
                f"vicinal {command}",
                f"{len(positions)} points",
                measure_median_times({"command": call}, round_count=1),
            )
