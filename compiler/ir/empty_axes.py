"""Says which reductions fail if a named size leaves their axis empty.

Those are `max`, `min`, `argmax` and `argmin`, as in NumPy. The exception is a `max` that only goes into a
`maximum` with minus infinity. That is NumPy's `max(initial=-inf)`, and how `softmax` spells its shift.
"""

import math

from zyxc.compiler.ir.dtypes import from_bytes
from zyxc.compiler.ir.graph import Graph, Node

WITHOUT_IDENTITY = ("max", "min", "argmax", "argmin")


def empty_axis_problem(op: str) -> str:
    return f"cannot take the {op} over an axis that is empty"


def maxima_with_an_initial(graph: Graph) -> set[int]:
    """The `max` nodes whose result over an empty axis is minus infinity."""
    floored: set[int] = set()
    bare = set(graph.outputs)
    for node in graph.nodes:
        is_floor = node.op == "maximum" and _is_minus_infinity(graph, graph.nodes[node.args[1]])
        (floored if is_floor else bare).update(node.args)
    return {id for id in floored - bare if graph.nodes[id].op == "max"}


def _is_minus_infinity(graph: Graph, node: Node) -> bool:
    while node.op in ("reshape", "broadcast_to"):
        node = graph.nodes[node.args[0]]
    return node.op == "constant" and bool((from_bytes(node.attrs[1], node.type.dtype) == -math.inf).all())
