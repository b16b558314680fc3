"""Says which reductions fail if a named size leaves their axis empty.

Those are `max`, `min`, `argmax` and `argmin`, as in NumPy. The exception is a `max` that only goes into a
`maximum` with minus infinity. That is NumPy's `max(initial=-inf)`, and how `softmax` spells its shift.
"""

import math

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import from_bytes
from zyxc.compiler.ir.graph import Graph, Node


def empty_axis_problem(op: str) -> str:
    return f"cannot take the {op} over an axis that is empty"


def maxima_with_an_initial(graph: Graph) -> set[int]:
    """The `max` nodes whose result over an empty axis is minus infinity."""
    floored: set[int] = set()
    bare = set(graph.outputs)
    for node in graph.nodes:
        is_floor = node.op is prims.MAXIMUM and _is_minus_infinity(graph, graph.nodes[node.args[1]])
        (floored if is_floor else bare).update(node.args)
    return {id for id in floored - bare if graph.nodes[id].op is prims.MAX}


def _is_minus_infinity(graph: Graph, node: Node) -> bool:
    while node.op.keeps_order:
        node = graph.nodes[node.args[0]]
    return node.op is prims.CONSTANT and bool((from_bytes(node.data, node.type.dtype) == -math.inf).all())
