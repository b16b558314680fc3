"""Traces the launches of a plan back to the nodes of the graph as it was written."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from zyxc.compiler.assemble.execution_schedule import Run
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.extraction import Launch
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Node
from zyxc.compiler.ir.primitives.attributes import Slice
from zyxc.compiler.ir.sizes import fixed, product
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.target import Device

MOST_NAMESAKES = 8
"""Of the written nodes that turn out to be equal, a launch names this many."""

Members: TypeAlias = list[tuple[int, Node]]
"""The classes that a launch computes, each with its term."""

_REARRANGING = (prims.RESHAPE, prims.PERMUTE_DIMS, prims.SLICE, prims.PART)


def members_of(egraph: EGraph, runs: Sequence[Run]) -> list[Members]:
    classes: defaultdict[Device | None, dict[Node, tuple[int, Node]]] = defaultdict(dict)
    for id, eclass in enumerate(egraph.classes):
        for node in eclass.all_nodes:
            classes[egraph.pins.get(id)][node] = id, node
    unpinned = classes[None]

    def of(launch: Launch) -> Iterator[tuple[int, Node]]:
        ids, own = list[int](), classes[egraph.pins.get(launch.outputs[0])]
        for node in launch.group.nodes:
            if node.op is prims.INPUT:
                ids.append(launch.inputs[node.position])
                continue
            term = Node(node.op, tuple([ids[arg] for arg in node.args]), node.attrs, node.type)
            if node.op is prims.SLICE:
                term = _unshifted(term, launch.group.nodes[node.args[0]], launch)
            yield (member := own.get(term) or unpinned.get(term) or (-1, term))
            ids.append(member[0])

    return [list(of(run.launch)) if run.launch else [] for run in runs]


def _unshifted(slice: Node, operand: Node, launch: Launch) -> Node:
    """A group's slices of its inputs start at 0, and its launch has their offsets."""
    if operand.op is not prims.INPUT or operand.position not in launch.offsets:
        return slice
    attrs = slice.attrs_as(Slice)
    stride = fixed(product(operand.type.shape[attrs.axis + 1 :]))
    return slice._replace(attrs=attrs._replace(start=launch.offsets[operand.position] // stride))


def computed_nodes(
    graph: Graph, classes: Sequence[int | None], egraph: EGraph, members: Sequence[Members]
) -> list[list[int]]:
    """For each launch, the nodes of `graph` whose values it computes, in whatever layout. `classes` are theirs."""
    computed_in: defaultdict[int, list[int]] = defaultdict(list)
    viewed_in: defaultdict[int | None, list[int]] = defaultdict(list)
    for number, each in enumerate(members):
        for id, term in each:
            (viewed_in if term.op in _REARRANGING else computed_in)[id].append(number)

    def sources(id: int) -> list[int]:
        terms = () if id in computed_in else egraph.classes[id].all_nodes
        return [term.args[0] for term in terms if term.op in _REARRANGING]

    def launches_of(node: Node, eclass: int) -> list[int]:
        if node.op in _REARRANGING:
            return viewed_in.get(eclass, [])
        return next((computed_in[id] for id in postorder([eclass], sources) if id in computed_in), [])

    nodes: list[list[int]] = [[] for _ in members]
    namesakes: Counter[int] = Counter()
    varying: set[int] = set()
    for id, (node, eclass) in enumerate(zip(graph.nodes, classes, strict=True)):
        if node.op in (prims.INPUT, prims.IOTA, prims.SIZE) or not varying.isdisjoint(node.args):
            varying.add(id)
        # A node that is equal to its operand, as `x * 1` is, takes no work.
        if id in varying and eclass is not None and all(classes[arg] != eclass for arg in node.args):
            namesakes[eclass] += 1
            for number in launches_of(node, eclass)[: 1 if namesakes[eclass] > MOST_NAMESAKES else None]:
                nodes[number].append(id)
    return nodes


def served_nodes(runs: Sequence[Run], computed: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each run that computes no written node, the first that is computed from its result."""
    served: list[list[int]] = [[] for _ in runs]
    first_use: dict[int, Sequence[int]] = {}
    for number, run in reversed(list(enumerate(runs))):
        if not computed[number]:
            served[number] = list(next(filter(None, map(first_use.get, run.outputs)), ()))
        if not (run.launch and run.launch.is_guard):
            first_use.update((use.array, computed[number][:1] or served[number]) for use in run.inputs)
    return served
