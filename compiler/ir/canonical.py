"""Puts a graph into the one form that all its spellings share, and hashes that form."""

import hashlib
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Body, Graph, InputRef, Node, dependencies, expressions
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.sizes import Expr, Symbol
from zyxc.compiler.ir.substitution import Substitution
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
    rules, (graph, origins) = graph.rules, unmark(graph)
    numbers: dict[int, int] = {}
    nodes: list[Node] = []
    input_origins: list[int] = []
    stack = list(reversed(graph.outputs))
    needs = dependencies(graph.nodes, range(len(graph.nodes) * graph.has_control_flow))
    while stack:
        node = graph.nodes[stack[-1]]
        waiting = [arg for arg in reversed(needs(stack[-1])) if arg not in numbers]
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
    numbered = Graph(inputs, tuple(nodes), outputs, rules=tuple(sorted(rules, key=lambda rule: rule.name)))
    sizes = named_sizes(numbered)
    node_origins = tuple(origins[id] for id in numbers)
    names = {symbol: replace(symbol, name=f"s{number}").expr for number, symbol in enumerate(sizes)}
    if names or graph.has_control_flow:
        numbered = Substitution(names, (f"l{number}" for number in count())).graph(numbered)
    return Canonical(numbered, tuple(input_origins), node_origins, sizes)


def named_sizes(graph: Graph) -> tuple[Symbol, ...]:
    """The graph's named sizes by first use.

    Uses alone come before uses together, because only their names order the sizes within one expression.
    """
    described = dict.fromkeys((node.attrs, node.type) for node in graph.nodes)
    used = dict.fromkeys(expr.symbols for expr in expressions((*described, *(i.type for i in graph.inputs))))
    groups = ([symbol for symbol in group if not isinstance(symbol, LocalSize)] for group in used)
    return tuple(
        dict.fromkeys(
            symbol
            for group in sorted(groups, key=len)
            for symbol in sorted(group, key=lambda s: (s.low, s.high, s.typical, len(s.name), s.name))
        )
    )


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
    for rule in graph.rules:
        digest.update(ascii((rule.name, rule.widest, structural_hash(rule.sides))).encode())
    return digest.hexdigest()


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))})"
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Expr):
        named = (s for s in value.symbols if not isinstance(s, LocalSize))
        return f"{value}{sorted((s.name, s.low, s.high, s.typical) for s in named)}"
    if isinstance(value, LocalSize):
        return _spell((value.name, value.high))
    if isinstance(value, Body):
        return _spell((structural_hash(value), value.results, value.index))
    return str(value)
