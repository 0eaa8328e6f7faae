"""JAX's operations, to which an op is lowered on an accelerator."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from numpy.typing import DTypeLike

from vicinal.kernels.reference.namespaces.numpy import MAX_UNROLLED_ITERATIONS, Integer, Namespace, State
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array
from vicinal.ops.window import Axes


@dataclass
class _Correlation:
    xp: Namespace
    axes: Axes
    filter_shape: Shape
    groups: int

    def forward(self, x: Array, filter: Array) -> Array:
        spatial = "DHW"[-len(self.axes) :]
        x, padding = _pad_symbolic_axes(x, self.axes)
        return lax.conv_general_dilated(
            x,
            filter,
            [axis.stride for axis in self.axes],
            padding,
            rhs_dilation=[axis.dilation for axis in self.axes],
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=self.groups,
            precision="highest" if self.filter_shape[-2] == 1 else None,  # an average must not round its pixels
        )

    def backprop_input(self, dy: Array, filter: Array) -> Array:
        shape = dy.shape[0], *(axis.size for axis in self.axes), self.groups * self.filter_shape[-2]
        return jax.linear_transpose(lambda x: self.forward(x, filter), self.xp.full(shape, 0, dy.dtype))(dy)[0]

    def backprop_filter(self, x: Array, dy: Array) -> Array:
        template = self.xp.full(self.filter_shape, 0, x.dtype)
        return jax.linear_transpose(lambda filter: self.forward(x, filter), template)(dy)[0]


def _pad_symbolic_axes(x: Array, axes: Axes) -> tuple[Array, list[tuple[int, int]]]:
    """The input, and the padding that remains for `lax.conv_general_dilated`, which takes only constants."""
    if all(isinstance(axis.size, int) for axis in axes):
        return x, [(axis.before, axis.after) for axis in axes]
    # From this padded length, JAX derives the same expression for the output size as the plan did.
    lengths = [axis.out * axis.stride + axis.extent - 1 for axis in axes]
    pads = [(axis.before, length - axis.before - axis.size, 0) for axis, length in zip(axes, lengths)]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)]), [(0, 0)] * len(axes)


class JaxNamespace(Namespace):
    """Without `jax_enable_x64`, every 64-bit dtype is replaced by its 32-bit counterpart.

    Under `shard_map`, `full` varies over the operands' mesh axes. Otherwise a loop's initial state would differ in
    type from its result, and a transposed convolution would be summed across shards.
    """

    module = jnp

    def __init__(self, varying_axes: frozenset[Hashable]) -> None:
        self.varying_axes = tuple(varying_axes)
        self.index_dtype = jax.dtypes.canonicalize_dtype(jnp.int64)

    def astype(self, x: Array, dtype: DTypeLike) -> Array:
        return x.astype(jax.dtypes.canonicalize_dtype(dtype))

    def full(self, shape: Sequence[Integer], value: float, dtype: DTypeLike) -> Array:
        array = jnp.full(shape, value, jax.dtypes.canonicalize_dtype(dtype))
        return lax.pcast(array, self.varying_axes, to="varying")

    def einsum(self, subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b)

    def take(self, x: Array, indices: Integer, axis: int) -> Array:
        return jnp.take(x, indices, axis, mode="clip")

    def segment_sum(self, values: Array, segments: Array, segment_count: Integer) -> Array:
        return jax.ops.segment_sum(values, segments, segment_count)

    def accumulate(self, function: Callable[..., Array], *arrays: Array) -> Array:
        with jax.enable_x64(True):
            return super().accumulate(function, *arrays)

    def find_smallest(self, x: Array, count: int) -> Array:
        return lax.top_k(-x, count)[1]

    def searchsorted(self, ascending: Array, values: Array, side: str) -> Array:
        return super().searchsorted(ascending, values, side).astype(self.index_dtype)

    def fold(self, count: Integer, body: Callable[[State, Integer], State], state: State) -> State:
        is_static = isinstance(count, int)
        if is_static and count <= MAX_UNROLLED_ITERATIONS:
            return super().fold(count, body, state)
        unroll = MAX_UNROLLED_ITERATIONS if is_static else None
        return lax.fori_loop(0, count, lambda index, state: body(state, index), state, unroll=unroll)

    def map_range(self, count: int, function: Callable[[Integer], Array], dtype: DTypeLike) -> Array:
        return lax.map(function, self.arange(count))

    def iterate(self, body: Callable[[Array], tuple[Array, Array]], state: Array) -> Array:
        return lax.while_loop(lambda pair: pair[1], lambda pair: body(pair[0]), (state, self.full((), True, bool)))[0]

    def make_native_correlation(self, axes: Axes, filter_shape: Shape, groups: int) -> _Correlation:
        return _Correlation(self, axes, filter_shape, groups)
