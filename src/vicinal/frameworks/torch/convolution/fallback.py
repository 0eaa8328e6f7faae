"""The convolution on PyTorch's own kernels."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vicinal.ops.layout import Shape


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow its tensors, and a padding that it cannot express.

    `extra_padding` is empty or as `F.pad` takes it. It pads the input, or crops the output of a transposed convolution.
    """

    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int
    extra_padding: Shape


def convolve_in_torch(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    extra_padding: list[int],
) -> Tensor:
    """The definition of the operator. `stride` has one entry per spatial axis. TorchScript and FX can trace it."""
    if not transposed:
        input = F.pad(input, extra_padding) if len(extra_padding) > 0 else input
        if len(stride) == 1:
            return F.conv1d(input, weight, bias, stride, padding, dilation, groups)
        if len(stride) == 3:
            return F.conv3d(input, weight, bias, stride, padding, dilation, groups)
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    fused_bias = bias if len(extra_padding) == 0 else None
    if len(stride) == 1:
        output = F.conv_transpose1d(input, weight, fused_bias, stride, padding, output_padding, groups, dilation)
    elif len(stride) == 3:
        output = F.conv_transpose3d(input, weight, fused_bias, stride, padding, output_padding, groups, dilation)
    else:
        output = F.conv_transpose2d(input, weight, fused_bias, stride, padding, output_padding, groups, dilation)
    if len(extra_padding) == 0:
        return output
    output = F.pad(output, [-pad for pad in extra_padding])  # a negative `pad` adds pixels, which need the bias too
    return output if bias is None else output + bias.reshape([-1] + [1] * len(stride)).to(output.dtype)


def run_in_torch(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return convolve_in_torch(input, weight, bias, *geometry)  # type: ignore[arg-type]  # TorchScript needs list types


def compute_gradients_in_torch(
    grad_output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, mask: Sequence[bool]
) -> list[Tensor]:
    """The gradients of the input and the weight that `mask` selects."""
    pads_input = geometry.extra_padding and not geometry.transposed
    if pads_input:
        input = F.pad(input, geometry.extra_padding)
    elif geometry.extra_padding:
        grad_output = F.pad(grad_output, geometry.extra_padding)
    gradients = torch.ops.aten.convolution_backward(grad_output, input, weight, None, *geometry[:6], [*mask, False])
    gradients = list(itertools.compress(gradients, mask))
    if pads_input and mask[0]:
        gradients[0] = F.pad(gradients[0], [-pad for pad in geometry.extra_padding])
    return gradients
