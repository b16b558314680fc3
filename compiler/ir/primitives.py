"""The primitives, which are all that the compiler knows: each one's type rule and NumPy reference.

Primitives never promote or broadcast: the ops in `ops/` spell that out. Where a primitive has the name of a
public op, it means the same.

    input        (position, type)
    constant     (type, bytes)
    fill         (type, bytes of one value)   how simplification spells a constant that repeats one value
    iota         (length,)                    0, 1, 2, ... as int64
    size         (size,)                      as an int64 scalar
    astype       x (dtype,)
    reshape      x (shape,)
    permute_dims x (axes,)
    broadcast_to x (shape,)                   stretches axes of size 1; the rank stays
    slice        x (axis, start, step, length)
    pad          x (widths, bytes of the fill value)
    concat       x y (axis,)
    take         x indices (axis,)            indices are int64, and may count from the end
    scatter_add  x indices updates (axis,)
    sum ... min  x (axes,)                    axes are sorted, and stay with size 1
    argmax ...   x (axes,)                    of one axis
    matmul       x y                          rank 2 or more, with equal batch axes
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType, Scalar, convert, from_bytes
from zyxc.compiler.ir.errors import BadIndexError, BadTypeError, BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Shape, Size, product


class Role(StrEnum):
    """How a primitive's result depends on its arguments."""

    SOURCE = "source"
    ELEMENTWISE = "elementwise"
    VIEW = "view"
    GATHER = "gather"
    SCATTER = "scatter"
    REDUCTION = "reduction"
    CONTRACTION = "contraction"


@dataclass(frozen=True)
class Primitive:
    """`infer` takes the arguments' types and `evaluate` their arrays; the attributes follow in both."""

    role: Role
    infer: Callable[..., TensorType]
    evaluate: Callable[..., Any]


def _require(condition: bool, problem: str, *types: TensorType) -> None:
    if not condition:
        raise BadValueError(f"{problem}: {' and '.join(map(str, types))}")


def _with_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _wide(x: Array) -> Array:
    return x.astype(np.float64) if DType.of(x.dtype).is_float else x


def _elementwise(kinds: str, function: Callable[..., Any], result: DType | None = None) -> Primitive:
    def infer(x: TensorType, *others: TensorType) -> TensorType:
        _require(all(other == x for other in others), "the operands differ", x, *others)
        if x.dtype.kind not in kinds:
            raise BadTypeError(f"{x.dtype} is not supported")
        return TensorType(result or x.dtype, x.shape)

    def evaluate(*args: Array) -> Any:
        dtype = DType.of(args[0].dtype).widened
        return function(*(arg.astype(dtype.numpy, copy=False) for arg in args))

    return Primitive(Role.ELEMENTWISE, infer, evaluate)


def _elementary(function: Callable[..., Any]) -> Primitive:
    """A function that libraries approximate. The reference rounds it from float64."""
    return _elementwise("f", lambda *args: function(*map(_wide, args)))


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "i" and (y < 0).any():
        raise BadValueError(NEGATIVE_POWER)
    return np.power(_wide(x), _wide(y))


def _where_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    _require(x == y and condition == (DType.BOOL, x.shape), "the operands differ", condition, x, y)
    return x


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    _require(product(shape) == x.elements, "the numbers of elements differ", x, result)
    return result


def _permute_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    _require(sorted(axes) == list(range(len(x.shape))), f"{list(axes)} does not order the axes", x)
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


def _broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    fits = len(shape) == len(x.shape) and all(a in (1, b) for a, b in zip(x.shape, shape, strict=True))
    _require(fits, "the first does not broadcast to the second", x, result)
    return result


def _slice_type(x: TensorType, axis: int, start: Size, step: int, length: Size) -> TensorType:
    return TensorType(x.dtype, _with_axis(x.shape, axis, length))


def _slice(x: Array, axis: int, start: int, step: int, length: int) -> Array:
    return np.take(x, start + step * np.arange(length), axis)


def _pad_type(x: TensorType, widths: tuple[tuple[Size, Size], ...], fill: bytes) -> TensorType:
    return TensorType(x.dtype, tuple(a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)))


def _pad(x: Array, widths: tuple[tuple[int, int], ...], fill: bytes) -> Array:
    shape = [a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)]
    result = np.full(shape, np.frombuffer(fill, x.dtype)[0], x.dtype)
    result[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _concat_type(x: TensorType, y: TensorType, axis: int) -> TensorType:
    fits = x.dtype == y.dtype and _with_axis(x.shape, axis, 0) == _with_axis(y.shape, axis, 0)
    _require(fits and len(x.shape) == len(y.shape), f"the operands differ beside axis {axis}", x, y)
    return TensorType(x.dtype, _with_axis(x.shape, axis, x.shape[axis] + y.shape[axis]))


def _take_type(x: TensorType, indices: TensorType, axis: int) -> TensorType:
    _require(indices.dtype is DType.INT64, "indices must be int64", indices)
    if x.shape[axis] == 0 and indices.elements != 0:
        raise BadIndexError(f"no index is in range for an axis of size 0: {x}")
    return TensorType(x.dtype, _with_axis(x.shape, axis, *indices.shape))


def _in_range(indices: Array, length: int) -> Array:
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise BadIndexError(index_problem(int(outside[0]), length))
    return indices


def _take(x: Array, indices: Array, axis: int) -> Any:
    return x[(slice(None),) * axis + (_in_range(indices, x.shape[axis]),)]


def _scatter_type(x: TensorType, indices: TensorType, updates: TensorType, axis: int) -> TensorType:
    taken = _take_type(x, indices, axis)
    _require(updates == taken, "the updates do not have the type of the places they go to", updates, taken)
    if x.dtype is DType.BOOL:
        raise BadTypeError("bool is not supported")
    return x


def _scatter_add(x: Array, indices: Array, updates: Array, axis: int) -> Array:
    result = np.array(_wide(x))
    places: Any = (slice(None),) * axis + (_in_range(indices, x.shape[axis]),)
    np.add.at(result, places, _wide(updates))
    return result


def _reduction(kinds: str, function: Callable[..., Any], result: DType | None = None) -> Primitive:
    has_identity = function in (np.sum, np.prod)

    def infer(x: TensorType, axes: tuple[int, ...]) -> TensorType:
        if x.dtype.kind not in kinds:
            raise BadTypeError(f"{x.dtype} is not supported")
        _require(has_identity or all(x.shape[axis] != 0 for axis in axes), "a reduced axis is empty", x)
        return TensorType(result or x.dtype, tuple(1 if a in axes else n for a, n in enumerate(x.shape)))

    def evaluate(x: Array, axes: tuple[int, ...]) -> Any:
        return function(_wide(x), axis=axes[0] if result else axes, keepdims=True)

    return Primitive(Role.REDUCTION, infer, evaluate)


def _matmul_type(x: TensorType, y: TensorType) -> TensorType:
    _require(x.dtype == y.dtype and len(x.shape) == len(y.shape) >= 2, "the operands differ", x, y)
    _require(x.shape[:-2] == y.shape[:-2], "the batch axes differ", x, y)
    _require(x.shape[-1] == y.shape[-2], "the contracted axes differ", x, y)
    if x.dtype is DType.BOOL:
        raise BadTypeError("bool is not supported")
    return TensorType(x.dtype, (*x.shape[:-1], y.shape[-1]))


NEGATIVE_POWER = "integers to negative integer powers are not allowed"


def index_problem(index: int, length: int) -> str:
    return f"index {index} is out of range for an axis of size {length}"


def reduction_identity(op: str, dtype: DType) -> Scalar:
    """The value that a reduction starts from."""
    return {"sum": 0, "prod": 1}.get(op, dtype.lowest if op.endswith("max") else dtype.highest)


PRIMITIVES: dict[str, Primitive] = {
    "input": Primitive(Role.SOURCE, lambda position, type: type, NotImplemented),
    "constant": Primitive(
        Role.SOURCE,
        lambda type, data: type,
        lambda type, data: from_bytes(data, type.dtype).reshape(type.shape),
    ),
    "fill": Primitive(
        Role.SOURCE,
        lambda type, data: type,
        lambda type, data: np.broadcast_to(from_bytes(data, type.dtype)[0], type.shape),
    ),
    "iota": Primitive(Role.SOURCE, lambda length: TensorType(DType.INT64, (length,)), np.arange),
    "size": Primitive(Role.SOURCE, lambda size: TensorType(DType.INT64, ()), np.int64),
    "astype": Primitive(Role.ELEMENTWISE, lambda x, dtype: TensorType(dtype, x.shape), convert),
    "where": Primitive(Role.ELEMENTWISE, _where_type, np.where),
    "negative": _elementwise("iuf", np.negative),
    "abs": _elementwise("if", np.abs),
    "add": _elementwise("iuf", np.add),
    "subtract": _elementwise("iuf", np.subtract),
    "multiply": _elementwise("iuf", np.multiply),
    "divide": _elementwise("f", np.divide),
    "floor_divide": _elementwise("iuf", np.floor_divide),
    "remainder": _elementwise("iuf", np.remainder),
    "pow": _elementwise("iuf", _power),
    "maximum": _elementwise("biuf", np.maximum),
    "minimum": _elementwise("biuf", np.minimum),
    "bitwise_and": _elementwise("biu", np.bitwise_and),
    "bitwise_or": _elementwise("biu", np.bitwise_or),
    "bitwise_xor": _elementwise("biu", np.bitwise_xor),
    "bitwise_left_shift": _elementwise("iu", np.left_shift),
    "bitwise_right_shift": _elementwise("iu", np.right_shift),
    "less": _elementwise("biuf", np.less, DType.BOOL),
    "less_equal": _elementwise("biuf", np.less_equal, DType.BOOL),
    "equal": _elementwise("biuf", np.equal, DType.BOOL),
    "copysign": _elementwise("f", np.copysign),
    "nextafter": Primitive(Role.ELEMENTWISE, _elementwise("f", np.nextafter).infer, np.nextafter),
    "floor": _elementwise("f", np.floor),
    "ceil": _elementwise("f", np.ceil),
    "trunc": _elementwise("f", np.trunc),
    "round": _elementwise("f", np.rint),
    "sqrt": _elementwise("f", np.sqrt),
    "exp": _elementary(np.exp),
    "expm1": _elementary(np.expm1),
    "log": _elementary(np.log),
    "log1p": _elementary(np.log1p),
    "log2": _elementary(np.log2),
    "log10": _elementary(np.log10),
    "erf": _elementary(np.vectorize(math.erf, otypes=[np.float64])),
    "sin": _elementary(np.sin),
    "cos": _elementary(np.cos),
    "tan": _elementary(np.tan),
    "asin": _elementary(np.arcsin),
    "acos": _elementary(np.arccos),
    "atan": _elementary(np.arctan),
    "atan2": _elementary(np.arctan2),
    "sinh": _elementary(np.sinh),
    "cosh": _elementary(np.cosh),
    "tanh": _elementary(np.tanh),
    "asinh": _elementary(np.arcsinh),
    "acosh": _elementary(np.arccosh),
    "atanh": _elementary(np.arctanh),
    "hypot": _elementary(np.hypot),
    "reshape": Primitive(Role.VIEW, _reshape_type, np.reshape),
    "permute_dims": Primitive(Role.VIEW, _permute_type, np.transpose),
    "broadcast_to": Primitive(Role.VIEW, _broadcast_type, np.broadcast_to),
    "slice": Primitive(Role.VIEW, _slice_type, _slice),
    "pad": Primitive(Role.VIEW, _pad_type, _pad),
    "concat": Primitive(Role.VIEW, _concat_type, lambda x, y, axis: np.concatenate((x, y), axis)),
    "take": Primitive(Role.GATHER, _take_type, _take),
    "scatter_add": Primitive(Role.SCATTER, _scatter_type, _scatter_add),
    "sum": _reduction("iuf", np.sum),
    "prod": _reduction("iuf", np.prod),
    "max": _reduction("biuf", np.max),
    "min": _reduction("biuf", np.min),
    "argmax": _reduction("biuf", np.argmax, DType.INT64),
    "argmin": _reduction("biuf", np.argmin, DType.INT64),
    "matmul": Primitive(Role.CONTRACTION, _matmul_type, lambda x, y: _wide(x) @ _wide(y)),
}
