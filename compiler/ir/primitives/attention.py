"""The type rules and references of the primitives that only rules make, for attention."""

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.checks import require, wide
from zyxc.compiler.ir.sizes import Shape, Size, product

WITH_TOTALS = 1
"""A bundle of the result, each row's highest score, and its sum of exp(score - highest). Form 0 is the result."""
GUARDED = 2
"""The result, but 0 and not NaN for a row whose scores are all minus infinity."""


def part_start(position: int, *shapes: Shape) -> Size:
    return sum(map(product, shapes[:position]), start=0)


def attend_type(scores: TensorType, values: TensorType, form: int) -> TensorType:
    fits = scores.dtype == values.dtype and (*scores.shape[:-2], scores.shape[-1]) == values.shape[:-1]
    require(fits, "the scores do not fit the values", scores, values)
    rows, features = scores.shape[:-1], values.shape[-1]
    shape = (product(rows) * (features + 2),) if form == WITH_TOTALS else (*rows, features)
    return TensorType(scores.dtype, shape)


def attend(scores: Array, values: Array, form: int) -> Array:
    highest = scores.max(-1, keepdims=True)
    weights = np.exp(wide(scores) - highest)
    total = weights.sum(-1, keepdims=True)
    result: Array = weights / total @ wide(values)
    if form == WITH_TOTALS:
        return np.concatenate((result, highest, total), axis=None)
    return np.where(highest == -np.inf, 0, result) if form == GUARDED else result


def attend_back_type(
    p: TensorType, ds: TensorType, g: TensorType, q: TensorType, k: TensorType
) -> TensorType:
    require(p == ds and g == q and p.shape[:-1] == q.shape[:-1], "the operands do not fit", p, ds, g, q, k)
    return TensorType(p.dtype, (q.elements + 2 * k.elements,))


def attend_back(*operands: Array) -> Array:
    p, ds, g, q, k = map(wide, operands)
    return np.concatenate((ds @ k, ds.mT @ q, p.mT @ g), axis=None)


def part_type(bundle: TensorType, position: int, *shapes: Shape) -> TensorType:
    return TensorType(bundle.dtype, shapes[position])


def part(bundle: Array, position: int, *shapes: tuple[int, ...]) -> Array:
    return bundle[part_start(position, *shapes) : part_start(position + 1, *shapes)].reshape(shapes[position])
