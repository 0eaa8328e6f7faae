"""The error for a framework whose version lacks an interface that vicinal needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def require_interfaces(package: ModuleType, tested_range: str) -> Iterator[None]:
    """Turn a missing module or attribute inside the block into an error that names the installed version."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        name = package.__name__
        raise ImportError(
            f"{name} {package.__version__} lacks an interface that vicinal needs ({error}); "
            f"install a tested version: {name} {tested_range}"
        ) from error
