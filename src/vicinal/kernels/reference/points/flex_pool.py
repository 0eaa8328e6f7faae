"""Flex pooling and its derivatives."""

from vicinal.kernels.reference.namespaces.numpy import Integer, Namespace
from vicinal.kernels.reference.ordering import is_new_extremum
from vicinal.kernels.reference.points.indexing import gather_elements, gather_rows, scatter_add_elements
from vicinal.ops.op import Array, Arrays, Plan


def flex_pool(xp: Namespace, plan: Plan, features: Array, neighbors: Array) -> Arrays:
    values, (*outer_shape, slot_count) = gather_rows(xp, features, neighbors), xp.shape(neighbors)

    def update_argmax(state: Arrays, slot: Integer) -> Arrays:
        maximum, argmax = state
        value, point = xp.take(values, slot, 2), xp.take(neighbors, slot, 2)[..., None]
        is_selected = (point != -1) & (is_new_extremum(value, maximum) | (argmax == -1))
        return xp.where(is_selected, value, maximum), xp.where(is_selected, point, argmax)

    shape = *outer_shape, xp.shape(features)[2]
    initial_state: Arrays = xp.full(shape, 0, xp.dtype(features)), xp.full(shape, -1, xp.dtype(neighbors))
    return xp.fold(slot_count, update_argmax, initial_state)


def flex_pool_grad(xp: Namespace, plan: Plan, dy: Array, argmax: Array) -> Arrays:
    return (scatter_add_elements(xp, dy, argmax, plan.attrs.num_points),)


def flex_pool_gather(xp: Namespace, plan: Plan, features: Array, argmax: Array) -> Arrays:
    return (gather_elements(xp, features, argmax),)
