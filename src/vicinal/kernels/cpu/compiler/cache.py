"""Machine code on disk.

Numba's own cache misses changes to callees and can mix entries up when two processes save at once. Here an
entry is one checksummed file that appears atomically, named by everything its code depends on.
"""

import contextlib
import hashlib
import pickle
import zlib
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from vicinal.atomic import write_atomically
from vicinal.kernels.cpu.compiler.target import CODEGEN


def get_cache_directory() -> Path:
    chosen = numba.config.CACHE_DIR
    return Path(chosen, "vicinal") if chosen else Path(user_cache_dir("vicinal", appauthor=False))


def load_entry(name: str) -> Any:
    """The entry, or None if it is absent or damaged."""
    if not _GENERATION:
        return None
    try:
        stored_name, entry = pickle.loads(zlib.decompress(_get_entry_path(name).read_bytes()))
    except (OSError, zlib.error):
        return None
    return entry if stored_name == name else None


def save_entry(name: str, entry: Any) -> None:
    """Store the entry if the cache directory is writable. Otherwise, the next process compiles again."""
    if not _GENERATION:
        return
    path = _get_entry_path(name)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(zlib.compress(pickle.dumps((name, entry))))


def compute_digest(*things: Any) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:20]


def _get_entry_path(name: str) -> Path:
    return get_cache_directory() / _GENERATION / name


def _hash_modules(directory: Traversable) -> Iterator[tuple[str, str]]:
    """The name and hash of each module below `directory`, which may be inside a zip file or hold bytecode alone."""
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")) and entry.is_file():
            yield entry.name, hashlib.sha256(entry.read_bytes()).hexdigest()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _hash_modules(entry)


def _compute_generation() -> str:
    """The key of all that machine code depends on, or "" in a frozen application, whose modules cannot be read."""
    root = files("vicinal")
    try:  # kernels inline the records and constants of ops/
        modules = [list(_hash_modules(root / package)) for package in ("kernels", "ops")]
    except OSError:
        return ""
    compiler = numba.__version__, llvmlite.__version__, CODEGEN.magic_tuple(), str(numba.config.OPT)
    return compute_digest(modules, compiler) if all(modules) else ""


_GENERATION = _compute_generation()  # now, because an upgrade may replace the files before the next compilation
