"""ATen's ops that make, view, copy and join tensors."""

from collections.abc import Sequence
from itertools import accumulate

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.ops.indexing import diagonal_places
from zyxc.compiler.ir.ops.shapes import flatten_from
from zyxc.compiler.ir.sizes import Size, with_axis
from zyxc.compiler.ir.typecheck.extents import clamp
from zyxc.torch._ops.context import Call, Lowering, Operand, Table, aten, same_name


def _full(c: Call, number: Operand) -> Value:
    return c("broadcast_to", c.cast(number), shape=c.shape)


def _filled(number: int) -> Lowering:
    return lambda c, *arguments, **layout: _full(c, number)


def _range(c: Call, start: Operand, step: Operand) -> Value:
    """PyTorch computes each element in 64 bits, and rounds it once."""
    is_whole = not c.dtype.is_float or not any(isinstance(number, float) for number in (start, step))
    dtype = DType.INT64 if is_whole else DType.FLOAT64
    steps = c.cast(c("arange", stop=c.shape[0]), dtype)
    steps = steps if step == 1 else c("multiply", steps, c.cast(step, dtype))
    return c.cast(steps if start == 0 else c("add", steps, c.cast(start, dtype)))


def _permute(c: Call, x: Value, dims: Sequence[int]) -> Value:
    return c("permute_dims", x, axes=dims)


def _transpose(c: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _permute(c, x, axes)


def _slice(
    c: Call, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Value:
    return c("slice", x, axis=dim, start=start, stop=end, step=step)


def _select(c: Call, x: Value, dim: int, index: Size) -> Value:
    return c("getitem", x, key=[*_whole(x, dim), index])


def _whole(x: Value, dim: int) -> list[object]:
    """The entries of a key that leave the axes before `dim` as they are."""
    return [("slice", None, None, None)] * (dim % x.ndim)


def _slice_scatter(
    c: Call,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Value:
    return c("setitem", x, c.cast(part), key=[*_whole(x, dim), ("slice", start, end, step)])


def _split(c: Call, x: Value, sizes: object, dim: int = 0) -> list[Value]:
    lengths = [type.shape[dim] for type in c.results if type]
    starts = accumulate([0, *lengths])
    return [x.slice(dim % x.ndim, start, length) for start, length in zip(starts, lengths, strict=False)]


def _diagonal(c: Call, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = c("moveaxis", x, source=(dim1, dim2), destination=(-2, -1))
    return c("diagonal", x, offset=offset, num=c.shape[-1])


def _diagonal_scatter(c: Call, x: Value, part: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = c("moveaxis", x, source=(dim1, dim2), destination=(-2, -1))
    places = diagonal_places(x, offset, part.shape[-1])
    flat = c("scatter", flatten_from(x, x.ndim - 2), places, c.cast(part), axis=-1)
    return c("moveaxis", flat.reshape(x.shape), source=(-2, -1), destination=(dim1, dim2))


def _unfold(c: Call, x: Value, dim: int, size: int, step: int) -> Value:
    if x.ndim == 0 or size == 0:
        return _full(c, 0 if size == 0 else x)
    return c("windows", x, axis=dim, size=size, step=step)


def _concatenate(c: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may stand among tensors of any shape.
    parts = [c.cast(x) for x in parts if x.shape != (0,)]
    return c("concat", *parts, axis=dim) if parts else _full(c, 0)


def _pad(c: Call, x: Value, widths: Sequence[Size], value: float = 0) -> Value:
    """The widths run from the last axis to the first, and a negative one crops."""
    pairs = [*[(0, 0)] * (x.ndim - len(widths) // 2), *zip(widths[-2::-2], widths[::-2], strict=True)]
    added = [(clamp(before, 0), clamp(after, 0)) for before, after in pairs]
    x = c("pad", x, pad_width=added, value=value)
    for axis, ((before, _), length) in enumerate(zip(pairs, c.shape, strict=True)):
        x = x.slice(axis, clamp(-before, 0), length)
    return x


def _broadcast_in_dim(c: Call, x: Value, shape: object, axes: Sequence[int]) -> Value:
    aligned: tuple[Size, ...] = (1,) * len(c.shape)
    for axis, size in zip(axes, x.shape, strict=True):
        aligned = with_axis(aligned, axis, size)
    return _full(c, x.reshape(aligned))


def _reshape(c: Call, x: Value, *arguments: object) -> Value:
    return c("reshape", x, shape=c.shape)


def _copy(c: Call, x: Value, *arguments: object, **layout: object) -> Value:
    return c.cast(x)


SHAPES: Table = {
    **aten("empty empty_like empty_permuted empty_strided new_empty new_empty_strided", _filled(0)),
    **aten("zeros zeros_like new_zeros _efficientzerotensor", _filled(0)),
    **aten("ones ones_like new_ones", _filled(1)),
    **aten("full full_like fill", lambda c, like, number, **layout: _full(c, number)),
    **aten("view.default _unsafe_view squeeze unsqueeze", _reshape),
    **aten("alias clone detach lift_fresh lift_fresh_copy _to_copy", _copy),
    **aten("t transpose", _transpose),
    **aten("split split_with_sizes", _split),
    **same_name("tril triu", lambda op: lambda c, x, diagonal=0: c(op, x, k=diagonal)),
    "aten.arange.default": lambda c, end, **layout: _range(c, 0, 1),
    "aten.arange": lambda c, start, end, step=1, **layout: _range(c, start, step),
    "aten.cat": _concatenate,
    "aten.constant_pad_nd": _pad,
    "aten.copy": lambda c, x, source, non_blocking=False: _full(c, source),
    "aten.diagonal": _diagonal,
    "aten.diagonal_scatter": _diagonal_scatter,
    "aten.expand": lambda c, x, size, implicit=False: _full(c, x),
    "aten.flip": lambda c, x, dims: c("flip", x, axis=dims) if x.ndim else x,
    "aten.permute": _permute,
    "aten.repeat": lambda c, x, repeats: c("tile", x, repetitions=repeats),
    "aten.scalar_tensor": lambda c, number, **layout: _full(c, number),
    "aten.select": _select,
    "aten.select_scatter": lambda c, x, part, dim, i: c("setitem", x, c.cast(part), key=[*_whole(x, dim), i]),
    "aten.slice": _slice,
    "aten.slice_scatter": _slice_scatter,
    "aten.unfold": _unfold,
    "prims.broadcast_in_dim": _broadcast_in_dim,
    "prims.convert_element_type": _copy,
    "prims.iota": lambda c, length, *, start, step, **layout: _range(c, start, step),
}
