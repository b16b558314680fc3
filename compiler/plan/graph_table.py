"""A canonical graph as a table of JSON, which is read many times faster than graph.json, since nothing is checked.

It passes only between the processes of one user and one build: a client, its daemon and their worker.
"""

from collections.abc import Hashable, Mapping
from itertools import islice
from typing import Any

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Graph, Input, Node, TensorType
from zyxc.compiler.plan.serialization import from_json, to_json


def is_table(document: Mapping[str, Any]) -> bool:
    return "labels" in document


@without_cycle_collection()
def write_table(graph: Graph, hash: str) -> dict[str, Any]:
    """Each node is the number of its label, the number of its type, and then its arguments."""
    if graph.has_control_flow or graph.rules:  # A table has no form for graphs within a graph.
        from zyxc.compiler.ir.graph_json import write_graph  # Here, since it loads all the ops.

        return write_graph(graph)
    labels: dict[Hashable, int] = {}
    types: dict[TensorType, int] = {}
    nodes = [
        number
        for op, args, attrs, type, device in graph.nodes
        for number in (
            labels.setdefault((op.name, attrs, device), len(labels)),
            types.setdefault(type, len(types)),
            *args,
        )
    ]
    parts = {"inputs": graph.inputs, "labels": [*labels], "types": [*types], "outputs": graph.outputs}
    return {"hash": hash, "nodes": nodes, **{name: to_json(part, bytes.hex) for name, part in parts.items()}}


@without_cycle_collection()
def read_table(table: Mapping[str, Any]) -> Graph:
    def read(kind: Any, value: Any) -> Any:
        return from_json(kind, value, lambda digits: memoryview(bytes.fromhex(digits)))

    labels = [
        (op := prims.PRIMITIVES[name], read(op.attributes, attrs) if attrs else (), device)
        for name, attrs, device in table["labels"]
    ]
    types, numbers, nodes = [read(TensorType, x) for x in table["types"]], iter(table["nodes"]), []
    for label in numbers:
        (op, attrs, device), type = labels[label], types[next(numbers)]
        nodes.append(Node(op, tuple(islice(numbers, op.arity)), attrs, type, device))
    return Graph(tuple(read(Input, x) for x in table["inputs"]), tuple(nodes), tuple(table["outputs"]))
