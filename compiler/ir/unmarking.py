"""Takes the markers, which only steer differentiation, out of a graph."""

from collections.abc import Sequence

from zyxc.compiler.ir.graph import Graph, Node, Role


def without_markers(graph: Graph) -> Graph:
    """`graph` with each marker replaced by its value, and the nodes that then are equal made one."""
    return unmark(graph)[0]


def unmark(graph: Graph) -> tuple[Graph, Sequence[int]]:
    """`graph` without markers, and for each of its nodes the first in `graph` that it stands for."""
    if not any(node.op.role is Role.MARKER for node in graph.nodes):
        return graph, range(len(graph.nodes))
    kept: dict[Node, int] = {}
    numbers: list[int] = []
    origins: list[int] = []
    for id, (op, args, attrs, type, device) in enumerate(graph.nodes):
        if op.role is Role.MARKER:
            numbers.append(numbers[args[0]])
            continue
        node = Node(op, tuple(numbers[arg] for arg in args), attrs, type, device)
        numbers.append(kept.setdefault(node, len(kept)))
        if len(kept) > len(origins):
            origins.append(id)
    return Graph(graph.inputs, tuple(kept), tuple(numbers[output] for output in graph.outputs)), origins
