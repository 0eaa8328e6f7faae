"""The operators of Flex-Convolution."""

from typing import Literal, overload

from vicinal.frameworks import get_framework
from vicinal.functional.arguments import (
    convert_array,
    convert_coordinates,
    convert_floats,
    operator,
    parse_point_layout,
)
from vicinal.ops.argument_types import ArrayLike, DataFormat, Integer, SupportsShape
from vicinal.ops.clouds import MAX_POINTS
from vicinal.ops.flex_conv import FLEX_CONV, FLEX_CONV_BACKPROP, Flex, Operands
from vicinal.ops.flex_pool import FLEX_POOL, FLEX_POOL_GRAD, FLEX_POOL_WITH_ARGMAX, Scatter
from vicinal.ops.op import Array
from vicinal.ops.window import parse_size


@operator
def flex_conv(
    features: ArrayLike,
    positions: ArrayLike,
    neighbors: ArrayLike,
    theta: ArrayLike,
    beta: ArrayLike,
    *,
    centers: ArrayLike | None = None,
    data_format: DataFormat | None = None,
) -> Array:
    """A convolution whose weight is linear in each neighbour's offset.

    Row n of the result is the sum, over its neighbours j, of `features[j] @ (beta + Σ_t Δ[t] · theta[t])`, where
    Δ is `positions[j] − centers[n]`. It is differentiable in every argument except `neighbors`.

    Args:
        features: `[N, Cin]` or `[B, N, Cin]`.
        positions: `[N, P]` or `[B, N, P]`. Offsets are computed in this dtype, so float64 keeps its precision.
        neighbors: `[M, K]` or `[B, M, K]` indices into the same cloud, int32 or int64; −1 is an empty slot.
        theta: `[P, Cin, Cout]`.
        beta: `[Cin, Cout]`. It is part of the weight, and not an output bias.
        centers: `[M, P]` or `[B, M, P]`; by default the positions, with M = N.
        data_format: "channels_last" (the default), or "channels_first" for `[B, C, N]`, `[B, P, N]` and `[B, K, M]`.

    Returns:
        `[M, Cout]` or `[B, M, Cout]`, in the layout of the call.
    """
    return _run_flex_conv(False, features, positions, neighbors, theta, beta, centers, data_format)


@operator
def flex_conv_transpose(
    features: ArrayLike,
    positions: ArrayLike,
    neighbors: ArrayLike,
    theta: ArrayLike,
    beta: ArrayLike,
    *,
    centers: ArrayLike | None = None,
    data_format: DataFormat | None = None,
) -> Array:
    """The transpose of `flex_conv`: row n adds `features[n] @ (beta + Σ_t Δ[t] · theta[t])` to each of its neighbours.

    `features` is `[M, Cin]` or `[B, M, Cin]`, with one row per row of `neighbors`. The other arguments, and Δ, are
    those of `flex_conv`.

    Returns:
        `[N, Cout]` or `[B, N, Cout]`, with one row per position. A point that is absent from `neighbors` gets 0.
    """
    return _run_flex_conv(True, features, positions, neighbors, theta, beta, centers, data_format)


def _run_flex_conv(
    is_transposed: bool,
    features: ArrayLike,
    positions: ArrayLike,
    neighbors: ArrayLike,
    theta: ArrayLike,
    beta: ArrayLike,
    centers: ArrayLike | None,
    data_format: DataFormat | None,
) -> Array:
    framework = get_framework(features, positions, neighbors, theta, beta, centers)
    layout = parse_point_layout(data_format)
    features, compute_dtype, result_dtype = convert_floats(framework, "features", features, product=True)
    positions, centers = convert_coordinates(framework, positions=positions, centers=centers)
    cloud = positions, positions if centers is None else centers, framework.asarray("neighbors", neighbors)
    weights = [
        convert_array(framework, "theta", theta, compute_dtype),
        convert_array(framework, "beta", beta, compute_dtype),
    ]
    if is_transposed:
        weights = [framework.swapaxes(weight, -1, -2) if weight.ndim > 1 else weight for weight in weights]
        attrs = Flex(layout, Operands(features=True))
        y = framework.call(FLEX_CONV_BACKPROP, attrs, None, features, *cloud, *weights)[0]
    else:
        y = framework.call(FLEX_CONV, Flex(layout), features, None, *cloud, *weights)
    return framework.astype(y, result_dtype)


@overload
def flex_pool(
    features: ArrayLike, neighbors: ArrayLike, *, return_argmax: Literal[True], data_format: DataFormat | None = None
) -> tuple[Array, Array]: ...
@overload
def flex_pool(
    features: ArrayLike, neighbors: ArrayLike, *, return_argmax: bool = False, data_format: DataFormat | None = None
) -> Array: ...
@operator
def flex_pool(
    features: ArrayLike, neighbors: ArrayLike, *, return_argmax: bool = False, data_format: DataFormat | None = None
) -> Array | tuple[Array, Array]:
    """The maximum of each channel over each row's neighbours.

    NaN propagates. In a tie, the lowest slot receives the entire gradient. A row without neighbours gives 0.

    Args:
        features: `[N, C]` or `[B, N, C]`.
        neighbors: `[M, K]` or `[B, M, K]` indices into the same cloud, int32 or int64; −1 is an empty slot.
        return_argmax: Also return the point index of each maximum, as int32; −1 for a row without neighbours.
        data_format: "channels_last" (the default), or "channels_first" for `[B, C, N]` and `[B, K, M]`.

    Returns:
        `[M, C]` or `[B, M, C]`, in the layout of the call; with `return_argmax`, that and the argmax.
    """
    framework = get_framework(features, neighbors)
    features, _, result_dtype = convert_floats(framework, "features", features)
    op = FLEX_POOL_WITH_ARGMAX if return_argmax else FLEX_POOL
    result = framework.call(op, parse_point_layout(data_format), features, framework.asarray("neighbors", neighbors))
    if return_argmax:
        return framework.astype(result[0], result_dtype), result[1]
    return framework.astype(result, result_dtype)


@operator
def flex_pool_grad(
    dy: ArrayLike, argmax: ArrayLike, num_points: Integer | SupportsShape, *, data_format: DataFormat | None = None
) -> Array:
    """The gradient of `flex_pool` with respect to `features`.

    Args:
        dy: The gradient of the output, `[M, C]` or `[B, M, C]`.
        argmax: The indices from `flex_pool(..., return_argmax=True)`, with the shape of `dy`.
        num_points: N, the point count of each cloud.
        data_format: As in `flex_pool`.

    Returns:
        `[N, C]` or `[B, N, C]`, in the layout of the call.
    """
    framework = get_framework(dy, argmax)
    dy, _, result_dtype = convert_floats(framework, "dy", dy)
    attrs = Scatter(
        parse_point_layout(data_format), parse_size("num_points", framework.resolve_sizes(num_points), MAX_POINTS)
    )
    dfeatures = framework.call(FLEX_POOL_GRAD, attrs, dy, framework.asarray("argmax", argmax))
    return framework.astype(dfeatures, result_dtype)
