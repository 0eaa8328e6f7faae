"""Whether Triton can run the kernels on this machine, and on each of its GPUs."""

import functools
import os
import re
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from vicinal.forking import import_lazily

MIN_VERSION = (3, 6)  # earlier versions cannot compile the kernels
MIN_COMPUTE_CAPABILITY = (8, 0)  # the oldest that Triton supports


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def get_unavailable_reason() -> str | None:
    """Why Triton cannot run on any device, or None. Imports neither PyTorch nor Triton."""
    return _find_package_problem() or (None if is_interpreted() else _find_toolchain_problem())


def get_device_unavailable_reason(device: str) -> str | None:
    """Why Triton cannot run on `device`, or None. "cuda" is the current GPU, if the process has initialized CUDA."""
    if device == "cuda" and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        device = f"cuda:{torch.cuda.current_device()}"
    if not device.startswith("cuda:") or is_interpreted():
        return None
    return get_unavailable_reason() or _find_gpu_problem(device)


@functools.cache
def _find_package_problem() -> str | None:
    spec = find_spec("torch") and find_spec("triton")
    if spec is None or spec.origin is None:
        return "it needs torch and triton"
    # Triton's distribution has another name in some builds of PyTorch, so the package metadata cannot be used.
    version = re.search(r"__version__ = ['\"](\d+)\.(\d+)", Path(spec.origin).read_text("utf-8"))
    if version and (int(version[1]), int(version[2])) < MIN_VERSION:
        return f"it needs Triton {_format_version(MIN_VERSION)} or later, and {version[1]}.{version[2]} is installed"
    return None


@functools.cache
def _find_toolchain_problem() -> str | None:
    """Triton compiles its launcher as a C extension. This is the search of `triton.runtime.build`."""
    build_knobs = getattr(sys.modules.get("triton.knobs"), "build", None)
    if sys.platform != "linux" or getattr(build_knobs, "impl", None):  # these locate a compiler in their own way
        return None
    compiler = os.environ.get("CC")
    if not any(map(shutil.which, ("gcc", "clang") if compiler is None else (compiler,))):
        cause = (
            "neither gcc nor clang is on PATH" if compiler is None else f"CC is {compiler!r}, which is not a program"
        )
        return f"Triton needs a C compiler for its launcher, and {cause}"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    directories = [sysconfig.get_path("include", scheme)]
    directories += (path for name in ("CPATH", "C_INCLUDE_PATH") for path in os.getenv(name, "").split(":") if path)
    if not any(Path(directory, "Python.h").exists() for directory in directories):
        return f"Triton needs Python's C headers (python3-dev) for its launcher, and {directories[0]} has no Python.h"
    return None


@functools.cache
def _find_gpu_problem(device: str) -> str | None:
    torch = import_lazily("torch")
    # On ROCm the capability encodes the architecture's name, and has no lower bound.
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        return (
            f"Triton needs compute capability {_format_version(MIN_COMPUTE_CAPABILITY)} or later, "
            f"and {device} has {_format_version(capability)}"
        )
    try:  # locates the driver's library and builds Triton's extension, as the first launch would
        import_lazily("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot load its GPU driver ({type(error).__name__}: {error})"
    return None


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
