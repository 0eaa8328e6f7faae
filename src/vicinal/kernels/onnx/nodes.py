"""ONNX's window operators, on `[batch, channels, *spatial]` tensors. Their padding is an attribute, so it is static."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from vicinal.ops.window import MAX_SIZE, Axes, Axis, Window, get_output_shape

Pads = Sequence[tuple[int, int]]


def add_node(op_type: str, inputs: Sequence[Tensor | None], shape: Sequence[int], **attributes: Any) -> Tensor:
    """The output of a standard ONNX operator, with the dtype and device of its first input."""
    assert inputs[0] is not None
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=inputs[0].dtype, shape=shape).to(inputs[0].device)


def add_constant(values: int | Sequence[int]) -> Tensor:
    """A program cannot gain a `torch.tensor` while the exporter decomposes it."""
    attributes: dict[str, Any] = {"value_int": values} if isinstance(values, int) else {"value_ints": list(values)}
    return torch.onnx.ops.symbolic("Constant", [], attributes, dtype=torch.int64, shape=np.shape(values))


def is_static(*sizes: int) -> bool:
    return all(map(is_concrete_int, sizes))


def rewrite_dynamic_padding(axis: Axis) -> Axis:
    """The exporter's `//` truncates, and SymPy rewrites the plan's "same" padding to divide a negative number."""
    return axis if is_static(axis.before) else axis._replace(before=torch.sym_max(_compute_total_pad(axis), 0) // 2)


def _compute_total_pad(axis: Axis) -> int:
    return (axis.out - 1) * axis.stride + axis.extent - axis.size


def compute_pads(axes: Axes, window: Window | None = None) -> Pads:
    """The padding that gives each axis its output size. With `window`, it is static wherever that is possible."""

    def compute_pair(index: int, axis: Axis) -> tuple[int, int]:
        if window and window.pads and (window.rounding == "floor" or not is_static(axis.size)):
            before, after = window.pads[index]
            return before, after + {"floor": 0, "round": axis.stride // 2, "ceil": axis.stride - 1}[window.rounding]
        return axis.before, torch.sym_max(_compute_total_pad(axis) - axis.before, 0)

    return [compute_pair(index, axis) for index, axis in enumerate(axes)]


def pad_spatial(x: Tensor, pads: Pads, value: float = 0) -> Tensor:
    """A negative pad crops."""
    flat_pads = [pad for pair in reversed(pads) for pad in pair]
    return x if is_static(*flat_pads) and not any(flat_pads) else F.pad(x, flat_pads, value=value)


def slice_tap(padded: Tensor, axes: Axes, tap: int) -> Tensor:
    """The pixels that `tap` reads. Relative to an axis's ends, their bounds are the same for every image size."""
    coordinates = np.unravel_index(tap, [int(axis.taps) for axis in axes])
    starts = [int(coordinate) * axis.dilation for coordinate, axis in zip(coordinates, axes)]
    ends = [int(start + 1 - axis.extent) or MAX_SIZE for start, axis in zip(starts, axes)]
    bounds = starts, ends, range(2, padded.ndim), [axis.stride for axis in axes]
    return add_node("Slice", [padded, *map(add_constant, bounds)], (*padded.shape[:2], *get_output_shape(axes)))


def get_padding_attributes(axes: Axes, window: Window | None, is_pooling: bool = False) -> dict[str, Any] | None:
    """None if attributes cannot express the padding within ONNX Runtime's limits."""
    pads = compute_pads(axes, window)
    flat_pads = [pad for side in zip(*pads) for pad in side]
    if is_static(*flat_pads):
        is_too_wide = is_pooling and any(max(pair) >= axis.taps for pair, axis in zip(pads, axes))
        return None if is_too_wide else {"pads": list(map(int, flat_pads))}
    if window and window.pads is None and all(axis.dilation == 1 and axis.taps >= axis.stride for axis in axes):
        return {"auto_pad": "SAME_UPPER"}
    return None


def _get_window_attributes(axes: Axes) -> dict[str, Any]:
    attributes = {"kernel_shape": [int(axis.taps) for axis in axes], "strides": [axis.stride for axis in axes]}
    dilations = [axis.dilation for axis in axes]
    return attributes | ({"dilations": dilations} if max(dilations) > 1 else {})  # AveragePool has none in opset 18


def add_pooling(op_type: str, x: Tensor, axes: Axes, padding: dict[str, Any]) -> Tensor:
    return add_node(op_type, [x], (*x.shape[:2], *get_output_shape(axes)), **_get_window_attributes(axes), **padding)


def add_conv(x: Tensor, weight: Tensor, bias: Tensor | None, axes: Axes, window: Window | None = None) -> Tensor:
    attributes = _get_window_attributes(axes) | {"group": int(x.shape[1] // weight.shape[1])}
    if (padding := get_padding_attributes(axes, window)) is None:
        x, padding = pad_spatial(x, compute_pads(axes, window)), {}
    shape = x.shape[0], weight.shape[0], *get_output_shape(axes)
    return add_node("Conv", [x, weight, bias], shape, **attributes, **padding)


def add_conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, axes: Axes, groups: int) -> Tensor:
    """`axes` describes the convolution from the result to `x`."""
    attributes = _get_window_attributes(axes) | {"group": int(groups)}
    full_sizes = [(size - 1) * axis.stride + axis.extent for size, axis in zip(x.shape[2:], axes)]
    starts = [axis.before for axis in axes]
    excesses = [size - axis.before - axis.size for size, axis in zip(full_sizes, axes)]
    if is_static(*starts, *excesses):
        attributes["pads"] = [max(int(pad), 0) for pad in (*starts, *excesses)]
        attributes["output_padding"] = [max(-int(excess), 0) for excess in excesses]
        sizes, crops = [axis.size for axis in axes], []
    else:  # compute the largest possible result, and crop it
        attributes["output_padding"] = [axis.stride - 1 for axis in axes]
        sizes = [size + axis.stride - 1 for size, axis in zip(full_sizes, axes)]
        crops = [(-axis.before, axis.before + axis.size - size) for size, axis in zip(sizes, axes)]
    shape = x.shape[0], weight.shape[1] * groups, *sizes
    return pad_spatial(add_node("ConvTranspose", [x, weight, bias], shape, **attributes), crops)


def convert_filter(filter: Tensor) -> Tensor:
    """From `[*window, Cin, Cout]` to `[Cout, Cin, *window]`."""
    return filter.movedim((-1, -2), (0, 1))
