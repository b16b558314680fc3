"""ONNX's convolutions and pools, whose padding may differ at an axis's two ends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType, Scalar
from zyxc.compiler.ir.ops.windowing import Geometry, for_each_axis, patches, span
from zyxc.compiler.ir.sizes import Shape, Size, ceil_div, product
from zyxc.compiler.ir.typecheck.attributes import Integers
from zyxc.compiler.ir.typecheck.extents import clamp, mismatch
from zyxc.onnx._ops.context import (
    Lowering,
    NodeContext,
    add,
    along,
    divide,
    known,
    multiply,
    one_of,
    op,
    reshaped,
    unsupported,
    where,
    widened,
)
from zyxc.onnx._ops.reductions import extremum

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _Geometry:
    kernel: Integers
    strides: Integers
    dilations: Integers
    widths: Sequence[tuple[Size, Size]]

    @classmethod
    def of(
        cls,
        x: Value,
        kernel_shape: Sequence[int],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
    ) -> _Geometry:
        if (rank := len(kernel_shape)) != x.ndim - 2 or rank == 0:
            raise mismatch(f"a kernel of rank {rank} does not fit", x)
        kernel, steps, gaps = (
            for_each_axis(name, tuple(numbers) or (1,), rank)
            for name, numbers in (
                ("kernel_shape", kernel_shape),
                ("strides", strides),
                ("dilations", dilations),
            )
        )
        if one_of("auto_pad", auto_pad or "NOTSET", *_AUTO_PADS).startswith("SAME"):
            axes = zip(x.shape[2:], steps, map(span, kernel, gaps), strict=True)
            totals = (clamp((ceil_div(n, step) - 1) * step + reach - n, 0) for n, step, reach in axes)
            return cls(kernel, steps, gaps, [_halves(total, auto_pad) for total in totals])
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        return cls(kernel, steps, gaps, list(zip(pads[:rank], pads[rank:], strict=True)))

    @property
    def spans(self) -> Integers:
        return tuple(map(span, self.kernel, self.dilations))

    def rounded_up(self) -> _Geometry:
        """With room for one more window, unless that would start in the padding."""
        axes = zip(self.widths, self.strides, self.spans, strict=True)
        return replace(self, widths=[(a, min(known(b) + step, reach) - 1) for (a, b), step, reach in axes])

    def pad(self, site: NodeContext, x: Value, fill: Scalar = 0) -> Value:
        x = op("pad", x, pad_width=[(0, 0), (0, 0), *self.widths], value=fill)
        for extent, reach in zip(x.shape[2:], self.spans, strict=True):
            site.ranges.prefer(extent, reach)
        return x

    def windows(self, site: NodeContext, x: Value, fill: Scalar = 0) -> Value:
        unpadded = [(0, 0)] * len(self.kernel)
        return patches(self.pad(site, x, fill), Geometry(self.kernel, self.strides, self.dilations, unpadded))

    def reduce(self, name: str, windows: Value, keepdims: bool = False) -> Value:
        return op(name, windows, axis=list(range(-len(self.kernel), 0)), keepdims=keepdims)


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def conv(
    site: NodeContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **settings: Any,
) -> Value:
    geometry = _Geometry.of(x, [known(size) for size in weight.shape[2:]], **settings)
    attrs = {"stride": geometry.strides, "dilation": geometry.dilations, "groups": group}
    return op(f"conv{x.ndim - 2}d", geometry.pad(site, x), weight, bias, **attrs)


def conv_transpose(
    site: NodeContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **settings: Any,
) -> Value:
    geometry, rank = _Geometry.of(x, [known(size) for size in weight.shape[2:]], **settings), x.ndim - 2
    attrs = {"stride": geometry.strides, "dilation": geometry.dilations, "groups": group}
    y = op(f"conv_transpose{rank}d", widened(x), widened(weight), **attrs)
    is_same = one_of("auto_pad", auto_pad or "NOTSET", *_AUTO_PADS).startswith("SAME")
    for n, extra in enumerate(for_each_axis("output_padding", tuple(output_padding) or (0,), rank, least=0)):
        axis, (before, after) = n + 2, geometry.widths[n]
        if output_shape or is_same:
            wanted = output_shape[n - rank] if output_shape else x.shape[axis] * geometry.strides[n]
            excess = y.shape[axis] + extra - wanted
            before, after = _halves(excess, auto_pad) if site.ranges.at_least(excess, 0) else (0, excess)
        length = y.shape[axis] + extra - before - after
        y = y.pad(axis, 0, clamp(extra - after, 0))
        y = op("slice", y, axis=axis, start=before, stop=before + length)
    return (y if bias is None else add(y, along(bias, 1, y.ndim))).astype(x.dtype)


def _pool_geometries(x: Value, ceil_mode: int = 0, **settings: Any) -> tuple[_Geometry, _Geometry]:
    """The geometry as it is written, and with what `ceil_mode` adds."""
    geometry = _Geometry.of(x, **settings)
    rounds_up = ceil_mode and not settings.get("auto_pad", "").startswith("SAME")
    return geometry, geometry.rounded_up() if rounds_up else geometry


def max_pool(site: NodeContext, x: Value, *, storage_order: int = 0, **settings: Any) -> list[Value]:
    _, geometry = _pool_geometries(x, **settings)
    windows = geometry.windows(site, x, x.dtype.lowest)
    if site.outputs == 1:
        return [geometry.reduce("max", windows)]
    numbers = reshaped(x.iota(x.type.elements), *x.shape)
    is_below = op("less", windows, geometry.reduce("max", windows, keepdims=True))
    nowhere = DType.INT64.highest
    candidates = where(is_below, nowhere, geometry.windows(site, numbers, nowhere))
    # Of equal maxima the first by rows wins. `storage_order` says only how its place is numbered.
    first = geometry.reduce("min", candidates)
    return [geometry.reduce("max", windows), _column_major(site, first, x.shape) if storage_order else first]


def _column_major(site: NodeContext, index: Value, shape: Shape) -> Value:
    """Renumbers a row-major index within its plane. The planes keep their order."""
    sides = [site.make("size", value=side) for side in shape[2:]]
    within = index.like(0)
    for side in reversed(sides):
        within = add(multiply(within, side), op("remainder", index, side))
        index = op("floor_divide", index, side)
    return add(multiply(index, site.make("size", value=product(shape[2:]))), within)


def average_pool(site: NodeContext, x: Value, *, count_include_pad: int = 0, **settings: Any) -> Value:
    written, geometry = _pool_geometries(x, **settings)
    totals = geometry.reduce("sum", geometry.windows(site, widened(x)))
    # The elements that count are found by pooling ones.
    ones = site.make("ones", shape=(1, 1, *x.shape[2:]), dtype=totals.dtype)
    if count_include_pad:
        if (
            max(geometry.dilations) > 1
            and geometry.windows(site, ones).shape != written.windows(site, ones).shape
        ):
            # ONNX's reference and ONNX Runtime count the overhang differently, and PyTorch has no such pool.
            raise unsupported("'count_include_pad' with a dilated window that 'ceil_mode' lets overhang")
        ones = op("pad", ones, pad_width=[(0, 0), (0, 0), *written.widths], value=1)
        added = [
            (0, clamp(new[1] - old[1], 0)) for old, new in zip(written.widths, geometry.widths, strict=True)
        ]
        geometry = replace(geometry, widths=added)
    if all(widths == (0, 0) for widths in geometry.widths):
        return (totals / math.prod(geometry.kernel)).astype(x.dtype)
    return divide(totals, geometry.reduce("sum", geometry.windows(site, ones))).astype(x.dtype)


def lp_pool(site: NodeContext, x: Value, *, p: float = 2, **settings: Any) -> Value:
    _, geometry = _pool_geometries(x, **settings)
    powers = geometry.windows(site, op("pow", op("abs", widened(x)), p))
    return op("pow", geometry.reduce("sum", powers), 1 / p).astype(x.dtype)


def _whole_planes(name: str, x: Value) -> Value:
    return op(name, x, axis=list(range(2, x.ndim)), keepdims=True)


def global_lp_pool(site: NodeContext, x: Value, *, p: float = 2) -> Value:
    return op("pow", _whole_planes("sum", op("pow", op("abs", widened(x)), p)), 1 / p).astype(x.dtype)


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GlobalAveragePool": lambda site, x: _whole_planes("mean", x),
    "GlobalLpPool": global_lp_pool,
    "GlobalMaxPool": lambda site, x: extremum("max", x, tuple(range(2, x.ndim))),
    "LpPool": lp_pool,
    "MaxPool": max_pool,
}
