"""ONNX's ops that make, measure, rearrange, cut and join arrays."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.local_sizes import locals_in
from zyxc.compiler.ir.ops.creation import keep_diagonals
from zyxc.compiler.ir.ops.logic import greater_equal, less_equal
from zyxc.compiler.ir.sizes import Expr, Size, ceil_div, product, with_axis
from zyxc.compiler.ir.typecheck.attributes import check_sizes
from zyxc.compiler.ir.typecheck.extents import (
    always_at_least,
    axes_of,
    axis_of,
    broadcast_shapes,
    range_length,
)
from zyxc.onnx._ops.context import (
    Lowering,
    NodeContext,
    Setting,
    add,
    known,
    multiply,
    one_of,
    only,
    op,
    reshaped,
    scalar,
    unsupported,
    where,
    widened,
)
from zyxc.onnx._values import dtype_of


def constant(site: NodeContext, **attributes: object) -> Value:
    """The forms other than a tensor, which the translator reads as it does an initialiser."""
    [(name, value)] = attributes.items()
    if not name.startswith(("value_int", "value_float")):
        raise unsupported(f"a constant from {name!r}")
    return site.make("constant", value=value, dtype="int64" if "int" in name else "float32")


def constant_of_shape(site: NodeContext, shape: Value, *, value: Array | None = None) -> Value:
    element = np.zeros((), np.float32) if value is None else value.reshape(())
    return op("broadcast_to", site.builder.constant(element), shape=site.sizes(shape))


def eye_like(site: NodeContext, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = x.shape
    return site.make("eye", n_rows=rows, n_cols=columns, k=k, dtype=dtype_of(dtype) if dtype else x.dtype)


def range_(site: NodeContext, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, stop, step = only(site.sizes(start)), only(site.sizes(limit)), site.number(delta)
    if step == 0:
        raise BadValueError("the step must not be 0")
    if not start.dtype.is_float or isinstance(first, Expr) or isinstance(stop, Expr):
        if isinstance(step, int):
            site.env.prefer((stop - first) * step, 0)
        with site.builder.hiding():
            return site.make("arange", start=first, stop=stop, step=step, dtype=start.dtype)
    count = range_length(0, int(np.ceil((stop - first) / step)), 1)
    steps = multiply(start.iota(count).astype(start.dtype.widened), widened(scalar(delta)))
    return add(steps, widened(scalar(start))).astype(start.dtype)


def reshape(site: NodeContext, x: Value, shape: Setting, *, allowzero: int = 0) -> Value:
    sizes = site.sizes(shape)
    sizes = [x.shape[a] if size == 0 and not allowzero else size for a, size in enumerate(sizes)]
    if -1 not in sizes:
        site.env.equate(x.type.elements, product(sizes))
    return reshaped(x, *sizes)


def flatten(site: NodeContext, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return reshaped(x, product(x.shape[:axis]), product(x.shape[axis:]))


def squeeze(site: NodeContext, x: Value, axes: Setting | None = None) -> Value:
    if axes is None:
        # Whether a named size is 1 decides the rank.
        return reshaped(x, *(n for n in x.shape if n == 0 or _is_above_one(site, n)))
    return op("squeeze", x, axis=site.numbers(axes))


def _is_above_one(site: NodeContext, size: Size) -> bool:
    answer = site.env.at_least(size, 2)
    return known(size) > 1 if answer is None else answer


def concat(site: NodeContext, *inputs: Value, axis: int) -> Value:
    site.env.match(*(with_axis(x.shape, axis_of(axis, x.ndim), 1) for x in inputs if x.ndim))
    return op("concat", *inputs, axis=axis)


def transpose(site: NodeContext, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return op("permute_dims", x, axes=list(reversed(range(x.ndim))) if perm is None else perm)


def expand(site: NodeContext, x: Value, shape: Value) -> Value:
    sizes = check_sizes(tuple(site.sizes(shape)))
    site.env.match(x.shape, sizes)
    if (both := broadcast_shapes(x.shape, sizes)) is None:
        raise BadValueError(f"{x.type} does not broadcast with {TensorType(x.dtype, sizes)}")
    return x.broadcast_to(both)


def tile(site: NodeContext, x: Value, repeats: Value) -> Value:
    if len(counts := site.sizes(repeats)) != x.ndim:
        raise BadValueError(f"{x.type} needs {x.ndim} counts, not {len(counts)}")
    return op("tile", x, repetitions=counts)


def slice_(
    site: NodeContext,
    x: Value,
    starts: Setting,
    ends: Setting,
    axes: Setting | None = None,
    steps: Setting | None = None,
) -> Value:
    firsts = site.sizes(starts)
    chosen = axes_of(tuple(range(len(firsts)) if axes is None else site.numbers(axes)), x.ndim)
    strides = [1] * len(firsts) if steps is None else site.numbers(steps)
    for axis, start, stop, step in zip(chosen, firsts, site.sizes(ends), strides, strict=True):
        extent = x.shape[axis]
        for bound in (start, stop):
            reach = bound if site.env.at_least(bound, 0) else -bound
            if isinstance(reach, Expr) or not always_at_least(reach, extent):
                site.env.prefer(extent, reach)
        is_found = bool(locals_in(stop)) and not site.found.is_in_body
        if step > 0 and is_found and always_at_least(stop, 0) and not always_at_least(extent, stop):
            ends_there = op("minimum", *(site.make("size", value=size) for size in (stop, extent)))
            stop = site.found.size(ends_there, extent)
        # Going backwards from before the first element, ONNX takes that element, and Python none.
        if step < 0 and always_at_least(-1 - extent, start):
            start = 0
        x = op("slice", x, axis=axis, start=start, stop=stop, step=step)
    return x


def split(
    site: NodeContext,
    x: Value,
    split: Setting | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Value]:
    extent = x.shape[axis := axis_of(axis, x.ndim)]
    lengths = [] if split is None else site.sizes(split)
    if not lengths:
        if num_outputs not in (None, site.outputs):
            raise BadValueError(f"'num_outputs' is {num_outputs}, but it has {site.outputs}")
        each = ceil_div(extent, site.outputs)
        ends = [each * (n + 1) for n in range(site.outputs - 1)]
        starts = [0, *ends]
        return [
            op("slice", x, axis=axis, start=a, stop=b) for a, b in zip(starts, [*ends, None], strict=True)
        ]
    *starts, total = accumulate(check_sizes(tuple(lengths)), initial=0)
    if total != extent:
        raise BadValueError(f"the parts add up to {total}, and axis {axis} of {x.type} does not")
    return [x.slice(axis, start, length) for start, length in zip(starts, lengths, strict=True)]


def pad(
    site: NodeContext,
    x: Value,
    pads: Setting,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = axes_of(None if axes is None else tuple(site.numbers(axes)), x.ndim)
    amounts = site.sizes(pads)
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        cuts = [0 if site.env.at_least(width, 0) is not False else -width for width in (before, after)]
        if not always_at_least(left := x.shape[axis] - cuts[0] - cuts[1], 0):
            raise unsupported(f"cutting more from axis {axis} than {x.type} has")
        x = x.slice(axis, cuts[0], left)
        widths[axis] = (before + cuts[0], after + cuts[1])
    if one_of("mode", mode, "constant", "edge", "reflect", "wrap") != "constant":
        return op("pad_by_mode", x, pad_width=widths, mode=mode)
    if not isinstance(value, Value) or value.type.elements == 0:
        return op("pad", x, pad_width=widths, value=value if isinstance(value, float) else 0)
    if (fill := site.folder.peek(value)) is not None and fill.dtype != object:
        with site.builder.hiding():
            return op("pad", x, pad_width=widths, value=fill.item())
    inside = op("pad", op("ones_like", x, dtype="bool"), pad_width=widths)
    return where(inside, op("pad", x, pad_width=widths), scalar(value))


def trilu(site: NodeContext, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return keep_diagonals(x, greater_equal if upper else less_equal, 0 if k is None else scalar(k))


def depth_to_space(site: NodeContext, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth, block = channels // _block(blocksize) ** 2, (blocksize, blocksize)
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        x = reshaped(x, batch, *block, depth, height, width).permute((0, 3, 4, 1, 5, 2))
    else:
        x = reshaped(x, batch, depth, *block, height, width).permute((0, 1, 4, 2, 5, 3))
    return reshaped(x, batch, depth, height * blocksize, width * blocksize)


def space_to_depth(site: NodeContext, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // _block(blocksize), width // blocksize
    x = reshaped(x, batch, channels, rows, blocksize, columns, blocksize)
    x = x.permute((0, 3, 5, 1, 2, 4) if one_of("mode", mode, "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshaped(x, batch, channels * blocksize**2, rows, columns)


def _block(size: int) -> int:
    if size < 1:
        raise BadValueError(f"'blocksize' must be 1 or more, not {size}")
    return size


def one_hot(site: NodeContext, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = only(site.sizes(depth))
    count, axis = int(count) if isinstance(count, float) else count, axis_of(axis, indices.ndim + 1)
    classes = op("astype", indices, dtype="int64")
    classes = where(classes < 0, add(classes, site.make("size", value=count)), classes)
    is_hot = op("one_hot", classes, num_classes=count, dtype="bool")
    off, on = (op("getitem", reshaped(values, 2), key=[n]) for n in (0, 1))
    return where(op("moveaxis", is_hot, source=-1, destination=axis), on, off)


LOWERINGS: dict[str, Lowering] = {
    "Concat": concat,
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "EyeLike": eye_like,
    "Flatten": flatten,
    "OneHot": one_hot,
    "Pad": pad,
    "Range": range_,
    "Reshape": reshape,
    "Shape": lambda site, x, start=0, end=None: site.vector(x.shape[start:end]),
    "Size": lambda site, x: site.make("size", value=x.type.elements),
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": trilu,
    "Unsqueeze": lambda site, x, axes: op("expand_dims", x, axis=site.numbers(axes)),
}
