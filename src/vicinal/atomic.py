"""Atomic file writes."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_SPACE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path with the name of `target`. It replaces `target` only if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(prefix=".vicinal-", dir=target.parent) as directory:
            temporary_path = Path(directory, target.name)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary_path, target)
    except OSError as error:
        if error.errno in _NO_SPACE_ERRORS:
            error.filename = str(target)
        raise
