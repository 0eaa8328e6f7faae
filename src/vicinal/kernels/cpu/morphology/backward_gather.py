"""The vectorised gradient of a small unit-stride dilation: each pixel sums dy over the outputs whose argmax it is."""

from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.compiler.jit import CompiledFunction, Pointer, call, inline
from vicinal.kernels.cpu.compiler.simd import full, load, load_equal_mask, select, store
from vicinal.kernels.cpu.compiler.target import TileShape, get_lane_count
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, KernelLaunch
from vicinal.kernels.cpu.primitives.copy import zeros
from vicinal.kernels.cpu.primitives.layout import ArrayLayout, expand_to_4d, get_layout
from vicinal.kernels.cpu.primitives.packing import plan_input_packing
from vicinal.kernels.cpu.primitives.phases import split_phases
from vicinal.kernels.cpu.primitives.stencil import Stencil, plan_stencil
from vicinal.kernels.cpu.primitives.stencil_loops import (
    Block,
    Scratch,
    Task,
    TilePosition,
    add_to_table,
    make_task,
    run_task,
)
from vicinal.ops.layout import Shape
from vicinal.ops.window import Axes
from vicinal.runtime.plan_cache import cache_plans


class _Operands(NamedTuple):
    dy: Pointer
    argmax: Pointer
    dx: Pointer
    sums: Pointer


class _Context(NamedTuple):
    argmax: Pointer  # at the task's first channel
    packed_argmax: Pointer
    pack_argmax: CompiledFunction
    has_sums: bool


def gather_gradient(axes: Axes, argmax: np.ndarray, dy: np.ndarray, dx: np.ndarray, has_sums: bool) -> np.ndarray:
    """Fill dx. If `has_sums`, return the float64 `[split, tap, channel]` partial sums of dy by argmax tap."""
    launch, sums_shape = _prepare_launch(axes, get_layout(argmax), get_layout(dy), get_layout(dx), has_sums)
    sums = zeros(sums_shape, np.dtype(np.float64)) if has_sums else NULL_ARRAY
    launch(dy, argmax, dx, sums)
    return sums[:, ::-1] if has_sums else sums


@cache_plans
def _prepare_launch(
    axes: Axes, argmax: ArrayLayout, dy: ArrayLayout, dx: ArrayLayout, has_sums: bool
) -> tuple[KernelLaunch, Shape]:
    (phase,) = split_phases(axes)
    plan = plan_stencil(dy, dx, phase.axes, None)
    # The padding may hold any argmax, because its gradient is zero.
    argmax_packing = plan_input_packing(
        argmax,
        expand_to_4d(dy.shape[0], phase.axes),
        plan.stencil.blocks.block,
        plan.stencil.channels_per_task,
        planar=plan.is_planar,
        aligned_to=get_lane_count(dy.dtype),
    )
    launch = KernelLaunch(
        _gather_gradient,
        *(dy.dtype, argmax.dtype, dy.dtype, np.float64, argmax.dtype, dy.dtype),
        task_count=plan.task_count,
        cost=1.5 * plan.cost,
        scratch_sizes=(plan.scratch_sizes.packed_input, *plan.scratch_sizes),
        stencil=plan.stencil,
        pack_argmax=argmax_packing.pack,
        argmax_channel_stride=argmax.channel_stride,
        shape=plan.shape,
        has_sums=has_sums,
    )
    return launch, (plan.split_count, plan.stencil.packing.tap_count, dy.channels)


def _gather_gradient(
    task_index: int,
    operands: _Operands,
    packed_argmax: Pointer,
    scratch: Scratch,
    stencil: Stencil,
    pack_argmax: CompiledFunction,
    argmax_channel_stride: int,
    shape: TileShape,
    has_sums: bool,
) -> None:
    dy, argmax, dx, sums = operands
    task = make_task(task_index, stencil, scratch)
    context = _Context(argmax + task.first_channel * argmax_channel_stride, packed_argmax, pack_argmax, has_sums)
    run_task(task, dy, dx, shape, context, _gather_tile, _pack_argmax, sums=sums, has_sums=has_sums)


@inline
def _pack_argmax(task: Task, block: Block, context: _Context) -> bool:
    call(context.pack_argmax, context.packed_argmax, context.argmax, block.origin, task.channel_count)
    return True


@inline
def _gather_tile(task: Task, tile: TilePosition, context: _Context) -> None:
    packing, argmax_rows = task.stencil.packing, context.packed_argmax + tile.src_rows
    total = full(tile.src, tile.shape, 0.0)
    for tap in range(packing.tap_count):
        offset = tile.src_offset + packing.taps[tap]
        is_argmax = load_equal_mask(total, argmax_rows, offset, packing.tap_count - 1 - tap)
        terms = select(is_argmax, load(tile.src, offset, tile.shape), 0.0)
        total += terms
        if context.has_sums:
            add_to_table(task, tile, tap, terms)
    store(tile.dst, tile.dst_offset, total, tile.element_count)
