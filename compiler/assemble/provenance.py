"""Divides a launch among the written nodes that it computes, in proportion to an estimate of their work."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from zyxc.compiler.ir.graph import Graph, Node, Role
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.plan import Provenance

VIEW_WORK = 1e-3
"""For each element. A view costs next to nothing, but a kernel that only copies must still belong somewhere."""


def provenance_of(ops: Iterable[str], work: Mapping[int, float]) -> Provenance:
    """`work` is by node, in any unit."""
    total = sum(work.values())
    shares = {node: round(amount / total, 6) for node, amount in sorted(work.items()) if amount}
    return Provenance(tuple(dict.fromkeys(ops)), tuple(shares), tuple(shares.values()))


def work_by_node(graph: Graph, ids: Iterable[int]) -> dict[int, float]:
    """A node counts for the written one that is its location. Without a location, it is as it was written."""
    work: defaultdict[int, float] = defaultdict(float)
    for id in ids:
        node = graph.nodes[id]
        work[node.location if isinstance(node.location, int) else id] += _work(graph, node)
    return work


def _work(graph: Graph, node: Node) -> float:
    """Roughly, in instructions for each element, at the typical sizes."""
    elements, args = typical(node.type.elements), [graph.nodes[arg].type for arg in node.args]
    match node.op.role:
        case Role.SOURCE:
            return 0
        case Role.VIEW:
            return elements * VIEW_WORK
        case Role.CONTRACTION:
            return elements * typical(args[0].shape[-1])
        case Role.REDUCTION:
            return typical(args[0].elements) * node.op.cost
        case Role.SCATTER:
            return typical(args[-1].elements)
    return elements * node.op.cost
