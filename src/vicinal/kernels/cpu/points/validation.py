"""Recordable checks of neighbour indices and coordinates."""

from collections.abc import Sequence

import numpy as np

from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer
from vicinal.kernels.cpu.compiler.simd import any_lane, get_tile_width, load
from vicinal.kernels.cpu.parallel.launch import NULL_ARRAY, get_elementwise_launch
from vicinal.kernels.cpu.parallel.partition import get_element_range
from vicinal.kernels.cpu.primitives.copy import allocate_flag, make_dense
from vicinal.kernels.cpu.primitives.layout import is_dense
from vicinal.ops.clouds import MAX_PRECISE_COORDINATE, get_max_coordinate
from vicinal.ops.op import Arrays, Op, Plan
from vicinal.runtime.recording import active_recording, call_if


def check_inputs(
    op: Op,
    plan: Plan,
    inputs: Arrays,
    indices: np.ndarray = NULL_ARRAY,
    point_count: int = 0,
    positions: Sequence[np.ndarray] = (),
) -> None:
    """Call `op.check`, which validates `indices` into `point_count` points and each array of `positions`.

    A replay scans those arrays in native code, and calls `op.check` only if it could raise or warn.
    """
    assert op.check is not None
    if not active_recording.get():
        return op.check(plan, *inputs)
    flag = allocate_flag()
    _flag_out_of_range(indices, -1, point_count - 1, flag)
    for array in positions:
        limit = MAX_PRECISE_COORDINATE if array.dtype == np.float32 else get_max_coordinate(array)
        _flag_out_of_range(array, -limit, limit, flag)
    call_if(flag, op.check, plan, *inputs)


def _flag_out_of_range(array: np.ndarray, low: float, high: float, flag: np.ndarray) -> None:
    if array.size:
        launch = get_elementwise_launch(_scan_range, array.size, array.itemsize / 64, array.dtype, low=low, high=high)
        launch(make_dense(array, is_dense(array, True)), flag)


def _scan_range(task: int, array: Pointer, flag: Offsets, size: int, low: float, high: float) -> None:
    for offset in get_element_range(task, size, get_tile_width(array)):
        values = load(array, offset, None, size - offset)
        if any_lane((values < low) | (values > high) | (values != values)):
            flag[0] = 1
