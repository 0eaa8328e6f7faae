"""Direct convolution and its filter gradient, as matrix products over packed blocks of the input."""

from vicinal.kernels.cpu.convolution.direct.forward import prepare_correlation
from vicinal.kernels.cpu.convolution.direct.gradient import prepare_filter_gradient

__all__ = ["prepare_correlation", "prepare_filter_gradient"]
