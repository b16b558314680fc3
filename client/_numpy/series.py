"""NumPy's functions of sampled series: windows, filters, slopes, areas and interpolation."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from zyxc._array_api import creation, networks
from zyxc._numpy.arithmetic import inexact, is_float
from zyxc._numpy.shapes import along
from zyxc._tensor.tensor import Tensor, apply, as_tensor
from zyxc._tensor.unsupported import UnsupportedError
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.typecheck.extents import axis_of

MAX_SLICED_WINDOW = 16
"""A window up to this wide is made of slices, which fuse with their readers. A wider one is gathered."""


def _axes(axis: Any, rank: int) -> list[int]:
    return list(range(rank)) if axis is None else [axis_of(n, rank) for n in np.ravel(axis).tolist()]


def _windows_along(x: Tensor, axis: int, width: int) -> Tensor:
    """Every run of `width` elements along `axis`, laid along a new last axis."""
    count = x.shape[axis] - width + 1
    if width < 0 or count < 1:
        raise BadValueError(f"a window of {width} does not fit axis {axis} of shape {x.shape}")
    if 0 < width <= MAX_SLICED_WINDOW:
        return apply("stack", *(along(x, axis, slice(n, n + count)) for n in range(width)), axis=-1)
    windows = apply("take", x, creation.arange(count)[:, None] + creation.arange(width), axis=axis)
    return apply("moveaxis", windows, source=axis + 1, destination=-1)


def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Tensor:
    result = as_tensor(x)
    widths, axes = np.ravel(window_shape).tolist(), _axes(axis, result.ndim)
    if len(widths) != len(axes):
        raise BadValueError(f"sliding_window_view: {len(widths)} widths are given for {len(axes)} axes")
    for each, width in zip(axes, widths, strict=True):
        result = _windows_along(result, each, width)
    return result


def _correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    x, taps = as_tensor(a), as_tensor(v)
    if x.ndim != 1 or taps.ndim != 1 or not x.size or not taps.size or mode not in ("valid", "same", "full"):
        raise UnsupportedError("only a correlation of two vectors, in a named mode, can be recorded")
    if x.size < taps.size:
        return _correlate(taps, x, mode)[::-1]
    overhang = taps.size - 1
    before = {"valid": 0, "same": taps.size // 2, "full": overhang}[mode]
    after = overhang - before if mode == "same" else before
    dtype = np.result_type(x, taps)
    padded = apply("pad", x, pad_width=[(before, after)]).astype(dtype)
    if not is_float(padded):
        return _windows_along(padded, 0, taps.size) @ taps
    return networks.conv1d(padded[None, None], taps.astype(dtype)[None, None])[0, 0]


def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    x, taps = as_tensor(a), as_tensor(v)
    if x.size < taps.size:
        x, taps = taps, x
    return _correlate(x, apply("flip", taps, axis=None), mode)


def _slope(x: Tensor, axis: int, step: float) -> Tensor:
    if x.shape[axis] < 2:
        raise BadValueError(f"gradient: axis {axis} of shape {x.shape} has fewer than 2 elements")

    def part(start: int | None, stop: int | None) -> Tensor:
        return along(x, axis, slice(start, stop))

    first, last = (part(1, 2) - part(0, 1)) / step, (part(-1, None) - part(-2, -1)) / step
    return apply("concat", first, (part(2, None) - part(None, -2)) / (2 * step), last, axis=axis)


def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Tensor | tuple[Tensor, ...]:
    x = inexact(f)
    axes = _axes(axis, x.ndim)
    steps = (varargs or (1,)) * len(axes) if len(varargs) < 2 else varargs
    if edge_order != 1 or len(steps) != len(axes) or not all(isinstance(s, int | float) for s in steps):
        raise UnsupportedError(
            "numpy.gradient is recorded only with a number for each spacing, and first-order edges"
        )
    slopes = tuple(_slope(x, each, float(step)) for each, step in zip(axes, steps, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights = as_tensor(y)
    axis = axis_of(axis, heights.ndim)
    if x is not None:
        places = as_tensor(x)
        if places.ndim == 1:
            places = places.reshape([places.size if n == axis else 1 for n in range(heights.ndim)])
        dx = apply("diff", places, axis=axis - heights.ndim)
    sums = along(heights, axis, slice(1, None)) + along(heights, axis, slice(-1))
    return (apply("multiply", dx, sums) / 2.0).sum(axis)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    at, knots, values = (as_tensor(each).astype(float) for each in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or knots.size < 2:
        raise UnsupportedError("numpy.interp is recorded only for two equal vectors of 2 or more points")
    lower = apply("clip", apply("searchsorted", knots, at, None, side="right") - 1, 0, knots.size - 2)
    start, run = knots[lower], knots[lower + 1] - knots[lower]
    low, high = values[lower], values[lower + 1]
    # A knot that repeats at either end has no run, and must not put a NaN into the gradient.
    line = (high - low) / apply("where", run == 0, 1, run) * (at - start) + low
    cases = (
        (apply("isinf", low) & (at == at), low + high),
        (at == start, low),
        (at == knots[-1], values[-1]),
        (at < knots[0], values[0] if left is None else left),
        (at > knots[-1], values[-1] if right is None else right),
    )
    return reduce(lambda rest, case: apply("where", *case, rest), cases, line)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.lib.stride_tricks.sliding_window_view: _sliding_window_view,
    np.correlate: _correlate,
    np.convolve: _convolve,
    np.gradient: _gradient,
    np.trapezoid: _trapezoid,
    np.interp: _interp,
}
