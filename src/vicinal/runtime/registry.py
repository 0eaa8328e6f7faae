"""Back ends, their kernels, and the selection of a back end for a call."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal, TypeVar

from vicinal.forking import import_lazily
from vicinal.ops import OPS
from vicinal.runtime import triton_support
from vicinal.runtime.executables import clear_executables

Kernel = Callable[..., None]
K = TypeVar("K", bound=Kernel)


@dataclass(frozen=True, eq=False)
class Backend:
    """What a back end's kernels take, and whether they can run on this machine.

    Attributes:
        name: The name that `use_backend` and `register_kernel` take.
        array_kind: "numpy" if the kernels take NumPy arrays, or "torch" if they take torch tensors.
        devices: The device types that the kernels support, such as "cpu" and "cuda"; None for all.
        get_unavailable_reason: Returns None if the back end can be used, or else the reason.
        load_kernels: Returns the kernels by op name. It is called once, when a kernel is first needed.
        device_hint: Ends the error message for arrays on an unsupported device.
        get_device_unavailable_reason: As `get_unavailable_reason`, for one device, such as "cuda:1".
    """

    name: str
    array_kind: Literal["numpy", "torch"] = "numpy"
    devices: Container[str] | None = ("cpu",)
    get_unavailable_reason: Callable[[], str | None] = lambda: None
    load_kernels: Callable[[], Mapping[str, Kernel]] = lambda: {}
    device_hint: str = "move them to a supported device"
    get_device_unavailable_reason: Callable[[str], str | None] = lambda device: None

    def __post_init__(self) -> None:
        if self.array_kind not in ("numpy", "torch"):
            raise ValueError(f"Backend: array_kind is {self.array_kind!r}; it must be 'numpy' or 'torch'")
        if isinstance(self.devices, str):
            raise TypeError(f"Backend: devices is {self.devices!r}; it must be a collection, such as ('cuda',)")
        if self.array_kind == "numpy" and not self.supports_device("cpu"):
            raise ValueError(f"Backend: devices is {self.devices!r}, which needs array_kind='torch'")

    def supports_device(self, device_type: str) -> bool:
        is_listed = self.devices is None or device_type in self.devices
        return is_listed and (self.array_kind == "torch" or device_type == "cpu")

    def check_device(self, device: str) -> None:
        """`device` is a device type, with or without an index."""
        device_type = device.partition(":")[0]
        if not self.supports_device(device_type):
            hint = "it runs on the host, so move them with .cpu()" if self.array_kind == "numpy" else self.device_hint
            raise NotImplementedError(f"the back end {self.name!r} does not support arrays on {device_type}; {hint}")
        if reason := self.get_device_unavailable_reason(device):
            raise NotImplementedError(f"the back end {self.name!r} cannot run on {device}, since {reason}")


class _TritonDevices:
    def __contains__(self, device_type: object) -> bool:
        return device_type in ("cuda", "meta") or triton_support.is_interpreted()


def _require_package(package: str) -> Callable[[], str | None]:
    return functools.cache(lambda: None if find_spec(package) else f"it needs {package}")


def _load_from(module: str) -> Callable[[], Mapping[str, Kernel]]:
    return lambda: import_lazily(f"vicinal.kernels.{module}").KERNELS


_BUILT_IN = (
    Backend("cpu", load_kernels=_load_from("cpu")),
    Backend("reference", load_kernels=_load_from("reference")),
    Backend(
        "triton",
        "torch",
        _TritonDevices(),
        triton_support.get_unavailable_reason,
        _load_from("triton"),
        "it needs CUDA tensors, so move them, or set TRITON_INTERPRET=1 to interpret its kernels",
        triton_support.get_device_unavailable_reason,
    ),
    Backend("torch", "torch", None, _require_package("torch"), _load_from("reference.namespaces.torch")),
    Backend(
        "tensorflow",
        get_unavailable_reason=_require_package("tensorflow"),
        load_kernels=_load_from("reference.namespaces.tensorflow"),
    ),
)
_backends = {backend.name: backend for backend in _BUILT_IN}
_registered: dict[tuple[str, str], Kernel] = {}
active_backend: ContextVar[str | None] = ContextVar("vicinal_backend", default=None)
"""None selects the default for the arguments' device."""


def register_backend(backend: Backend) -> None:
    """Add a back end, or replace one that was added under the same name."""
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend: backend is a {type(backend).__name__}; it must be a vicinal.Backend")
    if any(backend.name == built_in.name for built_in in _BUILT_IN):
        raise ValueError(f"register_backend: {backend.name!r} is built in; use register_kernel to replace a kernel")
    _backends[backend.name] = backend


def register_kernel(op: str, backend: str) -> Callable[[K], K]:
    """A decorator that adds or replaces the kernel for `op` (a key of `kernel_table()`) on `backend`.

    The kernel is called as `kernel(plan, *inputs, *outputs)`. It fills the outputs, or raises NotImplementedError with
    the reason. It gets the kind of array that its `Backend` declares; for a name without one, NumPy arrays. Whatever
    the caller's layout, every array but a weight is a `[batch, *spatial, channels]` view.
    """
    if op not in OPS:
        raise ValueError(f"register_kernel: there is no op {op!r}; choose from {list(OPS)}")

    def register(kernel: K) -> K:
        _registered[op, backend] = kernel
        clear_executables()
        return kernel

    return register


def get_backend(name: str) -> Backend:
    return _backends.get(name) or _make_implicit_backend(name)


_make_implicit_backend = functools.cache(Backend)


def available_backends() -> list[str]:
    """The names that `use_backend` accepts: the built-in back ends that can run here, then any registered ones."""
    names = dict.fromkeys([*_backends, *(name for _, name in _registered)])
    return [name for name in names if not get_backend(name).get_unavailable_reason()]


def get_unavailable_backends() -> dict[str, str]:
    """The reason for each back end that cannot run here."""
    return {name: reason for name, backend in _backends.items() if (reason := backend.get_unavailable_reason())}


@contextmanager
def activate_backend(name: str | None) -> Iterator[None]:
    if name is not None and name not in available_backends():
        reason = f", since {_backends[name].get_unavailable_reason()}" if name in _backends else ""
        raise ValueError(f"use_backend: there is no back end {name!r}{reason}; choose from {available_backends()}")
    token = active_backend.set(name)
    try:
        yield
    finally:
        active_backend.reset(token)


def kernel_table() -> dict[str, list[str]]:
    """For each op, the back ends that have a kernel for it."""
    return {op: [backend for backend in available_backends() if _get_kernel(op, backend)] for op in OPS}


def get_default_backend(op: str, device: str) -> str:
    """`device` is a device type, with or without an index."""
    device_type = device.partition(":")[0]
    if device_type == "cpu":
        return "cpu"
    can_use_triton = device_type == "cuda" and not triton_support.get_device_unavailable_reason(device)
    return "triton" if can_use_triton and _get_kernel(op, "triton") else "torch"


def find_kernel(op: str, backend: str) -> Kernel:
    kernel = _get_kernel(op, backend)
    if kernel is None:
        raise NotImplementedError(
            f"the back end {backend!r} has no kernel for {op!r}; these have one: {kernel_table()[op]}"
        )
    return kernel


def _get_kernel(op: str, backend: str) -> Kernel | None:
    return _registered.get((op, backend)) or _load_kernels(get_backend(backend)).get(op)


@functools.cache
def _load_kernels(backend: Backend) -> Mapping[str, Kernel]:
    return {} if backend.get_unavailable_reason() else backend.load_kernels()
