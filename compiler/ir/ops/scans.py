"""Ops in which each element depends on a whole axis: running totals, and sorting."""

from collections.abc import Callable

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Primitive
from zyxc.compiler.ir.ops.elementwise import subtract
from zyxc.compiler.ir.ops.indexing import take_along_axis
from zyxc.compiler.ir.ops.shapes import slice_
from zyxc.compiler.ir.primitives.attributes import Axis
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.typecheck.extents import axis_of, mismatch
from zyxc.compiler.ir.typecheck.promotion import size_as_array, total_type


def cumulative(primitive: Primitive[Axis], initial: int) -> Callable[..., Value]:
    def op(
        x: Value, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
    ) -> Value:
        if axis is None and x.ndim > 1:
            raise mismatch("attribute 'axis' is needed for more than 1 axis", x)
        x = x.reshape(x.shape or (1,)).astype(dtype or total_type(x))
        axis = axis_of(axis or 0, x.ndim)
        counted = x.astype(DType.INT64) if x.dtype is DType.BOOL else x
        totals = counted.along(primitive, axis=axis).astype(x.dtype)
        return totals.pad(axis, int(include_initial), 0, initial)

    return op


def argsort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    axis = axis_of(axis, x.ndim)
    if not descending:
        return x.along(prims.ARGSORT, axis=axis)
    # Reversing both before and after keeps equal elements in their order.
    from_the_end = x.flip(axis).along(prims.ARGSORT, axis=axis).flip(axis)
    return subtract(size_as_array(x.builder, x.shape[axis] - 1), from_the_end)


def sort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


def top_k(x: Value, /, *, k: Size, axis: int, largest: bool) -> tuple[Value, Value]:
    """The first `k` of a stable sort, and the positions that they came from."""
    order = slice_(argsort(x, axis=axis, descending=largest), axis=axis, stop=k)
    return take_along_axis(x, order, axis=axis), order
