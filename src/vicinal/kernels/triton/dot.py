"""The matrix product of two tiles. Float16 and bfloat16 are multiplied on tensor cores, and accumulated in float32."""

import triton
import triton.language as tl

from vicinal.kernels.triton.launch import IS_INTERPRETED, Block, downcast

MIN_DOT_SIZE = 16  # of each dimension of `tl.dot`

# A scaled row's maximum is in [2**14, 2**15): the highest binade that cannot round to infinity in float16.
_SCALED_EXPONENT = tl.constexpr(14)


@triton.jit
def multiply_add(left: Block, right: Block, total: Block, PRECISION: tl.constexpr) -> Block:
    """`total + left @ right`. `left` is rounded to the precision of `right`, but may exceed its range."""
    if left.dtype == tl.float32 and right.dtype == tl.float16:
        scale, inverse_scale = _compute_row_scales(left)
        total += tl.dot((left * scale).to(tl.float16), right) * inverse_scale
    else:
        left = downcast(left, right.dtype)
        if IS_INTERPRETED and right.dtype == tl.bfloat16:
            # The interpreter would multiply the bit patterns as integers.
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@triton.jit
def _compute_row_scales(tile: Block) -> Block:
    """For each row of a float32 `tile`, the power of two that scales it into float16's range, and its inverse."""
    biased_exponent = tl.max(tile.to(tl.int32, bitcast=True) & 0x7F800000, 1, keep_dims=True) >> 23
    # Both factors are normal numbers, even if the row is all zeros or has an infinity or NaN.
    inverse_exponent = tl.maximum(biased_exponent - _SCALED_EXPONENT, 1)
    scale_bits, inverse_bits = (2 * 127 - inverse_exponent) << 23, inverse_exponent << 23
    return scale_bits.to(tl.float32, bitcast=True), inverse_bits.to(tl.float32, bitcast=True)
