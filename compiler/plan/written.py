"""Reads the graph that a plan carries."""

from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.plan import Plan


def graph_of(plan: Plan) -> Graph:
    """It is canonical, so its nodes have the numbers that the plan's report and checks use."""
    from zyxc.compiler.ir.graph_json import parse_graph  # Here, since a plan that only runs needs no reader.

    return canonicalize(parse_graph(plan.graph.encode()).graph).graph
