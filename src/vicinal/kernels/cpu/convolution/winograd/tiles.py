"""Covers an output with Winograd tiles, and estimates whether that is faster than the direct algorithm."""

import functools
import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Int4, Offsets, inline
from vicinal.kernels.cpu.compiler.target import get_lane_count
from vicinal.kernels.cpu.convolution.cost_model import estimate_nanoseconds
from vicinal.kernels.cpu.convolution.problem import ConvolutionProblem
from vicinal.kernels.cpu.convolution.winograd import depth
from vicinal.kernels.cpu.convolution.winograd.matrices import AXIS_POINTS, MAX_POINTS, Pair, get_tile_side
from vicinal.kernels.cpu.primitives.blocking import Blocks, bind_offset_table, choose_blocks
from vicinal.kernels.cpu.primitives.gemm import estimate_cycles, get_panel_width
from vicinal.kernels.cpu.primitives.layout import get_even_part_size
from vicinal.ops.rounding import ceil_div, round_up
from vicinal.ops.window import Axes, get_output_shape

_MIN_PANEL_WIDTH = 8  # with fewer columns, a result that is near zero by chance misleads the accuracy check
_MAX_CHUNK_POINTS = 64 * MAX_POINTS
_AXIS_TRANSFORM_COST, _FILTER_TRANSFORM_COST = 11, 8  # per value and point, in multiplications
_MEMORY_BOUND_ROWS = 16  # a product of fewer rows waits for a stored filter to arrive from memory
_MIN_PAIRED_TILES = 24
_MAX_WORK_FRACTION = 0.9  # of the direct algorithm's


class Tiling(NamedTuple):
    window_shape: Pair  # height and width
    tile_shape: Pair  # in outputs
    point_count: int
    layer_count: int  # taps along the depth
    tile_count: int
    chunk_size: int
    panel_width: int  # the maximum, which is a multiple of the lane count
    panel_count: int
    panel_starts: Offsets  # each panel's first output, followed by the output count
    cost: float  # nanoseconds per group
    is_faster_than_direct: bool
    plane_count: int = 1  # of the output that one product computes; 2 with a depth transform


def is_applicable(problem: ConvolutionProblem) -> bool:
    axes = problem.axes[-2:]
    return (
        1 < max(axis.taps for axis in axes) < AXIS_POINTS
        and all(axis.taps == 1 or axis.stride == axis.dilation == 1 for axis in axes)
        and np.diff(_split_panels(problem)).min() >= _MIN_PANEL_WIDTH
    )


def is_faster_than_direct(problem: ConvolutionProblem) -> bool:
    return is_applicable(problem) and plan_tiling(problem).is_faster_than_direct


def _split_panels(problem: ConvolutionProblem) -> np.ndarray:
    """Full panels and a remainder, or panels of equal width if that remainder is too narrow."""
    output_count = problem.output_count
    starts = np.append(np.arange(0, output_count, get_panel_width(problem.dtype, output_count)), output_count)
    if np.diff(starts).min() >= _MIN_PANEL_WIDTH:
        return starts
    return np.arange(len(starts)) * output_count // (len(starts) - 1)


@functools.lru_cache(maxsize=1024)
def plan_tiling(problem: ConvolutionProblem) -> Tiling:
    """`problem` must be applicable."""
    input_count, output_count, dtype = problem.input_count, problem.output_count, problem.dtype
    axes, lane_count, panel_starts = problem.grid_axes, get_lane_count(dtype), _split_panels(problem)
    window_shape, layer_count = (axes[2].taps, axes[3].taps), axes[1].taps
    tile_shape = tuple(map(get_tile_side, window_shape))
    point_count = math.prod(tap_count + side - 1 for tap_count, side in zip(window_shape, tile_shape))
    tile_count = math.prod(ceil_div(axis.out, side) for axis, side in zip(axes, (1, 1, *tile_shape)))

    product_work = layer_count * input_count * estimate_cycles(dtype, output_count) * lane_count
    value_count = layer_count * round_up(input_count, lane_count) + round_up(output_count, lane_count)
    transform_work = _AXIS_TRANSFORM_COST * (1 + (min(window_shape) > 1)) * tile_count * value_count
    row_count = max(tile_count, _MEMORY_BOUND_ROWS) if problem.is_frozen else tile_count + _FILTER_TRANSFORM_COST
    work = point_count * (row_count * product_work + transform_work)
    direct_work = math.prod(get_output_shape(axes)) * math.prod(window_shape) * product_work
    return Tiling(
        window_shape=window_shape,
        tile_shape=tile_shape,
        point_count=point_count,
        layer_count=layer_count,
        tile_count=tile_count,
        chunk_size=round_up(get_even_part_size(input_count, min(256, _MAX_CHUNK_POINTS // point_count)), lane_count),
        panel_width=get_panel_width(dtype, output_count),
        panel_count=len(panel_starts) - 1,
        panel_starts=panel_starts,
        cost=estimate_nanoseconds(work, dtype),
        is_faster_than_direct=work <= _MAX_WORK_FRACTION * direct_work,
    )


def can_pair_planes(problem: ConvolutionProblem) -> bool:
    axis = problem.grid_axes[1]
    return (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) and is_applicable(problem)


def is_pairing_faster(problem: ConvolutionProblem) -> bool:
    """It needs a shared filter, whose transform only many tiles amortize."""
    tiling, plane_count = plan_tiling(problem), problem.grid_axes[1].out
    has_many_tiles = tiling.tile_count >= _MIN_PAIRED_TILES * (1 if problem.is_frozen else 4)
    return tiling.is_faster_than_direct and has_many_tiles and plane_count not in (1, 3)


def pair_planes(problem: ConvolutionProblem, tiling: Tiling) -> Tiling:
    plane_count = problem.grid_axes[1].out
    tile_count = tiling.tile_count // plane_count * ceil_div(plane_count, depth.PLANE_COUNT)
    return tiling._replace(plane_count=depth.PLANE_COUNT, tile_count=tile_count)


def count_transformed_layers(tiling: Tiling) -> int:
    return depth.LAYER_COUNT if tiling.plane_count > 1 else tiling.layer_count


def choose_tile_blocks(axes: Axes, tiling: Tiling, max_tile_count: float) -> tuple[Blocks, int]:
    """Blocks of at most about `max_tile_count` full tiles, and the tile count of one block."""
    multiples, tile_size = (
        (1, tiling.plane_count, *tiling.tile_shape),
        tiling.plane_count * math.prod(tiling.tile_shape),
    )
    padded_axes = tuple(axis._replace(out=round_up(axis.out, side)) for axis, side in zip(axes, multiples))
    blocks = choose_blocks(padded_axes, lambda pixel_count, _: pixel_count > max_tile_count * tile_size, multiples, 2)
    return blocks._replace(out=get_output_shape(axes)), math.prod(blocks.block) // tile_size


def bind_tile_offsets(strides: Int4, tiling: Tiling) -> CompiledFunction:
    """The function (table, tile counts by axis) that writes the offset of each tile's first pixel."""
    return bind_offset_table(tuple(stride * side for stride, side in zip(strides, (1, 1, *tiling.tile_shape))))


@inline
def count_tiles(extent: Int4, tiling: Tiling) -> tuple[Int4, int]:
    """On each axis of a block, and in total."""
    row_count, column_count = ceil_div(extent[2], tiling.tile_shape[0]), ceil_div(extent[3], tiling.tile_shape[1])
    return (extent[0], extent[1], row_count, column_count), extent[0] * extent[1] * row_count * column_count


@inline
def locate_panel(panel: int, tiling: Tiling) -> tuple[int, int]:
    """Its first output and its width."""
    return tiling.panel_starts[panel], tiling.panel_starts[panel + 1] - tiling.panel_starts[panel]
