"""Runs a lowered graph. Each stretch of kernel steps is one native call, and PyTorch runs the nodes between them."""

import collections
import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from vicinal.frameworks.torch.internals import reinterpret_tensor
from vicinal.frameworks.torch.memory import make_allocator
from vicinal.frameworks.torch.openmp import get_pool
from vicinal.kernels.cpu.parallel.linker import link_recording
from vicinal.kernels.cpu.parallel.program import Program as NativeProgram
from vicinal.nn.compiler.steps import Export, Import, KernelStep, Operand, Step, TorchCall
from vicinal.nn.compiler.views import Storage, View, allocate_view
from vicinal.runtime.recording import Recording, active_recording
from vicinal.runtime.symbolic import make_operand, make_symbolic_array
from vicinal.runtime.threads import external_pool

_FLOAT32 = np.dtype(np.float32)

_Values = dict[Hashable, Any]  # the value of each live node, and the tensor that holds each live storage


class _Instruction(NamedTuple):
    run: Callable[[_Values], None]
    keys: Sequence[Hashable]  # the values that it reads or writes


class Program:
    def __init__(self, placeholders: Sequence[Node], steps: Sequence[Step], results: Sequence[Any]) -> None:
        self._results, self._instructions = results, _make_instructions(steps)
        result_nodes = [result for result in results if isinstance(result, Node)]
        last_uses = {key: index for index, instruction in enumerate(self._instructions) for key in instruction.keys}
        self._inputs = [
            (index, node) for index, node in enumerate(placeholders) if node in last_uses or node in result_nodes
        ]
        self._dead_keys: list[list[Hashable]] = [[] for _ in self._instructions]
        for key in last_uses.keys() - result_nodes:
            self._dead_keys[last_uses[key]].append(key)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        values: _Values = {node: inputs[index] for index, node in self._inputs}
        for instruction, dead_keys in zip(self._instructions, self._dead_keys):
            instruction.run(values)
            for key in dead_keys:
                del values[key]
        return [values[result] if isinstance(result, Node) else result for result in self._results]


def _make_instructions(steps: Sequence[Step]) -> list[_Instruction]:
    """A storage that only one sequence uses lives in that sequence's workspace."""
    groups = [
        list(group) for _, group in itertools.groupby(steps, lambda step: isinstance(step, KernelStep) or id(step))
    ]
    storages = [dict.fromkeys(view.storage for step in group for view in step.views) for group in groups]
    use_counts = collections.Counter(itertools.chain.from_iterable(storages))
    instructions = []
    for group, group_storages in zip(groups, storages):
        match group[0]:
            case TorchCall() as call:
                nodes = [call.node]
                map_arg(call.arguments, nodes.append)
                instructions.append(_Instruction(functools.partial(_call_torch, call), nodes))
            case Import(node, view):
                instructions.append(_Instruction(functools.partial(_import_tensor, node, view), (node, view.storage)))
            case Export(node, view):
                instructions.append(_Instruction(functools.partial(_export_tensor, node, view), (node, view.storage)))
            case _:
                shared = [storage for storage in group_storages if use_counts[storage] > 1]
                instructions.append(_Instruction(_link_sequence(cast(list[KernelStep], group), shared), shared))
    return instructions


def _call_torch(call: TorchCall, values: _Values) -> None:
    args, kwargs = map_arg(call.arguments, values.__getitem__)
    values[call.node] = call.function(*args, **kwargs)


def _import_tensor(node: Node, view: View, values: _Values) -> None:
    """Kernels are planned for the traced strides, which a PyTorch kernel does not always give."""
    tensor = values[node]
    has_traced_strides = tensor.stride() == view.strides or view.has_layout_of(view.with_layout(tensor))
    address = tensor.data_ptr()
    if not has_traced_strides or tensor.is_neg() or not address or address % _FLOAT32.itemsize:
        copy = torch.empty_strided(view.shape, view.strides, dtype=torch.float32, device="cpu")
        unique_elements = tuple(slice(None if stride else 1) for stride in view.strides)
        copy[unique_elements], tensor = tensor[unique_elements], copy
    values[view.storage] = tensor


def _export_tensor(node: Node, view: View, values: _Values) -> None:
    values[node] = reinterpret_tensor(values[view.storage], view.shape, view.strides, 0)


def _link_sequence(steps: Sequence[KernelStep], shared: Sequence[Storage]) -> Callable[[_Values], None]:
    """Record the steps, which also packs their filters."""
    recording, pool = Recording(max_step_count=sys.maxsize), get_pool(torch.get_num_threads())
    get_array = functools.cache(lambda storage: make_symbolic_array((storage.size,), _FLOAT32))

    def convert_operand(operand: Operand) -> Any:
        if not isinstance(operand, View):
            return operand
        dense_strides = allocate_view(operand.shape).strides  # for axes of size 1, whose strides kernels also read
        strides = [pair[size == 1] for size, *pair in zip(operand.shape, operand.strides, dense_strides)]
        return get_array(operand.storage)[operand.offset :].view_strided(operand.shape, tuple(strides))

    def record_steps() -> NativeProgram:
        external_pool.set(pool)
        active_recording.set(recording)
        for step in steps:
            step.run_kernel(*map(convert_operand, (step.output, *step.inputs)))
        return link_recording(recording, [make_operand(get_array(storage)) for storage in shared])

    program = contextvars.copy_context().run(record_steps)
    allocators = {storage: make_allocator((storage.size,), (_FLOAT32.itemsize,), _FLOAT32) for storage in shared}
    return functools.partial(_run_sequence, program, allocators)


def _run_sequence(program: NativeProgram, allocators: dict[Storage, Callable[[], Tensor]], values: _Values) -> None:
    for storage, allocate in allocators.items():
        if storage not in values:
            values[storage] = allocate()
    tensors = [values[storage] for storage in allocators]
    program.run(tensors, get_pool(torch.get_num_threads()), [tensor.data_ptr() for tensor in tensors])
