"""Bounds the rounding error of regrouped arithmetic, by doing the same arithmetic on magnitudes.

The magnitude of an array is as large as the terms that went into each of its elements, so the element's error is about
epsilon times that. Roundings are independent, so the error of a sum of n terms grows as the root of n. An overflow
makes a magnitude infinite, and an underflow counts as the rounding of the smallest normal number. What is not finite
to begin with has no magnitude, since the written form has no good answer there either.
"""

import math
from collections.abc import Sequence

import numpy as np

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Node, TensorType
from zyxc.compiler.ir.primitives.views import unpermute
from zyxc.compiler.ir.sizes import Size, product, typical

ARITHMETIC = frozenset(("add", "subtract", "multiply", "divide", "sum", "matmul"))
_MOVEMENTS = frozenset(("reshape", "permute_dims", "broadcast_to", "slice", "concat", "take", "where"))
_STEERING = {"take": 1, "where": 0, "divide": 1}
"""The argument of an op that goes into its magnitude as it is."""

MOST_CANCELLATION = {DType.FLOAT32: 2.0**6, DType.FLOAT64: 2.0**16}
"""A result may be this many times smaller than its magnitude. A single random sum passes that once in a hundred."""
_LIFT = 2.0**24
"""Keeps products with the smallest normal number from being subnormal, which is slow."""


def has_magnitude(node: Node) -> bool:
    """Whether that of `node` follows from its arguments'. Half precision is never regrouped."""
    return node.type.dtype in MOST_CANCELLATION and (node.op in ARITHMETIC or node.op in _MOVEMENTS)


def terms_of(node: Node) -> list[int]:
    """The arguments whose errors reach `node`."""
    return [arg for position, arg in enumerate(node.args) if position != _STEERING.get(node.op)]


def own_magnitude(x: Value) -> Value:
    """That of an array which the written form has too."""
    if x.node.op == "permute_dims":
        return own_magnitude(*x.args).permute(*x.node.attrs)
    size = x.apply("abs")
    return (size < _number(x, math.inf)).select(size, _number(x, 0))


def magnitude(x: Value, terms: Sequence[Value], frozen: Sequence[bool]) -> Value:
    """`terms` are the magnitudes of `terms_of` its node, and `frozen` says which of them no call changes."""
    op, attrs = x.node.op, x.node.attrs
    if op in _MOVEMENTS:
        args = list(terms)
        if op in _STEERING:
            args.insert(_STEERING[op], x.args[_STEERING[op]])
        return x.builder.apply(op, args, attrs)
    if op in ("add", "subtract"):
        return terms[0] + terms[1]
    if op in ("multiply", "divide"):
        return terms[0].apply(op, terms[1] if op == "multiply" else x.args[1].apply("abs")) + _smallest(x)
    if op == "sum":
        length = product(terms[0].shape[axis] for axis in attrs[0])
        summed = _total(terms[0], attrs[0])
        noise = summed / _count(summed, length).apply("sqrt")
    else:
        noise = _noise_of_product(terms, frozen).broadcast_to(x.shape)
    return noise.apply("maximum", own_magnitude(x)) + _smallest(x)


def is_inaccurate(x: Value, bound: Value) -> Value:
    """A boolean scalar: whether `x`, whose magnitude is `bound`, comes of an overflow, an underflow or cancellation."""
    size, allowed = x.apply("abs"), bound / _number(x, MOST_CANCELLATION[x.dtype])
    excess = allowed - (size < _number(x, math.inf)).select(size + _smallest(x), allowed)
    # Rows first, so that threads share the work.
    total = _total(_total(excess, range(x.ndim)[-1:]), range(x.ndim)).reshape(())
    is_accurate = total <= _number(total, 0)  # Not if it is NaN.
    return is_accurate.equals(_number(is_accurate, False))


def _noise_of_product(operands: Sequence[Value], frozen: Sequence[bool]) -> Value:
    """The mean of `a @ b` along its rows or its columns, over the root of the depth. It reads each operand once.

    The operand that is summed first is the frozen one, since `bind` then does that, or else the smaller.
    """
    (a, b), (a_is_frozen, b_is_frozen) = operands, frozen
    rows, columns = a.ndim - 2, a.ndim - 1
    is_b_first = (not b_is_frozen, typical(b.shape[columns])) <= (not a_is_frozen, typical(a.shape[rows]))
    first, second, axis = (b, a, columns) if is_b_first else (a, b, rows)
    line = _total(first, [axis])
    line = (line * _number(line, _LIFT)).reshape((*line.shape[:-2], line.shape[-1], line.shape[-2]))
    sums = _total(second, [axis], line)
    depth, width = _count(sums, a.shape[columns]), _count(sums, first.shape[axis])
    return sums / (depth.apply("sqrt") * width * _number(sums, _LIFT))


def _total(x: Value, axes: Sequence[int], weights: Value | None = None) -> Value:
    """A transposed array is read in the order of its memory."""
    if x.node.op == "permute_dims":
        [order] = x.node.attrs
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
    count = like.builder.apply("size", (), (size,)).astype(like.dtype)
    return count.apply("maximum", like.builder.fill(TensorType(like.dtype, ()), 1)).broadcast_to(like.shape)
