"""Replays a repeated call of an unmodified layer without the Python code that would only pass its arguments on."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from vicinal.frameworks.torch.convolution.replay import make_convolution_key, replay_convolution
from vicinal.frameworks.torch.internals import GLOBAL_HOOKS, is_jit_tracing
from vicinal.nn.redirection import REDIRECTED_FUNCTIONS


class _LayerSpec(NamedTuple):
    """What PyTorch's own layer class does: it calls one function of `F` with some of its attributes."""

    spatial_dims: int
    is_pooling: bool
    is_transposed: bool
    function_name: str
    function: Callable[..., Tensor] | None  # None if something replaced it before this import; likewise in `methods`
    get_arguments: Callable[[nn.Module], tuple[Any, ...]]  # those after the tensors
    get_methods: Callable[[type], tuple[Any, ...]]
    methods: tuple[Any, ...]
    shadowing_names: frozenset[str]  # the instance attributes that would replace a method or a parameter


def _get_unpatched(function: Any) -> Any:
    """None unless PyTorch defines the function."""
    is_original = inspect.isbuiltin(function) or (
        inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("torch.")
    )
    return function if is_original else None


def _describe_layers(dims: int) -> dict[type[nn.Module], _LayerSpec]:
    window = "kernel_size stride padding"
    specs = {}
    for class_name, function_name, method_names, attribute_names in (
        ("Conv", "conv", ["_conv_forward"], "stride padding dilation groups"),
        ("ConvTranspose", "conv_transpose", ["_output_padding"], "stride padding output_padding groups dilation"),
        ("MaxPool", "max_pool", [], f"{window} dilation ceil_mode return_indices"),
        ("AvgPool", "avg_pool", [], f"{window} ceil_mode count_include_pad {'divisor_override' if dims > 1 else ''}"),
    ):
        layer_class = getattr(nn, f"{class_name}{dims}d")
        get_methods = attrgetter("_call_impl", "forward", *method_names)
        specs[layer_class] = _LayerSpec(
            dims,
            class_name.endswith("Pool"),
            class_name == "ConvTranspose",
            f"{function_name}{dims}d",
            _get_unpatched(getattr(F, f"{function_name}{dims}d")),
            attrgetter(*attribute_names.split()),
            get_methods,
            tuple(map(_get_unpatched, get_methods(layer_class))),
            frozenset(["forward", "weight", "bias", *method_names]),
        )
    return specs


_SPECS = _describe_layers(1) | _describe_layers(2) | _describe_layers(3)
LAYER_CLASSES = tuple(_SPECS)


def replay_conv_forward(
    layer: nn.Module, input: Tensor, weight: Tensor, bias: Tensor | None, layer_class: type[nn.Module] = nn.Conv2d
) -> Tensor | None:
    """The convolution of `layer_class`, or None if its own code must run."""
    spec = _SPECS[layer_class]
    if spec.get_methods(layer_class) != spec.methods or getattr(F, spec.function_name) is not spec.function:
        return None
    if layer.padding_mode != "zeros":
        return None
    key = make_convolution_key(input, weight, bias, (spec.spatial_dims, spec.is_transposed, spec.get_arguments(layer)))
    return None if key is None else replay_convolution(key, input, weight, bias)


def replay_layer(layer: nn.Module, input: Tensor) -> Any:
    """`layer(input)`, or None unless `layer` has PyTorch's own class, no hooks and no replaced methods."""
    spec = _SPECS.get(layer_class := type(layer))
    if spec is None or any(GLOBAL_HOOKS) or not vars(layer).keys().isdisjoint(spec.shadowing_names):
        return None
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return None
    if spec.is_pooling:
        function = getattr(F, spec.function_name)
        is_patched = spec.get_methods(layer_class) != spec.methods or function is not spec.function
        if is_patched or type(input) is not Tensor or is_jit_tracing():
            return None
        return REDIRECTED_FUNCTIONS[function](input, *spec.get_arguments(layer))
    parameters = layer._parameters
    weight = parameters.get("weight")
    if weight is None or "bias" not in parameters:
        return None
    return replay_conv_forward(layer, input, weight, parameters["bias"], layer_class)
