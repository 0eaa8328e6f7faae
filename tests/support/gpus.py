"""A simulated machine with GPUs and a toolchain, for the checks of Triton's availability."""

import contextlib
import sysconfig
from unittest import mock

import pytest
import torch

from vicinal.runtime import registry, triton_support


def clear_availability_caches():
    registry._load_kernels.cache_clear()
    for name in ("_find_package_problem", "_find_toolchain_problem", "_find_gpu_problem"):
        getattr(triton_support, name).cache_clear()


@contextlib.contextmanager
def simulate_gpus(monkeypatch, directory, capabilities):
    """Yields Triton's mock driver. `directory` gets the only `gcc` and `Python.h`."""
    triton = pytest.importorskip("triton")  # before TRITON_INTERPRET is unset, like the kernels
    registry.kernel_table()
    (directory / "gcc").touch(0o755)
    (directory / "Python.h").touch()
    with monkeypatch.context() as patch:
        for name in ("TRITON_INTERPRET", "CC", "CPATH", "C_INCLUDE_PATH"):
            patch.delenv(name, raising=False)
        patch.setenv("PATH", str(directory))
        patch.setattr(triton_support, "sysconfig", mock.Mock(wraps=sysconfig, get_path=lambda *_: str(directory)))
        patch.setattr(triton.runtime, "driver", driver := mock.Mock())
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        patch.setattr(torch.cuda, "get_device_name", lambda index: f"GPU {index}")
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[torch.device(device).index])
        clear_availability_caches()
        try:
            yield driver.active
        finally:
            clear_availability_caches()
