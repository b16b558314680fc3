"""Compares a plan's launches with the kernels that the search had and did not choose."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

from zyxc.compiler.autotune.catalog import Catalog, Loss, ScheduleCandidate, ScheduleCandidates
from zyxc.compiler.autotune.schedule_tuner import FUSION_MARGIN, is_faster
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import Candidate, Selection, estimated
from zyxc.compiler.extract.extraction import Extraction, Launch, make_extraction
from zyxc.compiler.extract.select import total_cost
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Node
from zyxc.compiler.kernel.description import Kind
from zyxc.compiler.target import Device

MOST_KERNELS = 4
"""An alternative that needs more new kernels than this is another plan, not a runner-up."""

_NO_WORK = (prims.INPUT, prims.FILL, prims.RESHAPE, prims.BROADCAST_TO)


class Alternative(NamedTuple):
    kernels: tuple[tuple[str, ...], ...]
    """The ops of each."""
    microseconds: float
    against: float
    """The time of the launches that it would replace."""
    cost: str
    """`measured` if both times are, else `estimated`, and then both are the model's."""
    reason: Loss | None
    """Why it lost, if it is the faster."""


class Refusal(StrEnum):
    """Why a launch does not compute an array that it reads."""

    RULE = "rule"
    LOOPS = "loops"
    READERS = "readers"
    SLOWER = "slower"
    NO_GAIN = "no gain"
    PRUNED = "pruned"
    PINS = "pins"
    DEVICES = "devices"
    LEAD = "lead"


class Alternatives:
    """The candidates, their estimates and the catalog are the `lead` device's, so only its launches have any."""

    def __init__(
        self,
        egraph: EGraph,
        candidates: Sequence[Sequence[Candidate]],
        extraction: Extraction,
        catalog: Catalog,
        lead: Device,
    ) -> None:
        self._egraph, self._candidates, self._catalog, self._lead = egraph, candidates, catalog, lead
        self._writers = {array: launch for launch in extraction.call for array in launch.outputs}
        self._turns = {array: turn for turn, launch in enumerate(extraction.call) for array in launch.outputs}
        self._readers: Counter[int | None] = Counter(extraction.outputs)
        self._readers.update(array for launch in extraction.call for array in launch.inputs)

    def has_several_readers(self, array: int) -> bool:
        return self._readers[array] > 1

    def runner_up(self, launch: Launch) -> Alternative | None:
        """The best other way to make what `launch` stores."""
        own = _work(launch.group.nodes)
        selections = self._selections(launch, self._other_kernels(launch))
        return self._best(
            launch, [s for s in selections if all(_work(k.members.values()) != own for k in s.values())]
        )

    def refusal(
        self, launch: Launch, members: Iterable[tuple[int, Node]], array: int
    ) -> tuple[Refusal, Alternative | None]:
        """Why `launch` is not one kernel with the launch that writes `array`, and that kernel if there was one."""
        if self._egraph.pins.get(array) != self._egraph.pins.get(launch.outputs[0]):
            return Refusal.PINS, None
        if self._writers[array].device != launch.device:
            return Refusal.DEVICES, None
        if launch.device != self._lead:
            return Refusal.LEAD, None
        others = [kernel for kernel in self._other_kernels(launch) if array in kernel.members]
        fused = self._best(launch, self._selections(launch, others))
        if fused is None:
            readers = [id for id, node in members if array in node.args]
            kind = self._catalog.lowered(self._writers[array].group)[0].kernel.kind
            edges = {Kind.MAP: ("inline",), Kind.ROW: ("epilogue", "row")}.get(kind, ("epilogue",))
            if not any((array, id, edge) in self._egraph.fusible for id in readers for edge in edges):
                return Refusal.RULE, None
            if kind is not Kind.MAP and not self.has_several_readers(array):
                return Refusal.LOOPS, None
        if self.has_several_readers(array):
            return Refusal.READERS, fused
        if fused is None:
            return Refusal.PRUNED, None
        return Refusal.SLOWER if fused.microseconds > fused.against else Refusal.NO_GAIN, fused

    def _other_kernels(self, launch: Launch) -> list[Candidate]:
        stored = (array for array in launch.outputs if array < len(self._candidates))
        return [k for array in stored for k in self._candidates[array] if k.signature != launch.signature]

    def _selections(self, launch: Launch, others: Iterable[Candidate]) -> list[Selection]:
        return [selection for other in others if (selection := self._completed(launch, other))]

    def _best(self, launch: Launch, selections: Iterable[Selection]) -> Alternative | None:
        changes = [(new, self._replaced(launch, new)) for new in selections]
        changes = [(new, old) for new, old in changes if all(each.device == self._lead for each in old)]
        if not changes:
            return None
        new, old = min(changes, key=lambda change: total_cost(change[0], estimated) - _estimate(change[1]))
        outputs = tuple(array for array in launch.outputs if array in new)
        launches = make_extraction(
            replace(self._egraph, outputs=outputs), new, self._catalog.backend.roofline
        ).call
        ops = tuple(tuple(_ops(each.group.nodes)) for each in launches)
        if (against := self._timed(old)) is not None and (microseconds := self._timed(launches)) is not None:
            times, cost = (round(microseconds, 3), round(against, 3)), "measured"
        else:
            times, cost = (round(_estimate(launches), 3), round(_estimate(old), 3)), "estimated"
        return Alternative(ops, *times, cost, self._loss(new, launches, old) if times[0] < times[1] else None)

    def _loss(self, selection: Selection, new: Sequence[Launch], old: Sequence[Launch]) -> Loss:
        theirs, ours = ([self._catalog.lowered(each.group)[1] for each in side] for side in (new, old))
        bests = [Counter(kernel.best for kernel in side) for side in (theirs, ours)]
        is_timed = all(kernel.best.timing for kernel in (*theirs, *ours))
        if is_timed and not any(is_faster(a, b, FUSION_MARGIN) for a, b in (bests, bests[::-1])):
            return Loss.NOISE
        if recorded := next((kernel.loss for kernel in theirs if kernel.loss and kernel not in ours), None):
            return recorded
        if any(kernel.guarding for kernel in selection.values()) and total_cost(
            selection, estimated
        ) > _estimate(old):
            return Loss.GUARD
        return Loss.SLIGHT if any(kernel.best.timing for kernel in ours) else Loss.SEARCH

    def _completed(self, launch: Launch, other: Candidate) -> Selection | None:
        """A selection of `other`, and of kernels for all that it reads and no other launch stores."""
        classes = self._egraph.classes
        if classes[other.outputs[0]].frozen:
            return None
        selection = dict.fromkeys(other.outputs, other)
        waiting = [*other.leaves, *(array for array in launch.outputs if array < len(classes))]
        while waiting:
            array = waiting.pop()
            is_stored = self._writers.get(array, launch) is not launch
            if not (array in selection or is_stored or classes[array].is_given or classes[array].frozen):
                if len(selection) >= MOST_KERNELS + len(other.outputs) - 1 or not self._candidates[array]:
                    return None
                selection[array] = kernel = self._candidates[array][0]
                waiting += kernel.leaves
        # On a cycle, what is stored after the launch may have been computed from it.
        awaited = (leaf for kernel in selection.values() for leaf in kernel.circular)
        turn = self._turns[launch.outputs[0]]
        return selection if all(self._turns.get(leaf, turn) < turn for leaf in awaited) else None

    def _replaced(self, launch: Launch, selection: Selection) -> list[Launch]:
        """`launch`, and the launches that nothing would need after it."""
        read = {leaf for kernel in selection.values() for leaf in kernel.leaves}
        replaced, dropped = [launch], Counter[int]()
        for each in replaced:
            dropped.update(each.inputs)
            for writer in filter(None, map(self._writers.get, each.inputs)):
                is_unread = (
                    array in selection or (dropped[array] == self._readers[array] and array not in read)
                    for array in writer.outputs
                )
                if len(replaced) < 2 * MOST_KERNELS and writer not in replaced and all(is_unread):
                    replaced.append(writer)
        return replaced

    def _timed(self, launches: Iterable[Launch]) -> float | None:
        total = 0.0
        for launch in launches:
            if (timing := self._catalog.lowered(launch.group)[1].best.timing) is None:
                return None
            total += timing.microseconds
        return total


def other_schedule(schedules: ScheduleCandidates, chosen: ScheduleCandidate) -> dict[str, Any] | None:
    """The fastest of a kernel's other schedules, as JSON, if both were timed."""
    timed = [(entry.timing, entry) for entry in schedules.entries if entry.timing and entry is not chosen]
    if not (timed and chosen.timing):
        return None
    timing, entry = min(timed, key=lambda each: each[0].microseconds)
    theirs, ours = round(timing.microseconds, 3), round(chosen.timing.microseconds, 3)
    loss = Loss.UNCONFIRMED if is_faster({entry: 1}, {chosen: 1}) else Loss.NOISE
    times = {"microseconds": theirs, "against": ours, "cost": "measured"}
    return {"schedule": str(entry.variant.schedule), **times, "reason": str(loss) if theirs < ours else None}


def _estimate(launches: Iterable[Launch]) -> float:
    return sum(launch.estimate for launch in launches)


def _ops(nodes: Iterable[Node]) -> list[str]:
    return [node.op.name for node in nodes if node.op not in _NO_WORK] or ["copy"]


def _work(nodes: Iterable[Node]) -> Counter[object]:
    """What a kernel does, but for the views that cost nothing."""
    return Counter((node.op, node.type.elements) for node in nodes if node.op not in _NO_WORK)
