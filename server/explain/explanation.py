"""Joins a plan's report, which knows nodes by number, with the places where its user wrote them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import zyxc.rules as rules
from zyxc.compiler.ir.canonical import structural_hash
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.plan import Plan, SizeRange, size_ranges
from zyxc.compiler.plan.written import graph_of
from zyxc.compiler.report.program import Array, Json, input_array, output_array
from zyxc.server.explain.chosen import chosen_lines
from zyxc.server.explain.gain import Gain, Timings, estimated_gain, measured_gain
from zyxc.server.explain.listing import Line, executed
from zyxc.server.explain.written import WrittenGraph

_OPTIONAL_KEYS = ("cache", "miss_reason", "actual", "contest", "roofline", "link", "fused_for", "precision")


@dataclass
class RuleUse:
    name: str
    identity: str
    """Empty for a rule that this release no longer has."""
    kind: str
    """Its rule set, or `user` for the user's own."""
    count: int


@dataclass
class Neighbour:
    """A kernel whose result another reads from memory."""

    kernel: str
    reason: str
    fused: Json | None
    """The two as one kernel, if the search had that."""


@dataclass
class KernelExplanation:
    """A distinct kernel. Its figures are for one launch."""

    name: str
    stage: str
    device: str
    ops: list[str]
    schedule: str
    microseconds: float
    cost: str
    check: str
    flops: int
    bytes: int
    runners_up: list[Json]
    is_guard: bool
    share: float | None = None
    """The time that the roofline allows, over the time taken. None unless both were measured."""
    bound: str | None = None
    launches: int = 0
    nodes: list[str] = field(default_factory=list)
    """The written nodes whose values it computes."""
    serves: list[str] = field(default_factory=list)
    """For launches that compute none of those, the first that is computed from their results."""
    not_fused: list[Neighbour] = field(default_factory=list)
    placement: list[Json] = field(default_factory=list)
    """Each reason for which some of its launches run on its device, with the costs on both."""

    @property
    def total_microseconds(self) -> float:
        return self.launches * self.microseconds


@dataclass
class LaunchExplanation:
    kernel: str
    nodes: list[str]
    inputs: list[str]
    reads: list[int]
    """The earlier launches whose results it reads."""
    outputs: list[str]


@dataclass
class Explanation:
    hash: str
    target: str
    numerics: str
    budget: float
    sizes: dict[str, SizeRange]
    cache: str | None
    miss_reason: str | None
    gain: Gain | None
    written: list[Line]
    chosen: list[Line]
    rules: list[RuleUse]
    """Those that led from the one to the other: the user's own, other rewrites, and then fusions."""
    rewrites: dict[str, int]
    predicted_microseconds: float
    actual: Json | None
    contest: Json | None
    roofline: Json | None
    check_failures: list[Json]
    kernels: list[KernelExplanation]
    """Those of a call and then those of the prepare stage, the dearest first."""
    launches: list[LaunchExplanation]
    transfers: list[Json]
    link: Json | None
    fused_for: str | None
    precision: Json | None


def make_explanation(
    plan: Plan,
    report: Mapping[str, Any],
    named: NamedGraph,
    sizes: Mapping[str, SizeRange],
    timings: Timings | None = None,
) -> Explanation:
    """`named` is the plan's canonical graph, with whatever its user calls its parts."""
    if "explanation" not in report:
        raise BadValueError("the plan holds no explanation: compile its graph again")
    details, kernels = report["explanation"], _distinct_kernels(report)
    launches = _launches(report, named, kernels)
    written, chosen = _listings(report, named)
    predicted = report["microseconds"]
    if "loops" in report and "program" in details:
        predicted = _count_loop_runs(kernels.values(), chosen)
    if timings:
        gain: Gain | None = measured_gain(timings)
    elif plan.calls_its_user:
        gain = None
    else:
        lead = plan.target.on(report.get("fused_for") or plan.target.device)
        gain = estimated_gain(written, chosen, lead)
    optional: Json = {key: report.get(key) for key in _OPTIONAL_KEYS}
    return Explanation(
        **{
            key: report[key]
            for key in ("hash", "target", "numerics", "budget", "check_failures", "transfers")
        },
        **optional,
        sizes=dict(sizes),
        gain=gain,
        written=written,
        chosen=chosen,
        rules=_rules(details["rewrites"] | details.get("fusions", {}), report.get("user_rules", {})),
        rewrites=details["rewrites"],
        predicted_microseconds=predicted,
        kernels=sorted(kernels.values(), key=lambda kernel: (kernel.stage, -kernel.total_microseconds)),
        launches=launches,
    )


def make_nameless_explanation(plan: Plan) -> Explanation:
    """For a server, which never learns a user's names."""
    inputs, outputs = map(input_array, range(len(plan.inputs))), map(output_array, range(len(plan.outputs)))
    named = NamedGraph(graph_of(plan), tuple(inputs), tuple(outputs))
    return make_explanation(plan, plan.report, named, size_ranges(plan.sizes))


def _count_loop_runs(kernels: Iterable[KernelExplanation], chosen: Sequence[Line]) -> float:
    """A report lists a kernel once, however often a loop launches it. Gives the time of all those launches."""
    runs: Counter[str | None] = Counter()
    for line, times in executed(chosen):
        runs[line.kernel] += times
    called = [kernel for kernel in kernels if kernel.stage == "call"]
    for kernel in called:
        kernel.launches = runs.get(kernel.name, kernel.launches)
    return round(sum(kernel.total_microseconds for kernel in called), 3)


def _rules(counts: Mapping[str, int], own: Mapping[str, str]) -> list[RuleUse]:
    known = {rule.name: (rule.identity, rule.tag) for rule in rules.library((*rules.FILES, rules.INVERSES))}
    known |= {name: (identity, "user") for name, identity in own.items()}
    used = (RuleUse(name, *known.get(name, ("", "")), uses) for name, uses in counts.items())
    ranks = {"user": 0, "regrouping": 1, "exact": 3, "fusion": 4}
    return sorted(used, key=lambda use: (ranks.get(use.kind, 2), -use.count))


def _listings(report: Mapping[str, Any], named: NamedGraph) -> tuple[list[Line], list[Line]]:
    """The graph as written and as chosen. An array that both have goes by one name."""
    details = report["explanation"]
    # Another release may number the nodes otherwise.
    has_numbers = structural_hash(named.graph) == report["hash"]
    # Lowering and control flow keep too little of a node's origin to tell that it is never computed.
    is_traced = has_numbers and "program" in details and "loops" not in report and "is_lowered" not in details
    launches = (*details["launches"], *details["prepare"])
    computed = {id for each in launches for id in (*each["nodes"], *each["views"])} if is_traced else None
    places = named.places if has_numbers else {}
    written = WrittenGraph(named.graph, named.input_names, named.output_names, places, computed)
    names: dict[Array, str] = {input_array(n): name for n, name in enumerate(named.input_names)}
    names |= {output_array(n): name for n, name in enumerate(named.output_names)}
    temporaries = (name for number in count(1) if (name := f"t{number}") not in written.taken_names)

    def name_of(array: Array) -> str:
        if array not in names:
            if isinstance(array, str):
                known = None if re.fullmatch(r"[tv]\d+", array) else array
            else:
                known = written.name(array) if has_numbers else None
            names[array] = known or next(temporaries)
        return names[array]

    return written.lines(), chosen_lines(report, name_of)


def _launches(
    report: Mapping[str, Any], named: NamedGraph, kernels: Mapping[tuple[str, str], KernelExplanation]
) -> list[LaunchExplanation]:
    """Those of a call. `kernels` learn the nodes and the neighbours of their launches."""
    details, places = report["explanation"], named.places
    # An earlier release listed a node that was rewritten away under the launch that took its place.
    is_exact = "program" in details or not details["rewrites"]
    # Of the nodes that one written op became, the last is its result.
    results = set({places[node]: node for node in sorted(places)}.values())

    def placed(nodes: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(places[node] for node in nodes if node in places))

    def attribute(kernel: KernelExplanation, entry: Json, known: Json) -> list[str]:
        """A view counts only if it is the result of what the user wrote, and not a step on the way."""
        nodes = placed(sorted([*known["nodes"], *results.intersection(known["views"])]))
        if entry.get("guard"):
            nodes = ["the accuracy guard"]
        elif is_exact:
            kernel.serves += placed(known.get("serves", ()))
        else:
            kernel.serves, nodes = kernel.serves + nodes, []
        kernel.nodes += nodes
        return nodes

    launches: list[LaunchExplanation] = []
    neighbours: dict[tuple[str, str, str], Neighbour] = {}
    for entry, known in zip(report["kernels"], details["launches"], strict=True):
        name, reads = entry["name"], [writer for writer, _ in known["reads"]]
        nodes, outputs = (
            attribute(kernels["call", name], entry, known),
            [named.output_names[n] for n in known["outputs"]],
        )
        launches.append(LaunchExplanation(name, nodes, placed(known["inputs"]), reads, outputs))
        for writer, number in known["reads"]:
            if number is not None:
                neighbour = Neighbour(launches[writer].kernel, **details["refusals"][number])
                neighbours.setdefault((name, neighbour.kernel, neighbour.reason), neighbour)
    for (name, _, _), neighbour in neighbours.items():
        kernels["call", name].not_fused.append(neighbour)
    for entry, known in zip(report["prepare"], details["prepare"], strict=True):
        attribute(kernels["prepare", entry["name"]], entry, known)
    for kernel in kernels.values():
        kernel.nodes, kernel.serves = list(dict.fromkeys(kernel.nodes)), list(dict.fromkeys(kernel.serves))
    return launches


def _distinct_kernels(report: Mapping[str, Any]) -> dict[tuple[str, str], KernelExplanation]:
    """By stage and name."""
    # Of two devices, the report has the first one's roofline.
    rooflines = {report["target"].partition(":")[0]: report.get("roofline")}
    kernels: dict[tuple[str, str], KernelExplanation] = {}
    for stage, entries in (("call", report["kernels"]), ("prepare", report["prepare"])):
        for entry in entries:
            if (key := (stage, entry["name"])) not in kernels:
                known = report["explanation"]["kernels"][entry["name"]]
                kernels[key] = _kernel(entry, stage, known, rooflines.get(entry["device"]))
            kernels[key].launches += 1
            if "placement" in entry and entry["placement"] not in kernels[key].placement:
                kernels[key].placement.append(entry["placement"])
    return kernels


def _kernel(entry: Json, stage: str, known: Json, roofline: Json | None) -> KernelExplanation:
    kernel = KernelExplanation(
        stage=stage,
        is_guard=entry.get("guard", False),
        **{key: entry[key] for key in ("name", "device", "ops", "schedule", "microseconds", "cost", "check")},
        **{key: known[key] for key in ("flops", "bytes", "runners_up")},
    )
    if roofline and kernel.cost == "measured" and kernel.microseconds:
        cached = min(kernel.bytes, roofline["cache_bytes"])
        moving = {
            "cache": cached / roofline["cache_bandwidth"],
            "memory": (kernel.bytes - cached) / roofline["memory_bandwidth"],
        }
        least, kernel.bound = max(
            (kernel.flops / roofline["flops"], "arithmetic"),
            (sum(moving.values()), max(moving, key=moving.__getitem__)),
        )
        kernel.share = round(least / kernel.microseconds, 4)
    return kernel
