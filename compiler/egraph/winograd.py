"""Writes a 3x3 convolution in Winograd's form, which takes 16 multiplies for each 2x2 results in the place of 36.

Larger tiles would save more, but their transforms cancel digits. These only add and halve, and each result still
depends on its own window alone. The rule `convolve-winograd` offers the search both forms.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.primitives.attributes import Permutation, Windows
from zyxc.compiler.ir.sizes import ceil_div, product, typical, with_axis

LEAST_CHANNELS = 32
"""With fewer, on either side, the transforms cost more than the multiplies that they save."""
LEAST_TILES = 32
"""With fewer, the time goes into reading the filters, which this form makes larger."""
TILE_GROWTH, FILTER_GROWTH = 4, 32
"""Tiles and filters are divided by these first, so that no transform overflows where the convolution would not."""


class Transformed(NamedTuple):
    result: Value
    products: Value
    """The matmul on the way to it."""


def winograd(y: Value) -> Transformed | None:
    """The other form of the matmul `y`, if it is such a convolution with its channels last."""
    if y.ndim != 2 or not y.dtype.is_float or y.dtype.is_half:
        return None
    x, weights = _image(y.args[0].unreshaped()), y.args[1]
    if x is None or weights.shape[0] != 9 * x.shape[-1]:
        return None
    *batch, height, width, reads = x.shape
    writes = weights.shape[1]
    down, across = ceil_div(height - 2, 2), ceil_div(width - 2, 2)
    channels, count = min(typical(reads), typical(writes)), typical(product((*batch, down, across)))
    if channels < LEAST_CHANNELS or count < LEAST_TILES:
        return None
    x = x.reshape((product(batch), height, width, reads))
    x = x.pad(1, 0, 2 * down + 2 - height).pad(2, 0, 2 * across + 2 - width)

    # A row of tiles stays together, so that its transform reads four rows of the image while they are in cache.
    tiles = x.apply(prims.WINDOWS, attrs=Windows(1, 4, 2, 1)).apply(prims.WINDOWS, attrs=Windows(2, 4, 2, 1))
    tiles = _times(tiles.permute((0, 1, 4, 5, 2, 3)), 1 / TILE_GROWTH)
    tiles = _of_tiles(_of_tiles(tiles, 2), 3).permute((2, 3, 0, 1, 4, 5))
    filters = _times(weights.reshape((3, 3, reads, writes)), 1 / FILTER_GROWTH)
    filters = _of_filters(_of_filters(filters, 0), 1)
    products = tiles.reshape((4, 4, product(tiles.shape[2:5]), reads)).apply(prims.MATMUL, filters)
    by_tile = products.reshape((*tiles.shape[:5], writes)).permute((2, 3, 0, 4, 1, 5))
    results = _times(_of_products(_of_products(by_tile, 2), 4), TILE_GROWTH * FILTER_GROWTH)
    results = results.reshape((x.shape[0], 2 * down, 2 * across, writes))
    return Transformed(results.slice(1, 0, height - 2).slice(2, 0, width - 2).reshape(y.shape), products)


def _image(rows: Value) -> Value | None:
    """The padded image of which `rows` are the 3x3 windows, if they are."""
    height, width, channels, *taps = range(rows.ndim - 5, rows.ndim)
    order = (*range(channels), *taps, channels)
    windows = ((prims.WINDOWS, Windows(axis, 3, 1, 1)) for axis in (width, height))
    for step in ((prims.PERMUTE_DIMS, Permutation(order)), *windows):
        if (rows.node.op, rows.node.attrs) != step:
            return None
        [rows] = rows.args
    return rows


def _of_tiles(d: Value, axis: int) -> Value:
    """d0 - d2, d1 + d2, d2 - d1, d1 - d3"""

    def picked(*places: int) -> Value:
        return d.along(prims.TAKE, d.builder.constant(np.array(places, np.int64)), axis=axis)

    return picked(0, 1, 2, 1) + _signed(picked(2, 2, 1, 3), axis, -1, 1, -1, -1)


def _of_filters(g: Value, axis: int) -> Value:
    """g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2"""
    first, middle, last = (g.slice(axis, n, 1) for n in range(3))
    half = g.builder.fill(first.type, 0.5)
    parts = (first, (first + last + middle) * half, (first + last - middle) * half, last)
    return reduce(lambda joined, part: joined.along(prims.CONCAT, part, axis=axis), parts)


def _of_products(m: Value, axis: int) -> Value:
    """m0 + m1 + m2, m1 - m2 - m3"""
    return m.slice(axis, 0, 2) + _signed(m.slice(axis, 1, 2) + m.slice(axis, 2, 2), axis, 1, -1)


def _times(x: Value, factor: float) -> Value:
    return x * x.builder.fill(x.type, factor)


def _signed(x: Value, axis: int, *signs: int) -> Value:
    line = x.builder.constant(np.array(signs, x.dtype.numpy))
    return x * line.reshape(with_axis((1,) * x.ndim, axis, len(signs))).broadcast_to(x.shape)
