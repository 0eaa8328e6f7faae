"""Collects the steps of a graph, and tracks in which forms each node's value is available."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from vicinal.frameworks.torch.memory import view_as_array
from vicinal.frameworks.torch.replay import PLAIN_TYPES
from vicinal.nn.compiler.steps import Copy, Export, Import, KernelStep, Step, TorchCall
from vicinal.nn.compiler.views import Storage, View, allocate_view, make_strided_view
from vicinal.ops.layout import Shape
from vicinal.runtime.recording import make_constant


class Unsupported(Exception):
    """The node must run in PyTorch."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def is_view_node(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view_node(node.args[0])  # type: ignore[arg-type]
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[Node, Any] = {}
        self.views: dict[Node, Any] = {}  # a View, or a list of them for a node with several results
        self.tensor_nodes: set[Node] = set()  # those that have a PyTorch value at run time
        self.symbols: dict[Any, int] = {}  # the values of the dynamic sizes
        self._shared_storages: set[Storage] = set()  # those that are the memory of a tensor

    def add_step(self, step: KernelStep) -> View:
        self.steps.append(step)
        return step.output

    def is_shared(self, storage: Storage) -> bool:
        return storage in self._shared_storages

    def evaluate_sizes(self, sizes: Sequence[Any]) -> Shape:
        try:
            return tuple(size if type(size) is int else int(size.node.expr.xreplace(self.symbols)) for size in sizes)
        except TypeError:  # the size depends on data
            raise Unsupported from None

    def get_traced_view(self, node: Node) -> View:
        """A new view with the layout that the node has in PyTorch. A node with several results gives its first."""
        example: Any = node.meta.get("val")
        example = example[0] if isinstance(example, (tuple, list)) else example
        require(isinstance(example, Tensor) and example.dtype == torch.float32 and example.device.type == "cpu")
        require(example.layout == torch.strided)
        view = make_strided_view(self.evaluate_sizes(example.shape), self.evaluate_sizes(example.stride()))
        require(view.size)
        return view

    def get_view(self, node: Any) -> View:
        require(isinstance(node, Node) and node not in self.constants)
        if node not in self.views:
            self.views[node] = view = self.get_traced_view(node)
            self.steps.append(Import(node, view))
            self._shared_storages.add(view.storage)
        return self.views[node]

    def get_weight(self, value: Any) -> np.ndarray:
        """A constant tensor or number. The array may share a weight's memory."""
        value = self.constants.get(value, value) if isinstance(value, Node) else value
        if isinstance(value, (int, float)):
            return make_constant(torch.tensor(value, dtype=torch.float32).numpy())
        require(type(value) in PLAIN_TYPES and value.is_cpu and value.dtype == torch.float32)
        require(value.layout == torch.strided)
        return view_as_array(value)

    def get_operand(self, value: Any) -> View | np.ndarray:
        is_variable = isinstance(value, Node) and value not in self.constants
        return self.get_view(value) if is_variable else make_constant(self.get_weight(value).copy())

    def make_dense(self, view: View, memory_order: Sequence[int] | None = None) -> View:
        """`view` if it is dense in that order, or else a copy that is."""
        dense = allocate_view(view.shape, memory_order)
        return (
            dense._replace(storage=view.storage, offset=view.offset)
            if view.has_layout_of(dense)
            else self.add_step(Copy(dense, [view]))
        )

    def add_torch_call(self, node: Node) -> None:
        self.steps.append(TorchCall(node, node.target, map_arg((node.args, node.kwargs), self.get_torch_argument)))
        self.tensor_nodes.add(node)

    def get_torch_argument(self, node: Node) -> Any:
        """A constant, or else `node`, whose tensor then exists with the strides and the aliasing of eager mode."""
        if node in self.constants:
            return self.constants[node]
        if node not in self.tensor_nodes and is_view_node(node):
            self.add_torch_call(node)
        elif node not in self.tensor_nodes:
            view, traced = self.views[node], self.get_traced_view(node)
            if view.has_layout_of(traced) and view.fills_storage and not self.is_shared(view.storage):
                traced = traced._replace(storage=view.storage)
            else:
                self.add_step(Copy(traced, [view]))
            self.steps.append(Export(node, traced))
            self._shared_storages.add(traced.storage)
            self.tensor_nodes.add(node)
        return node


Rule = Callable[..., View]
"""(builder, the result's shape, *the operator's arguments) -> the result. It may raise `Unsupported` at any point."""

RULES: dict[Any, Rule] = {}


def register_rule(*operators: Any) -> Callable[[Rule], Rule]:
    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return add_rule
