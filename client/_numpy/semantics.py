"""What a trace must know of NumPy's functions beyond their values: views, scalars, layouts and methods."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from zyxc._jit.fallback import fallback_here

Function = Callable[..., Any]


def _named(names: str) -> set[Function]:
    return {attrgetter(name)(np) for name in names.split()}


TRANSPOSES = _named("transpose swapaxes moveaxis rollaxis matrix_transpose")
RESHAPES = _named("reshape ravel")
"""These give views of a contiguous array."""
UNIT_AXES = _named("squeeze expand_dims")
"""These reshapes give views of any array."""
MADE_OF_VIEWS = _named("flip split array_split hsplit vsplit dsplit unstack")
"""NumPy writes these with indexing and transposes alone."""
_OTHER_VIEWS = _named(
    "atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to diag diagonal einsum fliplr flipud meshgrid "
    "real rot90 linalg.diagonal linalg.matrix_transpose lib.stride_tricks.sliding_window_view"
)
MAY_GIVE_VIEWS = TRANSPOSES | RESHAPES | UNIT_AXES | MADE_OF_VIEWS | _OTHER_VIEWS
GIVE_DENSE = _named("outer tensordot")
"""The result is C-contiguous, whatever the operands are."""
_LIKE = _named("astype copy empty_like full_like ones_like zeros_like")
KEEP_DENSE = _LIKE | _named("clip concatenate cumsum dot max mean min stack sum take where")
"""Like ufuncs, these give a C-contiguous result if their operands are."""
KEEP_ARRAYS = _LIKE | RESHAPES | UNIT_AXES | _named("broadcast_arrays broadcast_to roll tensordot tile where")
"""A result without axes is an array. From any other function it is a scalar."""
TAKE_NUMBERS = _named("where clip")
"""Like ufuncs, these promote a Python number to the dtype of the arrays beside it."""
BY_TYPE = _named("ndim result_type iscomplexobj isrealobj")
"""These look only at ranks and dtypes."""
BY_SHAPE: dict[Function, Function] = {
    np.shape: lambda a: a.shape,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}

IN_PLACE_OPERATORS = [
    name for name in vars(NDArrayOperatorsMixin) if name.startswith("__i") and name != "__invert__"
]


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return np.astype(x, dtype) if copy or x.dtype != dtype else x


def _copy(x: Any) -> Any:
    return np.reshape(np.copy(np.ravel(x)), x.shape)  # Unlike the function, the method gives C's order.


def _reshape(x: Any, *shape: Any, **options: Any) -> Any:
    return np.reshape(x, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(x: Any, *axes: Any) -> Any:
    return np.transpose(x, (axes[0] if len(axes) == 1 else axes) if axes else None)


def _fill(x: Any, value: Any) -> None:
    x[...] = value


def _sort(x: Any, *args: Any, **options: Any) -> None:
    x[...] = np.sort(x, *args, **options)


def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim != 2 or np.ndim(val) > 1 or np.size(val) not in (1, min(a.shape)) or wrap:
        raise fallback_here(
            "numpy.fill_diagonal is recorded only for a matrix, with one value or one for each place"
        )
    places = np.arange(min(a.shape))
    a[places, places] = val


def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if np.shape(a1) != np.shape(a2):
        return False
    same = np.equal(a1, a2)
    return bool(np.all(same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same))


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if np.ndim(x) != 1 or not np.size(x) or isinstance(x, list | tuple) or x.dtype.kind not in "iu":
        raise fallback_here("numpy.bincount is recorded only for a vector of integers")
    if minlength < 0 or (weights is not None and np.shape(weights) != x.shape):
        raise ValueError("bincount takes a weight for each element, and no negative 'minlength'")
    # One branch serves all the calls whose labels are below `minlength`.
    fits = np.all((x >= 0) & (x < minlength))
    if not fits and x.min() < 0:
        raise ValueError("bincount takes no negative element")
    counts = np.zeros_like(
        x, int if weights is None else float, shape=minlength if fits else int(x.max()) + 1
    )
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


def gives_its_argument(
    function: Function, /, a: Any = None, n: Any = None, *more: Any, **options: Any
) -> bool:
    """Whether NumPy returns the array itself and no copy, so that a write to either shows in both."""
    if function is np.diff:
        return n is not None and bool(n == 0)
    is_power = function is np.linalg.matrix_power
    return is_power and bool(n == 1) and np.ndim(a) > 1 and np.shape(a)[-1] == np.shape(a)[-2]


REWRITTEN: dict[Function, Function] = {
    np.allclose: lambda *args, **options: bool(np.all(np.isclose(*args, **options))),
    np.array_equal: _array_equal,
    np.bincount: _bincount,
    np.fill_diagonal: _fill_diagonal,
}
"""These write, or read values for a boolean or a length, so a trace sees them as writes and branches."""

_AS_FUNCTIONS = """all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean min prod
ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""

METHODS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_FUNCTIONS.split()},
    "astype": _astype,
    "conj": lambda x: x,
    "conjugate": lambda x: x,
    "copy": _copy,
    "fill": _fill,
    "flatten": lambda x: np.copy(np.ravel(x)),
    "reshape": _reshape,
    "sort": _sort,
    "transpose": _transpose,
}
PROPERTIES: dict[str, Function] = {
    "device": lambda x: "cpu",
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.size * x.dtype.itemsize,
    "real": lambda x: x,
}
