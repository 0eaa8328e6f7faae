"""Tiles of vector registers as a Numba type, so that kernels are ordinary Python loops.

A tile has `rows` by `vectors` native vectors. Operators work elementwise and broadcast as NumPy does, scalars
included. A `pointers` parameter takes one pointer for one row, or a tuple with a pointer for each row. Offsets are in
elements.
"""

from vicinal.kernels.cpu.compiler.simd.access import (
    broadcast,
    get_row_offsets,
    get_row_pointers,
    load,
    load_equal_mask,
    mask_first_lanes,
    prefetch,
    store,
)
from vicinal.kernels.cpu.compiler.simd.arithmetic import (
    CONTRACT_FLAGS,
    absolute,
    any_lane,
    convert_float16,
    deinterleave,
    make_power_of_two,
    push_row,
    select,
    sqrt,
    square,
    subtract_saturating,
    sum_lanes,
    sum_rows,
    transpose,
)
from vicinal.kernels.cpu.compiler.simd.ordering import (
    maximum,
    merge_rows,
    minimum,
    pack_mask_bits,
    reduce_max,
    reduce_min,
    sort_rows,
)
from vicinal.kernels.cpu.compiler.simd.products import Unrolling, add_outer_products, get_term_count
from vicinal.kernels.cpu.compiler.simd.tiles import (
    StaticType,
    Tile,
    TileType,
    full,
    full_indices,
    get_tile_height,
    get_tile_width,
)

__all__ = [
    "CONTRACT_FLAGS",
    "StaticType",
    "Tile",
    "TileType",
    "Unrolling",
    "absolute",
    "add_outer_products",
    "any_lane",
    "broadcast",
    "convert_float16",
    "deinterleave",
    "full",
    "full_indices",
    "get_row_offsets",
    "get_row_pointers",
    "get_term_count",
    "get_tile_height",
    "get_tile_width",
    "load",
    "load_equal_mask",
    "make_power_of_two",
    "mask_first_lanes",
    "maximum",
    "merge_rows",
    "minimum",
    "pack_mask_bits",
    "prefetch",
    "push_row",
    "reduce_max",
    "reduce_min",
    "select",
    "sort_rows",
    "sqrt",
    "square",
    "store",
    "subtract_saturating",
    "sum_lanes",
    "sum_rows",
    "transpose",
]
