"""Enumerates candidate kernels as priority cuts.

A cut of a class is a way to compute it in one kernel from stored classes, its leaves. It is made from one of
the class's terms and, for each argument, either that argument as a leaf or one of its own cuts, if the fusion
rules allow that edge. Only a few cuts of each class are kept. Fusing, storing and recomputing are then all
just different cuts.

The classes on a cycle are visited again, for the cuts that use the terms which close it. A cut never holds a cycle.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, product

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.egraph.twins import twin_classes
from zyxc.compiler.extract import cost_model
from zyxc.compiler.extract.candidate import (
    MAX_LEAVES,
    MAX_MEMBERS,
    PREPARE_WEIGHT,
    Candidate,
    in_order,
    is_orderable,
)
from zyxc.compiler.extract.cost_model import Estimate
from zyxc.compiler.extract.magnitudes import has_magnitude
from zyxc.compiler.extract.pruning import IN_PLACE, Cut, Score, best_cuts, has_only, rounded_or_not
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import BYTES, DType
from zyxc.compiler.ir.graph import Node, Role
from zyxc.compiler.ir.primitives.attributes import Slice, Windows
from zyxc.compiler.ir.sizes import Shape, typical
from zyxc.compiler.kernel.description import Kind
from zyxc.compiler.kernel.domains import IterationDomain, UnfusibleError, domain_of

MAX_MERGES = 5
"""Each can multiply the length of a kernel's index expressions by its rank."""

_NEVER_STORED = (
    prims.FILL,
    prims.SIZE,
    prims.IOTA,
    prims.RESHAPE,
    prims.BROADCAST_TO,
    prims.PART,
    prims.DEQUANTIZE,
)
"""Storing one of these, or widened bytes, saves its readers nothing, so it is done only where they may not fuse it."""
_EMPTY: frozenset[int] = frozenset()


_FREE = Estimate(0, 0)
_NOTHING = Cut({}, _EMPTY, 0, _FREE)


def enumerate_candidates(egraph: EGraph, roofline: Roofline) -> list[list[Candidate]]:
    """For each class, the kernels that end in it, the most promising first. A given class has none."""
    enumerator = _Enumerator(egraph, roofline)
    cycles = {cycle.start: cycle for cycle in egraph.cycles}
    candidates: list[list[Candidate]] = []
    while (id := len(candidates)) < len(egraph.classes):
        candidates += enumerator.candidates(cycles.get(id) or range(id, id + 1))
    return candidates


def _users_past_views(egraph: EGraph) -> list[frozenset[int]]:
    """A reshape or a broadcast is never stored, so several users of one want the class behind it."""
    users = list(egraph.users)
    for id in reversed(range(len(users))):
        for node in egraph.classes[id].nodes:
            if node.op.keeps_order and len(users[id]) > 1 and id in users[node.args[0]]:
                users[node.args[0]] |= users[id]
    return users


class _Enumerator:
    def __init__(self, egraph: EGraph, roofline: Roofline) -> None:
        self._egraph, self._roofline = egraph, roofline
        self._outputs = set(egraph.outputs)
        self._users = _users_past_views(egraph)
        self._is_shared = [len(users) + (id in self._outputs) > 1 for id, users in enumerate(self._users)]
        self._last_readers = {
            a: id for id, c in enumerate(egraph.classes) for node in c.all_nodes for a in node.args
        }
        self._on_cycles = {id for cycle in egraph.cycles for id in cycle}
        self._twins = twin_classes(egraph)
        self._cuts: list[list[Cut]] = []
        self._as_leaf: list[Cut] = []
        self._scores: list[float] = []
        """For each class, its best cut's."""
        self._unreachable: set[int] = set()
        """Classes that rules added, and that no kernel of this back end can compute."""
        self._signatures: dict[Hashable, int] = {}
        self._estimates: dict[int, Estimate | None] = {}

    def candidates(self, component: range) -> list[list[Candidate]]:
        """To be asked of each strongly connected component in order. Most are a single class."""
        classes = self._egraph.classes
        found = {id: self._visit(id) for id in component}
        if len(component) > 1:
            tried = {frozenset(cut.members.items()) for cuts in found.values() for cut in cuts}
            # Back nodes pass cuts on toward the earlier classes, and the others take those further.
            for id in (*reversed(component), *component[1:]):
                self._revisit(id, component, tried)
        cycle = {id for id in component if not classes[id].is_given}
        candidates = [
            [each for cut in self._cuts[id] if cut.is_whole for each in self._with_outputs(id, cut, cycle)]
            for id in component
        ]
        for arg in (arg for id in component for node in classes[id].all_nodes for arg in node.args):
            if self._last_readers[arg] in component and arg not in component:
                self._cuts[arg] = []  # Nothing will ask for them again.
        return candidates

    def _visit(self, id: int) -> list[Cut]:
        """Keeps the best of the cuts that a class has from earlier classes, and returns them all."""
        eclass = self._egraph.classes[id]
        self._as_leaf.append(Cut({}, frozenset((id,)), self._sign((eclass.type, eclass.frozen)), _FREE))
        self._cuts.append([])
        self._scores.append(0.0)
        if eclass.is_given:
            return []
        self._unreachable.add(id)
        cuts = [cut for node in eclass.nodes for cut in self._cuts_of(id, node)]
        self._keep_best(id, cuts)
        return cuts

    def _revisit(self, id: int, cycle: range, tried: set[frozenset[tuple[int, Node]]]) -> None:
        """The new cuts displace none of the old, so that no class is left only with cuts that wait for each other."""
        nodes = (node for node in self._egraph.classes[id].all_nodes if any(a in cycle for a in node.args))
        cuts = {frozenset(cut.members.items()): cut for node in nodes for cut in self._cuts_of(id, node)}
        self._keep_best(id, [cut for members, cut in cuts.items() if members not in tried])
        tried.update(cuts)

    def _keep_best(self, id: int, cuts: Sequence[Cut]) -> None:
        """Each layout keeps its own best cuts, and the written one is scored as if it were alone."""
        twinned = self._keep(id, [cut for cut in cuts if cut.has_twin])
        scores = self._keep(id, [cut for cut in cuts if not cut.has_twin]) or twinned
        whole = [cut for cut in self._cuts[id] if cut.is_whole and cut in scores]
        if id in self._unreachable and whole:
            self._unreachable.remove(id)
            self._scores[id] = min(score.sure for cut, score in scores.items() if cut.is_whole)
        else:
            # A later leaf may look paid for only because it is computed from this class.
            sure = [scores[cut].sure for cut in whole if max(cut.leaves, default=0) < id]
            self._scores[id] = min([self._scores[id], *sure])

    def _keep(self, id: int, cuts: Iterable[Cut]) -> dict[Cut, Score]:
        """Returns the scores of all."""
        weight = self._weight(id)
        scores = rounded_or_not(id, {cut: self._score(id, cut, weight) for cut in cuts})
        kept = best_cuts(id, scores, in_tile=(id, id, "tile") in self._egraph.fusible)
        self._cuts[id] += kept + self._unguarded(id, scores, kept)
        return scores

    def _weight(self, id: int) -> float:
        return PREPARE_WEIGHT if self._egraph.classes[id].frozen else 1.0

    def _unguarded(self, id: int, scores: dict[Cut, Score], kept: Sequence[Cut]) -> list[Cut]:
        """The best cut that is not regrouped, if none was kept. Regrouped forms share much, and so look cheap."""
        regrouped = self._egraph.regrouped
        if not regrouped or any((id, cut.members[id]) not in regrouped for cut in kept):
            return []
        others = (cut for cut in scores if (id, cut.members[id]) not in regrouped)
        return sorted(others, key=lambda cut: scores[cut].sure)[:1]

    def _sign(self, structure: Hashable) -> int:
        return self._signatures.setdefault(structure, len(self._signatures))

    def _cuts_of(self, id: int, node: Node) -> list[Cut]:
        args = list(dict.fromkeys(node.args))
        # A slice costs the same wherever it starts.
        attrs = node.attrs._replace(start=0) if isinstance(node.attrs, Slice) else node.attrs
        label = self._sign((node.op, attrs, node.type, tuple(map(args.index, node.args))))
        ways = [self._ways_to_read(arg, id) for arg in args]
        if node.op.role is Role.ATTENTION:
            ways = [self._ways_to_attend(arg, id) or way[:2] for arg, way in zip(args, ways, strict=True)]
        elif isinstance(node.attrs, Windows) and node.attrs.size >= 2 * node.attrs.step:
            # Each element is read many times over, which the score of a cut this small does not yet show.
            # Tensor cores are the exception: they are lost if halves are widened before their kernel.
            cheap = IN_PLACE + (
                (prims.PAD, prims.ASTYPE) if self._roofline.half_speedup > 1 else (prims.PAD,)
            )
            ways = [[cut for cut in ways[0] if has_only(cut, cheap)]]
        if self._is_guarded(id, node):
            ways = [[cut for cut in way if cut.domain is None] for way in ways]
        cuts = self._joins(id, node, label, ways)
        if not cuts and self._unreachable.isdisjoint(args):
            return self._joins(id, node, label, [[self._as_leaf[arg]] for arg in args])
        return cuts

    def _is_guarded(self, id: int, node: Node) -> bool:
        """The accuracy guard reads such a term and its operands, and must not have to repeat a loop for them."""
        return has_magnitude(node) and (id, node) in self._egraph.regrouped

    def _joins(self, id: int, node: Node, label: int, ways: Sequence[Sequence[Cut]]) -> list[Cut]:
        """A cut for each choice of one way to read each distinct argument, if those can share a kernel."""
        places = [list(dict.fromkeys(node.args)).index(arg) for arg in node.args]
        shapes = tuple(self._egraph.classes[arg].type.shape for arg in node.args)
        cuts = []
        for parts in product(*ways):
            try:
                domain = domain_of(node, tuple([parts[place].domain for place in places]), shapes)
            except UnfusibleError:
                continue
            if cut := self._join(id, node, label, domain, parts):
                cuts.append(cut)
        return cuts

    def _ways_to_read(self, arg: int, reader: int) -> list[Cut]:
        """The cuts of `arg` that the rules let into the kernel of `reader`, and `arg` as a leaf."""
        fusible = self._egraph.fusible
        inline = (arg, reader, "inline") in fusible
        epilogue = (arg, reader, "epilogue") in fusible
        row = (arg, reader, "row") in fusible
        ways = [
            cut
            for cut in self._cuts_for(arg, reader)
            if (inline if cut.domain is None else epilogue or (row and cut.domain.kind is Kind.ROW))
            and not (cut.domain and self._is_guarded(arg, cut.members[arg]))
        ]
        nodes = self._egraph.classes[arg].nodes
        alone = (cut.members[arg] for cut in ways if len(cut.members) == 1)
        is_free = any(self._is_never_stored(node) and node in nodes for node in alone)
        is_free &= len(nodes) == 1 or not any(cut.domain for cut in self._cuts[arg])
        is_free |= any(map(_only_decodes, ways))
        return ways if is_free or arg in self._unreachable else [self._as_leaf[arg], *ways]

    def _cuts_for(self, arg: int, reader: int) -> list[Cut]:
        """Those of `arg` that are not computed from its reader."""
        if reader not in self._on_cycles:
            return self._cuts[arg]
        return [cut for cut in self._cuts[arg] if reader not in cut.members and reader not in cut.leaves]

    def _is_never_stored(self, node: Node) -> bool:
        is_cast = node.op is prims.ASTYPE and node.type.dtype is DType.INT32
        return node.op in _NEVER_STORED or (
            is_cast and self._egraph.classes[node.args[0]].type.dtype in BYTES
        )

    def _ways_to_attend(self, arg: int, reader: int) -> list[Cut]:
        is_scores = (arg, reader, "scores") in self._egraph.fusible
        return [cut for cut in self._cuts_for(arg, reader) if is_scores and cut.matmuls]

    def _join(
        self, id: int, node: Node, label: int, domain: IterationDomain | None, parts: Sequence[Cut]
    ) -> Cut | None:
        """The cut that computes `node` from `parts`, if a back end could have a kernel for it."""
        role = node.op.role
        first, *others = parts or [_NOTHING]
        members, leaves, in_domain, matmuls = (
            dict(first.members),
            first.leaves,
            first.in_domain,
            first.matmuls,
        )
        shared, storable = first.shared, first.storable
        for part in others:
            leaves |= part.leaves
            if not part.members:
                continue
            for both in members.keys() & part.members.keys():  # A kernel computes a class in only one way.
                if members[both] is not part.members[both]:
                    return None
            # Only rows, and the tiles of attention, can hold two results that each took a loop.
            is_second = in_domain and part.domain and in_domain.isdisjoint(part.in_domain)
            if is_second and part.domain and part.domain.kind not in (Kind.ROW, Kind.CONTRACTION):
                return None
            members |= part.members
            in_domain, matmuls = in_domain | part.in_domain, matmuls | part.matmuls
            shared, storable = shared | part.shared, storable | part.storable
        too_many = len(members) >= MAX_MEMBERS or len(leaves) > MAX_LEAVES or len(matmuls) > 2
        if (
            too_many
            or not leaves.isdisjoint(in_domain)
            or (domain and domain.kind not in self._roofline.kinds)
        ):
            return None
        if role is Role.ATTENTION:
            if self._egraph.classes[node.args[0]].type.shape[-2] == 1 and not self._roofline.fuses_one_query:
                return None
            # It sums the scores in its own dtype, which would round wider floats, and integers.
            summed = (members[matmul].type.dtype for matmul in matmuls)
            if not all(dtype.is_float and dtype.bits <= node.type.dtype.bits for dtype in summed):
                return None
            matmuls = storable = _EMPTY
        elif others and sum(members[member].op.role is Role.ATTENTION for member in in_domain) > 1:
            return None  # Two that share their scores' matmul still take a loop each.
        elif len(matmuls) > 1 and (id, id, "tile") not in self._egraph.fusible:
            return None
        elif not (in_domain or _reads_each_element_once(node)):
            storable = _EMPTY
        if self._is_shared[id] and not self._is_never_stored(node):
            shared, storable = shared | {id}, storable | {id}
        members[id] = node
        if not members.keys().isdisjoint(leaves & self._on_cycles) and _has_cycle(members, id):
            return None
        merges = max((part.merges for part in parts), default=0)
        merges += node.op is prims.RESHAPE and _merges_axes(
            self._egraph.classes[node.args[0]].type.shape, node.type.shape
        )
        if merges > MAX_MERGES:
            return None
        leaves, in_domain = leaves.difference(members), in_domain | {id} if domain else in_domain
        matmuls = matmuls | {id} if role is Role.CONTRACTION else matmuls

        label = self._sign((label, "in place")) if id in self._egraph.overwrites else label
        signature = self._sign((label, len(members), len(leaves), *(part.signature for part in parts)))
        if signature not in self._estimates:
            self._estimates[signature] = cost_model.estimate(self._egraph, members, in_domain, self._roofline)
        if (estimate := self._estimates[signature]) is None:
            return None
        guarding = sum(part.guarding for part in parts)
        if self._is_guarded(id, node):
            guarding += cost_model.guarding_time(self._egraph, node, self._roofline)
        return Cut(
            members,
            leaves,
            signature,
            estimate,
            domain,
            in_domain,
            shared,
            storable,
            matmuls,
            merges,
            guarding,
            not (self._twins.isdisjoint(members) and self._twins.isdisjoint(leaves)),
        )

    def _score(self, id: int, cut: Cut, weight: float) -> Score:
        classes, scores = self._egraph.classes, self._scores
        own_leaves = sum(scores[leaf] for leaf in cut.leaves if not self._is_shared[leaf])
        sure, hope = (cut.estimate.microseconds + cut.guarding) * weight + own_leaves, 0.0
        is_certain = True
        # Once a member is wanted elsewhere, so may be all that it is computed from.
        for member in sorted(cut.shared - {id}, reverse=True):
            if (outside := self._users[member] - cut.members.keys()) or member in self._outputs:
                may_join = member in cut.storable and all(classes[u].rank > classes[id].rank for u in outside)
                if not (may_join or self._can_store(cut, member)):
                    break
                is_certain = False
            if is_certain:
                sure -= scores[member]
            else:
                hope += max(scores[member], 0.0)
        return Score(sure, sure - hope)

    def _can_store(self, cut: Cut, member: int) -> bool:
        is_storable = member in cut.storable and not self._egraph.classes[member].frozen
        return is_storable and is_orderable(self._egraph, cut.leaves, member)

    def _with_outputs(self, id: int, cut: Cut, cycle: Set[int]) -> Iterator[Candidate]:
        """The cut as it is, and storing the members that are wanted elsewhere too."""
        classes, users = self._egraph.classes, self._users
        loops = _joinable_loops(cut.domain, classes[id].type.shape)
        weight, circular = self._weight(id), cut.leaves & cycle
        alone = Candidate(
            cut.members,
            cut.leaves,
            (id,),
            cut.signature,
            *cut.estimate,
            loops,
            weight,
            cut.guarding,
            circular,
            cut.has_twin,
        )
        yield alone
        wanted = (m for m in cut.storable if m in self._outputs or not users[m] <= cut.members.keys())
        if extras := sorted(member for member in wanted if member != id and self._can_store(cut, member)):
            types = [classes[member].type for member in extras]
            storing = sum(cost_model.storing_time(type, self._roofline) for type in types)
            yield replace(
                alone,
                outputs=(id, *extras),
                signature=self._sign((cut.signature, *types)),
                estimate=alone.estimate + storing,
                moved=alone.moved + sum(typical(type.nbytes) for type in types),
            )


def _joinable_loops(domain: IterationDomain | None, shape: Shape) -> Hashable:
    """Only maps and kernels of rows can be joined with their siblings."""
    if domain is None:
        return shape
    return domain[:3] if domain.kind is Kind.ROW else None


def _reads_each_element_once(node: Node) -> bool:
    return node.op.role in (Role.ELEMENTWISE, Role.REDUCTION) or node.op in (
        prims.RESHAPE,
        prims.PERMUTE_DIMS,
    )


def _has_cycle(members: dict[int, Node], root: int) -> bool:
    """Two parts of a cut may each compute a leaf of the other."""
    turns = {id: turn for turn, id in enumerate(in_order(members, [root]))}
    return any(turns.get(arg, -1) >= turn for id, turn in turns.items() for arg in members[id].args)


def _only_decodes(cut: Cut) -> bool:
    """Whether it is a view of a quantised weight, whose floats would take several times the weight's memory."""
    is_quantized = any(node.op is prims.DEQUANTIZE for node in cut.members.values())
    return is_quantized and has_only(cut, _NEVER_STORED + IN_PLACE)


@lru_cache(maxsize=1 << 12)
def _merges_axes(old: Shape, new: Shape) -> bool:
    before, after = ({*accumulate(shape, operator.mul, initial=1)} for shape in (old, new))
    return not before <= after
