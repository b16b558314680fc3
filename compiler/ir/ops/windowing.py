"""Windows that slide over an array's last axes, which convolutions and pools share."""

from collections.abc import Sequence
from typing import NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import Scalar
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops.shapes import pad
from zyxc.compiler.ir.primitives.attributes import Windows
from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.ir.typecheck.attributes import Integers
from zyxc.compiler.ir.typecheck.extents import always_at_least, axis_of, check_limits, mismatch
from zyxc.compiler.ir.typecheck.messages import counted


def span(size: int, dilation: int) -> int:
    """How many elements a window reaches over."""
    return (size - 1) * dilation + 1


def for_each_axis(name: str, numbers: Integers, rank: int, least: int = 1) -> Integers:
    """An attribute that has one number for all of `rank` axes, or one for each."""
    if len(numbers) not in (1, rank):
        raise BadValueError(f"{name!r} has {counted(len(numbers), 'number')} for {rank}-dimensional windows")
    if min(numbers) < least:
        raise BadValueError(f"{name!r} must be {least} or more, not {min(numbers)}")
    return numbers * (rank // len(numbers))


def require_channels(x: Value, rank: int) -> None:
    if x.ndim - rank not in (1, 2):
        raise mismatch(f"it needs {rank + 1} axes, or {rank + 2} with a batch", x)


def windows(x: Value, /, *, size: int, axis: int = -1, step: int = 1, dilation: int = 1) -> Value:
    axis = axis_of(axis, x.ndim)
    for name, number in (("size", size), ("step", step), ("dilation", dilation)):
        for_each_axis(name, (number,), 1)
    _require_room(x, axis, span(size, dilation))
    return x.apply(prims.WINDOWS, attrs=Windows(axis, size, step, dilation))


def _require_room(x: Value, axis: int, reach: int) -> None:
    if not always_at_least(x.shape[axis], reach):
        raise BadValueError(f"a window that spans {reach} does not fit an axis of size {x.shape[axis]}")


class Geometry(NamedTuple):
    """How windows slide. Each field has an entry for each axis that they slide along."""

    kernel: Integers
    stride: Integers
    dilation: Integers
    widths: Sequence[tuple[Size, Size]]
    """Of the padding."""

    @property
    def spans(self) -> Integers:
        return tuple(map(span, self.kernel, self.dilation))

    def rounded_up(self) -> "Geometry":
        """A pool's `ceil_mode`: with room for one more window, unless that would start in the padding."""
        axes = zip(self.widths, self.stride, self.spans, strict=True)
        return self._replace(widths=[(a, min(fixed(b) + step, reach) - 1) for (a, b), step, reach in axes])


def patches(x: Value, geometry: Geometry, fill: Scalar = 0) -> Value:
    """Pads the last axes, and turns them into the axes of the windows' positions, and then the kernel's."""
    y = _slide(x, x.ndim - len(geometry.kernel), geometry, fill)
    return y.reshape((*y.shape[: x.ndim], *geometry.kernel))


def patches_of_pixels(x: Value, geometry: Geometry) -> Value:
    """As `patches`, for an array whose channels are last. They stay last."""
    channels = x.ndim - 1
    y = _slide(x, channels - len(geometry.kernel), geometry, 0)
    y = y.permute((*range(channels), *range(x.ndim, y.ndim), channels))
    return y.reshape((*y.shape[:channels], *geometry.kernel, x.shape[-1]))


def _slide(x: Value, first: int, geometry: Geometry, fill: Scalar) -> Value:
    """Slides along the axes from `first` on, and appends the kernel's axes that are longer than 1."""
    after = x.ndim - first - len(geometry.kernel)
    x = pad(x, pad_width=(*[(0, 0)] * first, *geometry.widths, *[(0, 0)] * after), value=fill)
    check_limits(x.type)
    steps = enumerate(zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True), first)
    for axis, (size, step, gap) in sorted(steps, key=lambda step: step[1][0] > 1):
        _require_room(x, axis, span(size, gap))
        if size == 1:
            x = x.slice(axis, 0, (x.shape[axis] - 1) // step + 1, step)
        else:
            x = x.apply(prims.WINDOWS, attrs=Windows(axis, size, step, gap))
    check_limits(x.type)
    return x
