"""Selecting and configuring the device that the commands run on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vicinal.runtime.registry import get_default_backend


def choose_device(name: str | None) -> torch.device:
    """The device that `--device` names; by default, a GPU if there is one that our kernels can use."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_kernels = gpu_count > 0 and get_default_backend("knn", "cuda:0") == "triton"
    if name is None:
        return torch.device("cuda" if has_kernels else "cpu")
    if name.lower() == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name.lower())):
        raise ValueError(f"--device is {name}; it must be cpu, cuda or cuda:N")
    if int(match[1] or 0) >= gpu_count:
        available = f"no GPU beyond cuda:{gpu_count - 1}" if gpu_count else "no CUDA GPU; only cpu is available"
        raise ValueError(f"--device is {name}, but PyTorch finds {available}")
    if not has_kernels:
        raise ValueError(f"--device is {name}, but Triton cannot run on it; see `vicinal info`, or use --device cpu")
    return torch.device("cuda", int(match[1])) if match[1] else torch.device("cuda")


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Make GPU sums deterministic, as CPU sums are, and convert an out-of-memory error to a ValueError with advice."""
    enables_determinism = device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    if enables_determinism:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"{device} has too little free memory; split the cloud into tiles, or use --device cpu"
        ) from error
    finally:
        if enables_determinism:
            torch.use_deterministic_algorithms(False)
