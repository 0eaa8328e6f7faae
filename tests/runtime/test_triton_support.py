"""Where Triton cannot work, CUDA tensors default to the "torch" back end, and the reason is reported."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch

import vicinal as vc
from tests.support.gpus import simulate_gpus
from vicinal.runtime import triton_support
from vicinal.runtime.registry import get_backend, get_default_backend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton's toolchain is checked only on Linux")


@pytest.fixture
def driver(monkeypatch, tmp_path):
    with simulate_gpus(monkeypatch, tmp_path, [(8, 0), (7, 5)]) as driver:
        yield driver


def get_defaults():
    return [get_default_backend("knn", device) for device in ("cuda", "cuda:0", "cuda:1")]


def assert_unavailable(reason):
    assert get_defaults() == ["torch"] * 3 and "triton" not in vc.available_backends()
    with pytest.raises(ValueError, match=f"no back end 'triton', since .*{reason}"), vc.use_backend("triton"):
        pass


def test_an_old_gpu_alone_falls_back(driver):
    assert get_defaults() == ["triton", "triton", "torch"]
    get_backend("triton").check_device("cuda:0")
    with pytest.raises(NotImplementedError, match=r"cannot run on cuda:1, since .* 8\.0 or later, and cuda:1 has 7\.5"):
        get_backend("triton").check_device("cuda:1")
    with mock.patch("torch.cuda.current_device", lambda: 1):
        assert get_defaults() == ["torch", "triton", "torch"]


def test_rocm_has_no_minimum_capability(driver):
    with mock.patch("torch.version.hip", "7.0"):
        assert get_defaults() == ["triton"] * 3


def test_each_gpu_is_checked_once(driver):
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)) as get_capability:
        assert get_defaults() == get_defaults() == ["triton"] * 3
    assert get_capability.call_count == driver.get_current_target.call_count == 2


def test_no_gpu_is_queried_before_cuda_is_initialized(driver):
    with mock.patch("torch.cuda.is_initialized", lambda: False), mock.patch("torch.cuda.current_device") as get_device:
        assert "triton" in vc.kernel_table()["knn"] and get_default_backend("knn", "cuda") == "triton"
        assert vc.max_pool1d(torch.tensor([1.0, 2.0]), 2).item() == 2
    assert not get_device.called and not driver.mock_calls


@pytest.mark.parametrize(("name", "reason"), [("gcc", "neither gcc nor clang"), ("Python.h", r"has no Python\.h")])
def test_an_incomplete_toolchain_falls_back(name, reason, driver, tmp_path):
    (tmp_path / name).unlink()
    assert_unavailable(reason)
    with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
        assert "triton" in vc.available_backends()


def test_cc_takes_precedence_over_the_path(driver):
    with mock.patch.dict("os.environ", CC="absent-cc"):
        assert_unavailable("CC is 'absent-cc'")


def test_headers_may_be_on_the_compiler_search_path(driver, tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "Python.h").rename(tmp_path / "include" / "Python.h")
    with mock.patch.dict("os.environ", CPATH=str(tmp_path / "include")):
        assert get_default_backend("knn", "cuda:0") == "triton"


def test_a_custom_build_function_needs_no_compiler(driver, tmp_path):
    (tmp_path / "gcc").unlink()
    with mock.patch("triton.knobs.build", mock.Mock(impl=print)):
        assert get_default_backend("knn", "cuda:0") == "triton"


@pytest.mark.parametrize(("version", "is_supported"), [("3.5.1", False), ("3.6.0", True), ("3.10.0+git1", True)])
def test_an_old_triton_falls_back(version, is_supported, driver, tmp_path):
    (source := tmp_path / "__init__.py").write_text(f"__version__ = '{version}'\n")
    with mock.patch.object(triton_support, "find_spec", lambda name: ModuleSpec(name, None, origin=str(source))):
        if is_supported:
            assert get_default_backend("knn", "cuda:0") == "triton"
        else:
            assert_unavailable(r"Triton 3\.6 or later, and 3\.5 is installed")


def test_a_driver_that_fails_to_load_falls_back(driver):
    driver.get_current_target.side_effect = AssertionError("libcuda.so cannot found!")
    assert get_defaults() == ["torch"] * 3
    with pytest.raises(NotImplementedError, match=r"cannot load its GPU driver \(AssertionError: libcuda"):
        get_backend("triton").check_device("cuda:0")
