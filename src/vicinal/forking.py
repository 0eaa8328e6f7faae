"""Makes `fork` wait while another thread imports a back end or compiles a kernel.

The child would inherit that thread's locks without the thread, and its first call would deadlock.
"""

import importlib
import logging  # noqa: F401 (see the end of this module)
import os
import sys
import threading
from contextlib import ExitStack
from types import ModuleType

_import_lock = threading.RLock()
_held_locks: list[ExitStack] = []


def import_lazily(name: str) -> ModuleType:
    """`importlib.import_module` for a module that is first needed during a call, on whichever thread."""
    with _import_lock:
        return importlib.import_module(name)


def _acquire_locks() -> None:
    locks = ExitStack()
    try:
        locks.enter_context(_import_lock)
        if compiler_lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
            locks.enter_context(compiler_lock)
    finally:  # Python forks even if a Ctrl-C ends the wait
        _held_locks.append(locks)


def _release_locks() -> None:
    _held_locks.pop().close()


# Hooks run in reverse order of registration. This one must wait before `logging`'s takes the lock that the other
# thread needs to finish, so `logging` is imported first.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
