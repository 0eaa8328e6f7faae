"""FLOP formulas of the convolution operators, for `FlopCounterMode`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from vicinal.frameworks.torch.internals import get_dispatch_modes


def add_flop_formulas() -> None:
    """Give each active counter the formulas. `register_flop_formula` would make vicinal import Triton."""
    for mode in get_dispatch_modes():
        if registry := getattr(getattr(mode, "counter", None), "flop_registry", None):
            for name, formula in _FORMULAS.items():
                registry.setdefault(getattr(torch.ops.vicinal, name), formula)


def _count_op_flops(y_index: int, filter_index: int, inputs: list[Tensor], *_: Any, out_val: list[Tensor]) -> int:
    """The indices locate the forward convolution's result and filter among the op's inputs, then its output."""
    operands = [*inputs, *out_val]
    return 2 * operands[y_index].numel() * math.prod(operands[filter_index].shape[:-1])


def _count_convolution_flops(input: Tensor, weight: Tensor, *arguments: Any, out_val: Tensor) -> int:
    is_transposed = arguments[4]
    return 2 * (input if is_transposed else out_val).numel() * math.prod(weight.shape[1:])


_FORMULAS = {
    "conv": functools.partial(_count_op_flops, -1, 1),
    "conv_rectified": functools.partial(_count_op_flops, -1, 1),
    "conv_backprop_input": functools.partial(_count_op_flops, 0, 1),
    "conv_backprop_filter": functools.partial(_count_op_flops, 1, -1),
    "convolution": _count_convolution_flops,
}
