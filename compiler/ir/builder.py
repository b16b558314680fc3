"""Builds graphs: each node is typed as it is added, and equal nodes are one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType, Scalar
from zyxc.compiler.ir.graph import Attrs, Graph, Input, Node, TensorType
from zyxc.compiler.ir.primitives import PRIMITIVES
from zyxc.compiler.ir.sizes import Shape


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A node of a graph that is being built.

    The operators apply one primitive. They take a value of the same type, or a number, which is given it.
    """

    builder: Builder
    id: int
    type: TensorType

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.id]

    def like(self, other: Value | Scalar) -> Value:
        """`other` itself, or that number in every place of this value's type."""
        return other if isinstance(other, Value) else self.builder.full(self.type, other)

    def apply(self, op: str, *others: Value | Scalar, attrs: Attrs = ()) -> Value:
        return self.builder.apply(op, [self, *map(self.like, others)], attrs)

    def astype(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.apply("astype", attrs=(dtype,))

    def reshape(self, shape: Shape) -> Value:
        return self if shape == self.shape else self.apply("reshape", attrs=(shape,))

    def permute(self, axes: tuple[int, ...]) -> Value:
        return self if axes == tuple(range(self.ndim)) else self.apply("permute_dims", attrs=(axes,))

    def broadcast_to(self, shape: Shape) -> Value:
        aligned = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        return aligned if shape == aligned.shape else aligned.apply("broadcast_to", attrs=(shape,))

    def select(self, x: Value, y: Value | Scalar) -> Value:
        """`x` where this value is true, else `y`."""
        return self.apply("where", x, x.like(y))

    def __neg__(self) -> Value:
        return self.apply("negative")

    def __add__(self, other: Value | Scalar) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | Scalar) -> Value:
        return self.apply("subtract", other)

    def __mul__(self, other: Value | Scalar) -> Value:
        return self.apply("multiply", other)

    def __truediv__(self, other: Value | Scalar) -> Value:
        return self.apply("divide", other)

    def __radd__(self, other: Scalar) -> Value:
        return self.like(other) + self

    def __rsub__(self, other: Scalar) -> Value:
        return self.like(other) - self

    def __rmul__(self, other: Scalar) -> Value:
        return self.like(other) * self

    def __rtruediv__(self, other: Scalar) -> Value:
        return self.like(other) / self

    def __lt__(self, other: Value | Scalar) -> Value:
        return self.apply("less", other)

    def __gt__(self, other: Value | Scalar) -> Value:
        return self.like(other) < self


@lru_cache(maxsize=1 << 14)
def infer(op: str, types: tuple[TensorType, ...], attrs: Attrs) -> TensorType:
    return PRIMITIVES[op].infer(*types, *attrs)


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Input] = []
        self.device: str | None = None
        """While set, new nodes are pinned to this device."""
        self._ids: dict[Node, int] = {}

    def input(self, spec: Input) -> Value:
        self.inputs.append(spec)
        return self.apply("input", (), (len(self.inputs) - 1, spec.type))

    def constant(self, array: Array) -> Value:
        """A constant with the bits of `array`. One that repeats a single value is stored as that value."""
        dtype = DType.of(array.dtype)
        data = array.astype(dtype.numpy, copy=False).tobytes()
        first = data[: dtype.itemsize] or bytes(dtype.itemsize)
        if data == first * array.size:
            return self.apply("constant", (), (TensorType(dtype, ()), first)).broadcast_to(array.shape)
        return self.apply("constant", (), (TensorType(dtype, array.shape), data))

    def full(self, type: TensorType, number: Scalar) -> Value:
        with np.errstate(over="ignore"):
            return self.constant(np.array(number, type.dtype.numpy)).broadcast_to(type.shape)

    def apply(self, op: str, args: Sequence[Value], attrs: Attrs = ()) -> Value:
        type = infer(op, tuple(arg.type for arg in args), attrs)
        return self.add(Node(op, tuple(arg.id for arg in args), attrs, type, self.device))

    def add(self, node: Node) -> Value:
        """Adds a node whose type is known to be right."""
        id = self._ids.setdefault(node, len(self.nodes))
        if id == len(self.nodes):
            self.nodes.append(node)
        return Value(self, id, node.type)

    def value(self, id: int) -> Value:
        return Value(self, id, self.nodes[id].type)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(output.id for output in outputs))
