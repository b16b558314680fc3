"""Pools, with PyTorch's layouts and attributes, as reductions over windows."""

import math
from collections.abc import Callable, Sequence

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadValueError, TooLargeError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.ops.creation import positions
from zyxc.compiler.ir.ops.derivatives import with_derivatives
from zyxc.compiler.ir.ops.elementwise import add, widen
from zyxc.compiler.ir.ops.logic import equal, where
from zyxc.compiler.ir.ops.reductions import average, reduce
from zyxc.compiler.ir.ops.windowing import Geometry, for_each_axis, patches, require_channels, span
from zyxc.compiler.ir.sizes import ceil_div, product, with_axis
from zyxc.compiler.ir.typecheck.attributes import Integers
from zyxc.compiler.ir.typecheck.extents import MAX_BYTES, always_at_least, mismatch
from zyxc.compiler.ir.typecheck.promotion import quotient_type


def _geometry(
    x: Value,
    rank: int,
    kernel: Integers,
    stride: Integers | None,
    padding: Integers,
    dilation: Integers,
    ceil_mode: bool,
) -> Geometry:
    require_channels(x, rank)
    kernel, dilation = for_each_axis("kernel_size", kernel, rank), for_each_axis("dilation", dilation, rank)
    stride = for_each_axis("stride", stride or kernel, rank)
    padding = for_each_axis("padding", padding, rank, least=0)
    widths = []
    for size, step, gap, width in zip(kernel, stride, dilation, padding, strict=True):
        if width > size // 2:
            raise BadValueError(f"'padding' must be at most half of the kernel's size {size}, not {width}")
        # Rounding up makes room for one more window, unless that would start in the padding.
        widths.append((width, min(width + step, span(size, gap)) - 1 if ceil_mode else width))
    return Geometry(kernel, stride, dilation, widths)


def max_pool(rank: int) -> Callable[..., Value]:
    def op(
        x: Value,
        /,
        *,
        kernel_size: Integers,
        stride: Integers | None = None,
        padding: Integers = (0,),
        dilation: Integers = (1,),
        ceil_mode: bool = False,
    ) -> Value:
        geometry = _geometry(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        windows = patches(x, geometry, fill=x.dtype.lowest)
        y = reduce("max", windows, tuple(range(x.ndim, windows.ndim))).reshape(windows.shape[: x.ndim])
        return with_derivatives(y, (windows, _to_first_maximum))

    return op


def _to_first_maximum(g: Value, y: Value, windows: Value) -> Value:
    """In a pool, unlike in `max`, ties do not share the gradient."""
    flat = windows.reshape((*y.shape, product(windows.shape[y.ndim :])))
    is_first = equal(reduce("argmax", flat, (y.ndim,)), g.iota(flat.shape[-1]))
    return where(is_first, g.reshape((*y.shape, 1)), 0).reshape(windows.shape)


def avg_pool(rank: int) -> Callable[..., Value]:
    def op(
        x: Value,
        /,
        *,
        kernel_size: Integers,
        stride: Integers | None = None,
        padding: Integers = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Value:
        kernel, stride, _, widths = _geometry(x, rank, kernel_size, stride, padding, (1,), ceil_mode)
        dtype = quotient_type(x)
        totals = _totals(widen(x, dtype), kernel, stride, widths)
        # The elements that count are found by pooling ones.
        margins = [before if count_include_pad else 0 for before, _ in widths]
        widths = [(a - margin, b - margin) for (a, b), margin in zip(widths, margins, strict=True)]
        if not any(map(any, widths)):
            return (totals / math.prod(kernel)).astype(dtype)
        shape = tuple(size + 2 * margin for size, margin in zip(x.shape[-rank:], margins, strict=True))
        counts = _totals(x.full(TensorType(totals.dtype, shape), 1), kernel, stride, widths)
        return (totals / counts.broadcast_to(totals.shape)).astype(dtype)

    return op


def _totals(x: Value, kernel: Integers, stride: Integers, widths: Sequence[tuple[int, int]]) -> Value:
    windows = patches(x, Geometry(kernel, stride, (1,) * len(kernel), widths))
    return windows.sum(tuple(range(x.ndim, windows.ndim))).reshape(windows.shape[: x.ndim])


def adaptive_avg_pool(rank: int) -> Callable[..., Value]:
    def op(x: Value, /, *, output_size: Integers) -> Value:
        require_channels(x, rank)
        if not all(always_at_least(size, 1) for size in x.shape[-rank:]):
            raise mismatch("a pooled axis is empty", x)
        dtype, counts = quotient_type(x), for_each_axis("output_size", output_size, rank)
        y, axes = widen(x, dtype), range(x.ndim - rank, x.ndim)
        for axis, count in zip(axes, counts, strict=True):
            if y.shape[axis] % count != 0:
                y = _uneven_bins(y, axis, count)
        # What is left divides evenly, and is one reduction.
        bins = [size for axis, n in zip(axes, counts, strict=True) for size in (n, y.shape[axis] // n)]
        y = y.reshape((*x.shape[:-rank], *bins))
        y = average(y, tuple(range(axes[0] + 1, y.ndim, 2)))
        return y.reshape((*x.shape[:-rank], *counts)).astype(dtype)

    return op


def _uneven_bins(x: Value, axis: int, count: int) -> Value:
    """The means of `count` bins, of which each reaches from its start rounded down to its end rounded up."""
    extent = x.shape[axis]
    if not isinstance(extent, int):
        raise mismatch(f"axis {axis} must have a fixed size, or one that {count} divides", x)
    if count * extent > MAX_BYTES:
        raise TooLargeError(f"{count} bins over {extent} elements are too many to number")
    grid = (count, ceil_div(extent, count) + 1)
    numbers = positions(x.builder, grid, 0) * extent
    starts = numbers.apply("floor_divide", count)
    stops = (numbers + (extent + count - 1)).apply("floor_divide", count)
    places = add(starts, positions(x.builder, grid, 1))
    inside = (places < stops.broadcast_to(grid)).reshape(with_axis((1,) * x.ndim, axis, *grid))
    members = where(inside, x.apply("take", places.apply("minimum", extent - 1), attrs=(axis,)), 0)
    totals = members.sum((axis + 1,)).reshape(with_axis(x.shape, axis, count))
    lengths = (stops - starts).astype(x.dtype).reshape(with_axis((1,) * x.ndim, axis, count))
    return totals / lengths.broadcast_to(totals.shape)
