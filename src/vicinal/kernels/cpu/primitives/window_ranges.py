"""The inputs and the outputs that a sliding window connects on one axis, for use in compiled functions."""

from vicinal.kernels.cpu.compiler.jit import inline
from vicinal.ops.window import Axis

Range = tuple[int, int]  # start and stop


@inline
def get_input_range(axis: Axis, output: int) -> Range:
    """The in-bounds inputs of the window of `output`, on an undilated axis."""
    start = output * axis.stride - axis.before
    return max(0, start), min(axis.size, start + axis.taps)


@inline
def get_output_range(axis: Axis, input_start: int, input_stop: int) -> Range:
    """The outputs whose windows overlap the inputs from `input_start` to `input_stop`."""
    extent = (axis.taps - 1) * axis.dilation + 1
    start = max(0, input_start + axis.before - extent + axis.stride) // axis.stride
    return start, min(axis.out, (input_stop - 1 + axis.before) // axis.stride + 1)


@inline
def get_src_range(axis: Axis, dst_index: int, is_backward: bool) -> Range:
    """The inputs that an output reads or, if `is_backward`, the outputs that read an input."""
    return get_output_range(axis, dst_index, dst_index + 1) if is_backward else get_input_range(axis, dst_index)
