"""Moving an existing model onto vicinal's kernels."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from vicinal.nn import convolution
from vicinal.nn.redirection import call_redirected
from vicinal.nn.shortcut import LAYER_CLASSES, replay_layer

Model = TypeVar("Model", bound=nn.Module)

_VICINAL_LAYERS = convolution.Conv2d, convolution.ConvTranspose2d


def accelerate(model: Model) -> Model:
    """Run the model's convolution and pooling layers on vicinal's kernels. Changes it in place and returns it.

    Each layer keeps its class, parameters, hooks and `forward`. Only the function that it calls is redirected.
    """
    for layer in find_layers("accelerate", model).values():
        if not isinstance(layer, _VICINAL_LAYERS):
            _bind_overrides(layer)
    return model


def restore(model: Model) -> Model:
    """The inverse of `accelerate`. Changes the model in place and returns it."""
    for layer in find_layers("restore", model).values():
        if overrides := vars(layer).keys() - _remove_overrides(vars(layer)):
            for name in overrides:
                del vars(layer)[name]
            layer._parameters = dict(layer._parameters)
    return model


def find_layers(caller_name: str, model: nn.Module) -> dict[str, nn.Module]:
    """The convolution and pooling layers, by qualified name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller_name}: model is a {type(model).__name__}; it must be a torch.nn.Module")
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LAYER_CLASSES)}


def is_accelerated(layer: nn.Module) -> bool:
    return isinstance(layer, _VICINAL_LAYERS) or isinstance(vars(layer).get("_call_impl"), _BoundOverride)


def _bind_overrides(layer: Model) -> Model:
    for name in _OVERRIDES:
        vars(layer).setdefault(name, _BoundOverride(layer, name))
    # Dynamo guards the type of `_parameters` but not `_call_impl`, so it would reuse the graph of a plain layer.
    layer._parameters = OrderedDict(layer._parameters)
    return layer


class _BoundOverride:
    """An instance attribute that shadows a method. A weak reference keeps the layer out of a reference cycle."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        self.get_layer, self.name = weakref.ref(layer), name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _OVERRIDES[self.name](self.get_layer(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BoundOverride, (self.get_layer(), self.name)


def _call_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    may_replay = not torch.compiler.is_dynamo_compiling() and len(args) == 1 and not kwargs
    if may_replay and (output := replay_layer(layer, args[0])) is not None:
        return output
    return call_redirected(type(layer)._call_impl, layer, *args, **kwargs)


def _reduce_layer(layer: nn.Module, protocol: int) -> Any:
    """Copying or unpickling accelerates an empty layer, then restores its state. A pickle names only `accelerate`."""
    reduction: Any = type(layer).__reduce_ex__(layer, protocol)
    if len(reduction) < 3 or not isinstance(reduction[2], dict):  # a subclass with its own serialization
        return reduction
    constructor, arguments, state, *rest = reduction
    empty_layer = constructor(*arguments)
    if not vars(empty_layer):
        nn.Module.__init__(empty_layer)
    return accelerate, (empty_layer,), _remove_overrides(state), *rest


def _replicate_layer(layer: nn.Module) -> nn.Module:
    replica = type(layer)._replicate_for_data_parallel(layer)
    replica.__dict__ = _remove_overrides(vars(replica))
    return _bind_overrides(replica)


def _remove_overrides(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not isinstance(value, _BoundOverride)}


# `_call_impl` runs the hooks and `forward`. Unlike those, it is ignored by TorchScript, FX and quantization.
# The other two bind a shallow copy to itself instead of to the original layer.
_OVERRIDES: dict[str, Callable[..., Any]] = {
    "_call_impl": _call_layer,
    "__reduce_ex__": _reduce_layer,
    "_replicate_for_data_parallel": _replicate_layer,
}
