"""Convolution and its gradients."""

from vicinal.kernels.cpu.convolution import dispatch, filter_gradient
from vicinal.runtime.registry import Kernel

KERNELS: dict[str, Kernel] = {
    "conv": dispatch.conv,
    "conv_rectified": dispatch.conv,
    "conv_backprop_input": dispatch.conv_backprop_input,
    "conv_backprop_filter": filter_gradient.conv_backprop_filter,
}
