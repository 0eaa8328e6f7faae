"""Dilation and erosion by a table of heights.

The fast path pads with the identity (−∞ for a dilation) and uses a plain comparison. It sets `needs_fallback` where
that is not enough: for a NaN, for the opposite infinity, and for an output without an argmax. The NaN-safe path, which
tracks the in-bounds taps, then computes the result again.
"""

import math
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Offsets, Pointer, call, inline
from vicinal.kernels.cpu.compiler.simd import (
    any_lane,
    full,
    full_indices,
    get_tile_width,
    load,
    mask_first_lanes,
    select,
    store,
)
from vicinal.kernels.cpu.compiler.target import TileShape
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.copy import allocate_flag, reshape_input
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, expand_to_4d, get_layout
from vicinal.kernels.cpu.primitives.packing import bind_unpack, plan_input_packing
from vicinal.kernels.cpu.primitives.stencil import Stencil, plan_stencil
from vicinal.kernels.cpu.primitives.stencil_loops import (
    Block,
    Scratch,
    Task,
    TilePosition,
    copy_output_buffer,
    get_output_pointer,
    load_weights,
    make_task,
    pack_weights,
    run_task,
)
from vicinal.ops.op import Plan
from vicinal.runtime.plan_cache import cache_plans
from vicinal.runtime.recording import call_if


class _Operands(NamedTuple):
    """The arrays, followed by the scratch buffers that other stencils lack."""

    x: Pointer
    heights: Pointer
    y: Pointer
    argmax: Pointer
    needs_fallback: Offsets
    argmax_buffer: Pointer
    in_bounds: Pointer  # in the format of the packed input: 0 for padding, and otherwise 1


class _Dilation(NamedTuple):
    unpack_argmax: CompiledFunction
    pack_in_bounds: CompiledFunction
    one: Pointer
    scan_shape: TileShape


class _Context(NamedTuple):
    operands: _Operands
    dilation: _Dilation
    is_planar: bool
    is_erosion: bool
    has_argmax: bool
    is_nan_safe: bool


def dilate(plan: Plan, x: np.ndarray, heights: np.ndarray, y: np.ndarray, argmax: np.ndarray) -> None:
    heights = reshape_input(heights, (-1, heights.shape[-1]))
    if plan.attrs.erode:
        heights = heights[::-1]
    needs_fallback = allocate_flag()
    arrays = x, heights, y, argmax, needs_fallback
    _run_launch(plan, False, *arrays)
    call_if(needs_fallback, _run_launch, plan, True, *arrays)


def _run_launch(plan: Plan, is_nan_safe: bool, *arrays: np.ndarray) -> None:
    x, heights, y = map(get_layout, arrays[:3])
    _prepare_launch(plan, x, heights, y, is_nan_safe)(*arrays)


@cache_plans
def _prepare_launch(
    plan: Plan, x: ArrayLayout, heights: ArrayLayout, y: ArrayLayout, is_nan_safe: bool
) -> KernelLaunch:
    is_erosion, has_argmax = plan.attrs.erode, len(plan.outputs) == 2
    weight_strides = heights.grid_strides[0], heights.channel_stride if heights.channels > 1 else 0
    stencil_plan = plan_stencil(x, y, plan.axes, weight_strides, math.inf if is_erosion else -math.inf)
    stencil, sizes, is_planar = stencil_plan.stencil, stencil_plan.scratch_sizes, stencil_plan.is_planar
    block, channel_count, pack_in_bounds = stencil.blocks.block, stencil.channels_per_task, stencil.packing.pack
    if is_nan_safe:  # packing a broadcast 1 with zero padding gives the in-bounds mask
        ones, axes = x._replace(strides=(0,) * len(x.shape)), expand_to_4d(x.shape[0], plan.axes)
        pack_in_bounds = plan_input_packing(ones, axes, block, channel_count, planar=is_planar).pack
    index_dtype = plan.outputs[1].dtype if has_argmax else np.dtype(np.uint8)
    index_strides = tuple(stride // y.dtype.itemsize * index_dtype.itemsize for stride in y.strides)
    argmax = ArrayLayout(y.shape, index_strides, index_dtype)
    unpack_argmax = bind_unpack(argmax, block, channel_count, *stencil_plan.dst_strides)
    return KernelLaunch(
        _dilate,
        *(x.dtype, x.dtype, x.dtype, index_dtype, index_dtype, x.dtype),
        task_count=stencil_plan.task_count,
        cost=stencil_plan.cost * (3 if is_nan_safe else 1),
        scratch_sizes=(2 * sizes.output_buffer, sizes.packed_input if is_nan_safe else 0, *sizes),
        stencil=stencil,
        dilation=_Dilation(unpack_argmax, pack_in_bounds, np.ones(1, x.dtype), TileShape(1, 4)),
        shape=stencil_plan.shape,
        is_planar=is_planar,
        is_erosion=is_erosion,
        has_argmax=has_argmax,
        is_nan_safe=is_nan_safe,
    )


def _dilate(
    task_index: int,
    operands: _Operands,
    scratch: Scratch,
    stencil: Stencil,
    dilation: _Dilation,
    shape: TileShape,
    is_planar: bool,
    is_erosion: bool,
    has_argmax: bool,
    is_nan_safe: bool,
) -> None:
    task = make_task(task_index, stencil, scratch)
    pack_weights(task, operands.heights)
    table_size = stencil.packing.tap_count * stencil.table_stride
    if not is_nan_safe and _contains_nan_or_infinity(scratch.tap_table, table_size, np.inf, dilation.scan_shape):
        operands.needs_fallback[0] = 1
    context = _Context(operands, dilation, is_planar, is_erosion, has_argmax, is_nan_safe)
    run_task(task, operands.x, operands.y, shape, context, _dilate_tile, _begin_block, _unpack_argmax)


@inline
def _contains_nan_or_infinity(values: Pointer, count: int, infinity: float, shape: TileShape) -> bool:
    """Only an infinity with the sign of `infinity` counts."""
    for offset in range(0, count, get_tile_width(values, shape)):
        difference = load(values, offset, shape, count - offset) - infinity  # NaN for exactly those values
        if any_lane(difference != difference):
            return True
    return False


@inline
def _begin_block(task: Task, block: Block, context: _Context) -> bool:
    operands, dilation, packing = context.operands, context.dilation, task.stencil.packing
    if context.is_nan_safe:
        call(dilation.pack_in_bounds, operands.in_bounds, dilation.one, block.origin, task.channel_count)
        return True
    packed, size = (
        task.scratch.packed_input,
        task.channel_count * packing.channel_stride if context.is_planar else packing.size,
    )
    infinity = -np.inf if context.is_erosion else np.inf
    if operands.needs_fallback[0] or _contains_nan_or_infinity(packed, size, infinity, dilation.scan_shape):
        operands.needs_fallback[0] = 1
        return False
    return True


@inline
def _dilate_tile(task: Task, tile: TilePosition, context: _Context) -> None:
    stencil, shape, operands, is_erosion = task.stencil, tile.shape, context.operands, context.is_erosion
    tap_count = invalid_index = stencil.packing.tap_count
    best = full(tile.src, shape, np.inf if is_erosion else -np.inf)
    argmax = full_indices(best, invalid_index)
    for tap in range(tap_count):
        table_offset, offset = (
            tap * stencil.table_stride + tile.table_column,
            tile.src_offset + stencil.packing.taps[tap],
        )
        height = load_weights(task.scratch.tap_table, table_offset, shape, context.is_planar)
        pixel = load(tile.src, offset, shape)
        value = pixel - height if is_erosion else pixel + height
        is_better = value < best if is_erosion else value > best
        if context.is_nan_safe:
            is_better |= ((value != value) & (best == best)) | (argmax == invalid_index)
            is_better &= (load(operands.in_bounds + tile.src_rows, offset, shape) != 0.0) & (height != -np.inf)
        best, argmax = select(is_better, value, best), select(is_better, tap, argmax)
    store(tile.dst, tile.dst_offset, best, tile.element_count)
    if context.has_argmax:
        argmax_rows = get_output_pointer(task, tile.block, operands.argmax, operands.argmax_buffer) + tile.dst_rows
        store(argmax_rows, tile.dst_offset, argmax, tile.element_count)
        if not context.is_nan_safe and any_lane((argmax == invalid_index) & mask_first_lanes(best, tile.element_count)):
            operands.needs_fallback[0] = 1


@inline
def _unpack_argmax(task: Task, block: Block, context: _Context) -> None:
    if context.has_argmax:
        operands = context.operands
        copy_output_buffer(task, block, context.dilation.unpack_argmax, operands.argmax, operands.argmax_buffer)
