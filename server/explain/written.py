"""Lists a graph as it was written. The primitives that one of its user's ops became are one line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Body, Graph, Input, InputRef, Node, Role
from zyxc.compiler.ir.primitives.attributes import Branches, FunctionCall, Looping, Result
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.report.formula import (
    IMPLICIT,
    callee_owner,
    describe_call,
    describe_group,
    is_free,
    masked_write,
    trip_count,
)
from zyxc.server.explain.listing import Line, LineKind, folded, hoisted

_PLACE = re.compile(r"""node (?P<quote>['"])(?P<name>.*?)(?P=quote)(?: \((?P<op>[\w.]+)\))?(?: at .*)?""")


class WrittenGraph:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        places: Mapping[int, str],
        computed: Container[int] | None = None,
        numbers: Iterator[int] | None = None,
    ) -> None:
        """`computed` has the nodes that some kernel computes, if that is known.

        A line that its user gave no name takes the next of the `numbers`.
        """
        self._graph, self._inputs, self._places = graph, inputs, places
        self._numbers = numbers or count(1)
        self._computed = computed
        self._members = _lines(graph, {id: self._origin(id) for id in places if id < len(graph.nodes)})
        self._owners = {
            id: root for root, ids in self._members.items() for id in ids if not is_free(graph.nodes[id])
        }
        self._results = {
            (x.args[0], x.attrs.position): id
            for id, x in enumerate(graph.nodes)
            if isinstance(x.attrs, Result)
        }
        self._outputs = list(zip(graph.outputs, outputs, strict=False))
        self._names = dict(self._outputs)
        self.taken_names = taken = {*inputs, *outputs}
        for root in (root for root in self._members if root not in self._names):
            match = _PLACE.fullmatch(places.get(root, ""))
            if match and match["name"] not in taken:
                taken.add(self._names.setdefault(root, match["name"]))
            elif graph.nodes[root].op.role is not Role.CONTROL or graph.nodes[root].op in (
                prims.RESULT,
                prims.NONZERO,
            ):
                self._names[root] = f"%{next(self._numbers)}"

    def name(self, id: int) -> str | None:
        """That of the line whose value a node has, in whatever shape. None for a value within a line."""
        nodes = self._graph.nodes
        while id not in self._members and nodes[id].op in (prims.RESHAPE, prims.PERMUTE_DIMS):
            [id] = nodes[id].args
        if nodes[id].op is prims.INPUT:
            return self._inputs[nodes[id].position]
        root = result = self._owners.get(id, id)
        while result != id and nodes[result].op is prims.RESHAPE:
            [result] = nodes[result].args
        return self._names.get(root) if result == id else None

    def lines(self) -> list[Line]:
        graph, called, frozen = self._graph, list[Line](), list[Line]()
        is_flat = not (isinstance(graph, Body) or graph.has_control_flow)
        for root, members in self._members.items():
            if graph.nodes[root].op.role is Role.CONTROL and graph.nodes[root].op is not prims.NONZERO:
                called += self._control(root)
            elif root in graph.frozen_nodes and is_flat:
                frozen.append(self._op(root))
            else:
                work = [id for id in members if not (is_free(graph.nodes[id]) or id in graph.frozen_nodes)]
                is_gone = bool(work) and all(map(self._is_eliminated, work))
                called.append(replace(self._op(root), is_eliminated=is_gone))
        renamed = [(self._operand(id), name) for id, name in self._outputs if self._operand(id) != name]
        # An update of a loop's state writes under the old name, so such lines must keep their order.
        called = hoisted(called) if is_flat else called
        called += (Line(LineKind.INLINED, [new], "{0}", [old]) for old, new in renamed)
        return [*folded(called), *[Line(LineKind.BIND, body=folded(frozen))] * bool(frozen)]

    def _is_eliminated(self, id: int) -> bool:
        return self._computed is not None and id not in self._computed and id not in self._graph.frozen_nodes

    def _origin(self, id: int) -> Hashable:
        """What the nodes of one line share. A source line is split where only a part of it is computed."""
        place = self._places[id]
        return (
            place
            if _PLACE.fullmatch(place)
            else (place, self._is_eliminated(_unviewed(self._graph.nodes, id)))
        )

    def _op(self, root: int) -> Line:
        group, operands = _cut_out(self._graph, self._members[root])
        description, place = describe_group(group), self._places.get(root, "")
        match = _PLACE.fullmatch(place)
        own = [self._graph.nodes[id] for id in self._members[root] if self._places.get(id) == place]
        if match and match["op"] and sum(bool(x.args) and x.op not in IMPLICIT for x in own) > 1:
            fields = ", ".join(f"{{{position}}}" for position in range(len(operands)))
            description = description._replace(formula=f"{match['op']}({fields})")
        if len(description.ops) > 1:
            description = description._replace(bytes=_bytes_op_by_op(group))
        if (written := _written_in_place(group, group.outputs[0])) is not None:
            flops = description.flops * (group.nodes[-1].op is not prims.UPDATE)
            description = description._replace(
                flops=flops, bytes=2 * typical(group.nodes[written].type.nbytes)
            )
        args = [self._operand(id) for id in operands]
        return replace(Line.of(LineKind.OP, description, args, [self._names[root]]), place=place)

    def _operand(self, id: int) -> str:
        node = self._graph.nodes[id]
        return self._inputs[node.position] if node.op is prims.INPUT else self._names.get(id, "_")

    def _control(self, root: int) -> list[Line]:
        """Checks and the binding of sizes are left out."""
        node, place = self._graph.nodes[root], self._places.get(root, "")
        args = list(map(self._spelled, node.args))

        def results(total: int) -> list[str]:
            taken = (self._results.get((root, position)) for position in range(total))
            return [f"%{next(self._numbers)}" if id is None else self._names[id] for id in taken]

        def body(graph: Body, inputs: Sequence[str], outputs: Sequence[str]) -> list[Line]:
            return WrittenGraph(graph, inputs, outputs, {}, None, self._numbers).lines()

        match node.attrs:
            case FunctionCall() as call:
                line = Line.of(LineKind.CALL, describe_call(call), args, results(len(call.results)))
                return [replace(line, place=place, note=callee_owner(call))]
            case Looping(step, is_conditional) as loop:
                state, trips = results(step.results), trip_count(loop.index, is_conditional=is_conditional)
                lines = body(step, [*state, *args[len(state) :]], [f"{name}'" for name in state])
                return [
                    Line(LineKind.LOOP, state, args=args[: len(state)], place=place, count=trips, body=lines)
                ]
            case Branches(then, otherwise):
                names, arms = results(then.results), {LineKind.THEN: then, LineKind.OTHERWISE: otherwise}
                return [
                    Line(kind, names, args=args[:1], body=body(arm, args[1:], names))
                    for kind, arm in arms.items()
                ]
        return []

    def _spelled(self, id: int) -> str:
        """An operand of control flow, which may be a constant or a view."""
        nodes = self._graph.nodes
        while id not in self._members and nodes[id].args:
            id = nodes[id].args[0]
        if id in self._members or nodes[id].op is prims.INPUT:
            return self._operand(id)
        return describe_group(Graph((), (nodes[id],), (0,))).formula


def _lines(graph: Graph, places: Mapping[int, Hashable]) -> dict[int, list[int]]:
    """The nodes of each line, by its last one. A view or a constant is part of each line that reads it."""
    nodes, outputs = graph.nodes, set(graph.outputs)
    readers: defaultdict[int, set[int]] = defaultdict(set)
    members: defaultdict[int, list[int]] = defaultdict(list)

    def ends_an_op(id: int) -> bool:
        source = _unviewed(nodes, id)
        is_own = id in places and places.get(source) == places[id] and not is_free(nodes[source])
        return is_own and nodes[id].op is not prims.BROADCAST_TO

    def stands_alone(id: int) -> bool:
        return nodes[id].op.role in (Role.CONTROL, Role.UPDATE)

    for id, node in reversed(list(enumerate(nodes))):
        if node.op is prims.INPUT:
            continue
        roots = readers.pop(id, set())
        is_inner = (
            len(roots) == 1
            and id in places
            and all(places.get(x) == places[id] and not stands_alone(x) for x in (id, *roots))
        )
        if id in outputs or not (is_inner or (is_free(node) and not ends_an_op(id))):
            roots = {id}
        for root in roots:
            members[root].append(id)
        for arg in node.args:
            readers[arg] |= roots
    return {root: members[root][::-1] for root in sorted(members)}


@lru_cache(maxsize=1024)
def _bytes_op_by_op(group: Graph) -> int:
    return sum(describe_group(_cut_out(group, members)[0]).bytes for members in _lines(group, {}).values())


def _written_in_place(group: Graph, id: int) -> int | None:
    """If a node only writes into a part of an operand, as `x[i] = part` does, that part."""
    nodes = group.nodes
    while nodes[id].op is prims.RESHAPE:
        [id] = nodes[id].args
    node = nodes[id]
    is_write = node.op.role in (Role.UPDATE, Role.SCATTER)
    if not (write := (node.args[0], node.args[-1]) if is_write else masked_write(nodes, node)):
        return None
    target, part = write
    return (
        _written_in_place(group, part) or part if nodes[_unviewed(nodes, target)].op is prims.INPUT else None
    )


def _unviewed(nodes: Sequence[Node], id: int) -> int:
    while is_free(nodes[id]) and nodes[id].args:
        id = nodes[id].args[0]
    return id


def _cut_out(graph: Graph, members: Sequence[int]) -> tuple[Graph, list[int]]:
    """Those nodes as a graph whose output is the last, and the nodes that are its inputs."""
    own = set(members)
    operands = list(dict.fromkeys(arg for id in members for arg in graph.nodes[id].args if arg not in own))
    numbers = {id: number for number, id in enumerate([*operands, *members])}
    types = [graph.nodes[id].type for id in operands]
    nodes = [Node(prims.INPUT, (), InputRef(position, type), type) for position, type in enumerate(types)]
    nodes += [
        graph.nodes[id]._replace(args=tuple(numbers[x] for x in graph.nodes[id].args)) for id in members
    ]
    return Graph(tuple(map(Input, types)), tuple(nodes), (len(nodes) - 1,)), operands
