"""The transposes of the views, as linear maps. They are the views' derivatives, and some ops are built of them."""

import operator
from functools import reduce

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Shape, Size, fixed, never_negative, with_axis

MAX_SHIFTED_COPIES = 16
"""Windows that overlap more deeply are added up by a scatter, whose graph does not grow with them."""


def unpermute(x: Value, axes: tuple[int, ...]) -> Value:
    return x.permute(tuple(map(axes.index, range(x.ndim))))


def unslice(x: Value, axis: int, start: Size, step: int, extent: Size) -> Value:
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


def _lay_in_strides(x: Value, axis: int, start: Size, step: int, extent: Size) -> Value:
    """Joins `axis` with the next into one of `extent`, with row `o` at `start + o * step` among zeros."""
    count, width = x.shape[axis : axis + 2]
    rows = x.pad(axis + 1, 0, step - width).reshape((*x.shape[:axis], count * step, *x.shape[axis + 2 :]))
    spare = extent - start - count * step
    if isinstance(spare, int) and never_negative(extent - start):
        return rows.slice(axis, 0, count * step + min(spare, 0)).pad(axis, start, max(spare, 0))
    # Whether the last row's padding passes the end depends on the named sizes.
    return rows.pad(axis, start, spare + step).slice(axis, 0, extent)


def _zeros(x: Value, shape: Shape) -> Value:
    return x.full(TensorType(x.dtype, shape), 0)


def add_windows(x: Value, axis: int, step: int, dilation: int, extent: Size) -> Value:
    """The transpose of `windows`: adds each window into its place along an axis of `extent`."""
    count, size = x.shape[axis], fixed(x.shape[-1])
    shape = with_axis(x.shape[:-1], axis, extent)
    x = x.permute((*range(axis + 1), x.ndim - 1, *range(axis + 1, x.ndim - 1)))
    # This many neighbours in a window meet none of the next window's, and so are laid down together.
    width = step if dilation == 1 else 1
    if size > width * MAX_SHIFTED_COPIES:
        starts = (x.iota(count) * step).reshape((count, 1)).broadcast_to((count, size))
        places = starts + (x.iota(size) * dilation).broadcast_to((count, size))
        return _zeros(x, shape).along(prims.SCATTER_ADD, places, x, axis=axis)
    copies = (
        _lay_in_strides(x.slice(axis + 1, k, min(width, size - k)), axis, k * dilation, step, extent)
        for k in range(0, size, width)
    )
    return reduce(operator.add, copies)
