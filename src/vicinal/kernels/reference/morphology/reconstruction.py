"""Reconstruction, by iterating the geodesic dilation or erosion to its fixed point."""

import math
from collections.abc import Callable

from vicinal.kernels.reference.morphology.dilation import get_filter_index
from vicinal.kernels.reference.namespaces.numpy import Integer, Namespace
from vicinal.kernels.reference.ordering import KeyEncoding
from vicinal.kernels.reference.points.indexing import flatten_spatial, gather_elements, scatter_add_elements
from vicinal.kernels.reference.windows import gather_inputs
from vicinal.ops.op import Array, Arrays, Plan
from vicinal.ops.window import count_taps


def reconstruction(xp: Namespace, plan: Plan, marker: Array, mask: Array, footprint: Array) -> Arrays:
    axes, is_erosion, encoding = plan.axes, plan.attrs.erode, KeyEncoding(xp, xp.dtype(marker))
    marker, mask, footprint = encoding.encode(marker), encoding.encode(mask), xp.reshape(footprint, (-1,))

    def is_beyond(a: Array, b: Array) -> Array:
        return a < b if is_erosion else a > b

    def propagate(initial_state: Array, propose: Callable[[Array, Array, Integer], tuple[Array, Array]]) -> Array:
        """`propose(state, neighbors, tap)` gives candidates, and where they are better. Repeats until none is."""

        def apply_tap(state: Array, tap: Integer) -> Array:
            neighbors, is_in_bounds = gather_inputs(xp, state, axes, tap)
            candidates, is_better = propose(state, neighbors, tap)
            is_in_footprint = xp.take(footprint, get_filter_index(axes, tap, is_erosion), 0)
            return xp.where(is_better & is_in_bounds & is_in_footprint, candidates, state)

        return _find_fixed_point(xp, lambda state: xp.fold(count_taps(axes), apply_tap, state), initial_state)

    def propose_value(state: Array, neighbors: Array, tap: Integer) -> tuple[Array, Array]:
        clamped = xp.where(is_beyond(neighbors, mask), mask, neighbors)
        return clamped, is_beyond(clamped, state)

    is_out_of_order, is_nan = is_beyond(marker, mask), (marker != marker) | (mask != mask)
    xp.assert_none(is_out_of_order, f"marker is {'below' if is_erosion else 'above'} mask")
    xp.assert_none(is_nan, "marker or mask holds NaN, which would propagate through the result")
    y = propagate(marker, propose_value)
    if encoding.is_float:  # compiled code cannot raise
        y = xp.where(xp.any(is_out_of_order | is_nan), math.nan, y)
    if len(plan.outputs) == 1:
        return (encoding.decode(y),)

    def propose_source(state: Array, neighbors: Array, tap: Integer) -> tuple[Array, Array]:
        return neighbors, is_propagated & (gather_inputs(xp, y, axes, tap)[0] == y) & (neighbors < state)

    # A source is 2 · pixel for the marker, or 2 · pixel + 1 for the mask.
    is_propagated, pixel_count = (y != marker) & (y != mask) & (y == y), xp.shape(flatten_spatial(xp, y))[1]
    sources = 2 * xp.reshape(xp.arange(pixel_count), (*xp.shape(y)[1:-1], 1)) + xp.astype(y != marker, xp.index_dtype)
    return encoding.decode(y), propagate(xp.where(is_propagated, 2 * pixel_count, sources), propose_source)


def _find_fixed_point(xp: Namespace, run_pass: Callable[[Array], Array], initial_state: Array) -> Array:
    """Repeats `run_pass` until it changes nothing.

    Testing that makes the host wait for a device, so the passes between two tests grow with the passes so far. The
    number of tests is then logarithmic, and at most a fifth of the passes run after convergence.
    """

    def run_passes(loop_state: tuple[Array, Integer]) -> tuple[tuple[Array, Integer], Array]:
        state, total_count = loop_state
        pass_count = total_count // 4 + 1
        previous, state = xp.fold(pass_count, lambda pair, _: (pair[1], run_pass(pair[1])), (state, state))
        has_changed = xp.any((state < previous) | (state > previous))  # unlike !=, false for NaN
        return (state, total_count + pass_count), has_changed

    return xp.iterate(run_passes, (initial_state, xp.index_dtype.type(0)))[0]


def _decode_sources(xp: Namespace, sources: Array) -> list[Array]:
    """The pixel indices into the marker and into the mask. For each source, one of the two is −1."""
    sources = flatten_spatial(xp, sources)
    return [xp.where(sources % 2 == parity, sources // 2, -1) for parity in (0, 1)]


def scatter(xp: Namespace, plan: Plan, sources: Array, dy: Array) -> Arrays:
    rows = flatten_spatial(xp, dy)
    return [
        xp.reshape(scatter_add_elements(xp, rows, indices, xp.shape(rows)[1]), xp.shape(dy))
        for indices in _decode_sources(xp, sources)
    ]


def gather(xp: Namespace, plan: Plan, sources: Array, marker: Array, mask: Array) -> Arrays:
    pairs = zip((marker, mask), _decode_sources(xp, sources))
    total = sum(gather_elements(xp, flatten_spatial(xp, x), indices) for x, indices in pairs if x is not None)
    return (xp.reshape(total, xp.shape(sources)),)
