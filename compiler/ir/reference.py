"""Evaluates a graph with NumPy. This is what every plan of that graph must agree with."""

from collections.abc import Mapping, Sequence

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import named_sizes, substitute_sizes
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.empty_axes import empty_axis_problem, maxima_with_an_initial
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Graph, Node
from zyxc.compiler.ir.sizes import Symbol, fixed
from zyxc.compiler.ir.sizes_from_inputs import solve_sizes


def evaluate_node(node: Node, args: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        result = node.op.evaluate(*args, *node.attrs)
        return np.asarray(result).astype(node.type.dtype.numpy, copy=False)


def evaluate(graph: Graph, inputs: Sequence[Array], sizes: Mapping[Symbol, int] | None = None) -> list[Array]:
    """The outputs of `graph`. Nodes that no output needs are skipped, and values go once they are used.

    Named sizes follow from the inputs' shapes, or else are among `sizes`.
    """
    last_use = dict.fromkeys(graph.outputs, len(graph.nodes))
    for id in reversed(range(len(graph.nodes))):
        if id in last_use:
            for arg in graph.nodes[id].args:
                last_use.setdefault(arg, id)

    declared = {
        f"input {n}": spec.type.shape for n, spec in enumerate(graph.inputs) if not spec.type.is_fixed
    }
    shapes = [np.shape(inputs[n]) for n, spec in enumerate(graph.inputs) if not spec.type.is_fixed]
    needed = named_sizes(Graph((), tuple(graph.nodes[id] for id in sorted(last_use)), ()))
    graph = substitute_sizes(graph, solve_sizes(declared, shapes, sizes or {}, needed))

    values: dict[int, Array] = {}
    for id in sorted(last_use):
        node = graph.nodes[id]
        if node.op is prims.INPUT:
            values[id] = np.asarray(inputs[node.position])
        elif node.op.needs_elements and 0 in (values[node.args[0]].shape[a] for a in node.axes):
            if id not in maxima_with_an_initial(graph):
                raise BadValueError(empty_axis_problem(node.op.name))
            values[id] = np.full(tuple(map(fixed, node.type.shape)), -np.inf, node.type.dtype.numpy)
        else:
            values[id] = evaluate_node(node, [values[arg] for arg in node.args])
        for arg in set(node.args):
            if last_use[arg] == id:
                del values[arg]
    return [np.array(values[output], order="C") for output in graph.outputs]
