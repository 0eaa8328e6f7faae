"""F(2, 3) along the depth, around the transform of height and width: four products for two planes instead of six.

For input planes d0 to d3 and filter planes g0 to g2, the products are, in this order,

    m0 = (d1 + d2)(g0 + g1 + g2)/2,  m1 = (d2 - d1)(g0 - g1 + g2)/2,  m2 = (d0 - d2) g0,  m3 = (d3 - d1) g2,

and the output planes are m0 + m1 + m2 and m0 - m1 + m3. Neither involves a plane outside its own window.
"""

from vicinal.kernels.cpu.compiler.jit import Pointer, inline
from vicinal.kernels.cpu.compiler.simd import absolute, get_tile_width, load, store

PLANE_COUNT, LAYER_COUNT = 2, 4
FILTER_LAYERS = 2, 0, 3  # where each plane of the filter is stored before `combine_filter_layers`
_INPUT_TERMS = (1, 2, 1), (2, 1, -1), (0, 2, -1), (3, 1, -1)  # two planes, and the sign of the second


@inline
def combine_filter_layers(layers: Pointer, size: int) -> None:
    for offset in range(0, size, get_tile_width(layers)):
        middle, outer = load(layers, offset), load(layers, 2 * size + offset) + load(layers, 3 * size + offset)
        store(layers, offset, (outer + middle) * 0.5)
        store(layers, size + offset, (outer - middle) * 0.5)


@inline
def combine_input_planes(dst: Pointer, src: Pointer, plane_size: int, layer: int) -> None:
    first, second, sign = _INPUT_TERMS[layer]
    for offset in range(0, plane_size, get_tile_width(src)):
        store(dst, offset, load(src, first * plane_size + offset) + load(src, second * plane_size + offset) * sign)


@inline
def combine_products(products: Pointer, size: int, magnitudes: Pointer, is_first: bool) -> None:
    """Replace m0 and m1 by their sum and difference. Their rounding errors remain, so add them to `magnitudes`."""
    for offset in range(0, size, get_tile_width(products)):
        first, second = load(products, offset), load(products, size + offset)
        store(products, offset, first + second)
        store(products, size + offset, first - second)
        magnitude = absolute(first) + absolute(second)
        store(magnitudes, offset, magnitude if is_first else magnitude + load(magnitudes, offset))
