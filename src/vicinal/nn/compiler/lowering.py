"""Lowers a graph for given inputs. A node is evaluated now, becomes a view or kernel steps, or runs in PyTorch."""

import functools
import operator
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vicinal.nn.compiler import elementwise_rules, window_rules  # noqa: F401 (they register their rules)
from vicinal.nn.compiler.batching import split_batches
from vicinal.nn.compiler.builder import RULES, Builder, Unsupported, is_view_node, require
from vicinal.nn.compiler.fusion import optimize_steps
from vicinal.nn.compiler.steps import Step, TorchCall

aten = torch.ops.aten


def lower_graph(
    module: GraphModule, inputs: Sequence[Any], is_weight: Sequence[bool]
) -> tuple[list[Node], list[Step], Any]:
    """The placeholders, the steps, and the results, which are nodes or constants other than tensors."""
    builder, placeholders = Builder(), module.graph.find_nodes(op="placeholder")
    for node, value, is_constant in zip(placeholders, inputs, is_weight, strict=True):
        _bind_input(builder, node, value, is_constant)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            builder.constants[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function":
            _lower_call(builder, node)
    results = map_arg(module.graph.output_node().args[0], functools.partial(_get_result, builder))
    return placeholders, split_batches(optimize_steps(builder.steps), torch.get_num_threads()), results


def _get_result(builder: Builder, node: Node) -> Any:
    """A constant tensor is computed again or copied, since the caller may modify it."""
    if isinstance(builder.constants.get(node), Tensor | list | tuple):
        constant = builder.constants.pop(node)
        if is_view_node(node):
            _get_result(builder, node.args[0])  # type: ignore[arg-type]
            builder.add_torch_call(node)
        elif node.op != "placeholder":
            builder.steps.append(TorchCall(node, torch.clone, ((constant,), {})))
        builder.tensor_nodes.add(node)
    return builder.get_torch_argument(node)


def _bind_input(builder: Builder, node: Node, value: Any, is_weight: bool) -> None:
    example: Any = node.meta.get("val")
    sizes = []
    if isinstance(value, int | float):
        builder.constants[node], sizes = value, [(example, value)]
    elif is_weight:
        builder.constants[node] = value.detach()
    else:
        builder.tensor_nodes.add(node)
    if isinstance(value, Tensor) and value.layout == torch.strided:
        sizes = list(zip((*example.shape, *example.stride()), (*value.shape, *value.stride())))
    builder.symbols |= {symbol.node.expr: size for symbol, size in sizes if isinstance(symbol, torch.SymInt)}


def _lower_call(builder: Builder, node: Any) -> None:
    try:
        if isinstance(example := node.meta.get("val"), int | torch.SymInt) and not isinstance(example, bool):
            builder.constants[node] = builder.evaluate_sizes([example])[0]
        elif _is_pure(node) and all(argument in builder.constants for argument in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), builder.constants.__getitem__)
            builder.constants[node] = node.target(*args, **kwargs)
        else:
            builder.views[node] = _lower_to_views(builder, node)
    except Unsupported:
        builder.add_torch_call(node)


def _is_pure(node: Any) -> bool:
    if isinstance(node.target, types.BuiltinFunctionType | types.FunctionType):  # arithmetic on sizes, or `getitem`
        return True
    is_aten = getattr(node.target, "namespace", "") == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags and not node.is_impure()


def _lower_to_views(builder: Builder, node: Any) -> Any:
    """A rule gets each constant that is not a tensor by value, and only tensors as nodes."""
    if node.target is operator.getitem:
        require(node.args[0] in builder.views)
        return builder.views[node.args[0]][node.args[1]] if is_view_node(node) else builder.views[node.args[0]]
    require(is_view_node(node) or node.target in RULES)

    def resolve_argument(argument: Node) -> Any:
        if isinstance(argument.meta.get("val"), Tensor) or isinstance(builder.constants.get(argument), Tensor):
            return argument
        require(argument in builder.constants)
        return builder.constants[argument]

    args, kwargs = map_arg((node.args, node.kwargs), resolve_argument)
    if is_view_node(node):
        return _lower_view(builder, node, *args, **kwargs)
    if isinstance(node.meta["val"], tuple | list):  # rules compute only the first result
        require(all(user.target is operator.getitem and user.args[1] == 0 for user in node.users))
    return RULES[node.target](builder, builder.get_traced_view(node).shape, *args, **kwargs)


def _lower_view(builder: Builder, node: Any, base: Node, *args: Any, **kwargs: Any) -> Any:
    require(base in builder.views)
    view, traced = builder.views[base], builder.get_traced_view(node)
    if node.target is aten.as_strided.default:  # only where it changes the strides of axes of size 1
        require(len(args) == 2 and not kwargs and traced.has_layout_of(builder.get_traced_view(base)))
        return view
    require(node.target in _VIEW_OPERATORS)
    try:
        result = node.target(view.to_meta_tensor(), *args, **kwargs)
    except RuntimeError:  # a reshape that the view's strides do not allow
        view = builder.make_dense(view)
        result = node.target(view.to_meta_tensor(), *args, **kwargs)
    return view.with_layout(result) if isinstance(result, Tensor) else list(map(view.with_layout, result))


_VIEW_OPERATORS = {
    *(
        getattr(aten, name).default
        for name in ("view", "_unsafe_view", "permute", "t", "expand", "unsqueeze", "squeeze")
    ),
    *(aten.alias.default, aten.detach.default, aten.split_with_sizes.default, aten.split.Tensor, aten.slice.Tensor),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.select.int, aten.transpose.int, aten.unbind.int),
}
