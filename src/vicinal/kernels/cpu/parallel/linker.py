"""Turns a recording into a program: assigns its temporary arrays to the workspace and encodes its steps."""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from vicinal.kernels.cpu.parallel.interpreter import (
    ABSOLUTE_BUFFER,
    FIRST_ARGUMENT_BUFFER,
    WORKSPACE_BUFFER,
    Address,
    encode_pause,
)
from vicinal.kernels.cpu.parallel.launch import SIGNAL_INTERVAL
from vicinal.kernels.cpu.parallel.program import Pause, Program, encode_header, get_workspace_layout
from vicinal.ops.rounding import round_up
from vicinal.runtime.allocator import CACHE_LINE
from vicinal.runtime.recording import HostStep, LaunchStep, Recording
from vicinal.runtime.symbolic import Buffer, Operand


class _Lifetime(NamedTuple):
    first_step: int
    last_step: int


class _HostArray(NamedTuple):
    operand: Operand
    address: Address


def link_recording(recording: Recording, arguments: Sequence[Operand]) -> Program:
    """The program takes one array for each of `arguments`. Every other buffer is temporary."""
    steps = recording.steps
    launches = {index: step.launch for index, step in enumerate(steps) if isinstance(step, LaunchStep)}
    thread_counts = {index: launch.choose_thread_count() for index, launch in launches.items()}
    max_thread_count = max(thread_counts.values(), default=1)
    max_operand_count = max((launch.operand_count for launch in launches.values()), default=0)
    launch_offset, free_offset = get_workspace_layout(len(arguments), max_operand_count, max_thread_count)

    bases = {argument.buffer: (FIRST_ARGUMENT_BUFFER + index, 0) for index, argument in enumerate(arguments)}
    scratch = {index: Buffer(0, thread_counts[index] * launches[index].scratch_offsets[-1]) for index in launches}
    lifetimes = {buffer: _Lifetime(index, index) for index, buffer in scratch.items()}
    for index, step in enumerate(steps):
        for buffer in _get_buffers(step):
            if buffer not in bases:
                lifetimes[buffer] = _Lifetime(lifetimes[buffer].first_step if buffer in lifetimes else index, index)
    offsets = _assign_offsets(lifetimes, free_offset)
    bases |= {buffer: (WORKSPACE_BUFFER, offset) for buffer, offset in offsets.items()}

    def get_address(operand: Operand | np.ndarray) -> Address:
        if isinstance(operand, np.ndarray):
            return ABSOLUTE_BUFFER, operand.ctypes.data
        return bases[operand.buffer][0], bases[operand.buffer][1] + operand.offset

    code = encode_header(launch_offset, [argument.dtype.alignment for argument in arguments])
    positions, pauses, cost = [], {}, 0.0
    for index, step in enumerate(steps):
        positions.append(len(code))
        if isinstance(step, HostStep):
            code += encode_pause(get_address(step.flag), step.flag.byte_count) if step.flag else encode_pause()
            continue
        code += step.launch.encode(list(map(get_address, step.operands)), bases[scratch[index]], thread_counts[index])
        cost += step.launch.cost
        if cost > SIGNAL_INTERVAL:
            pauses[len(code)], cost = Pause(len(code) + len(encode_pause())), 0
            code += encode_pause()
    positions.append(len(code))
    for position, step in zip(positions, steps):
        if isinstance(step, HostStep):
            values = [
                _HostArray(item, get_address(item)) if isinstance(item, Operand) else item for item in step.operands
            ]
            pauses[position] = Pause(positions[step.stop], functools.partial(_call_on_host, step.function, values))

    size = max((offset + buffer.byte_count for buffer, offset in offsets.items()), default=free_offset)
    program = Program(code, len(arguments), size, max_thread_count, pauses)
    program.owned += dict.fromkeys(launches.values())
    program.owned += [operand for step in steps for operand in step.operands if isinstance(operand, np.ndarray)]
    return program


def _get_buffers(step: LaunchStep | HostStep) -> Iterator[Buffer]:
    operands = (*step.operands, step.flag) if isinstance(step, HostStep) else step.operands
    return (operand.buffer for operand in operands if isinstance(operand, Operand))


def _assign_offsets(lifetimes: dict[Buffer, _Lifetime], start: int) -> dict[Buffer, int]:
    """First fit in order of first use, so that buffers with disjoint lifetimes share memory."""
    offsets: dict[Buffer, int] = {}
    live_buffers: list[Buffer] = []
    for buffer in sorted(lifetimes, key=lambda buffer: (lifetimes[buffer].first_step, -lifetimes[buffer].last_step)):
        live_buffers = [other for other in live_buffers if lifetimes[other].last_step >= lifetimes[buffer].first_step]
        offset = start
        for other in sorted(live_buffers, key=offsets.__getitem__):
            if offset + buffer.byte_count <= offsets[other]:
                break
            offset = round_up(offsets[other] + other.byte_count, CACHE_LINE)
        offsets[buffer] = offset
        live_buffers.append(buffer)
    return offsets


def _call_on_host(function: Callable[..., None], values: Sequence[object], bases: Sequence[int], owner: object) -> None:
    function(*(_view_memory(value, bases, owner) if isinstance(value, _HostArray) else value for value in values))


def _view_memory(array: _HostArray, bases: Sequence[int], owner: object) -> np.ndarray:
    operand, (buffer_index, offset) = array
    layout = {"shape": operand.shape, "strides": operand.strides, "typestr": operand.dtype.str}
    interface = {"version": 3, "data": (bases[buffer_index] + offset, False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
