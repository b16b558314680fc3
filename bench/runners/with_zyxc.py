"""Runs a graph in zyxc, with the default options."""

import zyxc
from bench.graph import Arrays, Graph
from bench.workload import Call


def compiled(graph: Graph, inputs: Arrays) -> Call:
    weights, data = graph.split(inputs)
    model = zyxc.compile(graph.path, target="cpu").bind(weights)
    return lambda: model(data).values()
