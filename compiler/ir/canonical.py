"""Puts a graph into the one form that all its spellings share, and hashes that form."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Graph, InputRef, Node, expressions
from zyxc.compiler.ir.sizes import Expr, Size, Symbol, substitute
from zyxc.compiler.ir.unmarking import unmark


@dataclass(frozen=True)
class Canonical:
    graph: Graph
    input_origins: tuple[int, ...]
    """For each input of `graph`, its position in the original. Inputs that no output needs are left out."""
    node_origins: tuple[int, ...]
    size_origins: tuple[Symbol, ...] = ()
    """The original symbols of the named sizes that `graph` calls s0, s1, ..."""


@without_cycle_collection()
def canonicalize(graph: Graph) -> Canonical:
    """Numbers nodes and inputs by a depth-first walk from the outputs, which leaves dead ones behind.

    Markers end here too, so no hash or compiler meets one.
    """
    graph, origins = unmark(graph)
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
            if node.op is prims.INPUT:
                attrs = InputRef(len(input_origins), node.type)
                input_origins.append(node.position)
            numbers[id] = len(nodes)
            nodes.append(Node(node.op, tuple(numbers[a] for a in node.args), attrs, node.type, node.device))
    inputs = tuple(graph.inputs[origin] for origin in input_origins)
    outputs = tuple(numbers[output] for output in graph.outputs)
    numbered = Graph(inputs, tuple(nodes), outputs)
    sizes = named_sizes(numbered)
    node_origins = tuple(origins[id] for id in numbers)
    names = {symbol: replace(symbol, name=f"s{number}").expr for number, symbol in enumerate(sizes)}
    return Canonical(substitute_sizes(numbered, names), tuple(input_origins), node_origins, sizes)


def named_sizes(graph: Graph) -> tuple[Symbol, ...]:
    """The graph's named sizes by first use.

    Uses alone come before uses together, because only their names order the sizes within one expression.
    """
    described = dict.fromkeys((node.attrs, node.type) for node in graph.nodes)
    used = dict.fromkeys(expr.symbols for expr in expressions((*described, *(i.type for i in graph.inputs))))
    return tuple(
        dict.fromkeys(
            symbol
            for group in sorted(used, key=len)
            for symbol in sorted(group, key=lambda s: (s.low, s.high, s.typical, len(s.name), s.name))
        )
    )


def substitute_sizes(graph: Graph, values: Mapping[Symbol, Size]) -> Graph:
    """`graph` with other sizes in the place of named ones. Its nodes keep their numbers."""
    if not values:
        return graph

    @lru_cache(maxsize=None, typed=True)  # Records of different types may be equal as tuples.
    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(changed, value))
        return substitute(value, values) if isinstance(value, Expr) else value

    inputs = tuple(replace(spec, type=changed(spec.type)) for spec in graph.inputs)
    nodes = tuple(node._replace(attrs=changed(node.attrs), type=changed(node.type)) for node in graph.nodes)
    return Graph(inputs, nodes, graph.outputs)


def structural_hash(graph: Graph) -> str:
    """A digest of everything that a canonical graph means. No graph is sent, stored or compiled without one."""
    digest = hashlib.sha256()
    for spec in graph.inputs:
        digest.update(_spell((spec.type, spec.frozen, spec.device, spec.donate)).encode())
    labels: dict[Any, str] = {}
    for node in graph.nodes:
        if (label := labels.get(node.label)) is None:
            if node.op is prims.PRIVATE:
                raise BadValueError("a server takes no private constants: compile this graph through zyxc")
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
