"""The primitives that only rules make, for attention. No graph is written with them, so none has derivatives.

attend       scores values (form,)          softmax(scores) @ values, in one of the forms below
attend_back  p ds g q k                     a bundle of ds @ k, ds^T @ q and p^T @ g
part         bundle (position, *shapes)     one array of a bundle: a flat array that holds three, end to end
"""

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.definition import Primitive, Role, require, wide
from zyxc.compiler.ir.sizes import Shape, Size, product

WITH_TOTALS = 1
"""A bundle of the result, each row's highest score, and its sum of exp(score - highest). Form 0 is the result."""
GUARDED = 2
"""The result, but 0 and not NaN for a row whose scores are all minus infinity."""


def part_start(position: int, *shapes: Shape) -> Size:
    return sum(map(product, shapes[:position]), start=0)


def _attend_type(scores: TensorType, values: TensorType, form: int) -> TensorType:
    fits = scores.dtype == values.dtype and (*scores.shape[:-2], scores.shape[-1]) == values.shape[:-1]
    require(fits, "the scores do not fit the values", scores, values)
    rows, features = scores.shape[:-1], values.shape[-1]
    shape = (product(rows) * (features + 2),) if form == WITH_TOTALS else (*rows, features)
    return TensorType(scores.dtype, shape)


def _attend(scores: Array, values: Array, form: int) -> Array:
    highest = scores.max(-1, keepdims=True)
    weights = np.exp(wide(scores) - highest)
    total = weights.sum(-1, keepdims=True)
    result: Array = weights / total @ wide(values)
    if form == WITH_TOTALS:
        return np.concatenate((result, highest, total), axis=None)
    return np.where(highest == -np.inf, 0, result) if form == GUARDED else result


def _attend_back_type(
    p: TensorType, ds: TensorType, g: TensorType, q: TensorType, k: TensorType
) -> TensorType:
    require(p == ds and g == q and p.shape[:-1] == q.shape[:-1], "the operands do not fit", p, ds, g, q, k)
    return TensorType(p.dtype, (q.elements + 2 * k.elements,))


def _attend_back(*operands: Array) -> Array:
    p, ds, g, q, k = map(wide, operands)
    return np.concatenate((ds @ k, ds.mT @ q, p.mT @ g), axis=None)


def _part(bundle: Array, position: int, *shapes: tuple[int, ...]) -> Array:
    return bundle[part_start(position, *shapes) : part_start(position + 1, *shapes)].reshape(shapes[position])


ATTENTION: dict[str, Primitive] = {
    "attend": Primitive(Role.ATTENTION, _attend_type, _attend, ()),
    "attend_back": Primitive(Role.ATTENTION, _attend_back_type, _attend_back, ()),
    "part": Primitive(
        Role.VIEW, lambda x, position, *shapes: TensorType(x.dtype, shapes[position]), _part, ()
    ),
}
