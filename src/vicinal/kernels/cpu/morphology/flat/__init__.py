"""Dilation and erosion by a flat element, at a cost that scales with its perimeter and not with its area."""

from vicinal.kernels.cpu.morphology.flat.planning import (
    dilate_blocked,
    dilate_streaming,
    is_applicable,
    is_blocked_preferred,
    is_streaming_preferred,
)

__all__ = ["dilate_blocked", "dilate_streaming", "is_applicable", "is_blocked_preferred", "is_streaming_preferred"]
