"""The processor that Numba compiles for, which need not be the host, and the tile sizes that suit it."""

import functools
from typing import NamedTuple

import numpy as np
from numba.core.registry import cpu_target

from vicinal.ops.rounding import ceil_div


class TileShape(NamedTuple):
    """A block of vector registers."""

    rows: int
    vectors: int
    packed: bool = False  # whether narrow types fill a vector, where `get_lane_count` would line them up with float32

    def compiled_in(self) -> None: ...


class Target(NamedTuple):
    name: str
    vector_bytes: int
    matrix_tiles: tuple[TileShape, ...]  # accumulators of a matrix product, widest first
    window_vectors: int  # accumulators of a sliding window; each may need a second register


_AVX512 = Target("AVX-512", 64, (TileShape(6, 4), TileShape(8, 3), TileShape(8, 2), TileShape(8, 1)), 8)
_AVX2 = Target("AVX2", 32, (TileShape(6, 2), TileShape(8, 1)), 4)
_NEON = _AVX512._replace(name="NEON", vector_bytes=16)
_BASELINE = _AVX2._replace(name="128-bit", vector_bytes=16)

CODEGEN = cpu_target.target_context.codegen()
IS_ARM = CODEGEN.magic_tuple()[0].startswith(("aarch64", "arm64"))


def _detect_target() -> Target:
    enabled = CODEGEN.magic_tuple()[2].split(",")
    if IS_ARM:
        return _NEON
    return _AVX512 if "+avx512f" in enabled else _AVX2 if "+avx2" in enabled else _BASELINE


TARGET = _detect_target()
HAS_FLOAT16_CONVERSION = IS_ARM or "+f16c" in CODEGEN.magic_tuple()[2].split(
    ","
)  # else LLVM would call a missing library


@functools.cache
def get_lane_count(dtype: np.dtype) -> int:
    """Elements in a vector. Narrow types get as many as float32, so that they line up with it."""
    return TARGET.vector_bytes // max(4, np.dtype(dtype).itemsize)


def choose_row_tile(dtype: np.dtype, size: int, max_vector_count: int = 4) -> TileShape:
    """One row of up to `max_vector_count` vectors, which covers `size` elements in few, near-equal tiles."""
    vectors = ceil_div(size, get_lane_count(dtype))
    return TileShape(1, ceil_div(vectors, ceil_div(vectors, max_vector_count)))
