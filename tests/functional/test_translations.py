"""The tables of docs/morphology.md that translate other libraries' calls."""

import re

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.processes import ROOT

MODULES = {
    "ndi": "scipy.ndimage",
    "ski": "skimage.morphology",
    "cv2": "cv2",
    "km": "kornia.morphology",
    "tf": "tensorflow",
}
TABLES = (ROOT / "docs/morphology.md").read_text().partition("## Coming from another library")[2]
ROWS = [re.findall("`(.*?)`", line) for line in TABLES.splitlines() if line.startswith("| `")]


def test_every_library_has_rows():
    assert {library_call.partition(".")[0] for library_call, _ in ROWS} == set(MODULES)


@pytest.mark.parametrize(
    ("library_call", "vicinal_call"), ROWS, ids=[library_call.partition("(")[0] for library_call, _ in ROWS]
)
def test_translated_call_gives_identical_results(library_call, vicinal_call):
    alias = library_call.partition(".")[0]
    modules = {"np": np, "vc": vc, alias: pytest.importorskip(MODULES[alias])}
    for taps in (3, 5), (4, 6), (5, 2):
        mask = make_normal(*taps) > 0
        mask[taps[0] // 2, taps[1] // 2] = mask[(taps[0] - 1) // 2, (taps[1] - 1) // 2] = True  # no empty window
        names = modules | {
            "x": make_normal(17, 20, dtype=np.float64),
            "nhwc": make_normal(2, 17, 20, 3),
            "nchw": torch.tensor(make_normal(2, 3, 17, 20)),
            "mask": mask,
            "kernel": torch.tensor(mask).float(),
            "heights": make_normal(*taps, seed=1, dtype=np.float64),
            "filters": make_normal(*taps, 3),
            "swapped": [(size // 2, (size - 1) // 2) for size in taps],
        }
        np.testing.assert_array_equal(
            np.asarray(eval(vicinal_call, names)), np.asarray(eval(library_call, names)), strict=True
        )
