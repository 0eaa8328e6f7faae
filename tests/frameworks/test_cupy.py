"""CuPy arrays, through a stub over CPU memory and mock CUDA streams."""

import contextlib
import dataclasses
import importlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.conformance import CASES, check_case
from tests.support import cupy_stub as cupy
from tests.support.arrays import make_normal
from vicinal import frameworks
from vicinal.runtime import registry
from vicinal.runtime.device_constants import get_host_values

X, FILTER = make_normal(5, 6, 2), make_normal(3, 3, 2)


@pytest.fixture(autouse=True)
def install_stub(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(registry, "_registered", {})
    frameworks._find_adapter.cache_clear()
    yield
    sys.modules.pop("vicinal.frameworks.cupy", None)
    frameworks._find_adapter.cache_clear()


@pytest.fixture
def active_streams(monkeypatch):
    """Loads the adapter for CPU memory, and returns the stack of PyTorch's current streams."""
    with mock.patch("torch.cuda.is_available", lambda: True):
        adapter = importlib.import_module("vicinal.frameworks.cupy")
    assert adapter._get_current_device() == torch.device("cuda:0")
    streams = []

    @contextlib.contextmanager
    def use_stream(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    monkeypatch.setattr(adapter, "_get_current_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: "default")
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda pointer, device: pointer)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    with vc.use_backend("torch"):  # it takes tensors, like the back ends of a GPU
        yield streams


class CuPyDriver:
    """Passes the first `numpy_count` arrays as NumPy arrays."""

    def __init__(self, numpy_count):
        self.numpy_count = numpy_count

    def run(self, program, arrays):
        names = list(arrays)[min(self.numpy_count, len(arrays) - 1) :]
        results = program(arrays | {name: cupy.ndarray(arrays[name].copy()) for name in names})
        assert all(type(result) is cupy.ndarray for result in results.values())
        return {name: result.values for name, result in results.items()}


@pytest.mark.parametrize("numpy_count", [0, 1])
@pytest.mark.parametrize("operator", sorted({case.operator for case in CASES}))
def test_conformance(operator, numpy_count, active_streams):
    cases = [case for case in CASES if case.operator == operator]
    for case in cases[numpy_count :: 1 + len(cases) // 8] or cases:
        check_case(dataclasses.replace(case, gradients={}), CuPyDriver(numpy_count))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: vc.conv2d(x, FILTER[..., None], bias=0.5, activation="elu"), X),
        (lambda x: vc.conv2d(x, FILTER[..., None], activation="sigmoid"), X),
        (lambda x: vc.conv2d(x, FILTER[..., None], activation="prelu", alpha=[0.1]), X),
        (lambda x: vc.opening(x, vc.disk(1)), X.astype(np.float16)),
        (lambda x: vc.top_hat(x, np.round(FILTER * 90)), (np.abs(X) * 80).astype(np.uint8)),
        (lambda x: vc.top_hat(x, np.round(FILTER * 90)), (X * 2.0**61).astype(np.int64)),
        (lambda x: vc.idiss_sample(x, vc.knn(x, 3)[0], 4, seed=1), X.reshape(-1, 3)),
    ],
)
def test_numpy_operands_and_the_default_layout_are_as_for_numpy(function, x, active_streams):
    actual = function(cupy.ndarray(x)).values
    with vc.use_backend("reference"):
        expected = function(x)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-5 if x.dtype.kind == "f" else 0)


@pytest.mark.parametrize(("pointer", "expected_stream"), [(0, "default"), (1, "default"), (2, 2), (4096, 4096)])
def test_kernels_share_the_memory_and_the_stream(pointer, expected_stream, active_streams, monkeypatch):
    calls = []
    vc.register_kernel("avg_pool", "torch")(
        lambda plan, x, y: calls.append((x.data_ptr(), y.data_ptr(), *active_streams))
    )
    monkeypatch.setattr(cupy.state, "stream_pointer", pointer)
    x = cupy.ndarray(X[1:, ::2])
    y = vc.avg_pool2d(x=x, window=2)
    assert calls == [(x.values.ctypes.data, y.values.ctypes.data, expected_stream)] and not active_streams


def test_a_numpy_footprint_reaches_the_kernel_as_a_constant(active_streams, monkeypatch):
    heights = []
    vc.register_kernel("dilation", "triton")(lambda plan, x, filter, y: heights.append(get_host_values(filter)))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with vc.use_backend("triton"):
        vc.dilation2d(cupy.ndarray(X), vc.disk(1))
    np.testing.assert_array_equal(heights[0][..., 0] == 0, vc.disk(1))
    assert not sys.modules["vicinal.frameworks.cupy"]._uploaded_tensors


def test_values_are_read_after_the_current_stream(active_streams, monkeypatch):
    monkeypatch.setattr(cupy.state, "stream_pointer", 4096)
    indices = vc.farthest_point_sample(cupy.ndarray(X[:, 0]), 1, batch=cupy.ndarray([0, 0, 1, 1, 1]))
    assert indices.values.tolist() == [0, 2]
    torch.cuda.current_stream().wait_stream.assert_called_with(4096)


def test_strides_that_torch_rejects_are_copied(active_streams):
    records = np.zeros(X.shape, [("value", X.dtype), ("flag", np.uint8)])
    records["value"] = X
    for x in (X[::-1, :, ::-1], records["value"]):
        np.testing.assert_array_equal(vc.dilation2d(cupy.ndarray(x), FILTER).values, vc.dilation2d(x.copy(), FILTER))


def test_managed_memory_bypasses_dlpack(active_streams):
    x, expected, as_tensor = cupy.ndarray(X, dlpack_device_type=13), vc.max_pool2d(X, 2), torch.as_tensor
    with mock.patch("torch.as_tensor", lambda value, **options: as_tensor(X if value is x else value, **options)):
        np.testing.assert_array_equal(vc.max_pool2d(x, 2).values, expected)


def test_invalid_calls_name_the_cause(active_streams, monkeypatch):
    x = cupy.ndarray(X)
    with pytest.raises(TypeError, match=r"^dilation2d: the arguments mix torch tensors and CuPy arrays"):
        vc.dilation2d(x, torch.tensor(FILTER))
    with pytest.raises(TypeError, match=r"argument 0 is a CuPy array; view it with torch\.from_dlpack"):
        vc.grad(lambda x: x)(x)
    monkeypatch.setattr(cupy.state, "device_id", 1)
    with pytest.raises(ValueError, match=r"^max_pool2d: x is on GPU 0, but CuPy's current device is 1"):
        vc.max_pool2d(x, 2)


def test_a_cuda_build_of_torch_is_required(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="finds no GPU; install a CUDA build"):
        vc.max_pool2d(cupy.ndarray(X), 2)
    with monkeypatch.context() as patch, pytest.raises(ModuleNotFoundError, match="PyTorch, which is not installed"):
        patch.setitem(sys.modules, "torch", None)
        vc.max_pool2d(cupy.ndarray(X), 2)
