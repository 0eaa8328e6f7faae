"""Unit-stride convolution and its filter gradient by Winograd's minimal filtering over height and width.

A block of tiles stays in cache through the input transform, one matrix product per point, and the output transform.
Taps along the depth are treated as additional input channels, or transformed too (`depth`).
"""

from vicinal.kernels.cpu.convolution.winograd.forward import prepare_correlation
from vicinal.kernels.cpu.convolution.winograd.gradient import find_inaccurate_inputs, prepare_filter_gradient
from vicinal.kernels.cpu.convolution.winograd.tiles import (
    can_pair_planes,
    is_applicable,
    is_faster_than_direct,
    is_pairing_faster,
    plan_tiling,
)

__all__ = [
    "can_pair_planes",
    "find_inaccurate_inputs",
    "is_applicable",
    "is_faster_than_direct",
    "is_pairing_faster",
    "plan_tiling",
    "prepare_correlation",
    "prepare_filter_gradient",
]
