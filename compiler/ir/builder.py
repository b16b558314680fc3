"""Builds graphs: each node is typed as it is added, and equal nodes are one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np

from zyxc.compiler.ir.coarse import is_coarse
from zyxc.compiler.ir.dtypes import Array, DType, Scalar
from zyxc.compiler.ir.graph import Attrs, Graph, Input, Node, TensorType
from zyxc.compiler.ir.primitives import PRIMITIVES
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.symbolic import Symbolic


@dataclass(frozen=True, slots=True, eq=False)
class Value(Symbolic):
    """A node of a graph that is being built."""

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
        while value.node.op == "reshape":
            [value] = value.args
        return value

    def apply(self, op: str, *others: Value | Scalar, attrs: Attrs = ()) -> Value:
        return self.builder.apply(op, [self, *map(self.like, others)], attrs)

    def full(self, type: TensorType, number: Scalar) -> Value:
        return self.builder.full(type, number)

    def iota(self, length: Size) -> Value:
        return self.builder.iota(length)


@lru_cache(maxsize=1 << 14)
def infer(op: str, types: tuple[TensorType, ...], attrs: Attrs) -> TensorType:
    return PRIMITIVES[op].infer(*types, *attrs)


class Builder:
    def __init__(self, inputs: Sequence[Input] = (), nodes: Sequence[Node] = ()) -> None:
        """The `nodes` that it starts with keep their numbers, and no later one is merged with them."""
        self.inputs = list(inputs)
        self.nodes = list(nodes)
        self.device: str | None = None
        """While set, new nodes are pinned to this device."""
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

    @property
    def is_hiding(self) -> bool:
        return self._tags is not None

    def hides(self, array: Array) -> bool:
        return self.is_hiding and not is_coarse(array)

    def input(self, spec: Input) -> Value:
        self.inputs.append(spec)
        return self.apply("input", (), (len(self.inputs) - 1, spec.type))

    def constant(self, array: Array) -> Value:
        """A constant with the bits of `array`. One that repeats a single value is stored as that value."""
        if self.hides(array):
            return self.private(array)
        dtype = DType.of(array.dtype)
        data = array.astype(dtype.numpy, copy=False).tobytes()
        first = data[: dtype.itemsize] or bytes(dtype.itemsize)
        if data == first * array.size:
            return self.apply("constant", (), (TensorType(dtype, ()), first)).broadcast_to(array.shape)
        return self.apply("constant", (), (TensorType(dtype, array.shape), data))

    def private(self, array: Array) -> Value:
        """A constant whose value reaches no hash and no server."""
        if array.size == 0:
            return self.constant(array)
        type = TensorType(DType.of(array.dtype), array.shape)
        data = array.astype(type.dtype.numpy, copy=False).tobytes()
        tag = object() if self._tags is None else next(self._tags)
        return self.add(Node("private", (), (type, data, tag), type, self.device))

    def full(self, type: TensorType, number: Scalar) -> Value:
        with np.errstate(over="ignore"):
            return self.constant(np.array(number, type.dtype.numpy)).broadcast_to(type.shape)

    def fill(self, type: TensorType, element: Scalar | bytes) -> Value:
        """As `full`, in the form that it has once a graph is simplified: a single node."""
        data = element if isinstance(element, bytes) else np.array(element, type.dtype.numpy).tobytes()
        return self.apply("fill", (), (type, data))

    def iota(self, length: Size) -> Value:
        return self.apply("iota", (), (length,))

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
