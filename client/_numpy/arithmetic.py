"""NumPy's reductions, statistics and products, in terms of ops and with NumPy's parameters."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from zyxc._array_api.data_types import finfo
from zyxc._numpy.shapes import diagonal, ravel
from zyxc._tensor.conversion import optional_dtype
from zyxc._tensor.tensor import Tensor, apply, as_tensor
from zyxc._tensor.unsupported import UnsupportedError
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.typecheck.extents import axis_of


def is_float(x: Tensor) -> bool:
    return x._node.type.dtype.is_float


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, in which counts and sums do not overflow."""
    return x.astype(x._node.type.dtype.widened.numpy)


def inexact(x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if is_float(tensor) else tensor.astype(float)


def _reduction(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return apply(op, a, axis=axis, keepdims=keepdims)


def _total(op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return apply(op, a, axis=axis, dtype=optional_dtype(dtype), keepdims=keepdims)


def _in_dtype(a: Any, dtype: Any) -> Tensor:
    x = as_tensor(a, optional_dtype(dtype))
    if dtype is not None and not is_float(x):
        raise UnsupportedError("a statistic in an integer dtype cannot be recorded")
    return x


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return apply("mean", _in_dtype(a, dtype), axis=axis, keepdims=keepdims)


def _spread(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Tensor:
    return apply(op, _in_dtype(a, dtype), axis=axis, correction=ddof or correction, keepdims=keepdims)


def _running(op: str, a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return apply(op, ravel(a) if axis is None else a, axis=axis, dtype=optional_dtype(dtype))


def _cumulative(
    op: str, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return apply(op, x, axis=axis, dtype=optional_dtype(dtype), include_initial=include_initial)


def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduction("max", a, axis, keepdims=keepdims) - _reduction("min", a, axis, keepdims=keepdims)


def _average(a: Any, axis: int | None = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    x = inexact(a)
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    w = as_tensor(weights)
    if w.shape != x.shape:
        if not isinstance(axis, int) or w.shape != (x.shape[axis_of(axis, x.ndim)],):
            raise UnsupportedError("numpy.average with such weights cannot be recorded")
        w = w.reshape([w.size if n == axis % x.ndim else 1 for n in range(x.ndim)])
    products = x * w
    return products.sum(axis, keepdims=keepdims) / w.sum(axis, products.dtype, keepdims=keepdims)


def _median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    x = inexact(a)
    if not isinstance(axis, int | None) or x.size == 0:
        raise UnsupportedError("numpy.median of nothing, or over several axes, cannot be recorded")
    ordered = apply("sort", ravel(x) if axis is None else apply("moveaxis", x, source=axis, destination=-1))
    count, last = ordered.shape[-1], ordered[..., -1]
    middle = apply(
        "where", apply("isnan", last), last, ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    )
    return middle.reshape(x.sum(axis, keepdims=True).shape) if keepdims else middle


def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    x = as_tensor(a)
    return (apply("where", x == x, x, 0) if is_float(x) else x).sum(axis, dtype, keepdims=keepdims)


def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    x = inexact(a)
    wide = widened(x)
    count = (x == x).sum(axis, keepdims=keepdims).astype(wide.dtype)
    return (_nansum(wide, axis, keepdims=keepdims) / count).astype(x.dtype)


def _nan_to_num(
    x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    tensor = as_tensor(x)
    if not is_float(tensor):
        return tensor
    limits = finfo(tensor)
    result = apply("where", tensor == tensor, tensor, float(nan))
    result = apply("where", tensor == math.inf, limits.max if posinf is None else float(posinf), result)
    return apply("where", tensor == -math.inf, limits.min if neginf is None else float(neginf), result)


def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    x, y = (v if type(v) in (int, float) else inexact(v) for v in (a, b))
    close = (abs(apply("subtract", x, y)) <= atol + rtol * abs(y)) & apply("isfinite", y) | (x == y)
    return close | (apply("isnan", x) & apply("isnan", y)) if equal_nan else close


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    return apply("clip", a, min if a_min is None else a_min, max if a_max is None else a_max)


def _round(a: Any, decimals: int = 0) -> Tensor:
    return apply("round_to_decimals", a, decimals=decimals)


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    return apply("diff", a, prepend, append, axis=axis, n=n)


def _dot(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    if x.ndim == 0 or y.ndim == 0:
        return x * y
    return x @ y if y.ndim <= 2 else apply("tensordot", x, y, axes=((-1,), (-2,)))


def _inner(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    return apply("tensordot", x, y, axes=((-1,), (-1,))) if x.ndim and y.ndim else x * y


def _kron(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    rank = max(x.ndim, y.ndim)
    pairs = list(zip((1,) * (rank - x.ndim) + x.shape, (1,) * (rank - y.ndim) + y.shape, strict=True))
    blocks = x.reshape([k for m, _ in pairs for k in (m, 1)])
    within = y.reshape([k for _, n in pairs for k in (1, n)])
    return (blocks * within).reshape([m * n for m, n in pairs])


def _cross(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    if x.shape[-1:] != (3,) or y.shape[-1:] != (3,):
        raise UnsupportedError("numpy.cross is recorded only for vectors of length 3")
    return apply(
        "stack",
        *(x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))),
        axis=-1,
    )


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Tensor:
    if not isinstance(subscripts, str):
        raise UnsupportedError("numpy.einsum with lists of axes cannot be recorded")
    return apply("einsum", *(as_tensor(x, optional_dtype(dtype)) for x in operands), subscripts=subscripts)


def _matrix_power(a: Any, n: int) -> Tensor:
    x = as_tensor(a)
    if n < 1 or x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise UnsupportedError("only a positive power of square matrices can be recorded")
    result = x
    for bit in f"{n:b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    if isinstance(ord, str):
        raise BadValueError(f"a vector has no norm {ord!r}")
    return apply("vector_norm", inexact(x), axis=axis, keepdims=keepdims, ord=ord)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    v = inexact(x)
    axes = tuple(range(v.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if (ord is None and (axis is None or len(axes) <= 2)) or (len(axes) == 2 and ord == "fro"):
        return _vector_norm(v, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return _vector_norm(v, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise UnsupportedError(f"the norm {ord!r} over {len(axes)} axes cannot be recorded")
    sums = abs(v).sum(axes[0] if ord in (1, -1) else axes[1], keepdims=True)
    return _reduction("max" if ord > 0 else "min", sums, axes, keepdims=keepdims)


def _polyval(p: Any, x: Any) -> Tensor:
    coefficients, points = as_tensor(p), as_tensor(x)
    if coefficients.ndim == 0:
        raise BadTypeError("polyval takes a sequence of coefficients")
    return reduce(lambda total, c: total * points + c, coefficients, apply("zeros_like", points))


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{
        getattr(np, op): partial(_reduction, op)
        for op in ("all", "any", "argmax", "argmin", "count_nonzero", "max", "min")
    },
    np.amax: partial(_reduction, "max"),
    np.amin: partial(_reduction, "min"),
    np.sum: partial(_total, "sum"),
    np.prod: partial(_total, "prod"),
    np.mean: _mean,
    np.var: partial(_spread, "var"),
    np.std: partial(_spread, "std"),
    np.ptp: _ptp,
    np.average: _average,
    np.median: _median,
    np.nansum: _nansum,
    np.nanmean: _nanmean,
    np.cumsum: partial(_running, "cumulative_sum"),
    np.cumprod: partial(_running, "cumulative_prod"),
    np.cumulative_sum: partial(_cumulative, "cumulative_sum"),
    np.cumulative_prod: partial(_cumulative, "cumulative_prod"),
    np.diff: _diff,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.real: lambda val: apply("real", val),
    np.imag: lambda val: apply("imag", val),
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.isposinf: lambda x: apply("equal", x, math.inf),
    np.isneginf: lambda x: apply("equal", x, -math.inf),
    np.polyval: _polyval,
    np.dot: _dot,
    np.vdot: lambda a, b: ravel(a) @ ravel(b),
    np.inner: _inner,
    np.outer: lambda a, b: ravel(a)[:, None] * ravel(b),
    np.kron: _kron,
    np.cross: _cross,
    np.tensordot: lambda a, b, axes=2: apply("tensordot", a, b, axes=axes),
    np.einsum: _einsum,
    np.trace: _trace,
    np.linalg.matmul: lambda x1, x2: apply("matmul", x1, x2),
    np.linalg.vecdot: lambda x1, x2, *, axis=-1: apply("vecdot", x1, x2, axis=axis),
    np.linalg.multi_dot: lambda arrays: reduce(_dot, arrays),
    np.linalg.matrix_power: _matrix_power,
    np.linalg.norm: _norm,
    np.linalg.vector_norm: _vector_norm,
}
