"""Helpers that run `vicinal morph` in the working directory."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.main import get_command

import vicinal as vc
from vicinal.cli.app import app

OPERATIONS = "dilate", "erode", "open", "close", "gradient", "top-hat", "black-hat"
_COMMAND = get_command(app)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_morph(arguments):
    _COMMAND.main(["morph", *arguments.split()], standalone_mode=False)


def assert_rejected(arguments, message):
    """The command raises, and changes no file."""
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises((ValueError, OSError), match=message):
        run_morph(arguments)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def make_noise(*shape, dtype=np.uint8):
    values = np.random.default_rng(shape).integers(0, 60000, shape)
    return values > 45000 if dtype is bool else values.astype(dtype)


def dilate_colors(x, color_count=None):
    """Dilate `[H, W]` or `[H, W, C]` by `disk(1)`; the bands after `color_count` are copied."""
    y = vc.dilation2d(x, vc.disk(1), data_format="channels_last")
    return y if color_count is None else np.dstack([y[..., :color_count], x[..., color_count:]])


def assert_identical(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def load_image(name):
    with Image.open(name) as image:
        image.load()
        return image
