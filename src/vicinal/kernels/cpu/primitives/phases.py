"""Splits a strided or dilated window into unit-stride windows, and crops a window to its in-bounds taps."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from vicinal.ops.rounding import ceil_div
from vicinal.ops.window import Axes, Axis, count_taps


class Phase(NamedTuple):
    """The input pixels whose coordinates are congruent modulo the stride, and the taps that read them."""

    input_slices: tuple[slice, ...]
    tap_slices: tuple[slice, ...]
    axes: Axes  # of those taps: sliding over the outputs if the phase is transposed, or else over those pixels


class Lattice(NamedTuple):
    """The outputs whose coordinates are congruent modulo the dilation, and the input pixels that they read."""

    output_slices: tuple[slice, ...]
    input_slices: tuple[slice, ...]
    axes: Axes


@functools.lru_cache(maxsize=1024)
def split_phases(axes: Axes) -> list[Phase]:
    """The transposed window of each phase that a tap reads."""
    return [Phase(*zip(*parts)) for parts in itertools.product(*map(_split_axis_phases, axes))]


@functools.lru_cache(maxsize=1024)
def split_forward_phases(axes: Axes) -> list[Phase]:
    """The same phases, not transposed, in ascending order of their tap counts. Their results sum to the window's."""
    phases = []
    for input_slices, reversed_slices, transposed_axes in split_phases(axes):
        tap_slices = tuple(slice(taps.start % -taps.step, None, -taps.step) for taps in reversed_slices)
        phase_axes = tuple(
            axis._replace(size=axis.out, out=axis.size, before=axis.extent - 1 - axis.before)
            for axis in transposed_axes
        )
        phases.append(Phase(input_slices, tap_slices, phase_axes))
    return sorted(phases, key=lambda phase: count_taps(phase.axes))


@functools.lru_cache(maxsize=256)
def split_lattices(axes: Axes) -> list[Lattice]:
    """A dilated window at unit stride is an undilated window on each lattice."""
    return [Lattice(*zip(*parts)) for parts in itertools.product(*map(_split_axis_lattices, axes))]


@functools.lru_cache(maxsize=1024)
def crop_to_in_bounds_taps(axes: Axes) -> tuple[tuple[slice, ...], Axes] | None:
    """The tap slices and axes without the outer taps that read only padding. None if that leaves all taps or none."""
    tap_ranges = [axis.get_in_bounds_taps() for axis in axes]
    cropped_axes = tuple(
        axis._replace(taps=len(taps), before=-axis.get_tap_offset(taps.start)) for axis, taps in zip(axes, tap_ranges)
    )
    if cropped_axes == axes or not all(tap_ranges):
        return None
    return tuple(slice(taps.start, taps.stop) for taps in tap_ranges), cropped_axes


@functools.lru_cache(maxsize=1024)
def merge_phases(axes: Axes) -> Axes:
    """The smallest window that contains the taps of every transposed phase. `axes` must not be dilated."""
    merged_axes = []
    for axis in axes:
        parts = [phase_axis for _, _, phase_axis in _split_axis_phases(axis)]
        before = max(part.before for part in parts)
        tap_count = max(part.taps - part.before for part in parts) + before
        merged_axes.append(Axis(axis.out, tap_count, 1, 1, before, max(part.out for part in parts)))
    return tuple(merged_axes)


def covers_input(axes: Axes) -> bool:
    """Whether every input pixel belongs to one of the phases."""
    return len(split_phases(axes)) == math.prod(min(axis.stride, axis.size) for axis in axes)


def _split_axis_phases(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    divisor = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // divisor
    for last_tap in range(max(0, axis.taps - period), axis.taps):
        before, first_pixel = divmod(axis.get_tap_offset(last_tap), axis.stride)
        if first_pixel < axis.size:
            pixel_count = ceil_div(axis.size - first_pixel, axis.stride)
            phase_axis = Axis(axis.out, last_tap // period + 1, 1, axis.dilation // divisor, before, pixel_count)
            yield slice(first_pixel, None, axis.stride), slice(last_tap, None, -period), phase_axis


def _split_axis_lattices(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    for first_output in range(min(axis.dilation, axis.out)):
        skipped_count, first_pixel = divmod(first_output - axis.before, axis.dilation)
        pixel_count = len(range(first_pixel, axis.size, axis.dilation))
        output_count = len(range(first_output, axis.out, axis.dilation))
        lattice_axis = Axis(pixel_count, axis.taps, 1, 1, -skipped_count, output_count)
        yield slice(first_output, None, axis.dilation), slice(first_pixel, None, axis.dilation), lattice_axis
