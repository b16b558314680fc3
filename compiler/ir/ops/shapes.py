"""Ops that rearrange, cut, join and repeat arrays without computing on their elements."""

from collections.abc import Callable
from typing import Literal

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadIndexError, BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.attributes import Pad
from zyxc.compiler.ir.sizes import Shape, Size, product, with_axis
from zyxc.compiler.ir.typecheck.attributes import Integers, Widths, check_sizes
from zyxc.compiler.ir.typecheck.extents import (
    axes_of,
    axis_of,
    check_shape_limits,
    common_shape,
    mismatch,
    slice_bounds,
    stretch,
)
from zyxc.compiler.ir.typecheck.literals import read_element
from zyxc.compiler.ir.typecheck.messages import counted
from zyxc.compiler.ir.typecheck.promotion import result_type
from zyxc.compiler.ir.typecheck.schema import Result


def flatten(x: Value) -> Value:
    return x.reshape((x.type.elements,))


def flatten_from(x: Value, axis: int) -> Value:
    """With `axis` and all the axes that follow it as one."""
    return x.reshape((*x.shape[:axis], product(x.shape[axis:])))


def reshape(x: Value, /, *, shape: Shape, copy: bool | None = None) -> Value:
    known = product(check_sizes(tuple(size for size in check_shape_limits(shape) if size != -1)))
    if shape.count(-1) > 1:
        raise BadValueError("only one size may be -1")
    missing = x.type.elements // known if -1 in shape and known != 0 else 1
    if known * missing != x.type.elements or (-1 in shape and known == 0):
        raise BadValueError(f"{x.type} cannot be reshaped to {TensorType(x.dtype, shape)}")
    return x.reshape(tuple(missing if size == -1 else size for size in shape))


def expand_dims(x: Value, /, *, axis: Integers = (0,)) -> Value:
    rank = x.ndim + len(axis)
    added, sizes = set(axes_of(axis, rank)), iter(x.shape)
    return x.reshape(tuple(1 if position in added else next(sizes) for position in range(rank)))


def squeeze(x: Value, /, *, axis: Integers | None = None) -> Value:
    axes = tuple(a for a, size in enumerate(x.shape) if size == 1) if axis is None else axes_of(axis, x.ndim)
    for a in axes:
        if x.shape[a] != 1:
            raise mismatch(f"axis {a} does not have size 1", x)
    return x.reshape(tuple(size for a, size in enumerate(x.shape) if a not in axes))


def permute_dims(x: Value, /, *, axes: Integers) -> Value:
    if len(axes) != x.ndim:
        raise BadValueError(f"{x.type} needs an order of {x.ndim} axes, not {len(axes)}")
    return x.permute(axes_of(axes, x.ndim))


def moveaxis(x: Value, /, *, source: Integers, destination: Integers) -> Value:
    if len(source) != len(destination):
        raise BadValueError("'source' and 'destination' differ in length")
    moved = dict(zip(axes_of(destination, x.ndim), axes_of(source, x.ndim), strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return x.permute(tuple(moved[axis] if axis in moved else next(others) for axis in range(x.ndim)))


def require_matrices(x: Value) -> None:
    if x.ndim < 2:
        raise mismatch("it needs at least 2 axes", x)


def matrix_transpose(x: Value, /) -> Value:
    require_matrices(x)
    return x.transposed()


def broadcast_to(x: Value, /, *, shape: Shape) -> Value:
    return stretch(x, check_sizes(shape))


def slice_(
    x: Value, /, *, axis: int, start: Size | None = None, stop: Size | None = None, step: int | None = None
) -> Value:
    axis = axis_of(axis, x.ndim)
    start, step, length = slice_bounds(x.shape[axis], start, stop, 1 if step is None else step)
    return x.slice(axis, start, length, step)


def flip(x: Value, /, *, axis: Integers | None = None) -> Value:
    for a in axes_of(axis, x.ndim):
        x = slice_(x, axis=a, step=-1)
    return x


def pad(x: Value, /, *, pad_width: Widths, value: object = 0) -> Value:
    widths = check_widths(x, pad_width)
    fill = read_element(value, x.dtype)
    if all(width == 0 for width in widths):
        return x
    if not x.builder.hides(fill):
        return x.apply(prims.PAD, attrs=Pad(pad_width, fill.tobytes()))
    # The primitive has its value as an attribute, which cannot be private.
    inside = pad(x.full(TensorType(DType.BOOL, x.shape), True), pad_width=pad_width)
    return inside.select(pad(x, pad_width=pad_width), x.builder.private(fill).broadcast_to(inside.shape))


def check_widths(x: Value, pad_width: Widths) -> Shape:
    """All the widths in a row, if there is a pair for each axis and none is negative."""
    if len(pad_width) != x.ndim:
        raise BadValueError(f"{x.type} needs {counted(x.ndim, 'pair')} of widths, not {len(pad_width)}")
    return check_sizes(tuple(width for pair in pad_width for width in pair))


def concat(*arrays: Value, axis: int | None = 0) -> Value:
    if axis is None:
        return concat(*map(flatten, arrays))
    first = arrays[0]
    if first.ndim == 0:
        raise mismatch("it needs at least 1 axis", first)
    axis = axis_of(axis, first.ndim)
    for x in arrays:
        if x.ndim != first.ndim or with_axis(x.shape, axis) != with_axis(first.shape, axis):
            raise mismatch(f"the shapes differ beside axis {axis}", first, x)
    dtype = result_type(*arrays)
    level = [x.astype(dtype) for x in arrays if x.shape[axis] != 0] or [first.astype(dtype)]
    # A balanced tree, so that a kernel finds an element's source in a logarithmic number of tests.
    while len(level) > 1:
        pairs = [level[i : i + 2] for i in range(0, len(level), 2)]
        level = [x.along(prims.CONCAT, *rest, axis=axis) if rest else x for x, *rest in pairs]
    return level[0]


def stack(*arrays: Value, axis: int = 0) -> Value:
    for x in arrays:
        if x.shape != arrays[0].shape:
            raise mismatch("the shapes differ", arrays[0], x)
    return concat(*(expand_dims(x, axis=(axis,)) for x in arrays), axis=axis)


def tile(x: Value, /, *, repetitions: Shape) -> Value:
    rank = max(x.ndim, len(repetitions))
    shape = (1,) * (rank - x.ndim) + x.shape
    counts = (1,) * (rank - len(repetitions)) + check_sizes(check_shape_limits(repetitions))
    tiled = tuple(count * size for count, size in zip(counts, shape, strict=True))
    split: list[tuple[Size, Size]] = []
    for count, size in zip(counts, shape, strict=True):
        split += [pair for pair in ((1, count), (size, size)) if pair != (1, 1)]
    if tiled == shape:
        return x.reshape(shape)
    return x.reshape(tuple(a for a, _ in split)).broadcast_to(tuple(b for _, b in split)).reshape(tiled)


def _results(count: int, index: int | None, result: Callable[[int], Value]) -> Result:
    """All of an op's results, or only the one at `index`, without building the others."""
    if index is None:
        return tuple(map(result, range(count)))
    if not -count <= index < count:
        raise BadIndexError(f"index {index} is out of range for {counted(count, 'result')}")
    return result(index % count)


def unstack(x: Value, /, *, axis: int = 0, index: int | None = None) -> Result:
    axis = axis_of(axis, x.ndim)
    count, shape = x.shape[axis], with_axis(x.shape, axis)
    if not isinstance(count, int):
        raise mismatch(f"axis {axis} must have a fixed size", x)
    return _results(count, index, lambda i: slice_(x, axis=axis, start=i, stop=i + 1).reshape(shape))


def broadcast_arrays(*arrays: Value, index: int | None = None) -> Result:
    shape = common_shape(*arrays)
    return _results(len(arrays), index, lambda i: arrays[i].broadcast_to(shape))


def meshgrid(*arrays: Value, indexing: Literal["xy", "ij"] = "xy", index: int | None = None) -> Result:
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple(arrays[axis].type.elements for axis in axes)

    def grid(i: int) -> Value:
        return arrays[i].reshape(with_axis((1,) * len(shape), axes[i], shape[axes[i]])).broadcast_to(shape)

    return _results(len(arrays), index, grid)
