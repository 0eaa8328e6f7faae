"""Fixtures for the tests of the Triton kernels."""

import math

import pytest

from tests.support.triton_kernels import set_interpreter_options, use_determinism
from vicinal.frameworks.torch import library
from vicinal.kernels.triton.points import bvh, knn
from vicinal.runtime import device
from vicinal.runtime.executables import clear_executables
from vicinal.runtime.registry import get_default_backend


@pytest.fixture(autouse=True)
def disable_overflow_checks(monkeypatch):
    """The interpreter would spend half its time on an overflow check whose result it discards."""
    set_interpreter_options(monkeypatch, sanitize_overflow=False)


@pytest.fixture(autouse=True)
def clear_prepared_calls():
    """A replay would ignore the tile sizes and functions that a test patches."""
    clear_executables()
    yield
    clear_executables()


@pytest.fixture(params=[False, True], ids=["atomic", "deterministic"])
def determinism_mode(request):
    with use_determinism(request.param):
        yield


@pytest.fixture(params=[False, True], ids=["brute force", "tree"])
def search_algorithm(request, monkeypatch):
    """Small tiles, so that a small cloud has a deep tree."""
    monkeypatch.setattr(bvh, "_MAX_BRUTE_FORCE_POINTS", 0 if request.param else math.inf)
    monkeypatch.setattr(bvh, "_TILE_SIZE", 4)
    for name, size in {"_PACKET_SIZE": 32, "_LEAF_SIZE": 16, "_MAX_BUFFER_SIZE": 4}.items():
        monkeypatch.setattr(knn, name, size)


@pytest.fixture
def meta_as_cuda(monkeypatch):
    """The default kernels for CUDA run on meta tensors, which have no values. Launches are skipped."""
    monkeypatch.setattr(library, "is_plain", lambda inputs: True)
    monkeypatch.setattr(device, "get_default_backend", lambda op, _: get_default_backend(op, "cuda"))
    monkeypatch.setattr("triton.KernelInterface.__getitem__", lambda kernel, grid: lambda *_, **__: None)
    monkeypatch.setattr("triton.JITFunction.warmup", lambda kernel, *_, **__: kernel)
