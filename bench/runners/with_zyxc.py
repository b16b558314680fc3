"""Runs a graph in zyxc, with the default options."""

import zyxc
from bench.workloads.graph import Arrays, Graph
from bench.workloads.workload import Call


def compiled(graph: Graph, inputs: Arrays) -> Call:
    weights, data = graph.split(inputs)
    model = zyxc.compile(graph.path, target="cpu").bind(weights)
    return lambda: model(data).values()
