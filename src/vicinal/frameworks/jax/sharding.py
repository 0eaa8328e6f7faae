"""Sharded operands.

On a mesh with explicit axes, an op runs inside `shard_map`. So a primitive sees only complete samples, and JAX derives
the shardings of tangents and gradients from the surrounding `reshard` calls.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, reshard

from vicinal.frameworks.base import drop_none
from vicinal.frameworks.jax.execution import Request
from vicinal.ops.batching import replace_x_shape
from vicinal.ops.op import Array, Arrays, Flags, Plan, Spec

MeshAxes = tuple[str, ...]  # those that partition one array axis


def match_varying_axes(arrays: Arrays) -> Arrays:
    """Under `shard_map`, a weight that all shards share must vary like the data, so that its gradients are summed."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    if not (all_axes := frozenset().union(*varying)):
        return arrays
    return [jax.lax.pcast(array, tuple(all_axes - axes), to="varying") for array, axes in zip(arrays, varying)]


def find_explicit_mesh(arrays: Arrays) -> AbstractMesh | None:
    """The mesh of the first array whose type is sharded."""
    for array in arrays:
        sharding = jax.typeof(array).sharding
        if sharding.spec.reduced or sharding.spec.unreduced or any(sharding.spec):
            return sharding.mesh
    return None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run_sharded(bind: Callable[..., Arrays], mesh: AbstractMesh, request: Request, *arrays: Array) -> Arrays:
    """`bind(*shards, request=...)` on each device's part of the batch. All other axes are gathered for the call."""
    plan, data_count = request.get_plan(arrays), sum(request.presence[: request.op.data_input_count])
    data, outputs = arrays[:data_count], drop_none(plan.outputs)
    batch_axes = _select_mesh_axes(mesh, data, 0, data[0].shape[0]) if _can_split_batch(request, plan, data) else ()
    attrs = replace_x_shape(request.attrs, lambda shape: (shape[0] // _count_shards(mesh, batch_axes), *shape[1:]))
    run = functools.partial(bind, request=request._replace(attrs=attrs))
    is_split = [index < data_count for index in range(len(arrays))]
    results = _map_shards(run, mesh, batch_axes, arrays, is_split, list(map(_is_weight_gradient, outputs)))
    return [reshard(y, NamedSharding(mesh, _infer_partition(mesh, spec, data))) for spec, y in zip(outputs, results)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def run_mapped_shards(
    run_examples: Callable[..., Arrays], mesh: AbstractMesh, request: Request, is_mapped: Flags, *arrays: Array
) -> Arrays:
    """`run_examples(request, is_mapped, *shards)` on each device's part of the leading axis, which `vmap` maps."""
    mapped = list(itertools.compress(arrays, is_mapped))
    mesh_axes = _select_mesh_axes(mesh, mapped, 0, mapped[0].shape[0])
    is_summed = [False for _ in drop_none(request.get_example_plan(arrays, is_mapped).outputs)]
    return _map_shards(
        functools.partial(run_examples, request, is_mapped), mesh, mesh_axes, arrays, is_mapped, is_summed
    )


def take_rows(array: Array, indices: Array) -> Array:
    """`Framework.take_rows`. The result is sharded like `indices`."""
    mesh = find_explicit_mesh([array, indices])
    index = (indices,) if array.ndim == 2 else (jnp.arange(array.shape[0])[:, None, None], indices)
    sharding = None if mesh is None else NamedSharding(mesh, jax.typeof(indices).sharding.spec)
    return jnp.asarray(array).at[index].get(out_sharding=sharding)


def _map_shards(
    run: Callable[..., Arrays],
    mesh: AbstractMesh,
    mesh_axes: MeshAxes,
    arrays: Arrays,
    is_split: Flags,
    is_summed: Flags,
) -> Arrays:
    """Each input is split on its leading axis or replicated. Each output is summed over the shards or concatenated."""
    split = jax.P(mesh_axes or None)
    in_specs = tuple(split if flag else jax.P() for flag in is_split)
    # Without a mesh in the context, JAX cannot batch the transpose of a reshard of an array that has no mesh.
    arrays = [
        reshard(array, NamedSharding(mesh, spec)) if any(spec) or find_explicit_mesh([array]) else array
        for array, spec in zip(arrays, in_specs)
    ]
    if not mesh_axes:
        return run(*arrays)

    def run_shard(*shards: Array) -> Arrays:
        results = run(*match_varying_axes(shards))
        return [jax.lax.psum(y, mesh_axes) if flag else y for y, flag in zip(results, is_summed)]

    out_specs = [jax.P() if flag else split for flag in is_summed]
    return jax.shard_map(run_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names={*mesh_axes})(*arrays)


def _can_split_batch(request: Request, plan: Plan, data: Arrays) -> bool:
    has_batch_axis = data[0].ndim == plan.layout.spatial_dims + 2
    # A sampler's noise is passed as a weight although it has a batch axis.
    is_sampler = any(spec.is_weight and not _is_weight_gradient(spec) for spec in drop_none(plan.outputs))
    return has_batch_axis and not is_sampler and request.op.is_per_sample(plan)


def _is_weight_gradient(spec: Spec) -> bool:
    """A sampler's indices ignore the layout too, but they keep the batch axis."""
    return spec.is_weight and spec.dtype.kind == "f"


def _infer_partition(mesh: AbstractMesh, output: Spec, data: Arrays) -> PartitionSpec:
    """As for `lax.reduce_window`, each output axis is partitioned like the same input axis."""
    partition: list[MeshAxes] = []
    if not _is_weight_gradient(output):
        for axis, size in enumerate(output.shape):
            partition.append(_select_mesh_axes(mesh, data, axis, size, sum(partition, ())))
    return jax.P(*(mesh_axes or None for mesh_axes in partition))


def _select_mesh_axes(mesh: AbstractMesh, data: Arrays, axis: int, size: int, used_axes: MeshAxes = ()) -> MeshAxes:
    """The last input has priority, because an output's rows correspond to the neighbors or the queries."""
    for array in reversed(data):
        entry = jax.typeof(array).sharding.spec.update(reduced=frozenset(), unreduced=frozenset())[axis]
        mesh_axes = (entry,) if isinstance(entry, str) else tuple(entry or ())
        if mesh_axes and size % _count_shards(mesh, mesh_axes) == 0 and set(mesh_axes).isdisjoint(used_axes):
            return mesh_axes
    return ()


def _count_shards(mesh: AbstractMesh, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)
