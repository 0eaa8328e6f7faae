"""The `torch.compile` back end "vicinal".

Freezing takes a graph through `tracing` (functional ATen operators), `lowering` (steps on strided views), `fusion`
and `program` (native sequences between PyTorch calls). `freezing` caches the programs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

from vicinal.nn.redirection import REDIRECTED_FUNCTIONS


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = "default"
) -> Callable[..., Any]:
    """The entry point that `torch.compile(model, backend="vicinal")` calls for each graph."""
    options = dict(options or {})
    is_frozen = options.pop("freeze", False)
    for is_valid, argument in (
        (not options, f"options {list(options)}"),
        (mode == "default", f"mode={mode!r}"),
        (isinstance(is_frozen, bool), f"freeze={is_frozen!r}"),
    ):
        if not is_valid:
            raise ValueError(f"the back end 'vicinal' got {argument}; its only option is 'freeze', True or False")
    if is_frozen:
        from vicinal.nn.compiler.tracing import can_freeze, freeze_graph

        if can_freeze(module, example_inputs):
            return freeze_graph(module, example_inputs)
    return _redirect_calls(module)


def _redirect_calls(module: GraphModule) -> Callable[..., Any]:
    """The graph runs eagerly, with the kernels that `accelerate` uses. Subgraphs hold checkpointed blocks."""
    for graph_module in [child for child in module.modules() if isinstance(child, GraphModule)]:
        for node in graph_module.graph.nodes:
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                node.target, node.kwargs = _run_checkpointed, {}
            elif node.op == "call_function":
                node.target = REDIRECTED_FUNCTIONS.get(node.target, node.target)
        graph_module.recompile()
    return module.forward


def _run_checkpointed(module: GraphModule, *args: Any) -> Any:
    """Dynamo's operator expects a later tracer: run eagerly, it would draw other random numbers when it recomputes."""
    make_contexts = module.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(module, *args, use_reentrant=False, context_fn=make_contexts)
