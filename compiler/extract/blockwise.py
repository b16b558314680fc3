"""Searches each distinct block of a long graph once, and glues copies of the results into the e-graph of the whole.

The first copy of a block has all its candidate kernels. The others have only those that the cost model chose.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.egraph.egraph import EClass, EGraph
from zyxc.compiler.egraph.saturate import Saturation, Stop, saturate
from zyxc.compiler.extract.candidate import Candidate, Selection, first_kernels
from zyxc.compiler.extract.cuts import enumerate_candidates
from zyxc.compiler.extract.initial import first_choices
from zyxc.compiler.extract.layouts import set_twins_aside
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Node
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.options import Numerics
from zyxc.compiler.passes.blocks import Block, repeated_blocks


class Explored(NamedTuple):
    egraph: EGraph
    saturation: Saturation
    candidates: list[list[Candidate]]


def explore_blocks(
    graph: Graph, numerics: Numerics, rule_files: Sequence[str], roofline: Roofline
) -> Explored | None:
    """None if the graph must be searched whole."""
    if not (blocks := repeated_blocks(graph)):
        return None
    gluing, saturations = _Gluing(graph), []
    searched: dict[int, tuple[EGraph, list[Candidate]]] = {}
    for block in blocks:
        if (known := searched.get(id(block.graph))) is None:
            egraph, saturation = saturate(block.graph, numerics, rule_files)
            if not _slices_are_intact(block, egraph):
                return None
            candidates = enumerate_candidates(egraph, roofline)
            set_twins_aside(egraph, candidates)
            chosen = _closed(first_choices(egraph, candidates, roofline)[0], candidates)
            kind = len(searched) + 1
            signed = {x: replace(x, signature=hash((kind, x.signature))) for own in candidates for x in own}
            bands = frozenset(edge for edge in egraph.fusible if edge[2] == "band")
            searched[id(block.graph)] = replace(egraph, fusible=bands), [signed[kernel] for kernel in chosen]
            saturations.append(saturation)
            known = egraph, list(signed.values())
        gluing.add(block, *known)
    return Explored(gluing.egraph(), _together(saturations, len(blocks)), gluing.candidates)


def _closed(selection: Selection, candidates: Sequence[Sequence[Candidate]]) -> list[Candidate]:
    """Its kernels, and those that let a search begin: every class needs one of its own that closes no cycle."""
    first = first_kernels(candidates, (id for id, own in enumerate(candidates) if own))
    stored = [id for kernel in selection.values() for id in kernel.outputs]
    needed = postorder(stored, lambda id: [x for x in (*first[id].leaves, *first[id].outputs) if x in first])
    return list(dict.fromkeys([*selection.values(), *(first[id] for id in needed)]))


def _slices_are_intact(block: Block, egraph: EGraph) -> bool:
    """Whether each shifted slice is still all that reads its input, so that it can be given another start."""
    readers: defaultdict[int | None, list[Node]] = defaultdict(list)
    for node in (node for eclass in egraph.classes for node in eclass.all_nodes):
        for arg in node.args:
            readers[arg].append(node)
    for chain in block.shifted:
        for before, id in pairwise(chain):
            if (operand := egraph.written[before]) is None:
                continue
            if (
                readers[operand] != [block.graph.nodes[id]._replace(args=(operand,))]
                or operand in egraph.outputs
            ):
                return False
    return True


def _together(saturations: Sequence[Saturation], blocks: int) -> Saturation:
    return Saturation(
        next((each.stop for each in saturations if each.stop is not Stop.SATURATED), Stop.SATURATED),
        max(each.iterations for each in saturations),
        sum(each.nodes for each in saturations),
        dict(sorted(sum((Counter(each.matches) for each in saturations), Counter()).items())),
        sorted({name for each in saturations for name in each.held_back}),
        (blocks, len(saturations)),
    )


class _Gluing:
    """Blocks share the classes of their inputs, and the frozen ones, so that a weight is prepared once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._classes: list[EClass] = []
        self._users: list[frozenset[int]] = []
        self._later_users: defaultdict[int, set[int]] = defaultdict(set)
        self._written: list[int | None] = [None] * len(graph.nodes)
        self._shared: dict[Node, int] = {}
        self._fusible: set[tuple[int, int, str]] = set()
        self._rewrites: dict[tuple[int, Node], tuple[str, ...]] = {}
        self._regrouped: set[tuple[int, Node]] = set()
        self._eliminations: dict[int, tuple[str, ...]] = {}
        self._rank = 0
        self.candidates: list[list[Candidate]] = []

    def egraph(self) -> EGraph:
        for id, users in self._later_users.items():
            self._users[id] |= users
        outputs = [self._written[output] for output in self._graph.outputs]
        return EGraph(
            self._graph.inputs,
            tuple(self._classes),
            tuple(output for output in outputs if output is not None),
            tuple(self._users),
            frozenset(self._fusible),
            tuple(self._written),
            self._rewrites,
            frozenset(self._regrouped),
            eliminations=self._eliminations,
        )

    def add(self, block: Block, egraph: EGraph, kernels: Sequence[Candidate]) -> None:
        first, origins = len(self._classes), [self._graph.nodes[id] for id in block.origins]
        starts = {egraph.written[chain[-2]]: origins[chain[-1]].attrs for chain in block.shifted}
        ids: list[int] = []
        terms: dict[int, Node] = {}

        def term(node: Node) -> Node:
            """A kernel's members are told apart by identity, so each term is copied once."""
            if (known := terms.get(id(node))) is None:
                attrs = starts.get(node.args[0], node.attrs) if node.op is prims.SLICE else node.attrs
                known = terms[id(node)] = Node(
                    node.op, tuple([ids[arg] for arg in node.args]), attrs, node.type
                )
            return known

        inputs = {
            x.position: origin
            for x, origin in zip(block.graph.nodes, block.origins, strict=True)
            if x.op is prims.INPUT
        }
        new, count = [], first
        for own, eclass in enumerate(egraph.classes):
            if (node := eclass.nodes[0]).op is not prims.INPUT:
                node = term(node)
                found = self._shared.setdefault(node, count) if eclass.frozen else count
            elif (node := self._graph.nodes[origin := inputs[node.position]]).op is prims.INPUT:
                found = self._shared.setdefault(node, count)
            else:
                found = self._class_of(origin)
            ids.append(found)
            if found == count:
                new.append((own, eclass, node))
                count += 1
        for own, eclass, node in new:
            nodes, back_nodes = (node, *map(term, eclass.nodes[1:])), tuple(map(term, eclass.back_nodes))
            self._classes.append(
                EClass(nodes, eclass.type, eclass.frozen, self._rank + eclass.rank, back_nodes)
            )
            self._users.append(frozenset([ids[user] for user in egraph.users[own]]))
            self.candidates.append([])
        self._rank += 1 + max(eclass.rank for eclass in egraph.classes)
        for own in set(range(len(ids))).difference(own for own, _, _ in new):
            self._later_users[ids[own]].update(ids[user] for user in egraph.users[own])
        for origin, written in zip(block.origins, egraph.written, strict=True):
            if written is not None and self._written[origin] is None:
                self._written[origin] = ids[written]
        self._fusible.update((ids[a], ids[b], kind) for a, b, kind in egraph.fusible)
        self._rewrites |= {(ids[own], term(node)): names for (own, node), names in egraph.rewrites.items()}
        self._regrouped.update((ids[own], term(node)) for own, node in egraph.regrouped)
        self._eliminations |= {ids[own]: names for own, names in egraph.eliminations.items()}
        prepared = {id for id in ids if self.candidates[id]}
        for kernel in kernels:
            if (output := ids[kernel.outputs[0]]) not in prepared:
                self.candidates[output].append(_renumbered(kernel, ids, term))

    def _class_of(self, node: int) -> int:
        found = self._written[node]
        assert found is not None, "it is an output of an earlier block"
        return found


def _renumbered(kernel: Candidate, ids: Sequence[int], term: Callable[[Node], Node]) -> Candidate:
    return replace(
        kernel,
        members={ids[id]: term(node) for id, node in kernel.members.items()},
        leaves=frozenset([ids[id] for id in kernel.leaves]),
        outputs=tuple([ids[id] for id in kernel.outputs]),
        circular=kernel.circular and frozenset([ids[id] for id in kernel.circular]),
    )
