"""Selects kernels on the cost model alone."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import (
    MAX_LEAVES,
    MAX_MEMBERS,
    Candidate,
    Selection,
    estimated,
    is_orderable,
)
from zyxc.compiler.extract.choices import Choices
from zyxc.compiler.extract.extraction import wanted_outputs
from zyxc.compiler.extract.select import improve, merge_kernels, select, total_cost
from zyxc.compiler.ir.sizes import typical

FAVOUR = 0.1
"""In one start, a tiled attention kernel costs only this share of its estimate."""
SHUNNING = 1000
"""In another, the work of accuracy guards costs this many times its estimate."""
RIVAL_PASSES = 2
_TILED = ("attend", "attend_back")


def first_choices(egraph: EGraph, candidates: list[list[Candidate]], roofline: Roofline) -> list[Selection]:
    """Good selections that are far apart, the cheapest first. Sibling kernels are added to `candidates`."""
    outputs = wanted_outputs(egraph)
    found = [Choices(candidates, outputs, estimated, {})]
    improve(found[0])
    if any(node.op == "attend_back" for eclass in egraph.classes for node in eclass.nodes):
        # Recomputing the scores pays only once nothing stores them, which is too far for one move.
        found.append(Choices(candidates, outputs, _favouring_tiles, {}))
        improve(found[-1], RIVAL_PASSES)
    elif any(kernel.guarding for kernel in found[0].selection().values()):
        # A regrouped form may be too many kernels long for one move to undo.
        plain = select(candidates, outputs, _shunning_guards, passes=RIVAL_PASSES)
        found.append(Choices(candidates, outputs, estimated, plain))
        improve(found[-1], RIVAL_PASSES)
    for choices in found:
        siblings = list(_siblings(egraph, choices.selection(), roofline))
        merge_kernels(choices, siblings)
        for kernel in siblings:
            candidates[kernel.outputs[0]].append(kernel)
    return sorted((choices.selection() for choices in found), key=lambda each: total_cost(each, estimated))


def _shunning_guards(kernel: Candidate) -> float:
    return estimated(kernel) + SHUNNING * kernel.guarding


def _favouring_tiles(kernel: Candidate) -> float:
    return estimated(kernel) * (FAVOUR if kernel.members[kernel.outputs[0]].op in _TILED else 1)


def _siblings(egraph: EGraph, selection: Selection, roofline: Roofline) -> Iterator[Candidate]:
    """Joins kernels that have the same loops and read the same array, so that it is read once."""
    families: defaultdict[Hashable, list[Candidate]] = defaultdict(list)
    for kernel in dict.fromkeys(selection.values()):
        for leaf in kernel.leaves:
            if kernel.loops and kernel.weight == 1 and (leaf, leaf, "siblings") in egraph.fusible:
                families[leaf, kernel.loops, egraph.pins.get(kernel.outputs[0])].append(kernel)
    joined: set[Candidate] = set()
    for family in sorted(families.values(), key=lambda family: -family[0].moved):
        if not (free := [kernel for kernel in family if kernel not in joined]):
            continue
        first = whole = free[0]
        for other in free[1:]:
            if both := _join(egraph, whole, other, roofline):
                whole = both
                joined |= {first, other}
        if whole is not first:
            yield whole


def _join(egraph: EGraph, a: Candidate, b: Candidate, roofline: Roofline) -> Candidate | None:
    members, leaves, outputs = a.members | b.members, a.leaves | b.leaves, (*a.outputs, *b.outputs)
    if len(members) > MAX_MEMBERS or len(leaves) > MAX_LEAVES or len(set(outputs)) < len(outputs):
        return None
    agree = all(members[id] is node for id, node in a.members.items()) and leaves.isdisjoint(members)
    if not (agree and all(is_orderable(egraph, leaves, output) for output in outputs)):
        return None
    saved = sum(typical(egraph.classes[leaf].type.nbytes) for leaf in a.leaves & b.leaves)
    gain = min(roofline.launch_microseconds + saved / roofline.bytes / 2, a.estimate, b.estimate)
    signature, estimate = hash((a.signature, b.signature)), a.estimate + b.estimate - gain
    moved, guarding = a.moved + b.moved - saved, a.guarding + b.guarding
    return Candidate(members, leaves, outputs, signature, estimate, moved, a.loops, guarding=guarding)
