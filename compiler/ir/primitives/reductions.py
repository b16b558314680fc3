"""The primitives that combine elements along axes: reductions, scans and the matrix product.

sum, prod, max, min              x (axes,)   axes are sorted, and stay with size 1
argmax, argmin                   x (axes,)   of one axis
cumulative_sum, cumulative_prod  x (axis,)
matmul                           x y         rank 2 or more, with equal batch axes
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType, Scalar
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.definition import Derivative, Primitive, Role, require, require_kind, wide
from zyxc.compiler.ir.sizes import bounds
from zyxc.compiler.ir.symbolic import Symbolic


def reduction_identity(op: str, dtype: DType) -> Scalar:
    """The value that a reduction starts from."""
    return {"sum": 0, "prod": 1}.get(op, dtype.lowest if op.endswith("max") else dtype.highest)


def _reduction(
    kinds: str, function: Callable[..., Any], derivative: Derivative | None, result: DType | None = None
) -> Primitive:
    has_identity = function in (np.sum, np.prod)

    def infer(x: TensorType, axes: tuple[int, ...]) -> TensorType:
        require_kind(x, kinds)
        require(has_identity or all(x.shape[axis] != 0 for axis in axes), "a reduced axis is empty", x)
        return TensorType(result or x.dtype, tuple(1 if a in axes else n for a, n in enumerate(x.shape)))

    def evaluate(x: Array, axes: tuple[int, ...]) -> Any:
        return function(wide(x), axis=axes[0] if result else axes, keepdims=True)

    return Primitive(Role.REDUCTION, infer, evaluate, (derivative,))


def _shared_by_ties(g: Symbolic, y: Symbolic, x: Symbolic, axes: tuple[int, ...]) -> Symbolic:
    wins, dtype = x.equals(y.broadcast_to(x.shape)), x.dtype.widened
    share = (g.astype(dtype) / wins.astype(dtype).sum(axes)).astype(x.dtype)
    return wins.select(share.broadcast_to(x.shape), 0)


def _products_before(x: Symbolic, axis: int) -> Symbolic:
    return x.apply("cumulative_prod", attrs=(axis,)).pad(axis, 1, 0, 1).slice(axis, 0, x.shape[axis])


def _times_the_others(g: Symbolic, y: Symbolic, x: Symbolic, axes: tuple[int, ...]) -> Symbolic:
    """Multiplies the elements before by those after, since dividing the product fails at a zero."""
    g, rest = g.broadcast_to(x.shape), x
    for axis in axes:
        others = _products_before(rest, axis) * _products_before(rest.flip(axis), axis).flip(axis)
        g, rest = g * others.broadcast_to(x.shape), rest.apply("prod", attrs=((axis,),))
    return g


def _scan(function: Callable[..., Any], derivative: Derivative) -> Primitive:
    def infer(x: TensorType, axis: int) -> TensorType:
        require_kind(x, "iuf")
        return x

    return Primitive(Role.SCAN, infer, lambda x, axis: function(wide(x), axis), (derivative,))


def _sums_from_the_end(g: Symbolic, y: Symbolic, x: Symbolic, axis: int) -> Symbolic:
    return g.flip(axis).apply("cumulative_sum", attrs=(axis,)).flip(axis)


def _of_running_products(g: Symbolic, y: Symbolic, x: Symbolic, axis: int) -> Symbolic:
    """Solves s[i] = g[i] + x[i + 1] * s[i + 1] by doubling. Nothing is divided, so zeros are no exception."""
    extent = x.shape[axis]

    def ahead(v: Symbolic, distance: int) -> Symbolic:
        return v.pad(axis, 0, distance).slice(axis, distance, extent)

    factors = ahead(x, 1)
    for doubling in range(max(bounds(extent)[1] - 1, 0).bit_length()):
        g, factors = g + factors * ahead(g, 1 << doubling), factors * ahead(factors, 1 << doubling)
    return g * _products_before(x, axis)


def _matmul_type(x: TensorType, y: TensorType) -> TensorType:
    require(x.dtype == y.dtype and len(x.shape) == len(y.shape) >= 2, "the operands differ", x, y)
    require(x.shape[:-2] == y.shape[:-2], "the batch axes differ", x, y)
    require(x.shape[-1] == y.shape[-2], "the contracted axes differ", x, y)
    require_kind(x, "iuf")
    return TensorType(x.dtype, (*x.shape[:-1], y.shape[-1]))


REDUCTIONS: dict[str, Primitive] = {
    "sum": _reduction("iuf", np.sum, lambda g, y, x, axes: g.broadcast_to(x.shape)),
    "prod": _reduction("iuf", np.prod, _times_the_others),
    "max": _reduction("biuf", np.max, _shared_by_ties),
    "min": _reduction("biuf", np.min, _shared_by_ties),
    "argmax": _reduction("biuf", np.argmax, None, DType.INT64),
    "argmin": _reduction("biuf", np.argmin, None, DType.INT64),
    "cumulative_sum": _scan(np.cumsum, _sums_from_the_end),
    "cumulative_prod": _scan(np.cumprod, _of_running_products),
    "matmul": Primitive(
        Role.CONTRACTION,
        _matmul_type,
        lambda a, b: wide(a) @ wide(b),
        (
            lambda g, y, a, b: g.apply("matmul", b.transposed()),
            lambda g, y, a, b: a.transposed().apply("matmul", g),
        ),
    ),
}
