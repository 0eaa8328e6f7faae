"""Inputs and comparisons that the tests of the Triton kernels share."""

import dataclasses
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_integers
from tests.support.assertions import assert_close

interpreter = pytest.importorskip("triton.runtime.interpreter")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIRST, LAST = {"data_format": "channels_first"}, {"data_format": "channels_last"}


def set_interpreter_options(monkeypatch, **options):
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, **options))


def compute_results(f, arrays, device, needs_grad):
    tensors = [torch.as_tensor(array).to(device, copy=True) for array in arrays]
    leaves = [tensor.requires_grad_() for tensor in tensors if needs_grad and tensor.is_floating_point()]
    outputs = f(*tensors)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if leaves:
        outputs += torch.autograd.grad(
            outputs[0], leaves, torch.tensor(make_integers(*outputs[0].shape)).to(outputs[0])
        )
    return [output.detach().cpu() for output in outputs]


def assert_matches_cpu(f, *arrays, tolerance=0.0, needs_grad=True):
    with vc.use_backend("triton"):
        actual_results = compute_results(f, arrays, DEVICE, needs_grad)
    for actual, expected in zip(actual_results, compute_results(f, arrays, "cpu", needs_grad), strict=True):
        assert actual.dtype == expected.dtype and (actual.stride() == expected.stride() or not actual.numel())
        if actual.is_floating_point():
            assert_close(actual.double(), expected.double(), tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)


def insert_special_values(array, values=(np.nan, np.inf, -np.inf, -np.inf)):
    indices = np.random.default_rng(array.size).choice(array.size, max(len(values), array.size // 20), replace=False)
    array.flat[indices] = np.resize(values, len(indices))
    return array


def make_neighbors(point_count, *shape, dtype=np.int32):
    """With empty slots, duplicate indices, and one row without neighbors."""
    neighbors = np.random.default_rng(point_count).integers(-1, point_count, shape).astype(dtype)
    neighbors[..., 0, :] = -1
    return neighbors


@contextmanager
def use_determinism(mode):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def make_batch(*sizes):
    return np.repeat(np.arange(len(sizes)), sizes)
