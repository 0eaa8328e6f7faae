"""Shared by all kernels: launching, indexing by program ID, and the dtypes of computation and accumulation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vicinal.runtime.device_recording import call_as_step

Block: TypeAlias = tl.tensor  # a value inside a kernel: a tile, a scalar, a pointer, or a tuple of them

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Size(int):
    """A kernel argument whose value does not select the compiled code.

    Triton recompiles when an integer argument becomes 1 or a multiple of 16, or stops being so. That gives vector loads
    for unit strides and channel counts, which therefore stay plain integers. Pass whatever follows a point count, an
    image size or a batch size as `Size(value)`, at any depth of a tuple, and strides as `get_strides(tensor)`. The
    kernel sees an ordinary scalar. Arithmetic on a `Size` gives a plain integer, so convert last.

    Triton also specializes on a pointer's alignment, so avoid views whose offset follows a size. In tests,
    `list_specializations` of tests/support/triton_compilation.py gives the compiled variants that a call needs.
    """

    __slots__ = ()


def get_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a tensor whose last axis is the channels. Each is a `Size`, unless it is 1 or channel-aligned."""
    strides = tensor.stride()
    if strides[-1] == 1 and math.gcd(tensor.shape[-1], *strides[:-1]) % 16 == 0:
        return strides
    return tuple([1 if stride == 1 else Size(stride) for stride in strides])


def launch(kernel: triton.KernelInterface, program_count: int, *arguments: object, **options: object) -> None:
    """Launch on the current stream. The grid has one axis, because the other two are limited to 65,535."""
    options.setdefault("enable_fp_fusion", True)  # Triton's default varies by version
    if not program_count:
        return
    if IS_INTERPRETED:
        call_as_step(_interpret, kernel[(program_count,)], arguments, options)
        return
    # `do_not_specialize` cannot name a field of a tuple, so the code is selected with placeholders for the sizes.
    arguments += tuple(
        [options.pop(parameter.name, parameter.default) for parameter in kernel.params[len(arguments) :]]
    )
    placeholders = list(_replace_sizes(arguments))
    for index in kernel.constexprs:
        placeholders[index] = arguments[index]
    grid = program_count, 1, 1
    call_as_step(kernel.warmup(*placeholders, grid=grid, **options)[grid], *arguments)


def _interpret(run: Callable[..., None], arguments: tuple[object, ...], options: dict[str, object]) -> None:
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy, including the masked lanes
        run(*arguments, **options)


def _replace_sizes(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Each `Size` becomes an integer of the same width that is neither 1 nor a multiple of 16."""
    replaced = list(values)
    for index, value in enumerate(values):
        if type(value) is Size:
            replaced[index] = 3 if -(2**31) <= value < 2**31 else 2**31 + 3
        elif isinstance(value, tuple):
            replaced[index] = _replace_sizes(value)
    return tuple.__new__(type(values), replaced) if hasattr(values, "_fields") else tuple(replaced)


def fit_power_of_two(size: int, max_size: int, min_size: int = 1) -> int:
    """`size` rounded up to a power of two, then clamped to [min_size, max_size]."""
    return max(min_size, min(max_size, 1 << max(0, size - 1).bit_length()))


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@contextmanager
def accumulate_into(output: Tensor, needs_contiguous: bool = False) -> Iterator[Tensor]:
    """Yields a zeroed accumulator in the compute dtype: `output` itself, or a temporary that is then copied to it."""
    dtype = get_compute_dtype(output)
    memory_format = torch.contiguous_format if needs_contiguous else torch.preserve_format
    is_in_place = output.dtype == dtype and (output.is_contiguous() or not needs_contiguous)
    sums = output.zero_() if is_in_place else torch.zeros_like(output, dtype=dtype, memory_format=memory_format)
    yield sums
    if not is_in_place:
        output.copy_(sums)


@triton.jit
def upcast(value: Block) -> Block:
    if value.dtype.primitive_bitwidth < 32:
        value = value.to(tl.float32)
    return value


@triton.jit
def make_accumulator(SHAPE: tl.constexpr, VALUE: tl.constexpr, pointer: Block) -> Block:
    """A tile filled with VALUE, in the compute dtype of the floats at `pointer`."""
    return tl.full(SHAPE, VALUE, tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def downcast(value: Block, dtype: tl.constexpr) -> Block:
    """`value` in `dtype`, rounded to nearest even."""
    if IS_INTERPRETED and value.dtype == tl.float32 and dtype == tl.bfloat16:
        # The interpreter truncates.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value == value, rounded, value)
    return value.to(dtype)


@triton.jit
def store(pointer: Block, value: Block, mask: Block) -> None:
    tl.store(pointer, downcast(value, pointer.dtype.element_ty), mask)


@triton.jit
def split_index(index: Block, size: Block, BLOCK: tl.constexpr, DTYPE: tl.constexpr = tl.int64) -> Block:
    """Split a flat block index into the index over the outer axes and the element indices on the innermost axis."""
    block_count = (size - 1) // BLOCK + 1
    return index // block_count, (index % block_count).to(DTYPE) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def update_argmax(
    maximum: Block, argmax: Block, value: Block, index: Block, is_valid: Block, NEEDS_ARGMAX: tl.constexpr
) -> Block:
    """The running maximum and its index. Candidates come from last to first, so a tie, NaN and −∞ all replace it."""
    if NEEDS_ARGMAX:
        is_new_max = is_valid & ((value >= maximum) | (value != value))
        maximum, argmax = tl.where(is_new_max, value, maximum), tl.where(is_new_max, index, argmax)
    else:
        maximum = tl.where(is_valid, tl.maximum(maximum, value, tl.PropagateNan.ALL), maximum)
    return maximum, argmax
