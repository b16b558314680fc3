"""Carries pins through the e-graph, which knows nothing of devices.

The graph is cut wherever a node reads one that is pinned otherwise: the array becomes an output of one piece and an
input of the other. No rule or fusion reaches across a cut, so all that a piece is rewritten to has its pin. The pieces
are saturated together, and then joined again. What depends on no input is a constant, and belongs to no piece.
A quantised weight with no pin of its own is decoded in each piece that reads it, so that no cut stores it as floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from zyxc.compiler.egraph.egraph import Contents, EGraph, Term, order_classes
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Input, InputRef, Node, Role
from zyxc.compiler.target import Device, Target


@dataclass(frozen=True)
class Pieces:
    graph: Graph
    """Each cut adds one input and one output, after the graph's own."""
    numbers: Sequence[int]
    """What each node of the whole graph became."""
    pins: tuple[Device | None, ...] = ()
    """For each cut, the pin of the piece that reads it."""

    def follow(self, numbers: Sequence[int | None]) -> Sequence[int | None]:
        """What became of the whole graph's nodes, from what became of the pieces'."""
        return [numbers[number] for number in self.numbers] if self.pins else numbers

    def join(self, loaded: Graph, egraph: EGraph) -> EGraph:
        """The e-graph of the whole graph, from that of the pieces. `loaded` is them, simplified."""
        if not self.pins:
            return egraph
        cuts = len(self.pins)
        whole = Graph(loaded.inputs[:-cuts], loaded.nodes, loaded.outputs[:-cuts])
        pins, sources, kept = self._sort_out(egraph, len(whole.inputs))

        def source(id: int) -> int:
            while id in sources:
                id = sources[id]
            return id

        terms: list[Term] = [(id, node.op, tuple(map(source, node.args)), node.attrs) for id, node in kept]
        makers = {place: egraph.rewrites[term] for place, term in enumerate(kept) if term in egraph.rewrites}
        regrouped = {place for place, term in enumerate(kept) if term in egraph.regrouped}
        fusible = {(a, b, kind) for a, b, kind in egraph.fusible if a not in sources}
        fusible |= {(source(a), source(a), kind) for a, _, kind in egraph.fusible if kind == "siblings"}
        written = [-1 if id is None else source(id) for id in egraph.written]
        # Pinned classes are followed as if they were further nodes, to learn their new numbers.
        pinned = {id: pin for id, pin in pins.items() if pin and id not in sources}
        eliminations = {source(id): names for id, names in egraph.eliminations.items()}
        contents = Contents(
            terms, [*written, *pinned], fusible, makers, regrouped=regrouped, eliminations=eliminations
        )
        joined = order_classes(whole, contents)
        followed = zip(joined.written[len(written) :], pinned.values(), strict=True)
        return replace(
            joined,
            written=joined.written[: len(written)],
            pins={id: pin for id, pin in followed if id is not None},
        )

    def _sort_out(
        self, egraph: EGraph, own_inputs: int
    ) -> tuple[dict[int, Device | None], dict[int, int], list[tuple[int, Node]]]:
        """The pin of each class that is no constant, the class behind each cut's input, and the terms that stay."""
        input_pins = (*[None] * own_inputs, *self.pins)
        pins: dict[int, Device | None] = {}
        sources: dict[int, int] = {}
        kept: list[tuple[int, Node]] = []
        for id, eclass in enumerate(egraph.classes):
            nodes = eclass.nodes
            if nodes[0].op is prims.INPUT:
                pins[id] = input_pins[position := nodes[0].position]
                if position >= own_inputs:
                    # Counted from the end, a cut's input and output have one position.
                    sources[id] = egraph.outputs[position - len(input_pins)]
                    continue
            elif constant := tuple(node for node in nodes if pins.keys().isdisjoint(node.args)):
                nodes = constant  # Its other terms may come from several pieces.
            else:
                pins[id] = next(pins[arg] for arg in nodes[0].args if arg in pins)
                nodes = eclass.all_nodes
            kept += ((id, node) for node in nodes)
        return pins, sources, kept


def cut_at_pins(graph: Graph, target: Target) -> Pieces:
    if not (target.gpu and any(node.device for node in graph.nodes)):
        return Pieces(graph, range(len(graph.nodes)))
    varying: set[int] = set()
    decoded: set[int] = set()
    inputs, nodes = list(graph.inputs), list[Node]()
    numbers: list[int] = []
    cuts: dict[tuple[int, str | None], int] = {}

    def read(arg: int, pin: str | None) -> int:
        if arg not in varying or graph.nodes[arg].device == pin:
            return numbers[arg]
        if arg in decoded:
            return add(graph.nodes[arg], pin)
        if (arg, pin) not in cuts:
            type = graph.nodes[arg].type
            cuts[arg, pin] = len(nodes)
            nodes.append(Node(prims.INPUT, (), InputRef(len(inputs), type), type))
            inputs.append(Input(type, frozen=arg in graph.frozen_nodes))
        return cuts[arg, pin]

    def add(node: Node, pin: str | None) -> int:
        nodes.append(Node(node.op, tuple(read(arg, pin) for arg in node.args), node.attrs, node.type))
        return len(nodes) - 1

    for id, node in enumerate(graph.nodes):
        if node.op is prims.INPUT or not varying.isdisjoint(node.args):
            varying.add(id)
        is_decoded = node.op.role is Role.DECODE or (node.op.is_free_view and node.args[0] in decoded)
        if is_decoded and not node.device:
            decoded.add(id)
        numbers.append(add(node, node.device))
    outputs = tuple(numbers[id] for id in (*graph.outputs, *(arg for arg, _ in cuts)))
    pins = tuple(cast(Device | None, pin) for _, pin in cuts)
    return Pieces(Graph(tuple(inputs), tuple(nodes), outputs), numbers, pins)
