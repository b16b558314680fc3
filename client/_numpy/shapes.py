"""NumPy's functions that make, rearrange and pick elements, in terms of ops and with NumPy's parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from zyxc._array_api import creation, manipulation
from zyxc._array_api.data_types import result_type
from zyxc._tensor.conversion import optional_dtype
from zyxc._tensor.tensor import Tensor, apply, as_tensor
from zyxc._tensor.unsupported import UnsupportedError
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.typecheck.extents import axis_of


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    return x[(slice(None),) * axis_of(axis, x.ndim) + (index,)]


def ravel(a: Any) -> Tensor:
    return as_tensor(a).flatten()


def _swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    a = as_tensor(a)
    order, i, j = list(range(a.ndim)), axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[i], order[j] = j, i
    return apply("permute_dims", a, axes=order)


def _at_least(rank: int, array: Any) -> Tensor:
    x = as_tensor(array)
    if x.ndim >= rank:
        return x
    return _at_least(2, x)[..., None] if rank == 3 else x.reshape((1,) * (rank - x.ndim) + x.shape)


def _each_at_least(rank: int, *arrays: Any) -> Tensor | tuple[Tensor, ...]:
    results = tuple(_at_least(rank, x) for x in arrays)
    return results[0] if len(results) == 1 else results


def _join(op: str, arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    return apply(op, *(as_tensor(x, optional_dtype(dtype)) for x in arrays), axis=axis)


def _hstack(tup: Any) -> Tensor:
    arrays = [_at_least(1, x) for x in tup]
    return _join("concat", arrays, 0 if arrays[0].ndim == 1 else 1)


def _column_stack(tup: Any) -> Tensor:
    return _join("concat", [x if x.ndim >= 2 else x.reshape(x.size, 1) for x in map(as_tensor, tup)], 1)


def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x = as_tensor(ary)
    length, cuts = x.shape[axis_of(axis, x.ndim)], np.asarray(indices_or_sections).tolist()
    if not isinstance(cuts, list):
        if cuts < 1:
            raise BadValueError(f"the number of sections must be positive, not {cuts}")
        each, longer = divmod(length, int(cuts))
        cuts = [n * each + min(n, longer) for n in range(1, int(cuts))]
    return [along(x, axis, slice(start, stop)) for start, stop in pairwise([0, *cuts, length])]


def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = _array_split(ary, indices_or_sections, axis)
    if np.ndim(indices_or_sections) == 0 and parts[0].shape != parts[-1].shape:
        raise BadValueError(f"split: axis {axis} of {np.shape(ary)} has no {len(parts)} equal sections")
    return parts


def _where(condition: Any, *choices: Any) -> Tensor:
    if len(choices) != 2:
        raise UnsupportedError("numpy.where of a condition alone has a shape that depends on data")
    return apply("where", condition, *choices)


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist):
        raise BadValueError("select: the conditions and the choices differ in number")
    result = as_tensor(default, optional_dtype(_result_type(*choicelist, default)))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = apply("where", condition, choice, result)
    return result


def _result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    return result_type(*(as_tensor(x) if isinstance(x, list) else x for x in arrays_and_dtypes))


def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    a = as_tensor(a)
    if mode == "raise":
        return apply("take", a, indices, axis=axis)
    if mode not in ("wrap", "clip"):
        raise BadValueError(f"take: the mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    length = _size(a, axis)
    places = as_tensor(indices).astype(int)
    places = places % length if mode == "wrap" else apply("clip", places, 0, length - 1)
    return apply("take", a, places, axis=axis)


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    return apply("take_along_axis", ravel(arr) if axis is None else arr, indices, axis=axis or 0)


def _pairs(widths: Any, rank: int) -> Any:
    """A pair for each axis. Python's own sequences go around NumPy, which would read a named size."""
    if not isinstance(widths, list | tuple):
        return np.broadcast_to(np.asarray(widths), (rank, 2)).tolist()
    rows = widths if all(isinstance(row, list | tuple | np.ndarray) for row in widths) else [widths]
    pairs = [[*row] * (2 if len(row) == 1 else 1) for row in rows]
    return pairs * rank if len(pairs) == 1 else pairs


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    x = as_tensor(array)
    widths = _pairs(pad_width, x.ndim)
    if mode == "constant" and isinstance(constant_values, int | float | np.generic):
        return apply("pad", x, pad_width=widths, value=constant_values)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"numpy.pad in mode {mode!r}, or with several values, cannot be recorded")
    return apply("extend", x, pad_width=widths, mode=mode)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = apply("moveaxis", a, source=(axis1, axis2), destination=(-2, -1))
    rows, columns = x.shape[-2:]
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return apply("diagonal", x, offset=offset, num=length)


def _diag(v: Any, k: int = 0) -> Tensor:
    v = as_tensor(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise BadValueError(f"diag takes a vector or a matrix, not shape {v.shape}")
    by_column = apply("pad", v, pad_width=[(max(k, 0), max(-k, 0))])
    return apply(
        "where", creation.eye(by_column.size, k=k, dtype=bool), by_column, creation.zeros((), dtype=v.dtype)
    )


def _rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    x = as_tensor(m)
    for _ in range(k % 4):
        x = _swapaxes(apply("flip", x, axis=axes[1]), *axes)
    return x


def _sorting(op: str, a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return apply(op, ravel(a) if axis is None else a, axis=axis or 0)


def _filled_like(make: Callable[..., Tensor], a: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    a = as_tensor(a)
    return make(a.shape if shape is None else shape, dtype=a.dtype if dtype is None else dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _filled_like(partial(creation.full, fill_value=fill_value), a, dtype, shape=shape)


def _triangle(op: str, m: Any, k: int = 0) -> Tensor:
    m = as_tensor(m)
    return apply(op, apply("broadcast_to", m, shape=m.shape * 2) if m.ndim == 1 else m, k=k)


def _size(a: Any, axis: int | None = None) -> int:
    x = as_tensor(a)
    return x.size if axis is None else x.shape[axis_of(axis, x.ndim)]


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.shape: lambda a: as_tensor(a).shape,
    np.ndim: lambda a: as_tensor(a).ndim,
    np.size: _size,
    np.result_type: _result_type,
    np.iscomplexobj: lambda x: False,
    np.isrealobj: lambda x: True,
    np.copy: lambda a: as_tensor(a).copy(),
    np.astype: lambda x, dtype, *, copy=True: as_tensor(x).astype(dtype),
    np.zeros_like: partial(_filled_like, creation.zeros),
    np.empty_like: partial(_filled_like, creation.zeros),
    np.ones_like: partial(_filled_like, creation.ones),
    np.full_like: _full_like,
    np.meshgrid: lambda *xi, indexing="xy", copy=True: tuple(creation.meshgrid(*xi, indexing=indexing)),
    np.tril: partial(_triangle, "tril"),
    np.triu: partial(_triangle, "triu"),
    np.reshape: lambda a, shape, *, copy=None: apply("reshape", a, shape=shape),
    np.ravel: ravel,
    np.squeeze: lambda a, axis=None: apply("squeeze", a, axis=axis),
    np.expand_dims: lambda a, axis: apply("expand_dims", a, axis=axis),
    np.atleast_1d: partial(_each_at_least, 1),
    np.atleast_2d: partial(_each_at_least, 2),
    np.atleast_3d: partial(_each_at_least, 3),
    np.transpose: lambda a, axes=None: as_tensor(a).transpose(axes),
    np.swapaxes: _swapaxes,
    np.moveaxis: lambda a, source, destination: manipulation.moveaxis(a, source, destination),
    np.matrix_transpose: lambda x: apply("matrix_transpose", x),
    np.linalg.matrix_transpose: lambda x: apply("matrix_transpose", x),
    np.broadcast_to: lambda array, shape: apply("broadcast_to", array, shape=shape),
    np.broadcast_arrays: lambda *args: tuple(manipulation.broadcast_arrays(*args)),
    np.flip: lambda m, axis=None: apply("flip", m, axis=axis),
    np.flipud: lambda m: apply("flip", m, axis=0),
    np.fliplr: lambda m: apply("flip", m, axis=1),
    np.rot90: _rot90,
    np.roll: lambda a, shift, axis=None: apply("roll", a, shift=shift, axis=axis),
    np.repeat: lambda a, repeats, axis=None: manipulation.repeat(a, repeats, axis=axis),
    np.tile: lambda A, reps: apply("tile", A, repetitions=reps),
    np.pad: _pad,
    np.concatenate: partial(_join, "concat"),
    np.stack: partial(_join, "stack"),
    np.hstack: _hstack,
    np.vstack: lambda tup: _join("concat", [_at_least(2, x) for x in tup]),
    np.dstack: lambda tup: _join("concat", [_at_least(3, x) for x in tup], 2),
    np.column_stack: _column_stack,
    np.append: lambda arr, values, axis=None: _join("concat", (arr, values), axis),
    np.unstack: manipulation.unstack,
    np.split: _split,
    np.array_split: _array_split,
    np.hsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(np.ndim(ary) - 1, 1)),
    np.vsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0),
    np.where: _where,
    np.select: _select,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.diagonal: diagonal,
    np.diag: _diag,
    np.linalg.diagonal: lambda x, *, offset=0: diagonal(x, offset, -2, -1),
    np.sort: partial(_sorting, "sort"),
    np.argsort: partial(_sorting, "argsort"),
    np.searchsorted: lambda a, v, side="left", sorter=None: apply("searchsorted", a, v, sorter, side=side),
}
