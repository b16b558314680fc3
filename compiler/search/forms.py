"""Builds the other forms of nodes that are too large to spell as a rule's pattern. A rule then offers each."""

from typing import NamedTuple

from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.graph import Graph, frozen_nodes
from zyxc.compiler.search.filter_order import in_filter_order
from zyxc.compiler.search.splitting import in_parts
from zyxc.compiler.search.winograd import winograd


class Forms(NamedTuple):
    graph: Graph
    """The graph's own nodes, and then further ones."""
    pairs: list[tuple[str, tuple[int, int]]]
    """The relation that a rule reads, a node, and its other form."""


def other_forms(graph: Graph) -> Forms:
    builder, frozen = Builder(), frozen_nodes(graph)
    builder.inputs += graph.inputs
    builder.nodes += graph.nodes
    pairs = []
    for id, node in enumerate(graph.nodes):
        if form := in_parts(builder, node):
            pairs.append(("in-parts", (id, form.id)))
        elif node.op == "matmul":
            # Filters that change would have to be transformed, or reordered, in every call.
            name, build = (
                ("winograd", winograd) if node.args[1] in frozen else ("filter-order", in_filter_order)
            )
            if form := build(builder.value(id)):
                pairs.append((name, (id, form.id)))
    return Forms(Graph(graph.inputs, tuple(builder.nodes), graph.outputs), pairs)
