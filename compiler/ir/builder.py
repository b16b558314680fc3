"""Builds graphs: each node is typed as it is added, and equal nodes are one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.coarse import is_coarse
from zyxc.compiler.ir.dtypes import Array, DType, Number
from zyxc.compiler.ir.graph import A, Attrs, Graph, Input, InputRef, Location, Node, Primitive, TensorType
from zyxc.compiler.ir.primitives.attributes import (
    Axes,
    Axis,
    Cast,
    Elements,
    Extent,
    NewShape,
    Pad,
    Permutation,
    PrivateElements,
    Slice,
)
from zyxc.compiler.ir.sizes import Shape, Size


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A node of a graph that is being built.

    The operators apply one primitive. They take a value of the same type, or a number, which is given it. The
    methods for views and casts add no node that would change nothing, as the public ops do not. So a graph that
    is built with them reads back from graph.json as the same nodes.
    """

    builder: Builder
    id: int
    type: TensorType

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.id]

    @property
    def args(self) -> list[Value]:
        return [self.builder.value(arg) for arg in self.node.args]

    def unreshaped(self) -> Value:
        """What it was before any reshapes."""
        value = self
        while value.node.op is prims.RESHAPE:
            [value] = value.args
        return value

    def apply(self, op: Primitive[A], *others: Value | Number, attrs: A | tuple[()] = ()) -> Value:
        return self.builder.apply(op, [self, *map(self.like, others)], attrs)

    def along(self, op: Primitive[Axis], *others: Value, axis: int) -> Value:
        return self.apply(op, *others, attrs=Axis(axis))

    def reduce(self, op: Primitive[Axes], axes: tuple[int, ...]) -> Value:
        return self.apply(op, attrs=Axes(axes))

    def full(self, type: TensorType, number: Number) -> Value:
        return self.builder.full(type, number)

    def iota(self, length: Size) -> Value:
        return self.builder.iota(length)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def like(self, other: Value | Number) -> Value:
        """`other` itself, or that number in every place of this array's type."""
        return other if isinstance(other, Value) else self.full(self.type, other)

    def astype(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.apply(prims.ASTYPE, attrs=Cast(dtype))

    def reshape(self, shape: Shape) -> Value:
        return self if shape == self.shape else self.apply(prims.RESHAPE, attrs=NewShape(shape))

    def permute(self, axes: tuple[int, ...]) -> Value:
        return (
            self
            if axes == tuple(range(self.ndim))
            else self.apply(prims.PERMUTE_DIMS, attrs=Permutation(axes))
        )

    def transposed(self) -> Value:
        """With its last two axes swapped."""
        return self.permute((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def broadcast_to(self, shape: Shape) -> Value:
        aligned = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        return aligned if shape == aligned.shape else aligned.apply(prims.BROADCAST_TO, attrs=NewShape(shape))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        bounds = (0 if length == 0 else start, 1 if length in (0, 1) else step, length)
        return (
            self
            if bounds == (0, 1, self.shape[axis])
            else self.apply(prims.SLICE, attrs=Slice(axis, *bounds))
        )

    def flip(self, axis: int) -> Value:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def pad(self, axis: int, before: Size, after: Size, number: Number = 0) -> Value:
        if before == 0 and after == 0:
            return self
        widths = tuple((before, after) if a == axis else (0, 0) for a in range(self.ndim))
        return self.apply(prims.PAD, attrs=Pad(widths, self.dtype.numpy.type(number).tobytes()))

    def sum(self, axes: tuple[int, ...]) -> Value:
        """The sum over `axes`, which are sorted and stay with size 1."""
        return self.reduce(prims.SUM, axes) if axes else self

    def select(self, x: Value, y: Value | Number) -> Value:
        """`x` where this array is true, else `y`."""
        return self.apply(prims.WHERE, x, x.like(y))

    @property
    def real(self) -> Value:
        return self.apply(prims.REAL) if self.dtype.is_complex else self

    @property
    def imag(self) -> Value:
        return self.apply(prims.IMAG) if self.dtype.is_complex else self.like(0)

    def conjugated(self) -> Value:
        return self.real.apply(prims.COMPLEX, -self.imag) if self.dtype.is_complex else self

    def adjoint(self) -> Value:
        """Its conjugate transpose."""
        return self.conjugated().transposed()

    def equals(self, other: Value | Number) -> Value:
        return self.apply(prims.EQUAL, other)

    def __neg__(self) -> Value:
        return self.apply(prims.NEGATIVE)

    def __add__(self, other: Value | Number) -> Value:
        return self.apply(prims.ADD, other)

    def __sub__(self, other: Value | Number) -> Value:
        return self.apply(prims.SUBTRACT, other)

    def __mul__(self, other: Value | Number) -> Value:
        return self.apply(prims.MULTIPLY, other)

    def __truediv__(self, other: Value | Number) -> Value:
        return self.apply(prims.DIVIDE, other)

    def __radd__(self, other: Number) -> Value:
        return self.like(other) + self

    def __rsub__(self, other: Number) -> Value:
        return self.like(other) - self

    def __rmul__(self, other: Number) -> Value:
        return self.like(other) * self

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __lt__(self, other: Value | Number) -> Value:
        return self.apply(prims.LESS, other)

    def __gt__(self, other: Value | Number) -> Value:
        return self.like(other).apply(prims.LESS, self)

    def __le__(self, other: Value | Number) -> Value:
        return self.apply(prims.LESS_EQUAL, other)

    def __ge__(self, other: Value | Number) -> Value:
        return self.like(other).apply(prims.LESS_EQUAL, self)


@lru_cache(maxsize=1 << 14)
def infer(op: Primitive[Any], types: tuple[TensorType, ...], attrs: Attrs) -> TensorType:
    return op.infer(*types, *attrs)


class Builder:
    def __init__(self, inputs: Sequence[Input] = (), nodes: Sequence[Node] = ()) -> None:
        """The `nodes` that it starts with keep their numbers, and no later one is merged with them."""
        self.inputs = list(inputs)
        self.nodes = list(nodes)
        self.device: str | None = None
        """While set, new nodes are pinned to this device."""
        self.has_control_flow = False
        """While set, a write to a slice is one `update`. Otherwise it is spelled in primitives that rules know."""
        self.location: Location | None = None
        """While set, new nodes that have no location get this one."""
        self._ids: dict[Node, int] = {}
        self._tags: Iterator[Hashable] | None = None

    @contextmanager
    def hiding(self, is_on: bool = True, origin: Hashable = None) -> Iterator[None]:
        """Makes every constant private that is added meanwhile, unless it is coarse.

        An op that is given a user's number is lowered in here, so whatever it derives from that is private too.
        Equal private constants stay apart, unless they come from two lowerings of one `origin`.
        """
        outer, origin = self._tags, object() if origin is None else origin
        self._tags = ((origin, n) for n in count()) if is_on else None
        try:
            yield
        finally:
            self._tags = outer

    @contextmanager
    def at(self, location: Location | None) -> Iterator[None]:
        """Sets the location of new nodes. With None, it stays as it is."""
        outer = self.location
        self.location = outer if location is None else location
        try:
            yield
        finally:
            self.location = outer

    def at_each(self, nodes: Sequence[Node], ids: Iterable[int]) -> Iterator[int]:
        """Gives `ids` to a pass over `nodes`. What it adds for each gets that node's location."""
        with self.at(outer := self.location):
            for id in ids:
                self.location = outer if (own := nodes[id].location) is None else own
                yield id

    @property
    def is_hiding(self) -> bool:
        return self._tags is not None

    def hides(self, array: Array) -> bool:
        return self.is_hiding and not is_coarse(array)

    def input(self, spec: Input) -> Value:
        self.inputs.append(spec)
        return self.apply(prims.INPUT, (), InputRef(len(self.inputs) - 1, spec.type))

    def constant(self, array: Array) -> Value:
        """A constant with the bits of `array`. One that repeats a single value is stored as that value."""
        if self.hides(array):
            return self.private(array)
        dtype = DType.of(array.dtype)
        data = array.astype(dtype.numpy, copy=False).tobytes()
        first = data[: dtype.itemsize] or bytes(dtype.itemsize)
        if data == first * array.size:
            return self.apply(prims.CONSTANT, (), Elements(TensorType(dtype, ()), first)).broadcast_to(
                array.shape
            )
        return self.apply(prims.CONSTANT, (), Elements(TensorType(dtype, array.shape), data))

    def private(self, array: Array) -> Value:
        """A constant whose value reaches no hash and no server."""
        if array.size == 0:
            return self.constant(array)
        type = TensorType(DType.of(array.dtype), array.shape)
        data = array.astype(type.dtype.numpy, copy=False).tobytes()
        tag = object() if self._tags is None else next(self._tags)
        return self.add(Node(prims.PRIVATE, (), PrivateElements(type, data, tag), type, self.device))

    def full(self, type: TensorType, number: Number) -> Value:
        with np.errstate(over="ignore"):
            return self.constant(np.array(number, type.dtype.numpy)).broadcast_to(type.shape)

    def fill(self, type: TensorType, element: Number | bytes) -> Value:
        """As `full`, in the form that it has once a graph is simplified: a single node."""
        data = element if isinstance(element, bytes) else np.array(element, type.dtype.numpy).tobytes()
        return self.apply(prims.FILL, (), Elements(type, data))

    def iota(self, length: Size) -> Value:
        return self.apply(prims.IOTA, (), Extent(length))

    def apply(self, op: Primitive[A], args: Sequence[Value], attrs: A | tuple[()] = ()) -> Value:
        type = infer(op, tuple(arg.type for arg in args), attrs)
        return self.add(Node(op, tuple(arg.id for arg in args), attrs, type, self.device))

    def add(self, node: Node) -> Value:
        """Adds a node whose type is known to be right."""
        id = self._ids.setdefault(node, len(self.nodes))
        if id == len(self.nodes):
            is_located = self.location is None or node.location is not None
            self.nodes.append(node if is_located else node.at(self.location))
        return Value(self, id, node.type)

    def retire(self, start: int, replacements: Mapping[int, Node]) -> None:
        """Keeps later nodes from merging with those from `start` on, which a body may never have computed."""
        for id in range(start, len(self.nodes)):
            if (node := self.nodes[id]).op is not prims.PRIVATE and self._ids.get(node) == id:
                del self._ids[node]
            self.nodes[id] = replacements.get(id, node)

    def value(self, id: int) -> Value:
        return Value(self, id, self.nodes[id].type)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(output.id for output in outputs))
