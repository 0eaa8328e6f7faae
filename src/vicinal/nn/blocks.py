"""Building blocks of the point networks. In evaluation they avoid allocations, which cost more than the arithmetic."""

from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from vicinal.functional.convolution import conv1d
from vicinal.nn.flex import FlexConv
from vicinal.nn.pyramid import Level
from vicinal.runtime.registry import active_backend


class FactoryOptions(TypedDict, total=False):
    device: Device
    dtype: torch.dtype | None


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`. The CPU back end runs it as a one-tap convolution, whose outputs use pooled buffers."""
    if x.is_cpu and active_backend.get() in (None, "cpu"):
        return conv1d(x, weight.T[None], bias=bias)
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class Norm(nn.BatchNorm1d):
    def get_affine(self, row_count: int) -> tuple[Tensor, Tensor] | None:
        """The scale and the shift, or None if they depend on the batch's statistics."""
        if self.training:
            # One row has no variance. Running statistics would change before a checkpoint's second forward pass.
            return None if row_count > 1 else (self.weight, self.bias)
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if (affine := self.get_affine(len(x))) is None:
            return super().forward(x)
        return torch.addcmul(affine[1], x, affine[0], out=None if torch.is_grad_enabled() else x)


class Dense(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, **factory: Unpack[FactoryOptions]) -> None:
        super().__init__()
        self.linear, self.norm = Linear(in_channels, out_channels, bias=False, **factory), Norm(out_channels, **factory)

    def forward(self, x: Tensor) -> Tensor:
        if (affine := self.norm.get_affine(len(x))) is None:
            return self.norm(self.linear(x))
        return apply_linear(x, self.linear.weight * affine[0][:, None], affine[1])


class Convolution(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, dims: int, **factory: Unpack[FactoryOptions]) -> None:
        super().__init__()
        self.flex, self.norm = (
            FlexConv(in_channels, out_channels, dims, bias=False, **factory),
            Norm(out_channels, **factory),
        )

    def forward(
        self, x: Tensor, level: Level, neighbors: Tensor | None = None, centers: Tensor | None = None
    ) -> Tensor:
        # Scale theta instead of the positions, which would be rounded.
        weights = {"theta": self.flex.theta / level.spacing}
        arguments = x, level.positions, level.neighbors if neighbors is None else neighbors, centers
        return self.norm(torch.func.functional_call(self.flex, weights, arguments))


class Residual(nn.Module):
    def __init__(self, width: int, dims: int, **factory: Unpack[FactoryOptions]) -> None:
        super().__init__()
        self.convolve, self.mix = Convolution(width, width, dims, **factory), Dense(width, width, **factory)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        return self.mix(self.convolve(x, level).relu_()).add_(x).relu_()
