"""An array that is known only by its type, and the shorthands for applying primitives to it.

This is all that a derivative needs, so the primitives can state theirs without importing the builder.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Self

from zyxc.compiler.ir.dtypes import DType, Scalar
from zyxc.compiler.ir.graph import Attrs, TensorType
from zyxc.compiler.ir.sizes import Shape, Size


class Symbolic:
    """The operators apply one primitive. They take an array of the same type, or a number, which is given it.

    The named methods add no node that would change nothing, as the public ops do not. So a graph that is
    built with them reads back from graph.json as the same nodes.
    """

    __slots__ = ()
    type: TensorType

    @abstractmethod
    def apply(self, op: str, *others: Self | Scalar, attrs: Attrs = ()) -> Self:
        """The primitive `op` of this array and `others`."""

    @abstractmethod
    def full(self, type: TensorType, number: Scalar) -> Self:
        """`number` in every place of `type`, in this array's graph."""

    @abstractmethod
    def iota(self, length: Size) -> Self:
        """0, 1, 2, ... as int64, in this array's graph."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def like(self, other: Self | Scalar) -> Self:
        """`other` itself, or that number in every place of this array's type."""
        return other if isinstance(other, Symbolic) else self.full(self.type, other)

    def astype(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else self.apply("astype", attrs=(dtype,))

    def reshape(self, shape: Shape) -> Self:
        return self if shape == self.shape else self.apply("reshape", attrs=(shape,))

    def permute(self, axes: tuple[int, ...]) -> Self:
        return self if axes == tuple(range(self.ndim)) else self.apply("permute_dims", attrs=(axes,))

    def transposed(self) -> Self:
        """With its last two axes swapped."""
        return self.permute((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def broadcast_to(self, shape: Shape) -> Self:
        aligned = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        return aligned if shape == aligned.shape else aligned.apply("broadcast_to", attrs=(shape,))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Self:
        bounds = (0 if length == 0 else start, 1 if length in (0, 1) else step, length)
        return self if bounds == (0, 1, self.shape[axis]) else self.apply("slice", attrs=(axis, *bounds))

    def flip(self, axis: int) -> Self:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def pad(self, axis: int, before: Size, after: Size, number: Scalar = 0) -> Self:
        if before == 0 and after == 0:
            return self
        widths = tuple((before, after) if a == axis else (0, 0) for a in range(self.ndim))
        return self.apply("pad", attrs=(widths, self.dtype.numpy.type(number).tobytes()))

    def sum(self, axes: tuple[int, ...]) -> Self:
        """The sum over `axes`, which are sorted and stay with size 1."""
        return self.apply("sum", attrs=(axes,)) if axes else self

    def select(self, x: Self, y: Self | Scalar) -> Self:
        """`x` where this array is true, else `y`."""
        return self.apply("where", x, x.like(y))

    def equals(self, other: Self | Scalar) -> Self:
        return self.apply("equal", other)

    def __neg__(self) -> Self:
        return self.apply("negative")

    def __add__(self, other: Self | Scalar) -> Self:
        return self.apply("add", other)

    def __sub__(self, other: Self | Scalar) -> Self:
        return self.apply("subtract", other)

    def __mul__(self, other: Self | Scalar) -> Self:
        return self.apply("multiply", other)

    def __truediv__(self, other: Self | Scalar) -> Self:
        return self.apply("divide", other)

    def __radd__(self, other: Scalar) -> Self:
        return self.like(other) + self

    def __rsub__(self, other: Scalar) -> Self:
        return self.like(other) - self

    def __rmul__(self, other: Scalar) -> Self:
        return self.like(other) * self

    def __rtruediv__(self, other: Scalar) -> Self:
        return self.like(other) / self

    def __lt__(self, other: Self | Scalar) -> Self:
        return self.apply("less", other)

    def __gt__(self, other: Self | Scalar) -> Self:
        return self.like(other) < self

    def __le__(self, other: Self | Scalar) -> Self:
        return self.apply("less_equal", other)

    def __ge__(self, other: Self | Scalar) -> Self:
        return self.like(other) <= self
