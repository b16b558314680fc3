"""The compiler's entry: a graph and a target in, a plan out."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import zyxc.rules as rules
from zyxc.compiler.assemble.finish import finish_plan
from zyxc.compiler.autotune.call_timer import CallTimer
from zyxc.compiler.autotune.fusion_tuner import extract
from zyxc.compiler.autotune.schedule_tuner import Meter
from zyxc.compiler.egraph.saturate import saturate
from zyxc.compiler.extract.blockwise import Explored, explore_blocks
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Graph, UserRule
from zyxc.compiler.loops.pipeline import compile_loops
from zyxc.compiler.lowering.pipeline import lower_graph
from zyxc.compiler.options import Options
from zyxc.compiler.passes.preprocess import Start, start_plan
from zyxc.compiler.placement.place import lead_candidates, place
from zyxc.compiler.placement.topology import Topology
from zyxc.compiler.placement.transfer_cost import measure_link
from zyxc.compiler.plan import Plan
from zyxc.compiler.profiler import Checker, GpuInstruments, KernelStore, Profiler, TimingStore
from zyxc.compiler.report.summary import search_report
from zyxc.compiler.target import Device, Target, opposite
from zyxc.compiler.user_rules.search import UserRules

TUNING_SHARE = 0.9
"""Of the budget. The rest is for whoever times the plan as a whole."""
LEAD_SHARE = 0.7
"""Of that, if two devices are timed, for the one that does most of the work."""

_NO_INSTRUMENTS = GpuInstruments()

T = TypeVar("T")


@without_cycle_collection()
def compile_graph(
    graph: Graph,
    target: Target,
    options: Options,
    profiler: Profiler | None = None,
    timings: TimingStore | None = None,
    progress: Callable[[str], None] | None = None,
    checker: Checker | None = None,
    rule_files: Sequence[str] = rules.FILES,
    gpu: GpuInstruments = _NO_INSTRUMENTS,
    kernels: KernelStore | None = None,
) -> Plan:
    """`graph` is canonical. `profiler` and `checker` are for the target's own device, and `gpu` for one beside it.

    On a device without a profiler, or with no budget, all costs are estimates.
    """
    began, progress = time.monotonic(), progress or (lambda stage: None)
    profilers, checkers = _by_device(target, profiler, gpu.profiler), _by_device(target, checker, gpu.checker)
    meters = _meters(profilers, checkers, timings, options.budget, target.device)
    timer = CallTimer.of(target, meters.get("cpu"))

    def compile_part(part: Graph, target: Target, options: Options) -> Plan:
        timer, check = profilers.get(target.device), checkers.get(target.device)
        return compile_graph(
            part,
            target,
            options,
            timer,
            timings,
            progress,
            check,
            rule_files,
            gpu if target.gpu else _NO_INSTRUMENTS,
            kernels,
        )

    users = UserRules(graph, options, lambda part, each: compile_part(part, target, each), timer.roofline)
    lowered = lower_graph(graph, options.numerics, timer, users.contests)
    if (graph := lowered.graph).has_control_flow:

        def region(part: Graph, target: Target, options: Options) -> Plan:
            return compile_part(replace(part, rules=users.saturable), target, options)

        progress("compiling loops")
        plan = compile_loops(lowered, target, options, region, meters, checkers, timer, kernels)
        return users.reported(lowered.as_written(plan))
    site = Topology.of(
        graph, target, measure_link(gpu.transfers if options.budget else None, timings), kernels
    )

    progress("saturating")
    start = start_plan(graph, site)
    lead, (egraph, saturation, candidates) = _explore(start, options, rule_files, users.saturable, progress)

    meters = _meters(profilers, checkers, timings, options.budget, lead)
    may_band = target.devices == ("cpu",)  # Placement could not move one stage of a banded kernel.
    extraction, tuning = extract(
        egraph, candidates, site.catalogs[lead], meters.get(lead), progress, may_band
    )
    placement = place(egraph, extraction, lead, site, meters.get(opposite(lead)), progress)

    progress("building and checking kernels")
    report = search_report(egraph, saturation, replace(tuning, timed=tuning.timed + placement.timed))
    plan = finish_plan(start, options, egraph, placement, report, checkers, candidates)
    plan = users.reported(lowered.as_written(users.or_without(plan, graph)))
    return replace(plan, report=plan.report | {"seconds": round(time.monotonic() - began, 3)})


def _explore(
    start: Start,
    options: Options,
    rule_files: Sequence[str],
    user_rules: tuple[UserRule, ...],
    progress: Callable[[str], None],
) -> tuple[Device, Explored]:
    """The device that does most of the work, the saturated e-graph, and its candidate kernels for that device."""
    site = start.site
    if not (site.target.gpu or start.pieces.pins or user_rules):  # A match might lie across a cut.
        roofline = site.catalogs[site.target.device].backend.roofline
        if explored := explore_blocks(start.simpler, options.numerics, rule_files, roofline):
            return site.target.device, explored
    egraph, saturation = saturate(replace(start.simpler, rules=user_rules), options.numerics, rule_files)
    egraph = start.joined(egraph)
    progress("finding kernels")
    lead, candidates = lead_candidates(egraph, site)
    return lead, Explored(egraph, saturation, candidates)


def _by_device(target: Target, own: T | None, beside: T | None) -> dict[Device, T]:
    return {device: x for device, x in zip(target.devices, (own, beside), strict=False) if x is not None}


def _meters(
    profilers: Mapping[Device, Profiler],
    checkers: Mapping[Device, Checker],
    timings: TimingStore | None,
    budget: float,
    lead: Device,
) -> dict[Device, Meter]:
    shares = {lead: LEAD_SHARE, opposite(lead): 1 - LEAD_SHARE} if len(profilers) > 1 else {}
    return {
        device: Meter(profiler, timings, TUNING_SHARE * budget * shares.get(device, 1), checkers.get(device))
        for device, profiler in profilers.items()
        if budget
    }
