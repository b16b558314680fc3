"""Takes the markers, which only steer differentiation, out of a graph."""

from collections.abc import Sequence

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.control import Copier, Results
from zyxc.compiler.ir.graph import INPUT, Graph, Node, Role, dependencies
from zyxc.compiler.ir.primitives.attributes import Pullback
from zyxc.compiler.ir.walk import postorder


class _Unmarker(Copier):
    def node(self, node: Node, args: Sequence[Value]) -> Value:
        return args[0] if node.op.role is Role.MARKER else super().node(node, args)

    def pullback(self, attrs: Pullback, args: Sequence[Value]) -> Results:
        return Results(self.token(), list(args[attrs.body.results :][: attrs.results]))


def without_markers(graph: Graph) -> Graph:
    """`graph` with each marker replaced by its value, and the nodes that then are equal made one."""
    return unmark(graph)[0]


def unmark(graph: Graph) -> tuple[Graph, Sequence[int]]:
    """`graph` without markers, and for each of its nodes the first in `graph` that it stands for."""
    if graph.has_control_flow:  # Copying also closes each body anew, which is its canonical form.
        return without_dead_nodes(*_Unmarker.run(graph))
    if not any(node.op.role is Role.MARKER for node in graph.nodes):
        return graph, range(len(graph.nodes))
    kept: dict[Node, int] = {}
    numbers: list[int] = []
    origins: list[int] = []
    for id, node in enumerate(graph.nodes):
        if node.op.role is Role.MARKER:
            numbers.append(numbers[node.args[0]])
            continue
        copy = node._replace(args=tuple(numbers[arg] for arg in node.args))
        numbers.append(kept.setdefault(copy, len(kept)))
        if len(kept) > len(origins):
            origins.append(id)
    return Graph(graph.inputs, tuple(kept), tuple(numbers[output] for output in graph.outputs)), origins


def without_dead_nodes(graph: Graph, copies: Sequence[int]) -> tuple[Graph, Sequence[int]]:
    """Inputs stay. `copies` has what each node of an earlier graph became, and the result has the reverse."""
    inputs = [id for id, node in enumerate(graph.nodes) if node.op is INPUT]
    live = sorted(postorder([*inputs, *graph.outputs], dependencies(graph.nodes, range(len(graph.nodes)))))
    numbers = {id: number for number, id in enumerate(live)}
    nodes = (
        graph.nodes[id]._replace(args=tuple(numbers[arg] for arg in graph.nodes[id].args)) for id in live
    )
    firsts = {new: old for old, new in reversed(list(enumerate(copies)))}
    pruned = Graph(graph.inputs, tuple(nodes), tuple(numbers[id] for id in graph.outputs))
    return pruned, [firsts.get(id, 0) for id in live]
