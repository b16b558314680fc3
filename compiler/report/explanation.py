"""Writes down why a plan is what it is, as JSON: its rewrites, what each launch stands for, and what lost.

Whatever needs a comparison is worked out once for each distinct kernel, and a launch gets only numbers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zyxc.compiler.assemble.execution_schedule import Run
from zyxc.compiler.autotune.catalog import Catalog
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import Candidate
from zyxc.compiler.extract.extraction import Extraction, Launch
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Node, Role
from zyxc.compiler.kernel.work import nbytes
from zyxc.compiler.report.alternatives import Alternative, Alternatives
from zyxc.compiler.report.traffic import Traffic, traffic
from zyxc.compiler.target import Device

MOST_NAMESAKES = 8
"""Of the written nodes that turn out to be equal, a launch names this many."""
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


def explain(
    search: SearchState,
    extraction: Extraction,
    prepare: Sequence[Run],
    call: Sequence[Run],
    catalogs: Mapping[Device, Catalog],
    lead: Device,
) -> dict[str, Any]:
    egraph, runs = search.egraph, [*prepare, *call]
    members = _members(egraph, runs)
    rewrites = Counter(rule for each in members for term in each for rule in egraph.rewrites.get(term, ()))
    nodes = [_sorted_out(search.graph, ids) for ids in _written_nodes(search, runs, members)]
    comparer = _Comparer(
        Alternatives(egraph, search.candidates, extraction, catalogs[lead], lead), call, catalogs
    )
    given = {
        egraph.written[new]: id
        for id, (node, new) in enumerate(zip(search.graph.nodes, search.simplified, strict=False))
        if node.op is prims.INPUT and new is not None
    }
    outputs = {
        array: position for position, array in enumerate(extraction.outputs[: len(search.graph.outputs)])
    }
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
        "rewrites": dict(sorted(rewrites.items())),
        "kernels": {name: _kernel(run, comparer) for name, run in reversed(distinct.items())},
        "launches": launches,
        "prepare": nodes[: len(prepare)],
        "refusals": comparer.refusals,
    }


def written_nodes(search: SearchState, runs: Sequence[Run]) -> list[list[int]]:
    """For each run, the nodes of the graph that it stands for."""
    return _written_nodes(search, runs, _members(search.egraph, runs))


def _members(egraph: EGraph, runs: Sequence[Run]) -> list[list[tuple[int, Node]]]:
    """For each run, the classes that it computes, each with its term."""
    classes: defaultdict[Device | None, dict[Node, tuple[int, Node]]] = defaultdict(dict)
    for id, eclass in enumerate(egraph.classes):
        for node in eclass.all_nodes:
            classes[egraph.pins.get(id)][node] = id, node
    unpinned = classes[None]

    def of(launch: Launch) -> Iterator[tuple[int, Node]]:
        ids, own = list[int](), classes[egraph.pins.get(launch.outputs[0])]
        for node in launch.group.nodes:
            if node.op is prims.INPUT:
                ids.append(launch.inputs[node.position])
            else:
                term = Node(node.op, tuple([ids[arg] for arg in node.args]), node.attrs, node.type)
                yield (member := own.get(term) or unpinned.get(term) or (-1, term))
                ids.append(member[0])

    return [list(of(run.launch)) if run.launch else [] for run in runs]


def _written_nodes(
    search: SearchState, runs: Sequence[Run], members: Sequence[Sequence[tuple[int, Node]]]
) -> list[list[int]]:
    """For each run, the nodes of the graph that it stands for.

    A node that was rewritten away goes to the run that has its first reader. A run that only rules asked for
    stands for the same nodes as the first run that reads it.
    """
    graph, egraph = search.graph, search.egraph
    computed_in: defaultdict[int | None, list[int]] = defaultdict(list)
    for number, each in enumerate(members):
        for id, _ in each:
            computed_in[id].append(number)
    varies: list[bool] = []
    for node in graph.nodes:
        varies.append(node.op in (prims.INPUT, prims.IOTA) or any(varies[arg] for arg in node.args))

    nodes: list[list[int]] = [[] for _ in runs]
    namesakes: Counter[int | None] = Counter()
    readers: dict[int, int] = {}
    for id, node in reversed(list(enumerate(graph.nodes))):
        if node.op is prims.INPUT or not varies[id]:
            continue
        eclass = None if (new := search.simplified[id]) is None else egraph.written[new]
        homes = computed_in.get(eclass, [])
        namesakes[eclass] += 1
        if namesakes[eclass] > MOST_NAMESAKES:
            homes = homes[:1]
        if not homes and id in readers:
            homes = [readers[id]]
        for home in homes:
            nodes[home].append(id)
        if homes:
            readers.update(dict.fromkeys(node.args, homes[0]))

    # Nodes were gathered last first.
    first_readers: dict[int, int] = {}
    for number, run in reversed(list(enumerate(runs))):
        heirs = [first_readers[array] for array in run.outputs if array in first_readers]
        nodes[number] = nodes[number][::-1] or (nodes[heirs[0]][:MOST_NAMESAKES] if heirs else [])
        if not (run.launch and run.launch.is_guard):
            first_readers.update((use.array, number) for use in run.inputs)
    return nodes


def _sorted_out(graph: Graph, ids: Sequence[int]) -> dict[str, list[int]]:
    """Views stand apart, since one that an op needed may serve other ops, in kernels that do nothing of its."""
    views = {id for id in ids if graph.nodes[id].op.role is Role.VIEW}
    return {"nodes": [id for id in ids if id not in views], "views": sorted(views)}


def _kernel(run: Run, comparer: _Comparer) -> dict[str, Any]:
    kernel = run.entry.variant.main.kernel
    work = traffic(run.launch.group) if run.launch else Traffic(0, nbytes(kernel.inputs + kernel.outputs))
    return {"digest": run.entry.digest, **work._asdict(), "runners_up": comparer.runners_up(run)}


class _Comparer:
    def __init__(
        self, alternatives: Alternatives, call: Sequence[Run], catalogs: Mapping[Device, Catalog]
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

    def reads(self, run: Run, launch: Launch, members: Sequence[tuple[int, Node]]) -> list[list[int | None]]:
        """The launches whose results `launch` reads, each with the number of its refusal if it was compared."""
        reads: dict[int, int | None] = {}
        for position, array in enumerate(launch.inputs):
            if (writer := self._writers.get(array)) is None or writer in reads:
                continue
            is_shared = self._alternatives.has_several_readers(array)
            key = (run.entry.digest, position, self._call[writer].entry.digest, is_shared)
            if key not in self._numbers and run.entry.digest in self._compared:
                self._numbers[key] = len(self.refusals)
                reason, fused = self._alternatives.refusal(launch, members, array)
                self.refusals.append({"reason": str(reason), "fused": fused and _as_json(fused)})
            reads[writer] = self._numbers.get(key)
        return [[writer, refusal] for writer, refusal in reads.items()]

    def runners_up(self, run: Run) -> list[dict[str, Any]]:
        """The best other schedule that was timed, and the best other fusion, the closer first."""
        if run.launch is None or run.entry.digest not in self._compared:
            return []
        found: list[dict[str, Any]] = []
        entries = self._catalogs[run.device].lowered(run.launch.group)[1].entries
        timed = [
            (e.timing.microseconds, str(e.variant.schedule))
            for e in entries
            if e.timing and e is not run.entry
        ]
        if timed and run.entry.timing:
            microseconds, schedule = min(timed)
            times = {
                "microseconds": round(microseconds, 3),
                "against": round(run.entry.timing.microseconds, 3),
            }
            found.append({"schedule": schedule, **times, "cost": "measured"})
        if other := self._alternatives.runner_up(run.launch):
            found.append(_as_json(other))
        return sorted(
            found, key=lambda each: (each["cost"] != "measured", each["microseconds"] - each["against"])
        )


def _as_json(alternative: Alternative) -> dict[str, Any]:
    return alternative._asdict() | {"kernels": [list(ops) for ops in alternative.kernels]}
