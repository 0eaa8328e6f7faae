"""Turns Dynamo's graph into one of functional ATen operators, and finds the inputs that are weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from vicinal.frameworks.torch.internals import get_internal
from vicinal.frameworks.torch.replay import PLAIN_TYPES
from vicinal.nn.compiler.freezing import FrozenGraph
from vicinal.nn.compiler.operators import INTERPOLATE

_make_aot_backend = get_internal("torch._dynamo.backends.common:aot_autograd")
_TracingContext = get_internal("torch._guards:TracingContext")
_set_grad_enabled = get_internal("torch._C:_set_grad_enabled")


def can_freeze(module: GraphModule, example_inputs: Sequence[Any]) -> bool:
    """Whether the tensors are plain, and no gradient is needed but those of the weights."""
    nodes = list(module.graph.nodes)
    if any(isinstance(value, torch.Tensor) and type(value) not in PLAIN_TYPES for value in example_inputs):
        return False
    if any(_is_transform_node(node) for node in nodes):
        return False
    if not any(map(_requires_grad, nodes[-1].all_input_nodes)):
        return True
    data_nodes = [node for node in nodes if node.op == "placeholder" and not _is_weight(node)]
    return not any(map(_requires_grad, data_nodes)) and all(node.target is not _set_grad_enabled for node in nodes)


def _is_transform_node(node: Node) -> bool:
    name = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', node.target)}"
    return any(part in name for part in ("functorch", "forward_ad", "dual_level", "requires_grad_"))


def _requires_grad(node: Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def _is_weight(node: Node) -> bool:
    """Whether a module holds the placeholder's tensor. A `Parameter` that is an argument, such as an image, is data."""
    is_static = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
    return is_static and ("_parameters_" in node.name or "_buffers_" in node.name)


def freeze_graph(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _REWRITES:
            _REWRITES[node.target](node, *node.args, **node.kwargs)
    module.recompile()
    is_weight = list(map(_is_weight, module.graph.find_nodes(op="placeholder")))
    backend = _make_aot_backend(fw_compiler=functools.partial(_make_frozen_graph, is_weight))
    has_gradients = any(map(_requires_grad, module.graph.output_node().all_input_nodes))
    with torch.set_grad_enabled(torch.is_grad_enabled() and not has_gradients):
        return backend(module, example_inputs)


def _make_frozen_graph(is_weight: list[bool], module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A weight is a constant unless the graph modifies it."""
    input_infos = _TracingContext.get().fw_metadata.input_info
    if len(is_weight) == len(input_infos) == len(example_inputs):
        graph = FrozenGraph(module, [flag and not info.mutates_data for flag, info in zip(is_weight, input_infos)])
    else:  # effect tokens or merged aliases have changed the inputs
        graph = FrozenGraph(module, [False] * len(example_inputs))

    def run_graph(inputs: list[Any]) -> Any:
        return graph(inputs)

    run_graph._boxed_call = True  # type: ignore[attr-defined]
    return run_graph


def _keep_interpolation(
    node: Node,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> None:
    example = input.meta["example_value"]
    size, scale = (
        value if value is None or isinstance(value, (list, tuple)) else [value] * (example.ndim - 2)
        for value in (size, scale_factor)
    )
    arguments = [value.meta.get("example_value") if isinstance(value, Node) else value for value in size or scale or ()]
    is_plain = all(isinstance(value, (int, torch.SymInt) if size else (int, float)) for value in arguments)
    is_float32 = example.dtype == node.meta["example_value"].dtype == torch.float32
    if is_plain and is_float32 and example.is_cpu and not (recompute_scale_factor or antialias):
        node.target, node.kwargs = INTERPOLATE, {}
        node.args = input, size, scale and list(map(float, scale)), mode, align_corners


def _convert_instance_norm(
    node: Node,
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> None:
    """Tracing would merge the batch and channel axes, which needs a planar copy. The same groups need none."""
    example = input.meta["example_value"]
    is_float32 = example.dtype == torch.float32 and example.is_cpu
    if is_float32 and use_input_stats and running_mean is running_var is None and isinstance(example.shape[1], int):
        with node.graph.inserting_before(node):
            dense_input = node.graph.call_method("contiguous", (input,))  # gives the strides of `instance_norm`
        node.target, node.args, node.kwargs = F.group_norm, (dense_input, example.shape[1], weight, bias, eps), {}


_REWRITES: dict[Any, Callable[..., None]] = {
    F.interpolate: _keep_interpolation,
    F.instance_norm: _convert_instance_norm,
}
