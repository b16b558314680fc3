"""The graph: a flat list of immutable nodes in topological order, and the names that a user gave it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Expr, Shape, Size, Symbol, product, substitute

Attrs: TypeAlias = tuple[Any, ...]

MOST_INLINE_ELEMENTS = 64
"""Front ends make a larger array an input, which stays out of the graph and so never reaches a server."""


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
    """One primitive applied to earlier nodes. `primitives.py` says what `attrs` holds for each."""

    op: str
    args: tuple[int, ...]
    attrs: Attrs
    type: TensorType
    device: str | None = None

    @property
    def label(self) -> Hashable:
        """All that the node is, but for where its arguments come from."""
        return self.op, self.attrs, self.type, self.device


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


@dataclass(frozen=True)
class NamedGraph:
    """A graph as its author knows it."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    places: Mapping[int, str] = field(default_factory=dict)
    """For messages: where each node was written."""


def frozen_nodes(graph: Graph) -> set[int]:
    """The nodes that are the same in every call."""
    frozen: set[int] = set()
    for id, node in enumerate(graph.nodes):
        if frozen.issuperset(node.args) and can_be_frozen(node, graph.inputs):
            frozen.add(id)
    return frozen


def can_be_frozen(node: Node, inputs: Sequence[Input]) -> bool:
    """Whether a node is the same in every call if its arguments are."""
    if node.op == "input" and not inputs[node.attrs[0]].frozen:
        return False
    return not any(isinstance(size, Expr) for size in (*node.type.shape, *node.attrs))
