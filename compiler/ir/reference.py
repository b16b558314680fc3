"""Evaluates a graph with NumPy. This is what every plan of that graph must agree with."""

from collections.abc import Sequence

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Graph, Node
from zyxc.compiler.ir.primitives import PRIMITIVES


def evaluate_node(node: Node, args: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        result = PRIMITIVES[node.op].evaluate(*args, *node.attrs)
        return np.asarray(result).astype(node.type.dtype.numpy, copy=False)


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of `graph`. Nodes that no output needs are skipped, and values go once they are used."""
    last_use = dict.fromkeys(graph.outputs, len(graph.nodes))
    for id in reversed(range(len(graph.nodes))):
        if id in last_use:
            for arg in graph.nodes[id].args:
                last_use.setdefault(arg, id)

    values: dict[int, Array] = {}
    for id in sorted(last_use):
        node = graph.nodes[id]
        if node.op == "input":
            values[id] = np.asarray(inputs[node.attrs[0]])
        else:
            values[id] = evaluate_node(node, [values[arg] for arg in node.args])
        for arg in set(node.args):
            if last_use[arg] == id:
                del values[arg]
    return [np.array(values[output], order="C") for output in graph.outputs]
