"""Placement: which device the kernels are fused for, and then on which device each of them runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from typing import NamedTuple, TypeAlias

from zyxc.compiler.autotune.schedule_tuner import Meter, ScheduleTuner
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import PREPARE_WEIGHT, Candidate, estimated
from zyxc.compiler.extract.cuts import enumerate_candidates
from zyxc.compiler.extract.extraction import Extraction, Launch, make_extraction, wanted_outputs
from zyxc.compiler.extract.select import select
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Graph, TensorType
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.placement.assignment import Datum, Problem, Task, assign
from zyxc.compiler.placement.repricing import reprice
from zyxc.compiler.placement.topology import Topology
from zyxc.compiler.target import Device, opposite

_Ways: TypeAlias = dict[Device, Launch]
"""A launch, as it would be on each device that has code for it."""


class Reason(StrEnum):
    PINNED = "pinned"
    UNSUPPORTED = "unsupported"
    MEMORY = "memory"
    FASTER = "faster"
    TRANSFERS = "transfers"


class Cost(NamedTuple):
    microseconds: float
    is_measured: bool


class Decision(NamedTuple):
    reason: Reason
    costs: Mapping[Device, Cost]


@dataclass(frozen=True)
class Placement:
    extraction: Extraction
    lead: Device
    """The device for which the kernels were fused."""
    decisions: Mapping[tuple[int, ...], Decision] = field(default_factory=dict)
    """For each launch, by its outputs, if there were two devices to choose from."""
    timed: int = 0
    """How many times a kernel went on the other device's profiler."""


def lead_candidates(egraph: EGraph, site: Topology) -> tuple[Device, list[list[Candidate]]]:
    """The device that a rough plan gives most of the work, and the candidate kernels that suit it."""
    rooflines = {device: catalog.backend.roofline for device, catalog in site.catalogs.items()}
    if not site.target.gpu:
        return site.target.device, enumerate_candidates(egraph, rooflines[site.target.device])
    candidates = enumerate_candidates(egraph, rooflines["cuda"])
    rough = select(candidates, wanted_outputs(egraph), estimated, passes=0)
    placer = _Placer(egraph, make_extraction(egraph, rough, rooflines["cuda"]), "cuda", site)
    work: dict[Device, float] = {"cpu": 0, "cuda": 0}
    problem = placer.problem()
    for task, device in zip(problem.tasks, assign(problem, site.gpu_room, seconds=0), strict=True):
        work[device] += max(task.microseconds.values())
    if work["cuda"] > work["cpu"]:
        return "cuda", candidates
    # What is pinned to the GPU must be of a kind that it has code for.
    kinds = rooflines["cuda" if "cuda" in egraph.pins.values() else "cpu"].kinds
    return "cpu", enumerate_candidates(egraph, replace(rooflines["cpu"], kinds=kinds))


def place(
    egraph: EGraph,
    extraction: Extraction,
    lead: Device,
    site: Topology,
    meter: Meter | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Placement:
    """`extraction` was made for `lead`, and `meter` is for the other device."""
    if not site.target.gpu:
        if lead != "cpu":
            extraction = _with(extraction, [_on(lead, launch) for launch in extraction.launches])
        return Placement(extraction, lead)
    progress("placing kernels")
    placer, other = _Placer(egraph, extraction, lead, site), opposite(lead)
    tuner = meter and ScheduleTuner(egraph, site.catalogs[other], meter, progress, placer.calls_on(other))
    if tuner:
        tuner.time_kernels()
    problem = placer.problem()
    if (needed := problem.gpu_bytes(problem.leanest())) > site.gpu_room:
        raise BadValueError(
            f"the inputs, outputs and nodes that the graph puts on cuda need {needed:,} bytes there, and a plan may"
            f" use {site.gpu_room:,.0f} of the GPU's {site.target.gpu_bytes:,}"
        )
    devices = wishes = assign(problem)
    if problem.gpu_bytes(wishes) > site.gpu_room:
        devices = assign(problem, site.gpu_room)
    placed = _with(extraction, [ways[device] for ways, device in zip(placer.ways, devices, strict=True)])
    if tuner:
        tuner.attend_to([launch for launch in placed.call if launch.device == other])
        tuner.choose_schedules()
    decisions = {
        launch.outputs: placer.decision(ways, launch.device, wish)
        for launch, ways, wish in zip(placed.launches, placer.ways, wishes, strict=True)
    }
    return Placement(placed, lead, decisions, tuner.timer.timed if tuner else 0)


def _on(device: Device, launch: Launch) -> Launch:
    return replace(launch, device=device)


def _with(extraction: Extraction, launches: Sequence[Launch]) -> Extraction:
    first = len(extraction.prepare)
    return Extraction(tuple(launches[:first]), tuple(launches[first:]), extraction.outputs)


class _Placer:
    def __init__(self, egraph: EGraph, extraction: Extraction, lead: Device, site: Topology) -> None:
        self._egraph, self._extraction, self._site = egraph, extraction, site
        other = opposite(lead)

        @cache
        def elsewhere(group: Graph) -> float | None:
            return reprice(group, site.catalogs[other].backend.roofline)

        self.ways: list[_Ways] = [{lead: _on(lead, launch)} for launch in extraction.launches]
        for ways, launch in zip(self.ways, extraction.launches, strict=True):
            if (estimate := elsewhere(launch.group)) is not None:
                ways[other] = replace(launch, device=other, estimate=estimate)

    def calls_on(self, device: Device) -> list[Launch]:
        """The launches of a call that could end up on a device."""
        return [
            ways[device]
            for ways in self.ways[len(self._extraction.prepare) :]
            if device in self._allowed(ways)
        ]

    def problem(self) -> Problem:
        """What the prepare stage does counts for little, moving frozen arrays included."""
        extraction, site, classes = self._extraction, self._site, self._egraph.classes
        wanted = {array: site.destination(j) for j, array in enumerate(extraction.outputs)}
        called = {array for launch in extraction.call for array in launch.inputs}
        data: dict[int, Datum] = {}

        def add(array: int, type: TensorType, is_frozen: bool, home: Device | None = None) -> None:
            nbytes, weight = typical(type.nbytes), PREPARE_WEIGHT if is_frozen else 1
            moving = {to: weight * site.link.microseconds(nbytes, to) for to in site.catalogs}
            data[array] = Datum(nbytes, moving, home, wanted.get(array), is_frozen and array in called)

        tasks = []
        for step, (launch, ways) in enumerate(zip(extraction.launches, self.ways, strict=True)):
            for array in launch.inputs:
                if array not in data and (node := classes[array].nodes[0]).op is prims.INPUT:
                    add(array, node.type, classes[array].frozen, site.homes.inputs[node.position])
            is_prepared = step < len(extraction.prepare)
            for array, type in zip(launch.outputs, launch.group.output_types, strict=True):
                add(array, type, is_prepared)
            weight = PREPARE_WEIGHT if is_prepared else 1
            times = {device: weight * self._cost(ways[device]).microseconds for device in self._allowed(ways)}
            # Each device has a copy of the constants, so they never move.
            tasks.append(Task(times, tuple(x for x in launch.inputs if x in data), launch.outputs))
        return Problem(tasks, data, len(extraction.prepare))

    def decision(self, ways: _Ways, device: Device, wish: Device) -> Decision:
        """`wish` is where the launch would run if the GPU had room for everything."""
        costs = {each: self._cost(ways[each]) for each in sorted(ways)}
        if self._pin(ways):
            return Decision(Reason.PINNED, costs)
        if len(ways) == 1:
            return Decision(Reason.UNSUPPORTED, costs)
        if (device, wish) == ("cpu", "cuda"):
            return Decision(Reason.MEMORY, costs)
        is_faster = costs[device].microseconds <= costs[opposite(device)].microseconds
        return Decision(Reason.FASTER if is_faster else Reason.TRANSFERS, costs)

    def _pin(self, ways: _Ways) -> Device | None:
        outputs = next(iter(ways.values())).outputs
        return next(filter(None, map(self._egraph.pins.get, outputs)), None)

    def _allowed(self, ways: _Ways) -> list[Device]:
        return [pin] if (pin := self._pin(ways)) else list(ways)

    def _cost(self, launch: Launch) -> Cost:
        timing = self._site.catalogs[launch.device].timing(launch.group)
        return Cost(timing.microseconds if timing else launch.estimate, timing is not None)
