"""Waits for asynchronous computations before the interpreter is finalized.

During finalization, Python terminates any thread that acquires the GIL. In one of XLA's, that aborts the process.
"""

import atexit
import contextlib
import functools

import jax
import numpy as np


@functools.cache
def register_exit_handler() -> None:
    atexit.register(_wait_for_computations)


def _wait_for_computations() -> None:
    """The new computation is queued behind those whose results were discarded."""
    mesh = jax.sharding.Mesh(jax.local_devices(backend="cpu"), "devices")
    with jax.set_mesh(mesh):
        barrier = jax.device_put(np.zeros(mesh.size, np.float32), jax.P("devices")).sum()
    for array in (barrier, *jax.live_arrays("cpu")):
        with contextlib.suppress(RuntimeError):  # of a failed computation whose result the program never read
            array.block_until_ready()
