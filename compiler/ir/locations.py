"""Numbers all the nodes of a graph, those of its bodies too, so that a plan can refer to them without any names."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from zyxc.compiler.ir.graph import Body, Graph, Location, Node, Role
from zyxc.compiler.ir.substitution import G


def relocated(graph: G, locate: Callable[[int], Location | None]) -> G:
    """`graph` with the location that `locate` gives for each node's number.

    The graph's own nodes are numbered by position. Those of its bodies follow, a whole body at a time.
    """
    numbers = count()

    def visit(graph: Any) -> Any:
        locations = [locate(next(numbers)) for _ in graph.nodes]
        return replace(graph, nodes=tuple(map(Node.at, map(with_bodies, graph.nodes), locations)))

    def with_bodies(node: Node) -> Node:
        if not any(_bodies(node)):
            return node
        attrs: Any = node.attrs
        return node._replace(attrs=attrs._make(visit(x) if isinstance(x, Body) else x for x in attrs))

    result: G = visit(graph)
    return result


def places_in(graph: Graph) -> dict[int, str]:
    """The locations that a front end has given, by the numbers of `relocated`."""
    locations = enumerate(node.location for node in _in_number_order(graph))
    return {number: place for number, place in locations if isinstance(place, str)}


def _in_number_order(graph: Graph) -> Iterator[Node]:
    yield from graph.nodes
    for node in graph.nodes if graph.has_control_flow else ():
        for body in _bodies(node):
            yield from _in_number_order(body)


def _bodies(node: Node) -> Iterator[Body]:
    return (part for part in node.attrs if node.op.role is Role.CONTROL and isinstance(part, Body))
