"""Enumerates candidate kernels as priority cuts.

A cut of a class is a way to compute it in one kernel from stored classes, its leaves. It is made from one of
the class's terms and, for each argument, either that argument as a leaf or one of its own cuts, if the fusion
rules allow that edge. Only a few cuts of each class are kept. Fusing, storing and recomputing are then all
just different cuts.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from zyxc.compiler.backend import Roofline
from zyxc.compiler.ir.graph import Node
from zyxc.compiler.ir.primitives import PRIMITIVES, Role
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.kernel.description import Kind
from zyxc.compiler.kernel.frames import Frame, UnfusibleError, frame_of
from zyxc.compiler.search import cost_model
from zyxc.compiler.search.cost_model import Estimate
from zyxc.compiler.search.egraph import EGraph

MAX_CUTS = 6
MAX_MEMBERS = 64
MAX_LEAVES = 24
PREPARE_WEIGHT = 1e-3
"""What a microsecond of the prepare stage counts for, beside one of every call."""

_NEVER_STORED = ("fill", "size", "iota", "reshape", "broadcast_to", "part")
"""Storing one of these saves its readers nothing, so it is only done where the rules do not let them fuse it."""
_EMPTY: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A kernel that could be part of a plan."""

    members: dict[int, Node]
    """The classes that it computes, each with the term it uses."""
    leaves: frozenset[int]
    outputs: tuple[int, ...]
    """The members that it stores, the last of all members first."""
    signature: int
    """Candidates that have the same one are expected to take the same time."""
    estimate: float
    moved: float
    """Bytes read and written."""
    loops: Hashable = None
    """If it could be joined with another kernel: the loops that both must have."""
    weight: float = 1.0


def estimated(kernel: Candidate) -> float:
    return kernel.estimate * kernel.weight


def is_orderable(egraph: EGraph, leaves: Iterable[int], output: int) -> bool:
    """Kernels cannot wait for each other in a cycle if each one's outputs rank above all its leaves."""
    classes = egraph.classes
    return all(classes[leaf].frozen or classes[leaf].rank < classes[output].rank for leaf in leaves)


@dataclass(frozen=True, slots=True, eq=False)
class _Cut:
    members: dict[int, Node]
    leaves: frozenset[int]
    frame: Frame | None
    framed: frozenset[int]
    """The members that have frames."""
    shared: frozenset[int]
    """The members that have several users, or are outputs."""
    storable: frozenset[int]
    """Those of `shared` that have each element computed once, so that the kernel could store them as well."""
    matmuls: frozenset[int]
    """Only on the way to an attention kernel are there two."""
    signature: int
    estimate: Estimate


class _Score(NamedTuple):
    """What a cut costs, with the kernels that only it needs, less those of the shared members that it replaces."""

    sure: float
    hopeful: float
    """If members that others use could be stored as well, or those users join the kernel later."""


def enumerate_candidates(egraph: EGraph, roofline: Roofline) -> list[list[Candidate]]:
    """For each class, the kernels that end in it, the most promising first. A given class has none."""
    enumerator = _Enumerator(egraph, roofline)
    return [enumerator.candidates(id) for id in range(len(egraph.classes))]


class _Enumerator:
    def __init__(self, egraph: EGraph, roofline: Roofline) -> None:
        self._egraph, self._roofline = egraph, roofline
        self._outputs = set(egraph.outputs)
        self._is_shared = [len(users) + (id in self._outputs) > 1 for id, users in enumerate(egraph.users)]
        self._cuts: list[list[_Cut]] = []
        self._as_leaf: list[_Cut] = []
        self._scores: list[float] = []
        """For each class, its best cut's."""
        self._unreachable: set[int] = set()
        """Classes that rules added, and that no kernel of this back end can compute."""
        self._signatures: dict[Hashable, int] = {}
        self._estimates: dict[int, Estimate | None] = {}

    def candidates(self, id: int) -> list[Candidate]:
        eclass = self._egraph.classes[id]
        signature = self._sign((eclass.type, eclass.frozen))
        self._as_leaf.append(
            _Cut({}, frozenset((id,)), None, _EMPTY, _EMPTY, _EMPTY, _EMPTY, signature, Estimate(0, 0))
        )
        weight = PREPARE_WEIGHT if eclass.frozen else 1.0
        cuts = [] if eclass.is_given else [cut for node in eclass.nodes for cut in self._cuts_of(id, node)]
        scores = {cut: self._score(id, cut, weight) for cut in cuts}
        self._scores.append(
            min((score.sure for cut, score in scores.items() if len(cut.matmuls) < 2), default=0.0)
        )
        self._cuts.append(_keep(id, scores, in_tile=(id, id, "tile") in self._egraph.fusible))
        whole = [cut for cut in self._cuts[id] if len(cut.matmuls) < 2]
        if not (whole or eclass.is_given):
            self._unreachable.add(id)
        return [candidate for cut in whole for candidate in self._with_outputs(id, cut, weight)]

    def _sign(self, structure: Hashable) -> int:
        return self._signatures.setdefault(structure, len(self._signatures))

    def _cuts_of(self, id: int, node: Node) -> list[_Cut]:
        args = list(dict.fromkeys(node.args))
        label = self._sign((node.label, tuple(map(args.index, node.args))))
        ways = [self._ways_to_read(arg, id) for arg in args]
        if PRIMITIVES[node.op].role is Role.ATTENTION:
            ways = [self._ways_to_attend(arg, id) or way[:2] for arg, way in zip(args, ways, strict=True)]
        cuts = [cut for parts in product(*ways) if (cut := self._join(id, node, label, args, parts))]
        if not cuts and self._unreachable.isdisjoint(args):
            cuts = [
                cut for cut in [self._join(id, node, label, args, [self._as_leaf[a] for a in args])] if cut
            ]
        return cuts

    def _ways_to_read(self, arg: int, reader: int) -> list[_Cut]:
        fusible = self._egraph.fusible
        inline = (arg, reader, "inline") in fusible
        epilogue = (arg, reader, "epilogue") in fusible
        row = (arg, reader, "row") in fusible
        ways = [
            cut
            for cut in self._cuts[arg]
            if (inline if cut.frame is None else epilogue or (row and cut.frame.kind is Kind.ROW))
        ]
        is_free = any(len(cut.members) == 1 and cut.members[arg].op in _NEVER_STORED for cut in ways)
        is_free &= len(self._egraph.classes[arg].nodes) == 1 or not any(cut.frame for cut in self._cuts[arg])
        return ways if is_free or arg in self._unreachable else [self._as_leaf[arg], *ways]

    def _ways_to_attend(self, arg: int, reader: int) -> list[_Cut]:
        is_scores = (arg, reader, "scores") in self._egraph.fusible
        return [cut for cut in self._cuts[arg] if is_scores and cut.matmuls]

    def _join(
        self, id: int, node: Node, label: int, args: Sequence[int], parts: Sequence[_Cut]
    ) -> _Cut | None:
        classes, role = self._egraph.classes, PRIMITIVES[node.op].role
        frames = {arg: part.frame for arg, part in zip(args, parts, strict=True)}
        try:
            frame = frame_of(
                node, tuple(map(frames.get, node.args)), tuple(classes[a].type.shape for a in node.args)
            )
        except UnfusibleError:
            return None
        members: dict[int, Node] = {}
        leaves = framed = shared = storable = matmuls = _EMPTY
        for part in parts:
            if any(members[both] is not part.members[both] for both in members.keys() & part.members.keys()):
                return None
            is_second = framed and part.frame and framed.isdisjoint(part.framed)
            if is_second and part.frame and part.frame.kind not in (Kind.ROW, Kind.CONTRACTION):
                return None
            members |= part.members
            leaves, framed, matmuls = leaves | part.leaves, framed | part.framed, matmuls | part.matmuls
            shared, storable = shared | part.shared, storable | part.storable
        too_many = len(members) >= MAX_MEMBERS or len(leaves) > MAX_LEAVES or len(matmuls) > 2
        if too_many or not leaves.isdisjoint(framed) or (frame and frame.kind not in self._roofline.kinds):
            return None
        if role is Role.ATTENTION:
            matmuls = storable = _EMPTY
        elif len(matmuls) > 1 and (id, id, "tile") not in self._egraph.fusible:
            return None
        elif not (
            framed or role in (Role.ELEMENTWISE, Role.REDUCTION) or node.op in ("reshape", "permute_dims")
        ):
            storable = _EMPTY
        if self._is_shared[id] and node.op not in _NEVER_STORED:
            shared, storable = shared | {id}, storable | {id}
        members[id] = node
        leaves, framed = leaves.difference(members), framed | {id} if frame else framed
        matmuls = matmuls | {id} if role is Role.CONTRACTION else matmuls

        signature = self._sign((label, len(members), len(leaves), *(part.signature for part in parts)))
        if signature not in self._estimates:
            self._estimates[signature] = cost_model.estimate(self._egraph, members, framed, self._roofline)
        if (estimate := self._estimates[signature]) is None:
            return None
        return _Cut(members, leaves, frame, framed, shared, storable, matmuls, signature, estimate)

    def _score(self, id: int, cut: _Cut, weight: float) -> _Score:
        classes, scores = self._egraph.classes, self._scores
        sure = cut.estimate.microseconds * weight + sum(
            scores[leaf] for leaf in cut.leaves if not self._is_shared[leaf]
        )
        hope = 0.0
        for member in cut.shared - {id}:
            outside = self._egraph.users[member] - cut.members.keys()
            if not outside and member not in self._outputs:
                sure -= scores[member]
            elif all(classes[user].rank > classes[id].rank for user in outside) or self._can_store(
                cut, member
            ):
                hope += max(scores[member], 0.0)
        return _Score(sure, sure - hope)

    def _can_store(self, cut: _Cut, member: int) -> bool:
        is_storable = member in cut.storable and not self._egraph.classes[member].frozen
        return is_storable and is_orderable(self._egraph, cut.leaves, member)

    def _with_outputs(self, id: int, cut: _Cut, weight: float) -> Iterator[Candidate]:
        """The cut as it is, and storing the members that are wanted elsewhere too."""
        classes, users, frame = self._egraph.classes, self._egraph.users, cut.frame
        loops = classes[id].type.shape if frame is None else frame[:3] if frame.kind is Kind.ROW else None
        yield (
            alone := Candidate(cut.members, cut.leaves, (id,), cut.signature, *cut.estimate, loops, weight)
        )
        wanted = (m for m in cut.storable if m in self._outputs or not users[m] <= cut.members.keys())
        if extras := sorted(member for member in wanted if member != id and self._can_store(cut, member)):
            types = [classes[member].type for member in extras]
            yield replace(
                alone,
                outputs=(id, *extras),
                signature=self._sign((cut.signature, *types)),
                estimate=alone.estimate
                + sum(cost_model.storing_time(type, self._roofline) for type in types),
                moved=alone.moved + sum(typical(type.nbytes) for type in types),
            )


def _keep(id: int, scores: dict[_Cut, _Score], *, in_tile: bool) -> list[_Cut]:
    """The few cuts that go on, by their sure scores. The smallest is one: it leaves its readers every choice."""
    ranked = sorted(scores, key=lambda cut: scores[cut].sure)
    sorts = {(cut.members[id].args, cut.frame, cut.matmuls, cut.shared): cut for cut in reversed(ranked)}
    hopeful = sorted(sorts.values(), key=lambda cut: scores[cut].hopeful)
    by_frame = sorted({cut.frame: cut for cut in reversed(hopeful)}.values(), key=hopeful.index)
    smallest = sorted(ranked, key=lambda cut: len(cut.members))[:1]
    kept = list(dict.fromkeys([*ranked[:1], *smallest, *by_frame, *hopeful]))[:MAX_CUTS]
    if in_tile:  # Attention wants, for each set of matmuls, the cut that reads the least.
        by_bytes = sorted(ranked, key=lambda cut: -cut.estimate.moved)
        kept += {cut.matmuls: cut for cut in by_bytes if cut.matmuls}.values()
    return [cut for cut in ranked if cut in kept]
