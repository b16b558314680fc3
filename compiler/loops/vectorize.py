"""Replaces a loop that is a map or a reduction with operations on whole arrays, innermost first.

Each array of the state must be written in places that no other step touches, or else accumulate in one place.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.control import Results
from zyxc.compiler.ir.graph import Node, Primitive, Role
from zyxc.compiler.ir.local_sizes import is_unbounded
from zyxc.compiler.ir.primitives.attributes import Extent, Looping
from zyxc.compiler.ir.sizes import Size, Symbol, symbols, typical
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.loops.batching import (
    batch,
    batch_read,
    batch_size,
    batch_write,
)
from zyxc.compiler.loops.places import Box, are_independent, read, read_box, whole, write, written_box
from zyxc.compiler.loops.simplify import Simplifier
from zyxc.compiler.transforms.batching import UnbatchableError, stretched

MOST_NODES = 300
MOST_STORED_ELEMENTS = 1 << 22
"""Of an intermediate array that a loop would have held only one step of."""

_REDUCTIONS: dict[Primitive[Any], Primitive[Any]] = {
    prims.ADD: prims.SUM,
    prims.SUBTRACT: prims.SUM,
    prims.MULTIPLY: prims.PROD,
    prims.MAXIMUM: prims.MAX,
    prims.MINIMUM: prims.MIN,
}


class Vectorizer(Simplifier):
    reorders_sums = True

    def loop(
        self, attrs: Looping, trips: Size, args: Sequence[Value], sizes: Mapping[Symbol, Size]
    ) -> Results:
        token, values = results = super().loop(attrs, trips, args, sizes)
        if token.node.op is prims.LOOP:
            with suppress(UnbatchableError):
                ends = _Batched(token, self.reorders_sums).ends()
                own = [x.node.op is prims.RESULT and x.node.args == (token.id,) for x in values]
                return Results(
                    self.token(),
                    [ends[x.node.position] if is_own else x for x, is_own in zip(values, own, strict=True)],
                )
        return results


class StrictVectorizer(Vectorizer):
    reorders_sums = False


class _Batched:
    def __init__(self, token: Value, reorders_sums: bool) -> None:
        attrs = token.node.attrs_as(Looping)
        self.body, self.index, self.steps = attrs.body, attrs.index, attrs.index.extent
        self.nodes, self.args, self.builder = self.body.nodes, token.args, token.builder
        self.reorders_sums = reorders_sums
        if attrs.is_conditional or not always_at_least(self.steps, 0) or len(self.nodes) > MOST_NODES:
            raise UnbatchableError
        if any(
            x.op.role is Role.CONTROL or any(self.index in symbols(n) for n in x.type.shape)
            for x in self.nodes
        ):
            raise UnbatchableError
        self.users: list[list[int]] = [[] for _ in self.nodes]
        for id, node in enumerate(self.nodes):
            for arg in dict.fromkeys(node.args):
                self.users[arg].append(id)
        self.results = Counter(self.body.outputs[: self.body.results])
        self.versions: set[int] = set()
        """The nodes that are an array of the state as a whole."""
        self.running: dict[int, Primitive[Any]] = {}
        """The nodes that hold an accumulator, each with its reduction."""
        self._values: dict[int, tuple[Value, bool]] = {}

    def ends(self) -> list[Value]:
        """The state after the last step."""
        positions = range(self.body.results)
        sums = [self._classify(position) for position in positions]
        return [
            self._value(self.body.outputs[n])[0] if sums[n] is None else self._reduced(self.args[n], *sums[n])  # type: ignore[misc]
            for n in positions
        ]

    def _classify(self, position: int) -> tuple[Box, int] | None:
        """None for a map. For a reduction, where it accumulates and the node that is stored there."""
        nodes, chain = self.nodes, [self.body.outputs[position]]
        while nodes[chain[-1]].op is prims.UPDATE:
            chain.append(nodes[chain[-1]].args[0])
        start = next(id for id, x in enumerate(nodes) if x.op is prims.INPUT and x.position == position)
        if chain[-1] != start or len(chain) == 1:
            self._follow_accumulator([start], chain[0])
            return whole(nodes[start].type.shape), chain[0]
        if sum(self.results[id] for id in chain) > 1:
            raise UnbatchableError
        writes = [written_box(nodes, nodes[id]) for id in chain[:-1]]
        reads = {id: read_box(nodes, id)[1] for version in chain for id in self._reads(version, chain)}
        self.versions.update(chain)
        if len(writes) > 1 or any(self.index in symbols(cut.start) for cut in writes[0]):
            self._require_independent(writes, [*writes, *reads.values()])
            return None
        own = [id for id, box in reads.items() if box == writes[0] and read_box(nodes, id)[0] == start]
        self._require_independent(writes, [box for id, box in reads.items() if id not in own])
        self._follow_accumulator(own, nodes[chain[0]].args[1], chain[0])
        self._values[chain[0]] = self.args[position], False  # Its readers look only at what never changes.
        return writes[0], nodes[chain[0]].args[1]

    def _reads(self, id: int, chain: Sequence[int]) -> list[int]:
        """The slices of a node that something computes with, among which may be the node itself."""
        users = [x for x in self.users[id] if x not in chain or self.nodes[x].args[1] == id]
        slices = [x for x in users if self.nodes[x].op is prims.SLICE]
        is_used = len(slices) < len(users) or (id not in chain and id in self.results)
        return [id] * is_used + [each for x in slices for each in self._reads(x, chain)]

    def _require_independent(self, writes: Sequence[Box], accesses: Sequence[Box]) -> None:
        if not all(are_independent(a, b, self.index) for a, b in product(writes, accesses)):
            raise UnbatchableError

    def _follow_accumulator(self, starts: Sequence[int], end: int, store: int | None = None) -> None:
        """Requires that `end` is an earlier value combined with terms, and that nothing else sees it on the way."""
        path, reductions = set(starts), set()
        for id, node in enumerate(self.nodes):
            held = [arg in path for arg in node.args]
            if not any(held) or (id == store and node.args[1] == end):
                continue
            if node.op in _REDUCTIONS and sum(held) == 1 and (held[0] or node.op is not prims.SUBTRACT):
                reductions.add(_REDUCTIONS[node.op])
            elif node.op is not prims.RESHAPE and (node.op, held) != (prims.WHERE, [False, True, True]):
                raise UnbatchableError
            path.add(id)
        is_private = sum(self.results[id] for id in path) == (
            store is None
        ) and self.running.keys().isdisjoint(path)
        if end not in path or len(reductions) != 1 or not is_private:
            raise UnbatchableError
        [reduction] = reductions
        is_inexact = reduction is prims.PROD or (reduction is prims.SUM and not self.reorders_sums)
        if is_inexact and self.nodes[end].type.dtype.is_float:
            raise UnbatchableError
        self.running |= dict.fromkeys(path, reduction)

    def _reduced(self, x: Value, box: Box, end: int) -> Value:
        reduction, before = self.running[end], read(x, box)
        assert reduction.combiner
        with self.builder.at(self.nodes[end].location):
            total = self._filled_terms(end).reduce(reduction, (0,)).reshape(before.shape)
            return write(x, box, before.apply(reduction.combiner, total))

    def _terms(self, id: int) -> Value | None:
        """What each step has added to an accumulator as far as this node. None if that is nothing."""
        node = self.nodes[id]
        if node.op is prims.WHERE:
            return self._batched(node.args[0]).select(*map(self._filled_terms, node.args[1:]))
        if node.op is prims.RESHAPE:
            return (earlier := self._terms(node.args[0])) and earlier.reshape((self.steps, *node.type.shape))
        if node.op not in _REDUCTIONS:
            return None
        held, other = node.args if node.args[0] in self.running else node.args[::-1]
        if earlier := self._terms(held):
            return earlier.apply(node.op, self._batched(other))
        return -self._batched(other) if node.op is prims.SUBTRACT else self._batched(other)

    def _filled_terms(self, id: int) -> Value:
        type = self.nodes[id].type
        identity = self.running[id].identity(type.dtype)
        return self._terms(id) or stretched(self.builder.fill(type, identity), self.steps)

    def _batched(self, id: int) -> Value:
        value, is_batched = self._value(id)
        return value if is_batched else stretched(value, self.steps)

    def _value(self, id: int) -> tuple[Value, bool]:
        """And whether it has an axis for the steps."""
        if id not in self._values:
            with self.builder.at(self.nodes[id].location):
                self._values[id] = value, is_batched = self._compute(id, self.nodes[id])
            if is_batched and self._may_be_stored(id) and self._is_large(value):
                raise UnbatchableError
        return self._values[id]

    def _compute(self, id: int, node: Node) -> tuple[Value, bool]:
        if node.op is prims.INPUT:
            return self.args[node.position], False
        if id in self.versions:
            x, box = self._value(node.args[0])[0], written_box(self.nodes, node)
            return batch_write(x, box, self._batched(node.args[1]), self.index), False
        if node.op is prims.SLICE:
            root, box = read_box(self.nodes, id)
            if any(self.index in symbols(cut.start) for cut in box):
                x, is_batched = self._value(root)
                if is_batched:
                    raise UnbatchableError
                return batch_read(x, box, self.index), True
        if any(self.index in size.symbols for size in node.sizes):
            if node.op is not prims.SIZE:
                raise UnbatchableError
            return batch_size(self.builder, node.attrs_as(Extent).size, self.index), True
        args = [self._value(arg) for arg in node.args]
        if not any(is_batched for _, is_batched in args):
            return self.builder.add(node._replace(args=tuple(x.id for x, _ in args))), False
        return batch(node, [x for x, _ in args], [is_batched for _, is_batched in args], self.steps), True

    def _may_be_stored(self, id: int) -> bool:
        """Whether kernels could not compute each element just where it is used, or where it is written anyway."""
        role, users = self.nodes[id].op.role, [self.nodes[user] for user in self.users[id]]
        if role in (Role.VIEW, Role.SOURCE):
            return False
        if role not in (Role.ELEMENTWISE, Role.GATHER):
            return not self._is_only_written(id)
        return any(x.op.role is not Role.ELEMENTWISE and not self._is_sink(x) for x in users)

    def _is_sink(self, node: Node) -> bool:
        return node.op in (prims.UPDATE, prims.RESHAPE) or node.op.role is Role.REDUCTION

    def _is_only_written(self, id: int) -> bool:
        """Then it is no larger than the array that takes it."""
        return (
            all(
                user in self.versions
                or (
                    self.nodes[user].type.elements == self.nodes[id].type.elements
                    and self._is_only_written(user)
                )
                for user in self.users[id]
            )
            and id not in self.running
        )

    def _is_large(self, value: Value) -> bool:
        return is_unbounded(self.steps) or typical(value.type.elements) > MOST_STORED_ELEMENTS
