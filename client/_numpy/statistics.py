"""The forms of NumPy's quantiles, covariances and statistics that skip NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from zyxc._numpy.arithmetic import inexact, is_float, widened
from zyxc._numpy.form import Ops, UnsupportedError
from zyxc._numpy.shapes import diagonal, ravel
from zyxc._tensor.base import TensorBase


def quantile(
    function: Callable[..., Any],
    whole: int,
    ops: Ops,
    a: Any,
    q: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
) -> TensorBase:
    x = ops.as_tensor(a)
    is_plain = isinstance(axis, int | None) and x.size > 0 and x.dtype.kind != "b"
    levels = q if isinstance(q, list | tuple) else [q]
    if not is_plain or any(isinstance(level, TensorBase) for level in levels):
        raise UnsupportedError(
            f"numpy.{function.__name__} is recorded only at fixed levels, over one axis or all"
        )
    # NumPy checks the levels, and gives the dtype, which depends on how they are written.
    dtype = function(np.zeros(1, x.dtype), q).dtype
    ordered = ops.apply("sort", ravel(ops, x) if axis is None else x, axis=axis or 0)
    ordered = ops.apply("moveaxis", ordered, source=axis or 0, destination=0).astype(dtype)
    places = np.asarray(q, float) / whole * (len(ordered) - 1)
    lower = np.floor(places).astype(int)
    # As a plain int, a rank would be part of the graph, and tell a server the level.
    low, high = (ordered[np.asarray(rank)] for rank in (lower, np.minimum(lower + 1, len(ordered) - 1)))
    share = np.asarray(places - lower, dtype).reshape(places.shape + (1,) * (ordered.ndim - 1))
    # Measuring from the nearer end makes the result exact at both.
    between = ops.apply("where", share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    result = ops.apply("where", ops.apply("isnan", ordered[-1]), ordered[-1], between)
    return result.reshape(places.shape + x.sum(axis, keepdims=True).shape) if keepdims else result


def nan_extreme(
    op: str, neutral: float, ops: Ops, a: Any, axis: Any = None, *, keepdims: bool = False
) -> TensorBase:
    x = ops.as_tensor(a)
    if not is_float(x):
        return ops.apply(op, x, axis=axis, keepdims=keepdims)
    extreme = ops.apply(op, ops.apply("where", x == x, x, neutral), axis=axis, keepdims=keepdims)
    return ops.apply("where", ops.apply("any", x == x, axis=axis, keepdims=keepdims), extreme, math.nan)


def nanvar(ops: Ops, a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> TensorBase:
    x = inexact(ops, a)
    wide, present = widened(x), x == x
    count = present.sum(axis, keepdims=True).astype(wide.dtype)
    mean = ops.apply("where", present, wide, 0).sum(axis, keepdims=True) / count
    squares = (ops.apply("where", present, wide - mean, 0) ** 2).sum(axis, keepdims=keepdims)
    freedom = count.reshape(squares.shape) - float(ddof)
    return ops.apply("where", freedom > 0, squares / freedom, math.nan).astype(x.dtype)


def nanstd(ops: Ops, a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> TensorBase:
    return ops.apply("sqrt", nanvar(ops, a, axis, ddof=ddof, keepdims=keepdims))


def _variables(ops: Ops, m: Any, by_row: bool) -> TensorBase:
    x = ops.as_tensor(m).astype(float)
    if x.ndim not in (1, 2) or x.size == 0:
        raise UnsupportedError("a covariance is recorded only for vectors and matrices that have elements")
    return x[None] if x.ndim == 1 else x if by_row else x.T


def cov(
    ops: Ops, m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> TensorBase:
    x = _variables(ops, m, rowvar)
    if y is not None:
        x = ops.apply("concat", x, _variables(ops, y, rowvar or np.shape(y)[:1] == (1,)), axis=0)
    centred = x - x.mean(1, keepdims=True)
    freedom = max(x.shape[1] - ((0 if bias else 1) if ddof is None else ddof), 0)
    return ops.apply("squeeze", centred @ centred.T / freedom, axis=None)


def corrcoef(ops: Ops, x: Any, y: Any = None, rowvar: bool = True) -> TensorBase:
    covariance = cov(ops, x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = ops.apply("sqrt", diagonal(ops, covariance))
    return ops.apply("clip", covariance / spread[:, None] / spread, -1, 1)
