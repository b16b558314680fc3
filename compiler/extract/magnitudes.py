"""Bounds the rounding error of regrouped arithmetic, by doing the same arithmetic on magnitudes.

The magnitude of an array is as large as the terms that went into each of its elements, so the element's error is about
epsilon times that. Roundings are independent, so the error of a sum of n terms grows as the root of n. An overflow
makes a magnitude infinite, and an underflow counts as the rounding of the smallest normal number. What is not finite
to begin with has no magnitude, since the written form has no good answer there either.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.adjoints import unpermute
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Node, Primitive, TensorType
from zyxc.compiler.ir.primitives.attributes import Extent
from zyxc.compiler.ir.sizes import Shape, Size, product, typical

ARITHMETIC = frozenset((prims.ADD, prims.SUBTRACT, prims.MULTIPLY, prims.DIVIDE, prims.SUM, prims.MATMUL))
_STEERING = {prims.TAKE: 1, prims.WHERE: 0, prims.DIVIDE: 1}
"""The argument of an op that goes into its magnitude as it is."""

MOST_CANCELLATION = {DType.FLOAT32: 2.0**6, DType.FLOAT64: 2.0**16}
"""A result may be this many times smaller than its magnitude. A single random sum passes that once in a hundred."""
FEWEST_LINES = 4
"""To save a pass over a frozen operand, a result is judged by as few lines as this."""
_WORST_LINE = 2.0**8
"""One line counts for at most this many, since among very many lines some cancel by chance."""
_FLOOR = 2.0**8
"""A zero counts as this many of the smallest normal numbers, so that it may be scaled up."""
_LIFT = 2.0**24
"""Keeps products with the smallest normal number from being subnormal, which is slow."""


class Magnitude(NamedTuple):
    sizes: Value
    averaged: frozenset[int]
    """The axes along which only the mean of `sizes` is known to be right."""


def has_magnitude(node: Node) -> bool:
    """Whether that of `node` follows from its arguments'. Half precision is never regrouped."""
    return node.type.dtype in MOST_CANCELLATION and (node.op in ARITHMETIC or _moves(node.op))


def _moves(op: Primitive[Any]) -> bool:
    """Windows and the parts of a bundle are taken as they are."""
    return op.copies and op not in (prims.WINDOWS, prims.PART)


def terms_of(node: Node) -> list[int]:
    """The arguments whose errors reach `node`."""
    return [arg for position, arg in enumerate(node.args) if position != _STEERING.get(node.op)]


def own_magnitude(x: Value) -> Magnitude:
    """That of an array which the written form has too."""
    return Magnitude(_finite_size(x), frozenset())


def magnitude(x: Value, terms: Sequence[Magnitude], frozen: Sequence[bool]) -> Magnitude:
    """`terms` are the magnitudes of `terms_of` its node, and `frozen` says which of them no call changes."""
    op, sizes = x.node.op, [term.sizes for term in terms]
    averaged = frozenset[int]().union(*(term.averaged for term in terms))
    if _moves(op):
        if op in _STEERING:
            sizes.insert(_STEERING[op], x.args[_STEERING[op]])
        return Magnitude(x.builder.apply(op, sizes, x.node.attrs), _moved_axes(x, averaged))
    if op in (prims.ADD, prims.SUBTRACT):
        return Magnitude(sizes[0] + sizes[1], averaged)
    if op in (prims.MULTIPLY, prims.DIVIDE):
        factor = sizes[1] if op is prims.MULTIPLY else x.args[1].apply(prims.ABS)
        return Magnitude(sizes[0].apply(op, factor) + _smallest(x), averaged)
    if op is prims.SUM:
        summed = _total(sizes[0], x.node.axes)
        length = product(sizes[0].shape[axis] for axis in x.node.axes)
        noise = summed / _count(summed, length).apply(prims.SQRT)
    else:
        axis = averaged_axis(x.shape, frozen)
        noise = _noise_of_product(sizes[0], sizes[1], axis).broadcast_to(x.shape)
        averaged = (terms[0].averaged - {x.ndim - 1}) | (terms[1].averaged - {x.ndim - 2}) | {axis}
    return Magnitude(noise.apply(prims.MAXIMUM, _finite_size(x)) + _smallest(x), averaged)


def averaged_axis(shape: Shape, frozen: Sequence[bool]) -> int:
    """Of a matmul's result, the axis along which its magnitude is only a mean.

    The operand that has this axis is summed first, and `bind` does that if it is frozen. Else it is the shorter.
    """
    rows, columns = len(shape) - 2, len(shape) - 1
    for axis, other, is_frozen in ((columns, rows, frozen[1]), (rows, columns, frozen[0])):
        if is_frozen and typical(shape[other]) >= FEWEST_LINES:
            return axis
    return columns if typical(shape[columns]) <= typical(shape[rows]) else rows


def is_inaccurate(x: Value, bound: Magnitude) -> Value:
    """A boolean scalar: whether `x` comes of an overflow, an underflow or cancellation.

    It is compared with its magnitude line by line, along the averaged axes. The typical line must be accurate, however
    large others are, and so must all lines together in the 2-norm.
    """
    size, axes = x.apply(prims.ABS), sorted(bound.averaged)
    size = (size < _number(x, math.inf)).select(size + _smallest(x) * _number(x, _FLOOR), bound.sizes)
    size, allowed = (_total(each, axes) for each in (size, bound.sizes))
    allowed /= _number(size, MOST_CANCELLATION[x.dtype])
    everywhere = tuple(axis for axis, extent in enumerate(size.shape) if extent != 1)
    peak = (size.reduce(prims.MAX, everywhere) if everywhere else size).broadcast_to(size.shape)
    typical_excess = (allowed / size).apply(prims.MINIMUM, _number(size, _WORST_LINE)) - _number(size, 1)
    squared_excess = (allowed / peak) * (allowed / peak) - (size / peak) * (size / peak)
    excess = typical_excess.sum(everywhere).apply(prims.MAXIMUM, squared_excess.sum(everywhere)).reshape(())
    is_accurate = excess <= _number(excess, 0)  # Not if it is NaN.
    return is_accurate.equals(_number(is_accurate, False))


def has_short_filters(filters: Value) -> Value:
    """A boolean scalar: whether most of Winograd's transformed filters have so few digits that bfloat16 holds them.

    Only such filters, as of a finite difference, can be exact on data with a large offset, which the transforms round.
    """
    axes = range(filters.ndim - 1)
    rounded = filters.astype(DType.BFLOAT16).astype(filters.dtype)
    rounding, size = (_total(x.apply(prims.ABS), axes) for x in (filters - rounded, filters))
    zero = _number(size, 0)
    votes = (zero < size).select((zero < rounding).select(_number(size, -1), _number(size, 1)), zero)
    majority = _total(votes, [filters.ndim - 1]).reshape(())
    return _number(majority, 0) < majority


def _finite_size(x: Value) -> Value:
    if x.node.op is prims.PERMUTE_DIMS:
        return _finite_size(*x.args).permute(x.node.axes)
    size = x.apply(prims.ABS)
    return (size < _number(x, math.inf)).select(size, _number(x, 0))


def _moved_axes(x: Value, axes: frozenset[int]) -> frozenset[int]:
    """The axes of a movement's result that `axes` of its operand end up in."""
    if x.node.op is prims.PERMUTE_DIMS:
        return frozenset(map(x.node.axes.index, axes))
    old = x.args[0].shape
    if not axes or (x.node.op is not prims.RESHAPE and len(old) == x.ndim):
        return axes
    if x.node.op is not prims.RESHAPE or old[-1:] != x.shape[-1:]:
        return frozenset(range(x.ndim))
    leading = range(x.ndim - 1) if min(axes) < len(old) - 1 else ()
    return frozenset((*leading, *[x.ndim - 1] * (len(old) - 1 in axes)))


def _noise_of_product(a: Value, b: Value, axis: int) -> Value:
    """The mean of `a @ b` along an axis, over the root of the depth. It reads each operand once."""
    first, second = (b, a) if axis == a.ndim - 1 else (a, b)
    line = _total(first, [axis])
    line = (line * _number(line, _LIFT)).reshape((*line.shape[:-2], line.shape[-1], line.shape[-2]))
    sums = _total(second, [axis], line)
    depth, width = _count(sums, a.shape[-1]), _count(sums, first.shape[axis])
    return sums / (depth.apply(prims.SQRT) * width * _number(sums, _LIFT))


def _total(x: Value, axes: Sequence[int], weights: Value | None = None) -> Value:
    """A transposed array is read in the order of its memory."""
    if x.node.op is prims.PERMUTE_DIMS:
        order = x.node.axes
        weights = weights and unpermute(weights, order)
        return _total(x.args[0], sorted(order[axis] for axis in axes), weights).permute(order)
    x = x * weights.broadcast_to(x.shape) if weights else x
    return x.sum(tuple(axis for axis in axes if x.shape[axis] != 1))


def _number(like: Value, number: float) -> Value:
    return like.builder.fill(like.type, number)


def _smallest(like: Value) -> Value:
    return _number(like, float(np.finfo(like.dtype.numpy).smallest_normal))


def _count(like: Value, size: Size) -> Value:
    """A size to divide by, and so at least 1."""
    if isinstance(size, int):
        return _number(like, size)
    count = like.builder.apply(prims.SIZE, (), Extent(size)).astype(like.dtype)
    one = like.builder.fill(TensorType(like.dtype, ()), 1)
    return count.apply(prims.MAXIMUM, one).broadcast_to(like.shape)
