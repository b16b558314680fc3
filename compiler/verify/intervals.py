"""Interval arithmetic on the primitives: the values that a right kernel could give, whatever its order of sums.

Floats are held as float64, and a NaN bound means that anything goes. An integer or a boolean is known only
where its two bounds are equal. Every rule errs towards knowing less, so no right kernel is ever outside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.graph import Accuracy, Node, Primitive
from zyxc.compiler.ir.reference import evaluate_node

GRAIN = 1 / 16
"""Short sums of multiples of this, and of their products, are exact in any order."""
ELEMENTARY_ULPS = 16
"""A kernel's 6, and as many again for NumPy's own error, with some to spare."""

_TURN_AT_ZERO = {prims.ABS, prims.COSH, prims.HYPOT}
_JUMP_AT_ZERO = {
    **dict.fromkeys((prims.DIVIDE, prims.FLOOR_DIVIDE, prims.REMAINDER, prims.COPYSIGN), 1),
    **dict.fromkeys((prims.ATAN2, prims.POW), 0),
}
"""At which argument. The sign of a zero is never known, and these are the ops that could show it."""


class Bounds(NamedTuple):
    low: Array
    high: Array

    @classmethod
    def exactly(cls, array: Array, dtype: DType) -> Bounds:
        array = np.asarray(array, np.float64 if dtype.is_float else dtype.numpy)
        return cls(array, array)

    def map(self, function: Callable[[Array], Array]) -> Bounds:
        low = function(self.low)
        return Bounds(low, low if self.high is self.low else function(self.high))

    @property
    def is_exact(self) -> Array:
        return np.asarray(self.low == self.high)

    @property
    def is_known(self) -> Array:
        return np.asarray(self.low <= self.high) if self.low.dtype.kind == "f" else self.is_exact

    def only_where(self, is_sure: Array | np.bool_, dtype: DType) -> Bounds:
        if is_sure.all():
            return self
        ends = (np.nan, np.nan) if dtype.is_float else (dtype.lowest, dtype.highest)
        return choose(is_sure, self, Bounds(*(np.asarray(end, self.low.dtype) for end in ends)))


def choose(condition: Array | np.bool_, first: Bounds, second: Bounds) -> Bounds:
    low = np.where(condition, first.low, second.low)
    is_exact = first.high is first.low and second.high is second.low
    return Bounds(low, low if is_exact else np.where(condition, first.high, second.high))


def elementwise(node: Node, args: Sequence[Bounds], source: DType) -> Bounds:
    """`source` is the dtype of the last argument."""
    op, dtype = node.op, node.type.dtype
    if op is prims.WHERE:
        return choose(args[0].low, args[1], args[2]).only_where(args[0].is_exact, dtype)
    if not source.is_float:
        is_sure = _all([arg.is_exact for arg in args])
        operands = [arg.low for arg in args]
        if op is prims.POW:
            is_sure, operands[1] = is_sure & (operands[1] >= 0), np.maximum(operands[1], 0)
        return Bounds.exactly(evaluate_node(node, operands), dtype).only_where(is_sure, dtype)

    is_approximate = dtype.is_float and op.accuracy is Accuracy.APPROXIMATE
    results = [
        np.asarray(op.evaluate(*corner))
        if is_approximate
        else Bounds.exactly(evaluate_node(node, [x.astype(source.numpy) for x in corner]), dtype).low
        for corner in product(*(_corners(arg, op in _TURN_AT_ZERO) for arg in args))
    ]
    result = _hull(results)
    if is_approximate:
        info = np.finfo(dtype.widened.numpy)
        # Attention drops the weights that are below the normal numbers.
        error = ELEMENTARY_ULPS * (float(info.eps) * _magnitude(result) + float(info.smallest_normal))
        if op in (prims.SIN, prims.COS):
            error = error + (args[0].high - args[0].low)
        result = _rounded(result, error, dtype)
    is_sure = _all([arg.is_known for arg in args]) & _corners_suffice(op, args, dtype)
    return _finite(result).only_where(is_sure, dtype)


def _corners(arg: Bounds, with_zero: bool = False) -> list[Array]:
    if arg.high is arg.low:
        return [arg.low]
    return [*arg, np.clip(0.0, *arg)] if with_zero else [*arg]


def _corners_suffice(op: Primitive[Any], args: Sequence[Bounds], dtype: DType) -> Array:
    first, last = args[0], args[-1]
    is_exact = _all([arg.is_exact for arg in args])
    if op is prims.EQUAL:
        return np.asarray(is_exact | (first.high < last.low) | (last.high < first.low))
    if op is prims.ASTYPE and not dtype.is_float:
        is_one_value = (
            _avoids_zero(first) if dtype is DType.BOOL else np.trunc(first.low) == np.trunc(first.high)
        )
        return np.asarray(is_exact | is_one_value)
    if op is prims.POW:
        is_exact = (first.low > 0) | last.is_exact
    elif op.is_monotonic or op in _TURN_AT_ZERO or op in (prims.SIN, prims.COS):
        is_exact = np.asarray(True)
    return np.asarray(is_exact & _avoids_zero(args[_JUMP_AT_ZERO[op]])) if op in _JUMP_AT_ZERO else is_exact


def total(terms: Bounds, dtype: DType, *, running: bool = False, may_be_exact: bool = True) -> Bounds:
    """The sum along the first axis, taken in any order."""
    add: Callable[..., Any] = np.cumsum if running else np.sum
    if not dtype.is_float:
        result = Bounds.exactly(np.asarray(add(terms.low, axis=0)).astype(dtype.numpy), dtype)
        return result.only_where(terms.is_exact.all(axis=0), dtype)
    info, steps = np.finfo(dtype.widened.numpy), len(terms.low) + 1
    size = add(_magnitude(terms), axis=0)
    error = 2 * steps * (float(info.eps) * size + float(info.smallest_subnormal))
    if may_be_exact and is_on_grain(terms, GRAIN**2):
        error = np.where(size * float(info.eps) < GRAIN**2, 0.0, error)
    result = _rounded(terms.map(lambda x: add(x, axis=0)), error, dtype)
    return result.only_where(size < float(info.max) / 4, dtype)


def dot(left: Bounds, right: Bounds, dtype: DType) -> Bounds:
    """The sum of products along the first axis, with or without fused multiplies and adds."""
    if not dtype.is_float:
        terms = Bounds.exactly(left.low * right.low, dtype)
        return total(terms.only_where(left.is_exact & right.is_exact, dtype), dtype)
    terms = _hull([x * y for x, y in product(_corners(left), _corners(right))])
    return total(terms, dtype, may_be_exact=is_on_grain(left, GRAIN) and is_on_grain(right, GRAIN))


def total_product(factors: Bounds, dtype: DType, *, running: bool = False) -> Bounds:
    """The product along the first axis. It is unknown if some order could overflow or underflow."""
    values = (np.cumprod if running else np.prod)(factors.low, axis=0)
    is_sure = factors.is_exact.all(axis=0)
    if not dtype.is_float:
        return Bounds.exactly(np.asarray(values).astype(dtype.numpy), dtype).only_where(is_sure, dtype)
    info = np.finfo(dtype.widened.numpy)
    is_sure &= np.abs(np.log2(np.abs(factors.low))).sum(axis=0) < info.maxexp // 2
    error = 2 * len(factors.low) * float(info.eps) * np.abs(values)
    return _rounded(Bounds(values, values), error, dtype).only_where(is_sure, dtype)


def extreme(op: Primitive[Any], values: Bounds, dtype: DType) -> Bounds:
    """`max` or `min` along the first axis."""
    result = values.map(lambda x: np.asarray((x.max if op is prims.MAX else x.min)(axis=0)))
    return result.only_where(values.is_known.all(axis=0), dtype)


def extreme_position(op: Primitive[Any], values: Bounds) -> Bounds:
    """`argmax` or `argmin` along the first axis: known where the first to give its worst also wins at its worst."""
    worst, best = values if op is prims.ARGMAX else reversed(values)
    winner = np.asarray((worst.argmax if op is prims.ARGMAX else worst.argmin)(axis=0))
    mark = np.take_along_axis(worst, winner[None], axis=0)
    beats = best > mark if op is prims.ARGMAX else best < mark
    positions = np.arange(len(worst)).reshape(-1, *[1] * winner.ndim)
    may_win = (beats & (positions != winner)) | ((best == mark) & (positions < winner))
    is_sure = (values.is_known & ~may_win).all(axis=0)
    return Bounds.exactly(winner, DType.INT64).only_where(is_sure, DType.INT64)


def is_on_grain(values: Bounds, grain: float) -> bool:
    scaled = values.low / grain
    return bool(values.is_exact.all() and (scaled == np.rint(scaled)).all())


def _all(conditions: Sequence[Array]) -> Array:
    return np.asarray(reduce(np.logical_and, conditions))


def _avoids_zero(values: Bounds) -> Array:
    return np.asarray((values.low > 0) | (values.high < 0))


def _hull(values: Sequence[Array]) -> Bounds:
    return Bounds(reduce(np.minimum, values), reduce(np.maximum, values))


def _magnitude(values: Bounds) -> Array:
    ends = values.map(np.abs)
    return ends.low if ends.high is ends.low else np.asarray(np.maximum(*ends))


def _rounded(values: Bounds, error: Array, dtype: DType) -> Bounds:
    """Rounding is monotonic, so the rounded ends hold every rounded value between them."""
    ends = Bounds(values.low - error, values.high + error) if error.any() else values
    return _finite(
        ends.map(lambda x: np.asarray(x).astype(dtype.widened.numpy).astype(dtype.numpy).astype(np.float64))
    )


def _finite(values: Bounds) -> Bounds:
    """What only may be infinite is unknown, since it could meet a zero or another infinity unseen."""
    if values.high is values.low or values.low.dtype.kind != "f":
        return values
    return values.only_where(values.is_exact | np.isfinite(values.high - values.low), DType.FLOAT64)
