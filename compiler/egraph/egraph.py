"""A saturated e-graph in the form that the search reads: typed, and in topological order but for its cycles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from zyxc.compiler.egraph.cycles import usable_terms
from zyxc.compiler.ir.builder import infer
from zyxc.compiler.ir.dtypes import BYTES
from zyxc.compiler.ir.graph import Attrs, Graph, Input, Node, Primitive, Role, TensorType, can_be_frozen
from zyxc.compiler.ir.walk import strong_components
from zyxc.compiler.target import Device

Term: TypeAlias = tuple[int, Primitive[Any], tuple[int, ...], Attrs]
"""A term's class, primitive, argument classes and attributes."""


@dataclass(frozen=True)
class Contents:
    """An e-graph as it was read back. Classes are numbered in no useful order, and may form cycles."""

    terms: list[Term]
    node_classes: list[int]
    """The class of each node of the loaded graph."""
    fusible: set[tuple[int, int, str]]
    makers: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """By their places in `terms`, those that the graph did not have, each with the rules that made it."""
    last_resorts: set[int] = field(default_factory=set)
    """The places of the terms that a class keeps only if it has no other that needs no guard."""
    regrouped: set[int] = field(default_factory=set)
    """The places of the terms that would not be there without the rules that regroup."""
    eliminations: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """As `EGraph.eliminations`."""


@dataclass(frozen=True, slots=True)
class EClass:
    """Equal ways to compute one array. The arguments of its `nodes` are earlier classes."""

    nodes: tuple[Node, ...]
    type: TensorType
    frozen: bool
    rank: int
    """Above that of every class it can be computed from, but for those on a cycle with it, which have the same."""
    back_nodes: tuple[Node, ...] = ()
    """Its further terms, which read a later class and so close a cycle. Extraction decides where to break it."""

    @property
    def all_nodes(self) -> tuple[Node, ...]:
        return self.nodes + self.back_nodes

    @property
    def is_given(self) -> bool:
        return self.nodes[0].op.is_given


@dataclass(frozen=True)
class EGraph:
    inputs: tuple[Input, ...]
    classes: tuple[EClass, ...]
    outputs: tuple[int, ...]
    users: tuple[frozenset[int], ...]
    """The classes that read each class in the graph as it was written; for a class that rules added, all."""
    fusible: frozenset[tuple[int, int, str]]
    written: tuple[int | None, ...]
    """The class of each node of the graph that was saturated, or None if no output can use it any more."""
    rewrites: Mapping[tuple[int, Node], tuple[str, ...]]
    """For a class and one of its terms that was not written, the rules that put it there.

    A plan uses the rules that are found here for its kernels' members, so a plan that is as written uses
    none. The inner terms of a rule's result have no entry, and a rule that only removes an op is in `eliminations`.
    """
    regrouped: frozenset[tuple[int, Node]]
    """The terms that only regrouping gave their classes. A plan that uses one needs an accuracy guard."""
    cycles: tuple[range, ...] = ()
    """The strongly connected components that have several classes."""
    pins: Mapping[int, Device] = field(default_factory=dict)
    """The classes that must be computed on one device. No edge between different pins is `fusible`."""
    overwrites: Mapping[int, int] = field(default_factory=dict)
    """The scatters that are expected to be done in place, each with the class whose memory it takes."""
    eliminations: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """For a class that holds several written nodes, as that of `x` and `x * 1` does, the rules that merged them."""


def as_written(graph: Graph, *, fuses: bool = True) -> EGraph:
    """A graph as an e-graph that no rule has seen, in which whatever can share a kernel may, if it `fuses`."""
    terms = [(id, node.op, node.args, node.attrs) for id, node in enumerate(graph.nodes)]
    edges = {(arg, id, kind) for id, _, args, _ in terms for arg in args for kind in ("inline", "epilogue")}
    if not fuses:
        read_in_place = (Role.SOURCE, Role.VIEW, Role.DECODE)
        edges = {
            edge for edge in edges if edge[2] == "inline" and graph.nodes[edge[0]].op.role in read_in_place
        }
    return order_classes(graph, Contents(terms, list(range(len(terms))), edges))


def order_classes(graph: Graph, contents: Contents) -> EGraph:
    """Orders the classes that the outputs need, and drops the terms that no plan could use."""
    roots = [contents.node_classes[output] for output in graph.outputs]
    terms_of = _usable(contents, roots)
    numbers: dict[int, int] = {}
    classes: list[EClass] = []
    cycles: list[range] = []
    rewrites: dict[tuple[int, Node], tuple[str, ...]] = {}
    regrouped: set[tuple[int, Node]] = set()

    def node_of(term: int) -> Node:
        owner, op, old_args, attrs = contents.terms[term]
        args = tuple(numbers[arg] for arg in old_args)
        node = Node(op, args, attrs, infer(op, tuple(classes[arg].type for arg in args), attrs))
        if term in contents.makers:
            rewrites[numbers[owner], node] = contents.makers[term]
        if term in contents.regrouped:
            regrouped.add((numbers[owner], node))
        return node

    for component in _components(contents, terms_of, roots):
        start, back_terms = len(classes), []
        for owner in component:
            forward = [term for term in terms_of[owner] if all(a in numbers for a in contents.terms[term][2])]
            back_terms.append([term for term in terms_of[owner] if term not in forward])
            numbers[owner] = len(classes)
            classes.append(_make_class(list(map(node_of, forward)), classes, graph.inputs))
        if len(component) > 1:
            cycles.append(range(start, len(classes)))
            back_nodes = [list(map(node_of, terms)) for terms in back_terms]
            classes[start:] = _closed(back_nodes, classes, graph.inputs)

    written = [numbers.get(owner) for owner in contents.node_classes]
    fusible = ((numbers.get(a), numbers.get(b), kind) for a, b, kind in contents.fusible)
    return EGraph(
        graph.inputs,
        tuple(classes),
        tuple(numbers[root] for root in roots),
        _users(graph, written, classes),
        frozenset((a, b, kind) for a, b, kind in fusible if a is not None and b is not None),
        tuple(written),
        rewrites,
        frozenset(regrouped),
        tuple(cycles),
        eliminations={numbers[id]: names for id, names in contents.eliminations.items() if id in numbers},
    )


def _components(
    contents: Contents, terms_of: Mapping[int, Sequence[int]], roots: Sequence[int]
) -> list[list[int]]:
    """The strongly connected components that the roots need. Each keeps its classes in the order of `terms_of`."""
    children = {
        owner: [arg for term in terms for arg in contents.terms[term][2]][::-1]
        for owner, terms in terms_of.items()
    }
    positions = {owner: position for position, owner in enumerate(terms_of)}
    components = strong_components(roots[::-1], children.__getitem__)
    return [sorted(component, key=positions.__getitem__) for component in components]


def _usable(contents: Contents, roots: Sequence[int]) -> dict[int, list[int]]:
    """The terms that each class keeps. One of them reads only classes that come before it here."""
    args = [term[2] for term in contents.terms]
    # A shorthand that was never spelled out is a class with no terms.
    terms_of: dict[int, list[int]] = {arg: [] for own in args for arg in own}
    for term, (owner, *_) in enumerate(contents.terms):
        terms_of.setdefault(owner, []).append(term)
    kept: dict[int, list[int]] = {}
    for component in _components(contents, terms_of, roots):
        for owner, terms in usable_terms({each: terms_of[each] for each in component}, args, kept).items():
            preferred = [term for term in terms if term not in contents.last_resorts]
            forward = (term for term in preferred if all(arg in kept for arg in args[term]))
            kept[owner] = terms if contents.regrouped.issuperset(forward) else preferred
    return kept


def _is_frozen(node: Node, classes: Sequence[EClass], inputs: Sequence[Input]) -> bool:
    return all(classes[arg].frozen for arg in node.args) and can_be_frozen(node, inputs)


def _make_class(nodes: list[Node], classes: Sequence[EClass], inputs: Sequence[Input]) -> EClass:
    # What is given needs no kernel, and what can be prepared needs none in a call: nothing else could win.
    frozen = [node for node in nodes if _is_frozen(node, classes, inputs)]
    nodes = [node for node in nodes if node.op.is_given][:1] or frozen or nodes
    rank = max((classes[arg].rank + 1 for node in nodes for arg in node.args), default=0)
    return EClass(tuple(nodes), nodes[0].type, nodes[0] in frozen, rank)


def _closed(
    back_nodes: Sequence[Sequence[Node]], classes: Sequence[EClass], inputs: Sequence[Input]
) -> Iterable[EClass]:
    """The last classes, which are one component, with the terms that close its cycles."""
    start = len(classes) - len(back_nodes)
    own = list(zip(classes[start:], back_nodes, strict=True))
    args = (arg for eclass, nodes in own for node in (*eclass.nodes, *nodes) for arg in node.args)
    rank = max((classes[arg].rank + 1 for arg in args if arg < start), default=0)
    for eclass, nodes in own:
        kept = (node for node in nodes if not eclass.frozen or _is_frozen(node, classes, inputs))
        yield replace(eclass, rank=rank, back_nodes=() if eclass.is_given else tuple(kept))


def _users(
    graph: Graph, written: Sequence[int | None], classes: Sequence[EClass]
) -> tuple[frozenset[int], ...]:
    readers: list[set[int]] = [set() for _ in classes]
    for owner, eclass in enumerate(classes):
        for node in eclass.nodes:
            for arg in node.args:
                readers[arg].add(owner)
    written_users: defaultdict[int | None, set[int | None]] = defaultdict(set)
    for id, node in enumerate(graph.nodes):
        for arg in node.args:
            written_users[written[arg]].add(written[id])
    # The integer forms of products read 8-bit codes, and have taken the place of the written ones.
    return tuple(
        frozenset(found if classes[c].type.dtype in BYTES else found.intersection(written_users[c]) or found)
        for c, found in enumerate(readers)
    )
