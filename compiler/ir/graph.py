"""The graph: a flat list of immutable nodes in topological order, each of which applies a primitive."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from zyxc.compiler.ir.dtypes import DType, Scalar
from zyxc.compiler.ir.local_sizes import LocalSize, with_ranges
from zyxc.compiler.ir.sizes import Expr, Shape, Size, Symbol, product, substitute

Attrs: TypeAlias = tuple[Any, ...]
"""One of the records of `primitives/attributes.py`."""
A = TypeVar("A", bound=Attrs)
Location: TypeAlias = str | int
"""Where a node comes from: for a front end a place in the user's source, and for the compiler a node's number."""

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


class Role(StrEnum):
    """How a primitive's result depends on its arguments."""

    SOURCE = "source"
    ELEMENTWISE = "elementwise"
    VIEW = "view"
    GATHER = "gather"
    DECODE = "decode"
    SCATTER = "scatter"
    REDUCTION = "reduction"
    SCAN = "scan"
    SORT = "sort"
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    MARKER = "marker"
    UPDATE = "update"
    CONTROL = "control"


class Accuracy(Enum):
    """How near a kernel's float result is to the true one."""

    EXACT = auto()
    ROUNDED = auto()
    """It is the nearest float."""
    APPROXIMATE = auto()


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Primitive(Generic[A]):
    """An operation of the IR, with what passes need to know about it. `primitives/` has one object for each."""

    name: str
    role: Role
    term: str | None
    """Its constructor in the e-graph, which several may share."""
    arity: int
    attributes: type[A]
    infer: Callable[..., TensorType]
    """Takes the arguments' types, and then the fields of the attributes."""
    evaluate: Callable[..., Any]
    """The reference. It takes the arguments' arrays, and then those fields."""
    _: KW_ONLY
    cost: int = 1
    """Roughly, in plain vector instructions for each element."""
    accuracy: Accuracy = Accuracy.ROUNDED
    is_monotonic: bool = False
    """In each argument."""
    is_given: bool = False
    """Its value is in memory before any kernel runs."""
    copies: bool = False
    """Each element of its result is an element of an argument."""
    keeps_fill: bool = False
    """Each is one of the first argument, so if that repeats one value, so does the result."""
    keeps_order: bool = False
    """It is a view whose elements come in the order of its argument's."""
    identity: Callable[[DType], Scalar] = NotImplemented
    """The value that a reduction starts from."""
    combiner: Primitive[Any] | None = None
    """The elementwise primitive that a plain reduction repeats."""
    reduction: Primitive[Any] | None = None
    """The plain reduction that a scan runs, or whose result an `argmax` or `argmin` finds."""
    finds_position: bool = False
    needs_elements: bool = False
    """It is a reduction that has no result over an empty axis."""

    @property
    def is_free_view(self) -> bool:
        """Whether it is nothing but arithmetic on an index."""
        return self.keeps_fill and self.role is Role.VIEW

    @property
    def takes_indices(self) -> bool:
        """Whether its second argument holds positions along an axis of the first."""
        return self.role in (Role.GATHER, Role.SCATTER)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        """A kernel is named by a digest of its `repr`, which must not depend on the process."""
        return repr(self.name)


class InputRef(NamedTuple):
    position: int
    type: TensorType


INPUT = Primitive(
    "input", Role.SOURCE, "Source", 0, InputRef, lambda position, type: type, NotImplemented, is_given=True
)


class _CommonFields(Protocol):
    axis: int
    axes: tuple[int, ...]
    position: int
    data: bytes


class Node(NamedTuple):
    """One primitive applied to earlier nodes. Read `attrs` by `match`, by `attrs_as`, or by a property here."""

    op: Primitive[Any]
    args: tuple[int, ...]
    attrs: tuple[object, ...]
    type: TensorType
    device: str | None = None

    def attrs_as(self, record: builtins.type[A]) -> A:
        assert isinstance(self.attrs, record)
        return self.attrs

    @property
    def axis(self) -> int:
        return cast(_CommonFields, self.attrs).axis

    @property
    def axes(self) -> tuple[int, ...]:
        return cast(_CommonFields, self.attrs).axes

    @property
    def position(self) -> int:
        return cast(_CommonFields, self.attrs).position

    @property
    def data(self) -> bytes:
        return cast(_CommonFields, self.attrs).data

    @property
    def location(self) -> Location | None:
        """It survives `_replace`, and is no part of equality, of a hash or of a graph.json."""
        return None

    def at(self, location: Location | None) -> Node:
        if location is None:
            return Node._make(self)
        node = tuple.__new__(_LocatedNode, self)
        node.location = location
        return node

    @property
    def label(self) -> Hashable:
        """All that the node is, but for where its arguments come from."""
        return self.op, self.attrs, self.type, self.device

    @property
    def has_named_size(self) -> bool:
        """In its shape or its attributes. A pad's widths can hold one although its shape does not."""
        return any(self.sizes)

    @property
    def sizes(self) -> Iterator[Expr]:
        """Those in its shape and its attributes that are not plain numbers."""
        return expressions((self.type.shape, self.attrs))

    @property
    def symbols(self) -> set[Symbol]:
        """The sizes that must have values before it can run."""
        return with_ranges(symbol for size in self.sizes for symbol in size.symbols)

    @property
    def binds(self) -> LocalSize | None:
        """The size that it defines for later nodes."""
        return next((each for each in self.attrs if isinstance(each, LocalSize)), None)


class _LocatedNode(Node):
    """Its location is no item of the tuple, so equal nodes still merge, and are hashed as quickly as any."""

    location: Location | None = None

    def _replace(self, **changes: Any) -> Node:  # type: ignore[override]
        node = super()._replace(**changes)
        node.location = self.location
        return node


@dataclass(frozen=True)
class Input:
    type: TensorType
    frozen: bool = False
    device: str | None = None
    donate: int | None = None
    """The position of the output that may take this input's memory."""


@dataclass(frozen=True)
class Graph:
    """Structure alone: inputs and outputs are known by position. Only functions, rules and locations have names."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    rules: tuple[UserRule, ...] = field(default=(), kw_only=True)
    """Those that its search may use beside zyxc's own."""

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

    @cached_property
    def has_control_flow(self) -> bool:
        return any(node.op.role in (Role.CONTROL, Role.UPDATE) for node in self.nodes)

    @cached_property
    def has_complex(self) -> bool:
        types = (*(spec.type for spec in self.inputs), *(node.type for node in self.nodes))
        held = (node.attrs for node in self.nodes if node.op.role is Role.CONTROL)
        bodies = (body for attrs in held for body in attrs if isinstance(body, Body))
        return any(type.dtype.is_complex for type in types) or any(body.has_complex for body in bodies)


@dataclass(frozen=True)
class Body(Graph):
    """A graph that a node holds. The outputs after its `results` only keep nodes that may fail."""

    results: int
    index: LocalSize | None = None
    """Of a loop's body."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.outputs, self.index))

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        return self.output_types[: self.results]

    @cached_property
    def free_sizes(self) -> tuple[Expr, ...]:
        """Those that it takes from the graph around it."""
        used = with_ranges([self.index] if self.index else []).union(*(x.symbols for x in self.nodes))
        own = {self.index, *(node.binds for node in self.nodes)}
        return tuple(symbol.expr for symbol in sorted(used, key=str) if symbol not in own)


@dataclass(frozen=True)
class UserRule:
    """A user's identity. `sides` is canonical, and its two outputs are the left side and the right."""

    name: str
    sides: Graph
    widest: int
    """A named size whose range reaches this has no upper bound. No graph could hold products of such sizes."""
    timings: Mapping[str, float] = field(default_factory=dict, compare=False)
    """By `FunctionCall.signature`, the microseconds of the user's own functions where the rule would call them."""

    @property
    def is_saturable(self) -> bool:
        """Whether the e-graph has terms for all of it."""
        return not (self.sides.has_control_flow or self.sides.has_complex)


@dataclass(frozen=True)
class NamedGraph:
    """A graph as its author knows it."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    places: Mapping[int, str] = field(default_factory=dict)
    """For messages and profiles: where each node was written. The nodes of bodies have locations instead."""
    lines: Mapping[str, str] = field(default_factory=dict)
    """For the places that name a node of a graph.json, its file and line."""

    def with_rules(self, rules: tuple[UserRule, ...]) -> NamedGraph:
        """With these after its own."""
        both = tuple(dict.fromkeys((*self.graph.rules, *rules)))
        return replace(self, graph=replace(self.graph, rules=both)) if rules else self


def can_be_frozen(node: Node, inputs: Sequence[Input]) -> bool:
    """Whether the prepare stage may compute a node, if it has its arguments."""
    if node.op is INPUT and not inputs[node.position].frozen:
        return False
    # To prepare a quantised weight would be to store it as floats.
    return not node.has_named_size and node.op.role not in (Role.DECODE, Role.CONTROL, Role.UPDATE)


def dependencies(nodes: Sequence[Node], among: Iterable[int]) -> Callable[[int], tuple[int, ...]]:
    """For a node's number, those that must come before it: its arguments, and those `among` that bind its sizes."""
    binders = {symbol: id for id in among if (symbol := nodes[id].binds)}
    if not binders:
        return lambda id: nodes[id].args
    return lambda id: (*sorted(binders[s] for s in nodes[id].symbols if s in binders), *nodes[id].args)


def expressions(values: tuple[Any, ...]) -> Iterator[Expr]:
    """The sizes that are not plain numbers, among nested attributes and types."""
    for value in values:
        if isinstance(value, tuple):
            yield from expressions(value)
        elif isinstance(value, Expr):
            yield value
        elif isinstance(value, Body):
            yield from value.free_sizes
        elif isinstance(value, LocalSize):
            yield from expressions((value.high,))
