"""The primitives that only rearrange elements. Each is linear, so its derivative is its transpose.

reshape       x (shape,)
permute_dims  x (axes,)
broadcast_to  x (shape,)                       stretches axes of size 1; the rank stays
slice         x (axis, start, step, length)
pad           x (widths, bytes of the fill value)
concat        x y (axis,)
windows       x (axis, size, step, dilation)   y[..., o, ..., k] = x[..., o * step + k * dilation, ...]
"""

import operator
from functools import reduce
from typing import TypeVar

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Node, TensorType
from zyxc.compiler.ir.primitives.definition import Primitive, Role, require
from zyxc.compiler.ir.sizes import Shape, Size, bounds, fixed, never_negative, product, with_axis
from zyxc.compiler.ir.symbolic import Symbolic

MAX_SHIFTED_COPIES = 16
"""Windows that overlap more deeply are added up by a scatter, whose graph does not grow with them."""

S = TypeVar("S", bound=Symbolic)


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    require(product(shape) == x.elements, "the numbers of elements differ", x, result)
    return result


def _permute_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    require(sorted(axes) == list(range(len(x.shape))), f"{list(axes)} does not order the axes", x)
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


def unpermute(x: S, axes: tuple[int, ...]) -> S:
    return x.permute(tuple(map(axes.index, range(x.ndim))))


def moves_last_axis(permutation: Node) -> bool:
    """Whether another axis comes to lie along memory, which is what makes a `permute_dims` dear."""
    pairs = zip(permutation.attrs[0], permutation.type.shape, strict=True)
    long_axes = [axis for axis, extent in pairs if extent != 1]
    return bool(long_axes) and long_axes[-1] != max(long_axes)


def _broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    fits = len(shape) == len(x.shape) and all(a in (1, b) for a, b in zip(x.shape, shape, strict=True))
    require(fits, "the first does not broadcast to the second", x, result)
    return result


def _unbroadcast(g: Symbolic, y: Symbolic, x: Symbolic, shape: Shape) -> Symbolic:
    return g.sum(tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis]))


def _slice_type(x: TensorType, axis: int, start: Size, step: int, length: Size) -> TensorType:
    return TensorType(x.dtype, with_axis(x.shape, axis, length))


def _slice(x: Array, axis: int, start: int, step: int, length: int) -> Array:
    return np.take(x, start + step * np.arange(length), axis)


def unslice(x: S, axis: int, start: Size, step: int, extent: Size) -> S:
    """The array with `extent` along `axis` of which `x` is a slice, and which is zero elsewhere."""
    length = x.shape[axis]
    if length == 0:
        return _zeros(x, with_axis(x.shape, axis, extent))
    if step < 0:
        x, start, step = x.flip(axis), start + step * (length - 1), -step
    if step == 1 or length == 1:
        return x.pad(axis, start, extent - start - length)
    x = x.reshape(with_axis(x.shape, axis, length, 1))
    return _lay_in_strides(x, axis, start, step, extent)


def _lay_in_strides(x: S, axis: int, start: Size, step: int, extent: Size) -> S:
    """Joins `axis` with the next into one of `extent`, with row `o` at `start + o * step` among zeros."""
    count, width = x.shape[axis : axis + 2]
    rows = x.pad(axis + 1, 0, step - width).reshape((*x.shape[:axis], count * step, *x.shape[axis + 2 :]))
    spare = extent - start - count * step
    if isinstance(spare, int) and never_negative(extent - start):
        return rows.slice(axis, 0, count * step + min(spare, 0)).pad(axis, start, max(spare, 0))
    # Whether the last row's padding passes the end depends on the named sizes.
    return rows.pad(axis, start, spare + step).slice(axis, 0, extent)


def _zeros(x: S, shape: Shape) -> S:
    return x.full(TensorType(x.dtype, shape), 0)


def _pad_type(x: TensorType, widths: tuple[tuple[Size, Size], ...], fill: bytes) -> TensorType:
    return TensorType(x.dtype, tuple(a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)))


def _pad(x: Array, widths: tuple[tuple[int, int], ...], fill: bytes) -> Array:
    shape = [a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)]
    result = np.full(shape, np.frombuffer(fill, x.dtype)[0], x.dtype)
    result[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, widths, strict=True))] = x
    return result


def zero_padded_axis(node: Node) -> int | None:
    """If a node pads just one axis, and with zeros, that axis."""
    if node.op != "pad" or any(node.attrs[1]):
        return None
    axes = [axis for axis, widths in enumerate(node.attrs[0]) if widths != (0, 0)]
    return axes[0] if len(axes) == 1 else None


def _unpad(
    g: Symbolic, y: Symbolic, x: Symbolic, widths: tuple[tuple[Size, Size], ...], fill: bytes
) -> Symbolic:
    for axis, (before, _) in enumerate(widths):
        g = g.slice(axis, before, x.shape[axis])
    return g


def _concat_type(x: TensorType, y: TensorType, axis: int) -> TensorType:
    fits = x.dtype == y.dtype and with_axis(x.shape, axis, 0) == with_axis(y.shape, axis, 0)
    require(fits and len(x.shape) == len(y.shape), f"the operands differ beside axis {axis}", x, y)
    return TensorType(x.dtype, with_axis(x.shape, axis, x.shape[axis] + y.shape[axis]))


def _windows_type(x: TensorType, axis: int, size: int, step: int, dilation: int) -> TensorType:
    spare = x.shape[axis] - (size - 1) * dilation - 1
    require(min(size, step, dilation) > 0 and bounds(spare)[1] >= 0, f"no window fits axis {axis}", x)
    return TensorType(x.dtype, (*with_axis(x.shape, axis, spare // step + 1), size))


def _windows(x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
    every = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * dilation + 1, axis)
    return every[(slice(None),) * axis + (slice(None, None, step), ..., slice(None, None, dilation))]


def add_windows(x: S, axis: int, step: int, dilation: int, extent: Size) -> S:
    """The transpose of `windows`: adds each window into its place along an axis of `extent`."""
    count, size = x.shape[axis], fixed(x.shape[-1])
    shape = with_axis(x.shape[:-1], axis, extent)
    x = x.permute((*range(axis + 1), x.ndim - 1, *range(axis + 1, x.ndim - 1)))
    # This many neighbours in a window meet none of the next window's, and so are laid down together.
    width = step if dilation == 1 else 1
    if size > width * MAX_SHIFTED_COPIES:
        starts = (x.iota(count) * step).reshape((count, 1)).broadcast_to((count, size))
        places = starts + (x.iota(size) * dilation).broadcast_to((count, size))
        return _zeros(x, shape).apply("scatter_add", places, x, attrs=(axis,))
    copies = (
        _lay_in_strides(x.slice(axis + 1, k, min(width, size - k)), axis, k * dilation, step, extent)
        for k in range(0, size, width)
    )
    return reduce(operator.add, copies)


VIEWS: dict[str, Primitive] = {
    "reshape": Primitive(Role.VIEW, _reshape_type, np.reshape, (lambda g, y, x, shape: g.reshape(x.shape),)),
    "permute_dims": Primitive(
        Role.VIEW, _permute_type, np.transpose, (lambda g, y, x, axes: unpermute(g, axes),)
    ),
    "broadcast_to": Primitive(Role.VIEW, _broadcast_type, np.broadcast_to, (_unbroadcast,)),
    "slice": Primitive(
        Role.VIEW,
        _slice_type,
        _slice,
        (lambda g, y, x, axis, start, step, length: unslice(g, axis, start, step, x.shape[axis]),),
    ),
    "pad": Primitive(Role.VIEW, _pad_type, _pad, (_unpad,)),
    "concat": Primitive(
        Role.VIEW,
        _concat_type,
        lambda a, b, axis: np.concatenate((a, b), axis),
        (
            lambda g, y, a, b, axis: g.slice(axis, 0, a.shape[axis]),
            lambda g, y, a, b, axis: g.slice(axis, a.shape[axis], b.shape[axis]),
        ),
    ),
    "windows": Primitive(
        Role.VIEW,
        _windows_type,
        _windows,
        (lambda g, y, x, axis, size, step, dilation: add_windows(g, axis, step, dilation, x.shape[axis]),),
    ),
}
