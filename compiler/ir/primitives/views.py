"""The type rules and references of the primitives that only rearrange elements."""

from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import A, Node, Primitive, Role, TensorType
from zyxc.compiler.ir.primitives.attributes import Pad
from zyxc.compiler.ir.primitives.checks import Reference, TypeRule, require
from zyxc.compiler.ir.sizes import Shape, Size, bounds, product, with_axis


def view(
    name: str, term: str, attributes: type[A], infer: TypeRule, evaluate: Reference, **traits: Any
) -> Primitive[A]:
    """One that is nothing but arithmetic on an index."""
    return Primitive(
        name, Role.VIEW, term, 1, attributes, infer, evaluate, copies=True, keeps_fill=True, **traits
    )


def reshape_type(x: TensorType, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    require(product(shape) == x.elements, "the numbers of elements differ", x, result)
    return result


def permute_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    require(sorted(axes) == list(range(len(x.shape))), f"{list(axes)} does not order the axes", x)
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


def moves_last_axis(permutation: Node) -> bool:
    """Whether another axis comes to lie along memory, which is what makes a `permute_dims` dear."""
    pairs = zip(permutation.axes, permutation.type.shape, strict=True)
    long_axes = [axis for axis, extent in pairs if extent != 1]
    return bool(long_axes) and long_axes[-1] != max(long_axes)


def broadcast_type(x: TensorType, shape: Shape) -> TensorType:
    result = TensorType(x.dtype, shape)
    fits = len(shape) == len(x.shape) and all(a in (1, b) for a, b in zip(x.shape, shape, strict=True))
    require(fits, "the first does not broadcast to the second", x, result)
    return result


def slice_type(x: TensorType, axis: int, start: Size, step: int, length: Size) -> TensorType:
    return TensorType(x.dtype, with_axis(x.shape, axis, length))


def sliced(x: Array, axis: int, start: int, step: int, length: int) -> Array:
    return np.take(x, start + step * np.arange(length), axis)


def pad_type(x: TensorType, widths: tuple[tuple[Size, Size], ...], fill: bytes) -> TensorType:
    return TensorType(x.dtype, tuple(a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)))


def padded(x: Array, widths: tuple[tuple[int, int], ...], fill: bytes) -> Array:
    shape = [a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)]
    result = np.full(shape, np.frombuffer(fill, x.dtype)[0], x.dtype)
    result[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, widths, strict=True))] = x
    return result


def zero_padded_axis(node: Node) -> int | None:
    """If a node pads just one axis, and with zeros, that axis."""
    if not isinstance(node.attrs, Pad) or any(node.attrs.fill):
        return None
    axes = [axis for axis, widths in enumerate(node.attrs.widths) if widths != (0, 0)]
    return axes[0] if len(axes) == 1 else None


def concat_type(x: TensorType, y: TensorType, axis: int) -> TensorType:
    fits = x.dtype == y.dtype and with_axis(x.shape, axis, 0) == with_axis(y.shape, axis, 0)
    require(fits and len(x.shape) == len(y.shape), f"the operands differ beside axis {axis}", x, y)
    return TensorType(x.dtype, with_axis(x.shape, axis, x.shape[axis] + y.shape[axis]))


def joined(x: Array, y: Array, axis: int) -> Array:
    return np.concatenate((x, y), axis)


def windows_type(x: TensorType, axis: int, size: int, step: int, dilation: int) -> TensorType:
    spare = x.shape[axis] - (size - 1) * dilation - 1
    require(min(size, step, dilation) > 0 and bounds(spare)[1] >= 0, f"no window fits axis {axis}", x)
    return TensorType(x.dtype, (*with_axis(x.shape, axis, spare // step + 1), size))


def windows(x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
    every = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * dilation + 1, axis)
    return every[(slice(None),) * axis + (slice(None, None, step), ..., slice(None, None, dilation))]
