"""The graph: a flat list of immutable nodes in topological order, and the names that a user gave it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Expr, Shape, Size, Symbol, product, substitute

Attrs: TypeAlias = tuple[Any, ...]

MOST_INLINE_ELEMENTS = 64
"""Front ends make a larger array a frozen input with a name, and not a constant."""
MOST_FOLDED_ELEMENTS = 1024
"""A larger array that follows from constants is left to the prepare stage, so that plans stay small."""


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def is_fixed(self) -> bool:
        """Whether the shape holds no named size."""
        return all(isinstance(size, int) for size in self.shape)

    @property
    def elements(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.elements * self.dtype.itemsize

    def substitute(self, values: Mapping[Symbol, Size]) -> TensorType:
        return TensorType(self.dtype, tuple(substitute(size, values) for size in self.shape))


class Node(NamedTuple):
    """One primitive applied to earlier nodes. `primitives/` says what `attrs` holds for each."""

    op: str
    args: tuple[int, ...]
    attrs: Attrs
    type: TensorType
    device: str | None = None

    @property
    def label(self) -> Hashable:
        """All that the node is, but for where its arguments come from."""
        return self.op, self.attrs, self.type, self.device

    @property
    def has_named_size(self) -> bool:
        """In its shape or its attributes. A pad's widths can hold one although its shape does not."""
        return any(expressions((self.type.shape, self.attrs)))


@dataclass(frozen=True)
class Input:
    type: TensorType
    frozen: bool = False
    device: str | None = None
    donate: int | None = None
    """The position of the output that may take this input's memory."""


@dataclass(frozen=True)
class Graph:
    """Structure alone: inputs and outputs are known by position, and no text of the user's is here."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        return tuple(self.nodes[output].type for output in self.outputs)

    @cached_property
    def frozen_nodes(self) -> frozenset[int]:
        """Those that are the same in every call."""
        frozen: set[int] = set()
        for id, node in enumerate(self.nodes):
            if frozen.issuperset(node.args) and can_be_frozen(node, self.inputs):
                frozen.add(id)
        return frozenset(frozen)


@dataclass(frozen=True)
class NamedGraph:
    """A graph as its author knows it."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    places: Mapping[int, str] = field(default_factory=dict)
    """For messages: where each node was written."""


def can_be_frozen(node: Node, inputs: Sequence[Input]) -> bool:
    """Whether a node is the same in every call if its arguments are."""
    if node.op == "input" and not inputs[node.attrs[0]].frozen:
        return False
    return not node.has_named_size


def expressions(values: tuple[Any, ...]) -> Iterator[Expr]:
    """The sizes that are not plain numbers, among nested attributes and types."""
    for value in values:
        if isinstance(value, tuple):
            yield from expressions(value)
        elif isinstance(value, Expr):
            yield value
