"""Puts a graph into the one form that all its spellings share, and hashes that form."""

import hashlib
from dataclasses import dataclass
from typing import Any

from zyxc.compiler.ir.graph import Graph, Node
from zyxc.compiler.ir.sizes import Expr


@dataclass(frozen=True)
class Canonical:
    graph: Graph
    input_origins: tuple[int, ...]
    """For each input of `graph`, its position in the original. Inputs that no output needs are left out."""
    node_origins: tuple[int, ...]


def canonicalize(graph: Graph) -> Canonical:
    """Numbers nodes and inputs by a depth-first walk from the outputs, which leaves dead ones behind."""
    numbers: dict[int, int] = {}
    nodes: list[Node] = []
    input_origins: list[int] = []
    stack = list(reversed(graph.outputs))
    while stack:
        node = graph.nodes[stack[-1]]
        waiting = [arg for arg in reversed(node.args) if arg not in numbers]
        if waiting:
            stack += waiting
        elif (id := stack.pop()) not in numbers:
            attrs = node.attrs
            if node.op == "input":
                attrs = (len(input_origins), node.type)
                input_origins.append(node.attrs[0])
            numbers[id] = len(nodes)
            nodes.append(Node(node.op, tuple(numbers[a] for a in node.args), attrs, node.type, node.device))
    inputs = tuple(graph.inputs[origin] for origin in input_origins)
    outputs = tuple(numbers[output] for output in graph.outputs)
    return Canonical(Graph(inputs, tuple(nodes), outputs), tuple(input_origins), tuple(numbers))


def structural_hash(graph: Graph) -> str:
    """A digest of everything that a canonical graph means."""
    digest = hashlib.sha256()
    for spec in graph.inputs:
        digest.update(_spell((spec.type, spec.frozen, spec.device, spec.donate)).encode())
    labels: dict[Any, str] = {}
    for node in graph.nodes:
        if (label := labels.get(node.label)) is None:
            label = labels[node.label] = _spell(node.label)
        digest.update(f"{label}{node.args}".encode())
    digest.update(_spell(graph.outputs).encode())
    return digest.hexdigest()


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))})"
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Expr):
        return f"{value}{sorted((s.name, s.low, s.high, s.typical) for s in value.symbols)}"
    return str(value)
