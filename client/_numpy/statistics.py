"""NumPy's quantiles, covariances and statistics that skip NaN, in terms of ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from zyxc._numpy.arithmetic import inexact, is_float, widened
from zyxc._numpy.shapes import diagonal, ravel
from zyxc._tensor.tensor import Tensor, apply, as_tensor
from zyxc._tensor.unsupported import UnsupportedError


def _quantile(
    function: Callable[..., Any],
    whole: int,
    a: Any,
    q: Any,
    axis: int | None = None,
    *,
    keepdims: bool = False,
) -> Tensor:
    x = as_tensor(a)
    is_plain = isinstance(axis, int | None) and x.size > 0 and x.dtype.kind != "b"
    levels = q if isinstance(q, list | tuple) else [q]
    if not is_plain or any(isinstance(level, Tensor) for level in levels):
        raise UnsupportedError(
            f"numpy.{function.__name__} is recorded only at fixed levels, over one axis or all"
        )
    # NumPy checks the levels, and gives the dtype, which depends on how they are written.
    dtype = function(np.zeros(1, x.dtype), q).dtype
    ordered = apply("sort", ravel(x) if axis is None else x, axis=axis or 0)
    ordered = apply("moveaxis", ordered, source=axis or 0, destination=0).astype(dtype)
    places = np.asarray(q, float) / whole * (len(ordered) - 1)
    lower = np.floor(places).astype(int)
    # As a plain int, a rank would be part of the graph, and tell a server the level.
    low, high = (ordered[np.asarray(rank)] for rank in (lower, np.minimum(lower + 1, len(ordered) - 1)))
    share = np.asarray(places - lower, dtype).reshape(places.shape + (1,) * (ordered.ndim - 1))
    # Measuring from the nearer end makes the result exact at both.
    between = apply("where", share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    result = apply("where", apply("isnan", ordered[-1]), ordered[-1], between)
    return result.reshape(places.shape + x.sum(axis, keepdims=True).shape) if keepdims else result


def _nan_extreme(op: str, neutral: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    x = as_tensor(a)
    if not is_float(x):
        return apply(op, x, axis=axis, keepdims=keepdims)
    extreme = apply(op, apply("where", x == x, x, neutral), axis=axis, keepdims=keepdims)
    return apply("where", (x == x).any(axis, keepdims=keepdims), extreme, math.nan)


def _nanvar(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    x = inexact(a)
    wide, present = widened(x), x == x
    count = present.sum(axis, keepdims=True).astype(wide.dtype)
    mean = apply("where", present, wide, 0).sum(axis, keepdims=True) / count
    squares = (apply("where", present, wide - mean, 0) ** 2).sum(axis, keepdims=keepdims)
    freedom = count.reshape(squares.shape) - float(ddof)
    return apply("where", freedom > 0, squares / freedom, math.nan).astype(x.dtype)


def _variables(m: Any, by_row: bool) -> Tensor:
    x = as_tensor(m).astype(float)
    if x.ndim not in (1, 2) or x.size == 0:
        raise UnsupportedError("a covariance is recorded only for vectors and matrices that have elements")
    return x[None] if x.ndim == 1 else x if by_row else x.T


def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    x = _variables(m, rowvar)
    if y is not None:
        x = apply("concat", x, _variables(y, rowvar or np.shape(y)[:1] == (1,)), axis=0)
    centred = x - x.mean(1, keepdims=True)
    freedom = max(x.shape[1] - ((0 if bias else 1) if ddof is None else ddof), 0)
    return apply("squeeze", centred @ centred.T / freedom, axis=None)


def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    covariance = _cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = apply("sqrt", diagonal(covariance))
    return apply("clip", covariance / spread[:, None] / spread, -1, 1)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.quantile: partial(_quantile, np.quantile, 1),
    np.percentile: partial(_quantile, np.percentile, 100),
    np.nanmax: partial(_nan_extreme, "max", -math.inf),
    np.nanmin: partial(_nan_extreme, "min", math.inf),
    np.nanvar: _nanvar,
    np.nanstd: lambda a, axis=None, *, ddof=0, keepdims=False: apply(
        "sqrt", _nanvar(a, axis, ddof=ddof, keepdims=keepdims)
    ),
    np.cov: _cov,
    np.corrcoef: _corrcoef,
}
