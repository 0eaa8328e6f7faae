"""JAX's private, experimental and recent interfaces, which are checked once on import."""

import jax

from vicinal.frameworks.versions import require_interfaces

with require_interfaces(jax, "0.10 to 0.11"):
    from jax._src.lib import _jax
    from jax.experimental.buffer_callback import buffer_callback
    from jax.interpreters import mlir

    collect_garbage = _jax.collect_garbage
    # These are used through instances elsewhere.
    _ = jax.core.ShapedArray((), "float32").manual_axis_type, mlir.LoweringParameters().for_export

__all__ = ["buffer_callback", "collect_garbage"]
