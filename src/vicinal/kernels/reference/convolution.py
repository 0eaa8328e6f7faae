"""Convolution and its gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from vicinal.kernels.reference.elementwise import rectify
from vicinal.kernels.reference.namespaces.numpy import Correlation, Integer, Namespace
from vicinal.kernels.reference.windows import gather_inputs, gather_outputs
from vicinal.ops.layout import Shape
from vicinal.ops.op import Array, Arrays, Plan
from vicinal.ops.window import Axes, count_taps

MAX_FLOAT32_TAPS = 128  # a sequential float32 sum of this many terms is accurate to 1e-5
_MAX_NATIVE_EXCESS = 64  # by how many pixels an axis's padding or stride may exceed its size


def sum_taps(xp: Namespace, axes: Axes, function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, which sums over the window, in a dtype that is precise enough for the number of taps."""
    return function(*arrays) if count_taps(axes) <= MAX_FLOAT32_TAPS else xp.accumulate(function, *arrays)


@dataclass
class _DirectCorrelation:
    """One matrix product per tap and group (g), between its input (c) and output (o) channels."""

    xp: Namespace
    axes: Axes
    filter_shape: Shape
    groups: int

    def forward(self, x: Array, filter: Array) -> Array:
        return sum_taps(self.xp, self.axes, self._compute_output, x, filter)

    def backprop_input(self, dy: Array, filter: Array) -> Array:
        return sum_taps(self.xp, self.axes, self._compute_input_gradient, dy, filter)

    def backprop_filter(self, x: Array, dy: Array) -> Array:
        return self.xp.accumulate(self._compute_filter_gradient, x, dy)

    def _compute_output(self, x: Array, filter: Array) -> Array:
        xp, filter = self.xp, self._split_taps(filter)

        def add_tap(y: Array, tap: Integer) -> Array:
            pixels, mask = gather_inputs(xp, x, self.axes, tap)
            return y + xp.where(mask, self._multiply("ngc,cgo->ngo", pixels, xp.take(filter, tap, 0)), 0)

        shape = xp.shape(x)[0], *(axis.out for axis in self.axes), self.filter_shape[-1]
        return xp.fold(count_taps(self.axes), add_tap, xp.full(shape, 0, xp.dtype(x)))

    def _compute_input_gradient(self, dy: Array, filter: Array) -> Array:
        xp, filter = self.xp, self._split_taps(filter)

        def add_tap(dx: Array, tap: Integer) -> Array:
            products = self._multiply("ngo,cgo->ngc", dy, xp.take(filter, tap, 0))
            terms, mask = gather_outputs(xp, products, self.axes, tap)
            return dx + xp.where(mask, terms, 0)

        shape = xp.shape(dy)[0], *(axis.size for axis in self.axes), self.groups * self.filter_shape[-2]
        return xp.fold(count_taps(self.axes), add_tap, xp.full(shape, 0, xp.dtype(dy)))

    def _compute_filter_gradient(self, x: Array, dy: Array) -> Array:
        xp = self.xp

        def sum_tap(tap: Integer) -> Array:
            pixels, mask = gather_inputs(xp, x, self.axes, tap)
            return xp.einsum("ngc,ngo->cgo", *(self._split_groups(xp.where(mask, image, 0)) for image in (pixels, dy)))

        return xp.reshape(xp.map_range(count_taps(self.axes), sum_tap, xp.dtype(x)), self.filter_shape)

    def _split_taps(self, filter: Array) -> Array:
        group_input_channels, output_channels = self.filter_shape[-2:]
        shape = count_taps(self.axes), group_input_channels, self.groups, output_channels // self.groups
        return self.xp.reshape(filter, shape)

    def _split_groups(self, image: Array) -> Array:
        *outer_shape, channel_count = self.xp.shape(image)
        return self.xp.reshape(image, (math.prod(outer_shape), self.groups, channel_count // self.groups))

    def _multiply(self, subscripts: str, image: Array, matrices: Array) -> Array:
        product = self.xp.einsum(subscripts, self._split_groups(image), matrices)
        return self.xp.reshape(product, (*self.xp.shape(image)[:-1], self.groups * self.xp.shape(product)[-1]))


def make_correlation(xp: Namespace, axes: Axes, filter_shape: Shape, groups: int) -> Correlation:
    """Native kernels fail for zero channels, and may need memory in proportion to their padding or stride."""
    static_axes = (axis for axis in axes if isinstance(axis.size, int))
    is_oversized = any(
        max(axis.before + axis.after, axis.stride) > axis.size + _MAX_NATIVE_EXCESS for axis in static_axes
    )
    native = None if is_oversized or 0 in filter_shape else xp.make_native_correlation(axes, filter_shape, groups)
    return native or _DirectCorrelation(xp, axes, filter_shape, groups)


def _plan_correlation(xp: Namespace, plan: Plan, x_shape: Shape, filter_shape: Shape) -> Correlation:
    _, _, channel_count = plan.layout.split("x", x_shape)
    return make_correlation(xp, plan.axes, filter_shape, channel_count // filter_shape[-2] if filter_shape[-2] else 1)


def conv(xp: Namespace, plan: Plan, x: Array, filter: Array, bias: Array) -> Arrays:
    y = _plan_correlation(xp, plan, plan.inputs[0].shape, xp.shape(filter)).forward(x, filter)
    y = y if bias is None else y + bias
    return rectify(xp, plan, y) if plan.attrs.rectifier else (y,)


def conv_backprop_input(xp: Namespace, plan: Plan, dy: Array, filter: Array, bias: Array) -> Arrays:
    dx = _plan_correlation(xp, plan, plan.outputs[0].shape, xp.shape(filter)).backprop_input(dy, filter)
    return (dx if bias is None else dx + bias,)


def conv_backprop_filter(xp: Namespace, plan: Plan, x: Array, dy: Array) -> Arrays:
    return (_plan_correlation(xp, plan, plan.inputs[0].shape, plan.outputs[0].shape).backprop_filter(x, dy),)
