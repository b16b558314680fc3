"""Takes a user's own functions out of a graph. Each leaves its name, which no other in the graph then has."""

from dataclasses import replace
from typing import Any

from zyxc.compiler.ir.graph import Body, Graph, Node, Role
from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.ir.substitution import G


def without_functions(graph: Graph) -> tuple[Graph, dict[str, Any]]:
    """Its nodes keep their numbers. It also gives the functions, by name."""
    functions: dict[str, Any] = {}

    def named(call: FunctionCall, function: Any) -> str:
        name, number = call.name, 1
        while functions.setdefault(name, function) != function:
            name = f"{call.name} #{(number := number + 1)}"
        return name

    def bare_node(node: Node) -> Node:
        attrs: Any = node.attrs
        if (
            isinstance(attrs, FunctionCall)
            and attrs.foreign
            and (function := attrs.foreign.function) is not None
        ):
            attrs = attrs._replace(name=named(attrs, function), foreign=replace(attrs.foreign, function=None))
        elif node.op.role is Role.CONTROL:
            attrs = attrs._make(bare(x) if isinstance(x, Body) else x for x in attrs)
        return node._replace(attrs=attrs)

    def bare(graph: G) -> G:
        return replace(graph, nodes=tuple(map(bare_node, graph.nodes))) if graph.has_control_flow else graph

    bared = bare(graph)
    if graph.rules:
        bared = replace(bared, rules=tuple(replace(rule, sides=bare(rule.sides)) for rule in graph.rules))
    return bared, functions
