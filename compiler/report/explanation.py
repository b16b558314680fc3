"""Writes down why a plan is what it is, as JSON: its rewrites, what each launch stands for, and what lost.

Whatever needs a comparison is worked out once for each distinct kernel, and a launch gets only numbers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zyxc.compiler.assemble.execution_schedule import Run
from zyxc.compiler.autotune.catalog import Catalog
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import Candidate
from zyxc.compiler.extract.extraction import Extraction, Launch
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Role
from zyxc.compiler.kernel.work import nbytes
from zyxc.compiler.report.alternatives import Alternative, Alternatives, other_schedule
from zyxc.compiler.report.formula import describe_group
from zyxc.compiler.report.fusions import fusion_rules
from zyxc.compiler.report.program import Array, ProgramRecord, input_array, output_array
from zyxc.compiler.report.provenance import Members, computed_nodes, members_of, served_nodes
from zyxc.compiler.report.summary import launch_bytes
from zyxc.compiler.report.traffic import Traffic, traffic
from zyxc.compiler.target import Device

MOST_COMPARED = 256
"""The dearest kernels, whose alternatives are looked at."""


@dataclass(frozen=True)
class SearchState:
    """What a search knew, beyond the extraction that it chose."""

    graph: Graph
    egraph: EGraph
    simplified: Sequence[int | None]
    """What each node of `graph` became in the graph that was saturated."""
    candidates: Sequence[Sequence[Candidate]]

    @property
    def classes(self) -> list[int | None]:
        """The class of each node of `graph`."""
        simplified = self.simplified[: len(self.graph.nodes)]
        return [None if new is None else self.egraph.written[new] for new in simplified]


def explain(
    search: SearchState,
    extraction: Extraction,
    prepare: Sequence[Run],
    call: Sequence[Run],
    catalogs: Mapping[Device, Catalog],
    lead: Device,
) -> dict[str, Any]:
    graph, egraph, runs = search.graph, search.egraph, [*prepare, *call]
    classes, members = search.classes, members_of(egraph, runs)
    computed = computed_nodes(graph, classes, egraph, members)
    nodes = [_sorted_out(graph, ids) for ids in computed]
    for each, served in zip(nodes, served_nodes(runs, [each["nodes"] for each in nodes]), strict=True):
        each.update({"serves": served} if served else {})
    alternatives = Alternatives(egraph, search.candidates, extraction, catalogs[lead], lead)
    comparer = _Comparer(alternatives, call, catalogs)
    given = {classes[id]: id for id, node in enumerate(graph.nodes) if node.op is prims.INPUT}
    outputs = {array: position for position, array in enumerate(extraction.outputs[: len(graph.outputs)])}
    launches = [
        {
            **nodes[number],
            "inputs": [given[array] for array in run.launch.inputs if array in given],
            "reads": comparer.reads(run, run.launch, members[number]),
            "outputs": [outputs[array] for array in run.outputs if array in outputs],
        }
        for number, run in enumerate(call, len(prepare))
        if run.launch
    ]
    distinct = {catalogs[run.device].code(run.entry).name: run for run in reversed(runs)}
    return {
        "rewrites": _rewrites(egraph, members),
        "fusions": _fusions(run.launch for run in call),
        "kernels": {name: _kernel(run, comparer) for name, run in reversed(distinct.items())},
        "launches": launches,
        "prepare": nodes[: len(prepare)],
        "refusals": comparer.refusals,
        "program": _program(
            prepare, call, catalogs, _known_arrays(graph, classes, egraph, extraction.outputs)
        ),
    }


def _rewrites(egraph: EGraph, members: Sequence[Members]) -> dict[str, int]:
    """How often the plan uses each rule."""
    terms = [term for each in members for term in each]
    used = {*egraph.outputs, *(id for owner, term in terms for id in (owner, *term.args))}
    counts = Counter(rule for term in terms for rule in egraph.rewrites.get(term, ()))
    eliminations = Counter(rule for id in used for rule in egraph.eliminations.get(id, ()))
    return dict(sorted((counts | eliminations).items()))


def _fusions(launches: Iterable[Launch | None]) -> dict[str, int]:
    """How many launches rest on each rule."""
    counts: Counter[str] = Counter()
    for group, count in Counter(x.group for x in launches if x and not x.is_guard).items():
        counts.update(dict.fromkeys(fusion_rules(group), count))
    return dict(sorted(counts.items()))


def _known_arrays(
    graph: Graph, classes: Sequence[int | None], egraph: EGraph, outputs: Sequence[int | None]
) -> dict[int | None, Array]:
    """The arrays that the written graph has too. Of equal nodes, the first gives its name."""
    known: dict[int | None, Array] = {eclass: id for id, eclass in reversed(list(enumerate(classes)))}
    for id, eclass in enumerate(egraph.classes):
        if (node := eclass.nodes[0]).op is prims.INPUT:
            known[id] = input_array(node.position)
        elif eclass.is_given:
            known[id] = describe_group(Graph((), (node,), (0,))).formula
    own = len(graph.outputs)
    return known | {array: output_array(n) if n < own else "check" for n, array in enumerate(outputs)}


def _program(
    prepare: Sequence[Run],
    call: Sequence[Run],
    catalogs: Mapping[Device, Catalog],
    known: Mapping[int | None, Array],
) -> dict[str, Any]:
    record = ProgramRecord(known.get)

    def step(run: Run, launch: Launch) -> list[Any]:
        description = describe_group(launch.group)
        if launch.overwrites is not None:
            description = description._replace(bytes=launch_bytes(run))
        kernel = catalogs[run.device].code(run.entry).name
        return record.step(kernel, description, launch.inputs, launch.outputs, is_guard=launch.is_guard)

    stages = [[step(run, run.launch) for run in runs if run.launch] for runs in (prepare, call)]
    return record.finish(*stages)


def _sorted_out(graph: Graph, ids: Sequence[int]) -> dict[str, list[int]]:
    """Views stand apart, since one that an op needed may serve other ops, in kernels that do nothing of its."""
    views = {id for id in ids if graph.nodes[id].op.role is Role.VIEW}
    return {"nodes": [id for id in ids if id not in views], "views": sorted(views)}


def _kernel(run: Run, comparer: _Comparer) -> dict[str, Any]:
    kernel = run.entry.variant.main.kernel
    work = traffic(run.launch.group) if run.launch else Traffic(0, nbytes(kernel.inputs + kernel.outputs))
    if run.launch and run.launch.overwrites is not None:
        work = work._replace(bytes=launch_bytes(run))
    return {"digest": run.entry.digest, **work._asdict(), "runners_up": comparer.runners_up(run)}


class _Comparer:
    def __init__(
        self,
        alternatives: Alternatives,
        call: Sequence[Run],
        catalogs: Mapping[Device, Catalog],
    ) -> None:
        self._alternatives, self._catalogs, self._call = alternatives, catalogs, call
        self._writers = {array: number for number, run in enumerate(call) for array in run.outputs}
        times: defaultdict[str, float] = defaultdict(float)
        for run in call:
            if run.launch:
                times[run.entry.digest] += run.launch.estimate
        self._compared = set(sorted(times, key=lambda digest: -times[digest])[:MOST_COMPARED])
        self._numbers: dict[Hashable, int] = {}
        self.refusals: list[dict[str, Any]] = []

    def reads(self, run: Run, launch: Launch, members: Members) -> list[list[int | None]]:
        """The launches whose results `launch` reads, each with the number of its refusal if it was compared."""
        reads: dict[int, int | None] = {}
        for position, array in enumerate(launch.inputs):
            if (writer := self._writers.get(array)) is None or writer in reads:
                continue
            is_shared = self._alternatives.has_several_readers(array)
            key = (run.entry.digest, position, self._call[writer].entry.digest, is_shared)
            if key not in self._numbers and run.entry.digest in self._compared and not launch.is_guard:
                self._numbers[key] = len(self.refusals)
                reason, fused = self._alternatives.refusal(launch, members, array)
                self.refusals.append({"reason": str(reason), "fused": fused and _as_json(fused)})
            reads[writer] = self._numbers.get(key)
        return [[writer, refusal] for writer, refusal in reads.items()]

    def runners_up(self, run: Run) -> list[dict[str, Any]]:
        """The best other schedule that was timed, and the best other fusion, the closer first."""
        if run.launch is None or run.entry.digest not in self._compared:
            return []
        schedules = self._catalogs[run.device].lowered(run.launch.group)[1]
        found = list(filter(None, [other_schedule(schedules, run.entry)]))
        if other := self._alternatives.runner_up(run.launch):
            found.append(_as_json(other))
        return sorted(
            found, key=lambda each: (each["cost"] != "measured", each["microseconds"] - each["against"])
        )


def _as_json(alternative: Alternative) -> dict[str, Any]:
    return alternative._asdict() | {
        "kernels": [list(ops) for ops in alternative.kernels],
        "reason": alternative.reason and str(alternative.reason),
    }
