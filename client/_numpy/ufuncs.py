"""NumPy's ufuncs and their methods, in terms of ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from zyxc._numpy.arithmetic import is_float
from zyxc._tensor.conversion import optional_dtype, to_dtype
from zyxc._tensor.tensor import Tensor, apply, as_tensor
from zyxc._tensor.unsupported import UnsupportedError

_SAME_NAME = """
    add bitwise_and bitwise_or bitwise_xor ceil copysign cos cosh divide equal exp expm1 floor floor_divide fmax
    fmin greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
    logical_not logical_or logical_xor matmul maximum minimum multiply negative nextafter not_equal positive
    reciprocal remainder sign signbit sin sinh sqrt square subtract tan tanh trunc vecdot
"""
_OTHER_NAME = {
    "absolute": "abs",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "power": "pow",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}
_OF_SCIPY = {"erf": "erf", "expit": "sigmoid"}
"""By name, since SciPy need not be installed."""


def _as_float(x: Any) -> Tensor:
    """`x` in the dtype that NumPy's functions of floats would give it."""
    tensor = as_tensor(x)
    return tensor if is_float(tensor) else tensor.astype(np.result_type(tensor.dtype, np.float16))


def _heaviside(x: Any, at_zero: Any) -> Tensor:
    x = _as_float(x)
    return apply("where", x == 0, at_zero, apply("relu", apply("sign", x)))


UFUNCS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): partial(apply, name) for name in _SAME_NAME.split()},
    **{getattr(np, name): partial(apply, op) for name, op in _OTHER_NAME.items()},
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: _as_float(x) * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: _as_float(x) * (180 / math.pi)),
    np.divmod: lambda x, y: (apply("floor_divide", x, y), apply("remainder", x, y)),
    np.exp2: lambda x: 2 ** _as_float(x),
    np.fabs: lambda x: abs(_as_float(x)),
    np.float_power: lambda x, y: apply("pow", as_tensor(x).astype(float), y),
    np.heaviside: _heaviside,
    np.rint: lambda x: apply("round", _as_float(x)),
}
_REDUCTIONS: dict[Any, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
    np.logaddexp: "logsumexp",
}
_ACCUMULATIONS: dict[Any, str] = {np.add: "cumulative_sum", np.multiply: "cumulative_prod"}


def _call(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Any:
    if ufunc not in UFUNCS:
        if ufunc.__name__ not in _OF_SCIPY or dtype is not None:
            raise UnsupportedError(f"the ufunc {ufunc.__name__} cannot be recorded")
        return apply(_OF_SCIPY[ufunc.__name__], *inputs)
    if dtype is None:
        return UFUNCS[ufunc](*inputs)
    # NumPy chooses the loop, or refuses the casts, as it would for arrays.
    operands = [x if type(x) in (int, float) else as_tensor(x) for x in inputs]
    given = tuple(x.dtype if isinstance(x, Tensor) else type(x) for x in operands)
    signature = (None,) * ufunc.nin + (to_dtype(dtype).numpy,) * ufunc.nout
    loop = ufunc.resolve_dtypes(given + (None,) * ufunc.nout, signature=signature)
    return UFUNCS[ufunc](*(as_tensor(x, to_dtype(kind)) for x, kind in zip(operands, loop, strict=False)))


def _reduce(ufunc: np.ufunc, x: Any, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Tensor:
    if ufunc not in _REDUCTIONS:
        raise UnsupportedError(f"{ufunc.__name__}.reduce cannot be recorded")
    x, op = as_tensor(x, optional_dtype(dtype)), _REDUCTIONS[ufunc]
    attrs = {"dtype": optional_dtype(dtype)} if op in ("sum", "prod") else {}
    return apply(op, x, axis=axis if x.ndim else None, keepdims=keepdims, **attrs)


def _accumulate(ufunc: np.ufunc, x: Any, axis: int = 0, dtype: Any = None) -> Tensor:
    if ufunc not in _ACCUMULATIONS:
        raise UnsupportedError(f"{ufunc.__name__}.accumulate cannot be recorded")
    return apply(_ACCUMULATIONS[ufunc], x, axis=axis, dtype=optional_dtype(dtype))


def _outer(ufunc: np.ufunc, x: Any, y: Any, dtype: Any = None) -> Any:
    x, y = as_tensor(x), as_tensor(y)
    return _call(ufunc, x.reshape(x.shape + (1,) * y.ndim), y, dtype=dtype)


METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call,
    "reduce": _reduce,
    "accumulate": _accumulate,
    "outer": _outer,
}
