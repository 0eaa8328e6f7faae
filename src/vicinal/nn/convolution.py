"""Drop-in replacements for PyTorch's convolution layers."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vicinal.frameworks.torch.convolution import convolve, is_supported
from vicinal.frameworks.torch.convolution.fallback import Geometry, convolve_in_torch
from vicinal.nn.redirection import Sizes, call_redirected
from vicinal.nn.shortcut import replay_conv_forward
from vicinal.ops.window import parse_window

Padding = str | int | Sequence[int | Sequence[int]]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


class _ExtraPadding:
    """The paddings that PyTorch's layers lack. With any other padding, a layer runs the code that it inherits.

    TorchScript compiles the methods, so they keep to its subset of Python.
    """

    # As a constant, the property selects a branch at compile time.
    __constants__ = [*torch.nn.Conv2d.__constants__, "_has_torch_padding"]  # noqa: RUF012
    __jit_unused_properties__ = ("_has_torch_padding",)

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Any
    transposed: bool
    groups: int

    @property
    def _has_torch_padding(self) -> bool:
        if isinstance(self.padding, str):
            return not self.transposed and self.padding.islower() and self.stride == (1, 1)
        return len(self.padding) == 2 and not any(isinstance(pad, (tuple, list)) for pad in self.padding)

    def _set_padding(self, padding: Padding) -> None:
        if not isinstance(padding, str):
            pads: Any = padding if isinstance(padding, list | tuple) else [padding]
            padding = tuple(tuple(pad) if isinstance(pad, list) else pad for pad in pads) * (2 if len(pads) == 1 else 1)
        parse_window(2, self.stride, padding, self.dilation, "channels_first")  # raises if `padding` is invalid
        self.padding = padding

    def _pads_to_same_size(self) -> bool:
        if isinstance(self.padding, str):
            return self.padding.lower() == "same"
        else:
            return False

    def _compute_padding(self, sizes: list[int], weight: Tensor) -> list[int]:
        """In the order of `F.pad`. `sizes` is the spatial shape of the input, or of the output if transposed."""
        pads: list[int] = []
        if not isinstance(self.padding, str):
            for pad in self.padding:
                pads = ([pad[0], pad[1]] if isinstance(pad, (tuple, list)) else [pad, pad]) + pads
        elif self._pads_to_same_size():
            for axis in (1, 0):
                total = self.dilation[axis] * (weight.shape[2 + axis] - 1) - (sizes[axis] - 1) % self.stride[axis]
                # FX and `jit.trace` cannot record `max`, and an exported program cannot be saved with `abs`.
                total = max(total, 0) if torch.compiler.is_compiling() else (total + abs(total)) // 2
                pads += [total // 2, total - total // 2]
        else:
            pads = [0, 0, 0, 0]
        return pads[:4]

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None, pads: list[int]) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile the other operand of an `and`)
            if is_supported(input, weight, bias):
                stride, dilation = tuple(self.stride), tuple(self.dilation)
                geometry = Geometry(stride, (0, 0), dilation, self.transposed, (0, 0), self.groups, tuple(pads))
                return convolve(input, weight, bias, geometry)
        return convolve_in_torch(
            input,
            weight,
            bias,
            list(self.stride),
            [0, 0],
            list(self.dilation),
            self.transposed,
            [0, 0],
            self.groups,
            pads,
        )


class Conv2d(_ExtraPadding, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on vicinal's kernels, with the same arguments, initialisation and `state_dict`.

    `padding` may also be "same" at any stride (the odd pixel goes at the end), or a `(before, after)` pair per axis.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments: tuple[int, int, Any, Any] = in_channels, out_channels, kernel_size, stride
        super().__init__(*arguments, 0, dilation, groups, bias, padding_mode, device, dtype)  # type: ignore[arg-type]
        self._set_padding(padding)
        if self._has_torch_padding:
            self._reversed_padding_repeated_twice = self._compute_padding([1, 1], self.weight)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._has_torch_padding:
            if not torch.jit.is_scripting():  # TorchScript has no `super`
                output = None if torch.compiler.is_compiling() else replay_conv_forward(self, input, weight, bias)
                return call_redirected(super()._conv_forward, input, weight, bias) if output is None else output
            if self.padding_mode == "zeros":
                return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        pads = self._compute_padding([input.shape[-2], input.shape[-1]], weight)
        if self.padding_mode == "zeros":
            return self._convolve(input, weight, bias, pads)
        return self._convolve(F.pad(input, pads, self.padding_mode), weight, bias, pads[:0])


class ConvTranspose2d(_ExtraPadding, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on vicinal's kernels, with the same arguments, initialisation and `state_dict`.

    `padding` may also be "same", which multiplies the size by the stride, or a `(before, after)` pair per axis.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments: tuple[int, int, Any, Any] = in_channels, out_channels, kernel_size, stride
        super().__init__(*arguments, 0, output_padding, groups, bias, dilation, padding_mode, device, dtype)  # type: ignore[arg-type]
        self._set_padding(padding)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self._has_torch_padding:
            if not torch.jit.is_scripting():  # TorchScript has no `super`
                return call_redirected(super().forward, input, output_size)
            stride, padding, dilation = list(self.stride), list(self.padding), list(self.dilation)
            extra = self._output_padding(input, output_size, stride, padding, list(self.kernel_size), 2, dilation)
            return F.conv_transpose2d(input, self.weight, self.bias, stride, padding, extra, self.groups, dilation)
        weight = self.weight
        return self._convolve(input, weight, self.bias, self._compute_crop(input, weight, output_size))

    def _compute_crop(self, input: Tensor, weight: Tensor, output_size: list[int] | None) -> list[int]:
        """The pixels to remove from the unpadded result, in the order of `F.pad`. A negative count adds pixels."""
        pads = self._compute_padding([1, 1], weight)
        full_sizes, sizes, min_sizes, max_sizes = [0, 0], [0, 0], [0, 0], [0, 0]
        for axis in (0, 1):
            size, stride, dilation = input.shape[axis - 2], self.stride[axis], self.dilation[axis]
            if output_size is None and self.output_padding[axis] >= max(stride, dilation):
                raise ValueError(
                    f"ConvTranspose2d: output_padding is {self.output_padding}; "
                    "it must be less than the stride or the dilation"
                )
            full_sizes[axis] = (size - 1) * stride + dilation * (weight.shape[2 + axis] - 1) + 1
            if self._pads_to_same_size():
                default_size, min_sizes[axis] = size * stride, (size - 1) * stride + 1
            else:
                default_size = min_sizes[axis] = full_sizes[axis] - pads[2 - 2 * axis] - pads[3 - 2 * axis]
            sizes[axis], max_sizes[axis] = default_size + self.output_padding[axis], min_sizes[axis] + stride - 1
        if output_size is not None:
            sizes = list(output_size[-2:])
            if len(sizes) != 2 or not all(min_sizes[axis] <= sizes[axis] <= max_sizes[axis] for axis in range(2)):
                raise ValueError(f"ConvTranspose2d: output_size is {sizes}; it must be from {min_sizes} to {max_sizes}")
        left, _, top, _ = self._compute_padding(sizes, weight)
        return [left, full_sizes[1] - sizes[1] - left, top, full_sizes[0] - sizes[0] - top]
