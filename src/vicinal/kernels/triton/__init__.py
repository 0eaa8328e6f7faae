"""Triton kernels for CUDA tensors. Under TRITON_INTERPRET=1 they take CPU tensors too."""

from vicinal.kernels.triton.table import KERNELS

__all__ = ["KERNELS"]
