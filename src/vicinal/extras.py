"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raise a failed import in the block with a message that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this part of vicinal needs {error.name}; install it with: pip install "vicinal[{extra}]"', name=error.name
        ) from error
