"""Enumerates candidate kernels as priority cuts.

A cut of a class is a way to compute it in one kernel from stored classes, its leaves. It is made from one of
the class's terms and, for each argument, either that argument as a leaf or one of its own cuts, if the fusion
rules allow that edge. Only a few cuts of each class are kept. Fusing, storing and recomputing are then all
just different cuts.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from zyxc.compiler.backend import Roofline
from zyxc.compiler.ir.graph import Node
from zyxc.compiler.ir.primitives import PRIMITIVES, Role
from zyxc.compiler.kernel import frames
from zyxc.compiler.kernel.description import Kind
from zyxc.compiler.kernel.frames import Frame
from zyxc.compiler.search import cost_model
from zyxc.compiler.search.egraph import EGraph

MAX_CUTS = 6
MAX_MEMBERS = 64
MAX_LEAVES = 24
PREPARE_WEIGHT = 1e-3
"""What a microsecond of the prepare stage counts for, beside one of every call."""

_NEVER_STORED = ("fill", "size", "iota", "reshape", "broadcast_to")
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
    weight: float = 1.0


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
    signature: int
    estimate: float = 0.0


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
        self._signatures: dict[Hashable, int] = {}
        self._estimates: dict[int, float | None] = {}

    def candidates(self, id: int) -> list[Candidate]:
        eclass = self._egraph.classes[id]
        signature = self._sign((eclass.type, eclass.frozen))
        self._as_leaf.append(_Cut({}, frozenset((id,)), None, _EMPTY, _EMPTY, _EMPTY, signature))
        weight = PREPARE_WEIGHT if eclass.frozen else 1.0
        cuts = [] if eclass.is_given else [cut for node in eclass.nodes for cut in self._cuts_of(id, node)]
        scores = {cut: self._score(id, cut, weight) for cut in cuts}
        self._scores.append(min((score.sure for score in scores.values()), default=0.0))
        self._cuts.append(_keep(id, scores))
        return [candidate for cut in self._cuts[id] for candidate in self._with_outputs(id, cut, weight)]

    def _sign(self, structure: Hashable) -> int:
        return self._signatures.setdefault(structure, len(self._signatures))

    def _cuts_of(self, id: int, node: Node) -> Iterator[_Cut]:
        args = list(dict.fromkeys(node.args))
        label = self._sign((node.label, tuple(map(args.index, node.args))))
        found = False
        for parts in product(*(self._ways_to_read(arg, id) for arg in args)):
            if cut := self._join(id, node, label, args, parts):
                found = True
                yield cut
        if not found and (cut := self._join(id, node, label, args, [self._as_leaf[arg] for arg in args])):
            yield cut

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
        return ways if is_free else [self._as_leaf[arg], *ways]

    def _join(
        self, id: int, node: Node, label: int, args: Sequence[int], parts: Sequence[_Cut]
    ) -> _Cut | None:
        members: dict[int, Node] = {}
        leaves = framed = shared = storable = _EMPTY
        source: Frame | None = None
        for arg, part in zip(args, parts, strict=True):
            if members and any(
                members[both] is not part.members[both] for both in members.keys() & part.members
            ):
                return None
            if part.frame:
                # Two reductions can share their loops, but a tile of registers holds one matmul.
                is_second = source and source.kind is not Kind.ROW and framed.isdisjoint(part.framed)
                if is_second or source not in (None, part.frame):
                    return None
                source, framed, operand = part.frame, framed | part.framed, arg
            members |= part.members
            leaves, shared, storable = leaves | part.leaves, shared | part.shared, storable | part.storable
        if not leaves.isdisjoint(framed) or len(members) >= MAX_MEMBERS or len(leaves) > MAX_LEAVES:
            return None

        classes, frame = self._egraph.classes, None
        if source:
            if not (frame := frames.follow(source, node.op, node.attrs, classes[operand].type.shape)):
                return None
        elif args:
            frame = frames.start(node.op, node.attrs, classes[args[0]].type.shape, node.type.shape)
        role = PRIMITIVES[node.op].role
        if not (
            source or role in (Role.ELEMENTWISE, Role.REDUCTION) or node.op in ("reshape", "permute_dims")
        ):
            storable = _EMPTY
        if self._is_shared[id] and node.op not in _NEVER_STORED:
            shared, storable = shared | {id}, storable | {id}
        members[id] = node
        leaves, framed = leaves.difference(members), framed | {id} if frame else framed

        signature = self._sign((label, len(members), len(leaves), *(part.signature for part in parts)))
        if signature not in self._estimates:
            self._estimates[signature] = cost_model.estimate(self._egraph, members, framed, self._roofline)
        if (estimate := self._estimates[signature]) is None:
            return None
        return _Cut(members, leaves, frame, framed, shared, storable, signature, estimate)

    def _score(self, id: int, cut: _Cut, weight: float) -> _Score:
        classes, scores = self._egraph.classes, self._scores
        sure = cut.estimate * weight + sum(scores[leaf] for leaf in cut.leaves if not self._is_shared[leaf])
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
        """Kernels cannot wait for each other in a cycle if each one's outputs rank above all its leaves."""
        classes = self._egraph.classes
        if member not in cut.storable or classes[member].frozen:
            return False
        return all(classes[leaf].frozen or classes[leaf].rank < classes[member].rank for leaf in cut.leaves)

    def _with_outputs(self, id: int, cut: _Cut, weight: float) -> Iterator[Candidate]:
        """The cut as it is, and storing the members that are wanted elsewhere too."""
        yield Candidate(cut.members, cut.leaves, (id,), cut.signature, cut.estimate, weight)
        classes, users = self._egraph.classes, self._egraph.users
        wanted = (m for m in cut.storable if m in self._outputs or not users[m] <= cut.members.keys())
        extras = sorted(member for member in wanted if member != id and self._can_store(cut, member))
        if extras:
            types = [classes[member].type for member in extras]
            estimate = cut.estimate + sum(cost_model.storing_time(type, self._roofline) for type in types)
            yield Candidate(
                cut.members, cut.leaves, (id, *extras), self._sign((cut.signature, *types)), estimate
            )


def _keep(id: int, scores: dict[_Cut, _Score]) -> list[_Cut]:
    """The few cuts that go on, by their sure scores. The smallest is one: it leaves its readers every choice."""
    ranked = sorted(scores, key=lambda cut: scores[cut].sure)
    sorts = {(cut.members[id].args, cut.frame, cut.shared): cut for cut in reversed(ranked)}
    hopeful = sorted(sorts.values(), key=lambda cut: scores[cut].hopeful)
    by_frame = sorted({cut.frame: cut for cut in reversed(hopeful)}.values(), key=hopeful.index)
    smallest = sorted(ranked, key=lambda cut: len(cut.members))[:1]
    kept = list(dict.fromkeys([*ranked[:1], *smallest, *by_frame, *hopeful]))[:MAX_CUTS]
    return [cut for cut in ranked if cut in kept]
