"""The primitives that read, write or find positions. Indices are int64, and may count from the end.

take         x indices (axis,)
scatter_add  x indices updates (axis,)
scatter      x indices updates (axis,)   replaces, and the last of repeated indices wins
argsort      x (axis,)                   stable and ascending, with NaN last
"""

from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadIndexError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.definition import Primitive, Role, require, require_kind, wide
from zyxc.compiler.ir.sizes import with_axis
from zyxc.compiler.ir.symbolic import Symbolic


def index_problem(index: int, length: int) -> str:
    return f"index {index} is out of range for an axis of size {length}"


def _places(x: Array, indices: Array, axis: int) -> Any:
    length = x.shape[axis]
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise BadIndexError(index_problem(int(outside[0]), length))
    return (slice(None),) * axis + (indices,)


def _take_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    require(indices.dtype is DType.INT64, "indices must be int64", indices)
    if x.shape[axis] == 0 and indices.elements != 0:
        raise BadIndexError(f"no index is in range for an axis of size 0: {x}")
    return TensorType(x.dtype, with_axis(x.shape, axis, *indices.shape))


def _scatter_type(x: TensorType, indices: TensorType, updates: TensorType, axis: int) -> TensorType:
    taken = _take_type(x, indices, axis)
    require(updates == taken, "the updates do not have the type of the places they go to", updates, taken)
    return x


def _scatter_add_type(x: TensorType, indices: TensorType, updates: TensorType, axis: int) -> TensorType:
    require_kind(x, "iuf")
    return _scatter_type(x, indices, updates, axis)


def _scatter_add(x: Array, indices: Array, updates: Array, axis: int) -> Array:
    result = np.array(wide(x))
    np.add.at(result, _places(x, indices, axis), wide(updates))
    return result


def _scatter(x: Array, indices: Array, updates: Array, axis: int) -> Array:
    # NumPy visits indices in the order of their memory, so they are laid out afresh.
    result, flat = np.array(x), indices.flatten()
    rows = updates.reshape(*x.shape[:axis], flat.size, *x.shape[axis + 1 :])
    result[_places(x, flat, axis)] = np.ascontiguousarray(rows)
    return result


def _of_winners(
    g: Symbolic, y: Symbolic, x: Symbolic, indices: Symbolic, updates: Symbolic, axis: int
) -> Symbolic:
    """An update that a later one overwrites has no effect, and so no gradient."""
    taken = g.apply("take", indices, attrs=(axis,))
    if indices.type.elements == 1:
        return taken
    turns = x.iota(indices.type.elements).reshape(indices.shape)
    last = x.full(TensorType(DType.INT64, (x.shape[axis],)), 0).apply("scatter", indices, turns, attrs=(0,))
    wins = last.apply("take", indices, attrs=(0,)).equals(turns)
    wins = wins.reshape(with_axis((1,) * x.ndim, axis, *indices.shape))
    return wins.broadcast_to(taken.shape).select(taken, 0)


INDEXING: dict[str, Primitive] = {
    "take": Primitive(
        Role.GATHER,
        _take_type,
        lambda x, indices, axis: x[_places(x, indices, axis)],
        (lambda g, y, x, indices, axis: x.like(0).apply("scatter_add", indices, g, attrs=(axis,)), None),
    ),
    "scatter_add": Primitive(
        Role.SCATTER,
        _scatter_add_type,
        _scatter_add,
        (
            lambda g, y, x, indices, updates, axis: g,
            None,
            lambda g, y, x, indices, updates, axis: g.apply("take", indices, attrs=(axis,)),
        ),
    ),
    "scatter": Primitive(
        Role.SCATTER,
        _scatter_type,
        _scatter,
        (
            lambda g, y, x, indices, updates, axis: g.apply(
                "scatter", indices, updates.like(0), attrs=(axis,)
            ),
            None,
            _of_winners,
        ),
    ),
    "argsort": Primitive(
        Role.SORT,
        lambda x, axis: TensorType(DType.INT64, x.shape),
        lambda x, axis: np.argsort(wide(x), axis, kind="stable"),
        (None,),
    ),
}
