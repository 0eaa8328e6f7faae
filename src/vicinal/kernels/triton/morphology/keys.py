"""Pixels as keys whose maximum is the dilation or the erosion, and the argmax of that maximum.

An argmax is the row-major index of a tap. `invalid_tap`, the window's tap count, marks an empty window.
"""

import functools
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from vicinal.kernels.triton.launch import Block, make_accumulator
from vicinal.kernels.triton.morphology.layout import ImageView, get_pixel_pointer
from vicinal.ops.morphology import MAX_INTEGER_HEIGHT, get_value_range


class IntegerKeys(NamedTuple):
    """Integers are compared as signed keys, `x ^ xor_mask`, whose order turns an erosion into a maximum too."""

    dtype: tl.constexpr
    xor_mask: tl.constexpr
    min_key: tl.constexpr
    max_key: tl.constexpr
    max_height: tl.constexpr  # a larger magnitude saturates every sum


class Encoding(NamedTuple):
    integer: IntegerKeys | None  # None for floats, which an erosion negates
    is_erosion: tl.constexpr
    invalid_tap: tl.constexpr


@functools.lru_cache(maxsize=1024)
def get_encoding(dtype: np.dtype, is_erosion: bool, tap_count: int) -> Encoding:
    integer = None
    if dtype.kind in "biu":
        bias = -(2**63) if dtype == np.uint64 else 0
        min_key, max_key = (int(limit) + bias for limit in get_value_range(dtype))
        xor_mask = bias ^ (min_key ^ max_key if is_erosion else 0)
        key_dtype = tl.int32 if dtype.itemsize < 4 else tl.int64
        max_height = min(max_key - min_key, MAX_INTEGER_HEIGHT)
        integer = IntegerKeys(*map(tl.constexpr, (key_dtype, xor_mask, min_key, max_key, max_height)))
    return Encoding(integer, tl.constexpr(is_erosion), tl.constexpr(tap_count))


@triton.jit
def make_empty_window(SHAPE: tl.constexpr, x: ImageView, encoding: Encoding) -> Block:
    """The key and the argmax of a window without taps."""
    if encoding.integer is None:
        identity = make_accumulator(SHAPE, float("-inf"), x.data)
    else:
        identity = tl.full(SHAPE, encoding.integer.min_key, encoding.integer.dtype)
    return identity, tl.full(SHAPE, encoding.invalid_tap, tl.int32)


@triton.jit
def convert_key(value: Block, encoding: Encoding) -> Block:
    """From a pixel in the dtype of the keys to its key, or back."""
    if encoding.integer is not None:
        if encoding.integer.max_key == 1:  # a boolean may store true as any non-zero byte
            value = tl.minimum(value, 1)
        value ^= encoding.integer.xor_mask
    elif encoding.is_erosion:
        value = -value
    return value


@triton.jit
def merge_argmax(
    maximum: Block, argmax: Block, key: Block, tap: Block, is_valid: Block, NEEDS_ARGMAX: tl.constexpr
) -> Block:
    """Like `update_argmax`, for candidates in any order: of two equal keys or two NaNs, the lower tap is kept."""
    if NEEDS_ARGMAX:
        is_at_least, is_at_most = (key >= maximum) | (key != key), (key <= maximum) | (maximum != maximum)
        is_new_max = is_valid & is_at_least & (~is_at_most | (tap < argmax))
        maximum, argmax = tl.where(is_new_max, key, maximum), tl.where(is_new_max, tap, argmax)
    else:
        maximum = tl.where(is_valid, tl.maximum(maximum, key, tl.PropagateNan.ALL), maximum)
    return maximum, argmax


@triton.jit
def compose_argmax(
    argmax: Block, TAP_STRIDE: tl.constexpr, x_argmax: ImageView, coordinates: Block, mask: Block, encoding: Encoding
) -> Block:
    """The tap of the full window, given the argmax of a pass and its `coordinates` in the previous pass's argmax."""
    has_argmax = mask & (argmax != encoding.invalid_tap)
    previous_tap = tl.load(get_pixel_pointer(x_argmax, coordinates), has_argmax).to(tl.int32)
    has_argmax &= previous_tap != encoding.invalid_tap
    return tl.where(has_argmax, argmax * TAP_STRIDE + previous_tap, encoding.invalid_tap)
