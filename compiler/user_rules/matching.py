"""E-matching of a user's rule, whose left side has named sizes.

What a front end spells depends on the sizes: a view that changes nothing is left out, and a mean's count is folded.
So a loose walk first finds arguments for the rule. Their types give its sizes, and that instance is compared exactly.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple, TypeAlias

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.control import Copier
from zyxc.compiler.ir.dtypes import from_bytes
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph import Graph, Input, Node, Role, TensorType, UserRule
from zyxc.compiler.ir.primitives.attributes import Slice
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, fixed
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.passes.simplify import simpler_node
from zyxc.compiler.user_rules.pattern import LEFT, RIGHT, pattern_of, solve_axes

Terms: TypeAlias = Callable[[int], Sequence[Node]]
"""The equal terms of a class. In a plain graph, each node is a class."""
Bindings: TypeAlias = Mapping[int, int]
"""A class for each of some inputs."""

MOST_STEPS = 2000
"""Of the loose walk from one class. Commutative ops would otherwise make it exponential."""

_COMMUTATIVE = (
    *(prims.ADD, prims.MULTIPLY, prims.MAXIMUM, prims.MINIMUM, prims.EQUAL, prims.HYPOT),
    *(prims.BITWISE_AND, prims.BITWISE_OR, prims.BITWISE_XOR),
)


class Match(NamedTuple):
    rule: UserRule
    root: int
    args: tuple[int, ...]
    """The class of each of the rule's inputs. For a scalar, it may be a fill of any shape."""
    sizes: tuple[tuple[Symbol, Size], ...]

    def build(self, side: int, builder: Builder, args: Sequence[Value]) -> Value:
        """One side at the sizes of this match, on values for `self.args`."""
        graph = pattern_of(self.rule)[side]
        scalars = [
            builder.fill(spec.type, x.node.data) if x.node.op is prims.FILL and spec.type.elements == 1 else x
            for spec, x in zip(graph.inputs, args, strict=True)
        ]
        return Folding(builder).copy(graph, scalars, dict(self.sizes))[graph.outputs[0]]

    def instance(self, side: int, terms: Terms, frozen: Callable[[int], bool] = lambda id: False) -> Graph:
        """One side as a graph of its own. It has an input for each distinct class in `args`."""
        builder, values = Builder(), {}
        for arg in dict.fromkeys(self.args):
            fill = next((term for term in terms(arg) if term.op is prims.FILL), None)
            given = builder.input(Input(terms(arg)[0].type, frozen(arg)))
            values[arg] = builder.add(fill) if fill else given
        return builder.finish([self.build(side, builder, [values[arg] for arg in self.args])])


class Folding(Copier):
    """Spells nodes as the search will see them."""

    def node(self, node: Node, args: Sequence[Value]) -> Value:
        if node.op.role is Role.VIEW and _changes_nothing(node, args[0].type):
            return args[0]
        if node.op is prims.RESHAPE and args[0].node.op is prims.RESHAPE and args[0].node.device is None:
            return Folding.node(self, node, args[0].args)
        if node.op is prims.TAKE and (sliced := _as_slice(args[0], args[1], node.axis)):
            return sliced
        return simpler_node(self.builder, node, args) or super().node(node, args)


class RuleMatcher:
    def __init__(self, rule: UserRule, terms: Terms) -> None:
        self._rule, self._terms, self._left = rule, terms, pattern_of(rule)[LEFT]
        self._variable: set[int] = set()
        for id, node in enumerate(self._left.nodes):
            if node.op is prims.INPUT or self._variable.intersection(node.args):
                self._variable.add(id)
        self._steps = 0

    def matches(self, root: int) -> Iterator[Match]:
        self._steps, seen = 0, set()
        if self._terms(root)[0].type.dtype is not self._left.output_types[0].dtype:
            return
        for bindings in self._walk(self._left.outputs[0], root, {}):
            if (args := tuple(bindings[n] for n in range(len(self._left.inputs)))) in seen:
                continue
            seen.add(args)
            if (sizes := self._sizes(args)) is not None:
                match = Match(self._rule, root, args, tuple(sizes.items()))
                if self._is_exact(match):
                    yield match

    def _walk(self, id: int, found: int, bindings: Bindings) -> Iterator[Bindings]:
        """The ways to extend `bindings` under which node `id` has the ops of the class `found`."""
        node, self._steps = self._left.nodes[id], self._steps + 1
        if self._steps > MOST_STEPS:
            return
        if id not in self._variable:
            yield bindings
        elif node.op is prims.INPUT:
            if self._may_be(node.type, found) and bindings.get(node.position, found) == found:
                yield {**bindings, node.position: found}
        else:
            for operands in _operands_of(node, self._terms(found)):
                yield from self._walk_all(node.args, operands, bindings)
            if node.op is prims.TAKE and node.args[1] not in self._variable:
                for term in self._terms(found):
                    if term.op is prims.SLICE:
                        yield from self._walk(node.args[0], term.args[0], bindings)
            if len(node.args) == 1 and node.op.role in (Role.VIEW, Role.REDUCTION):
                yield from self._walk(node.args[0], found, bindings)

    def _walk_all(self, ids: Sequence[int], found: Sequence[int], bindings: Bindings) -> Iterator[Bindings]:
        if not ids:
            yield bindings
            return
        for more in self._walk(ids[0], found[0], bindings):
            yield from self._walk_all(ids[1:], found[1:], more)

    def _may_be(self, type: TensorType, found: int) -> bool:
        terms = self._terms(found)
        dtype, shape = terms[0].type
        if type.elements == 1:
            return type.dtype is dtype and (
                type.shape == shape or any(term.op is prims.FILL for term in terms)
            )
        return type.dtype is dtype and len(type.shape) == len(shape)

    def _sizes(self, args: Sequence[int]) -> dict[Symbol, Size] | None:
        pairs = (
            (spec, arg) for spec, arg in zip(self._left.inputs, args, strict=True) if spec.type.elements != 1
        )
        axes = [
            x
            for spec, arg in pairs
            for x in zip(spec.type.shape, self._terms(arg)[0].type.shape, strict=False)
        ]
        if (sizes := solve_axes(axes)) is None:
            return None
        for symbol, size in sizes.items():
            low, high = bounds(size)
            if low < symbol.low or fixed(symbol.high) < min(high, self._rule.widest):
                return None
        return sizes

    def _is_exact(self, match: Match) -> bool:
        try:
            left, _ = (match.instance(side, self._terms) for side in (LEFT, RIGHT))
        except BadInputError:
            return False  # At these sizes, one of its arrays would pass the limits.
        classes = list(dict.fromkeys(match.args))

        @cache
        def is_in(id: int, found: int) -> bool:
            if (node := left.nodes[id]).op is prims.INPUT:
                return classes[node.position] == found
            alike = [
                term for term in self._terms(found) if (term.attrs, term.type) == (node.attrs, node.type)
            ]
            return any(all(map(is_in, node.args, operands)) for operands in _operands_of(node, alike))

        return left.nodes[left.outputs[0]].op is not prims.INPUT and is_in(left.outputs[0], match.root)


def _operands_of(node: Node, terms: Sequence[Node]) -> Iterator[tuple[int, ...]]:
    """Those of the terms that have the node's op, in each order that gives the same value."""
    for term in terms:
        if term.op is node.op:
            yield from islice(dict.fromkeys((term.args, term.args[::-1])), 1 + (node.op in _COMMUTATIVE))


def _as_slice(x: Value, indices: Value, axis: int) -> Value | None:
    """A diagonal is a gather while its step is a named size, and a slice once that is a number."""
    start = 0
    if indices.node.op is prims.ADD and indices.args[1].node.op is prims.FILL:
        indices, start = indices.args[0], _integer(indices.args[1])
    if [each.node.op for each in (indices, *indices.args)] != [prims.MULTIPLY, prims.IOTA, prims.FILL]:
        return None
    [length], step = indices.shape, _integer(indices.args[1])
    is_inside = start >= 0 and step > 0 and always_at_least(x.shape[axis], start + step * (length - 1) + 1)
    return x.slice(axis, start, length, step) if is_inside else None


def _integer(fill: Value) -> int:
    return int(from_bytes(fill.node.data, fill.dtype)[0])


def _changes_nothing(view: Node, operand: TensorType) -> bool:
    is_in_order = view.op in (prims.RESHAPE, prims.BROADCAST_TO, prims.PAD) or (
        isinstance(view.attrs, Slice) and view.attrs.step == 1
    )
    return is_in_order and view.type == operand
