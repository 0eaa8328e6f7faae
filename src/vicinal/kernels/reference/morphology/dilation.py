"""Dilation and erosion as a loop over the taps, and the derivatives that are computed from their argmax."""

import math
from collections.abc import Sequence

from vicinal.kernels.reference.namespaces.numpy import Integer, Namespace
from vicinal.kernels.reference.ordering import KeyEncoding, is_new_extremum
from vicinal.kernels.reference.points.indexing import flatten_spatial, gather_elements, scatter_add_elements
from vicinal.kernels.reference.windows import gather_inputs, get_input_coordinates
from vicinal.ops.morphology import MAX_INTEGER_HEIGHT
from vicinal.ops.op import Array, Arrays, Plan
from vicinal.ops.window import Axes, count_taps


def get_filter_index(axes: Axes, tap: Integer, is_erosion: bool) -> Integer:
    """The row-major index of the filter element that `tap` uses. Erosion reflects the filter."""
    return count_taps(axes) - 1 - tap if is_erosion else tap


def dilation(xp: Namespace, plan: Plan, x: Array, heights: Array) -> Arrays:
    """The loop state is the running extremum and, if requested, its argmax, which is `tap_count` if there is none."""
    axes, is_erosion, tap_count = plan.axes, plan.attrs.erode, count_taps(plan.axes)
    encoding = KeyEncoding(xp, xp.dtype(x))
    x, heights = encoding.encode(x), xp.reshape(heights, (tap_count, xp.shape(heights)[-1]))
    if not (encoding.is_float or plan.attrs.box):
        is_integer = (xp.floor(heights) == heights) & (abs(heights) <= float(MAX_INTEGER_HEIGHT))
        message = "for an integer x, filter must hold integers up to ±2**52, or -inf"
        xp.assert_none(~is_integer & (heights != -math.inf), message)
    if plan.attrs.may_be_mask:
        message = "filter is a uint8 array of zeros and ones; pass it as footprint=, or convert it to float"
        xp.assert_none(xp.any(heights == 1) & ~xp.any(heights > 1), message)

    def update_extremum(state: Arrays, tap: Integer) -> Arrays:
        pixels, is_in_bounds = gather_inputs(xp, x, axes, tap)
        height = xp.take(heights, get_filter_index(axes, tap, is_erosion), 0)
        value, is_valid = encoding.add(pixels, -height if is_erosion else height), is_in_bounds & (height != -math.inf)
        is_better = is_new_extremum(value, state[0], is_erosion)
        if len(state) == 1:
            return (xp.where(is_valid & is_better, value, state[0]),)
        extremum, argmax = state
        is_selected = is_valid & (is_better | (argmax == tap_count))
        tap_index = xp.astype(xp.arange(1) + tap, xp.dtype(argmax))
        return xp.where(is_selected, value, extremum), xp.where(is_selected, tap_index, argmax)

    shape = xp.shape(x)[0], *(axis.out for axis in axes), xp.shape(x)[-1]
    identity = xp.full(shape, encoding.max_key if is_erosion else encoding.min_key, encoding.key_dtype)
    initial_state: Arrays = identity, *(xp.full(shape, tap_count, spec.dtype) for spec in plan.outputs[1:])
    y, *argmax = xp.fold(tap_count, update_extremum, initial_state)
    return encoding.decode(y), *argmax


def compute_argmax_offsets(
    xp: Namespace, axes: Axes, argmax: Array, strides: Sequence[Integer], base: Integer = 0
) -> Array:
    """`base` plus the offset, by the spatial `strides`, of the pixel under each argmax tap; or −1 if there is none."""
    argmax = xp.astype(argmax, xp.index_dtype)
    coordinates = get_input_coordinates(xp, axes, argmax)
    offsets = sum((coordinate * stride for coordinate, stride in zip(coordinates, strides)), base)
    return xp.where(argmax < count_taps(axes), offsets, -1)


def _get_pixel_indices(xp: Namespace, axes: Axes, argmax: Array) -> Array:
    strides = [math.prod(axis.size for axis in axes[index + 1 :]) for index in range(len(axes))]
    return flatten_spatial(xp, compute_argmax_offsets(xp, axes, argmax, strides))


def _get_filter_indices(xp: Namespace, plan: Plan, argmax: Array) -> Array:
    """The filter index of each argmax tap, or −1, in shape `[1, outputs, filter channels]`."""
    argmax = xp.reshape(xp.astype(argmax, xp.index_dtype), (1, -1, plan.attrs.heights_shape[-1]))
    is_valid = argmax < count_taps(plan.axes)
    return xp.where(is_valid, get_filter_index(plan.axes, argmax, plan.attrs.morphology.erode), -1)


def scatter(xp: Namespace, plan: Plan, argmax: Array, dy: Array) -> Arrays:
    axes, heights_shape, dx, dheights = plan.axes, plan.attrs.heights_shape, None, None
    if plan.outputs[0]:
        sizes = [axis.size for axis in axes]
        dx = scatter_add_elements(xp, flatten_spatial(xp, dy), _get_pixel_indices(xp, axes, argmax), math.prod(sizes))
        dx = xp.reshape(dx, (xp.shape(dy)[0], *sizes, xp.shape(dy)[-1]))
    if plan.outputs[1]:
        rows = xp.reshape(dy, (1, -1, heights_shape[-1]))
        sums = scatter_add_elements(xp, rows, _get_filter_indices(xp, plan, argmax), count_taps(axes))
        dheights = xp.reshape(-sums if plan.attrs.morphology.erode else sums, heights_shape)
    return dx, dheights


def gather(xp: Namespace, plan: Plan, argmax: Array, x: Array, heights: Array) -> Arrays:
    terms = []
    if x is not None:
        terms.append(gather_elements(xp, flatten_spatial(xp, x), _get_pixel_indices(xp, plan.axes, argmax)))
    if heights is not None:
        signed = -heights if plan.attrs.morphology.erode else heights
        terms.append(gather_elements(xp, flatten_spatial(xp, signed[None]), _get_filter_indices(xp, plan, argmax)))
    return (sum(xp.reshape(term, xp.shape(argmax)) for term in terms),)
