"""JAX arrays and tracers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vicinal.frameworks import numpy
from vicinal.frameworks.base import draw_seeded_noise, make_missing_seed_error, parse_seed
from vicinal.frameworks.jax import interfaces, primitives  # noqa: F401 (interfaces checks JAX's version first)
from vicinal.frameworks.jax.sharding import take_rows  # noqa: F401 (a member of the adapter)
from vicinal.frameworks.jax.symbolic import unwrap_sizes, wrap_sizes
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Op
from vicinal.runtime.registry import active_backend

PREFERS_CHANNELS_FIRST = False

broadcast_like = numpy.broadcast_like
get_compute_dtype = numpy.get_compute_dtype
get_dtype_name = numpy.get_dtype_name
get_product_dtype = numpy.get_product_dtype
resolve_sizes = wrap_sizes

clip = jnp.clip
expm1 = jnp.expm1
sigmoid = jax.nn.sigmoid
sum = jnp.sum
where = jnp.where


def call(op: Op, attrs: Any, *inputs: Array) -> Any:
    if any(isinstance(array, jax.core.Tracer) for array in inputs):
        attrs = unwrap_sizes(attrs)
    return primitives.call(active_backend.get(), op, attrs, *inputs)


def get_shape(array: Array) -> Shape:
    return wrap_sizes(array.shape) if isinstance(array, jax.core.Tracer) else array.shape


def reshape(array: Array, shape: Shape) -> Array:
    return jnp.reshape(array, unwrap_sizes(shape))


def swapaxes(array: Array, a: int, b: int) -> Array:
    return jnp.swapaxes(array, a, b)


def asarray(name: str, value: object) -> Array:
    if isinstance(value, jax.Array):
        return value
    array = numpy.asarray(name, value)
    canonical = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))  # a copy, since JAX may read it later
    if array.dtype.kind in "iu" and canonical.dtype != array.dtype and (canonical != array).any():
        entry = array[canonical != array][0]
        raise ValueError(f"{name} holds {entry}, which overflows {canonical.dtype}; enable jax_enable_x64")
    return jax.device_put(canonical, may_alias=True)


def get_concrete_value(array: Array) -> np.ndarray | None:
    return None if isinstance(array, jax.core.Tracer) else np.asarray(array)


def is_differentiated(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


def draw_noise(seed: Any, like: Array) -> Array:
    if isinstance(seed, jax.Array):
        is_integer = seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer)  # jax.jit traces a Python int as one
        return jax.random.exponential(jax.random.key(seed) if is_integer else seed, like.shape[:-1], get_widest_float())
    if seed is None and isinstance(jax.device_put(like), jax.core.Tracer):
        raise make_missing_seed_error()
    if any(map(jax.export.is_symbolic_dim, like.shape)):
        return draw_noise(jax.random.key(np.random.default_rng(parse_seed(seed)).integers(2**31)), like)
    return asarray("noise", draw_seeded_noise(seed, like.shape[:-1]))


def get_widest_float() -> str:
    return "float64" if jax.config.jax_enable_x64 else "float32"  # type: ignore[attr-defined]


def astype(array: Array, dtype_name: str) -> Array:
    dtype_name = get_widest_float() if dtype_name == "float64" else dtype_name
    return array if get_dtype_name(array) == dtype_name else array.astype(dtype_name)


def find_nonzero(mask: Array) -> Array:
    """On the host, because `jnp.nonzero` would recompile for every result size."""
    indices = numpy.find_nonzero(np.asarray(mask))
    return jax.device_put(indices, mask.device if mask.committed and len(mask.devices()) == 1 else None)
