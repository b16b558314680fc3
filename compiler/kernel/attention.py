"""Adds the values of attention and of its gradient to those of the scores, and names their parts."""

import math

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, never_negative
from zyxc.compiler.kernel.description import (
    Apply,
    Attention,
    Position,
    Product,
    Reduce,
    SoftmaxValues,
    arguments,
)
from zyxc.compiler.kernel.domains import IterationDomain
from zyxc.compiler.kernel.masks import Masks
from zyxc.compiler.kernel.values import Values


def forward(
    values: Values, tile: IterationDomain, features: Symbol, score: int, weighted: int
) -> tuple[int, Attention]:
    """The value of `softmax(score) @ weighted`, and the parts. `tile` is the domain of the scores."""
    *_, rows, columns = tile.outer
    scores, dtype = _products(values), values.all[score].dtype
    masked = Masks(values, [product.total for product in scores]).is_minus_infinity(score)
    highest = values.add(Reduce(dtype, prims.MAX, score, (columns,)))
    weight = values.apply(prims.EXP, values.apply(prims.SUBTRACT, score, highest))
    softmax = SoftmaxValues(score, highest, values.add(Reduce(dtype, prims.SUM, weight, (columns,))))
    weighted, headroom = _with_headroom(values, weighted, columns.extent)
    result = _product(values, weight, weighted, columns)
    parts = Attention(rows, columns, tile.inner[0], features, scores, (result,), softmax, masked)
    divisor = softmax.total
    if not never_negative(columns.extent - 1):  # A total is at least 1, unless there are no scores at all.
        divisor = values.apply(prims.MAXIMUM, divisor, values.number(1, dtype))
    if headroom is not None:
        divisor = values.apply(prims.MULTIPLY, divisor, headroom)
    return values.apply(prims.DIVIDE, result.total, divisor), parts


def _with_headroom(values: Values, weighted: int, count: Size) -> tuple[int, int | None]:
    """`weighted` times a factor, and the factor, so that no sum of `count` overflows before its division by the total.

    Half precision stays half precision, for tensor cores, and float16 is far from overflowing anyway.
    """
    value = values.all[weighted]
    [source] = value.args if isinstance(value, Apply) and value.op is prims.ASTYPE else [weighted]
    dtype, power = values.all[source].dtype, 2.0 ** -(bounds(count)[1] - 1).bit_length()
    if dtype is DType.FLOAT16:
        return weighted, None
    if dtype is DType.BFLOAT16:
        scaled = values.apply(prims.MULTIPLY, source, values.number(power, dtype))
        return values.cast(scaled, value.dtype), values.number(power, value.dtype)
    factor = values.number(power, value.dtype)
    if not isinstance(
        count, int
    ):  # The end of a wide range would cost small values more digits than need be.
        one, terms = values.number(1, value.dtype), values.cast(values.add(Position(count)), value.dtype)
        factor = values.apply(prims.DIVIDE, one, values.apply(prims.MAXIMUM, terms, one))
    return values.apply(prims.MULTIPLY, weighted, factor), factor


def guarded(values: Values, parts: Attention, result: int) -> int:
    """`result`, but 0 in a row whose scores are all minus infinity."""
    assert parts.softmax
    dtype = values.all[result].dtype
    is_hidden = values.add(
        Apply(DType.BOOL, prims.EQUAL, (parts.softmax.highest, values.number(-math.inf, dtype)))
    )
    return values.apply(prims.WHERE, is_hidden, values.number(0, dtype), result)


def backward(values: Values, tile: IterationDomain, *operands: int) -> Attention:
    """The operands are the values of `attend_back`'s arguments."""
    (*_, rows, columns), [depth], (p, ds, g, q, k) = tile.outer, tile.inner, operands
    scores = _products(values)
    masked = Masks(values, [product.total for product in scores]).all_zero([p, ds])
    results = (_product(values, ds, k, columns), _product(values, ds, q, rows), _product(values, p, g, rows))
    return Attention(rows, columns, depth, depth, scores, results, None, masked)


def _product(values: Values, left: int, right: int, over: Symbol) -> Product:
    return Product(values.sum_of_products(left, right, over), left, right, over)


def _products(values: Values) -> tuple[Product, ...]:
    """The matmuls among the values so far."""
    totals = {id: value for id, value in enumerate(values.all) if isinstance(value, Reduce)}
    factors = {id: arguments(values.all[total.arg]) for id, total in totals.items()}
    return tuple(Product(id, left, right, totals[id].loops[0]) for id, (left, right) in factors.items())
