"""Makes a plan of the launches that a search has chosen and placed."""

from collections.abc import Mapping, Sequence
from typing import Any

from zyxc.compiler.assemble.donation import allow_donation
from zyxc.compiler.assemble.execution_schedule import ExecutionSchedule, Move, Run, choose_runs
from zyxc.compiler.assemble.provenance import provenance_of, work_by_node
from zyxc.compiler.assemble.stages import assemble
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import Candidate
from zyxc.compiler.ir.canonical import named_sizes, structural_hash
from zyxc.compiler.ir.graph import Role
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.options import Options
from zyxc.compiler.passes.bounds_checks import nonempty_axes
from zyxc.compiler.passes.preprocess import Start
from zyxc.compiler.placement.place import Placement
from zyxc.compiler.placement.transfers import add_transfers
from zyxc.compiler.plan import ACCURACY_GUARD, DebugInfo, Plan, Provenance
from zyxc.compiler.profiler import Checker
from zyxc.compiler.report.explanation import SearchState, explain
from zyxc.compiler.report.provenance import computed_nodes, members_of, served_nodes
from zyxc.compiler.report.summary import steps_report
from zyxc.compiler.target import Device
from zyxc.compiler.verify.kernels import verify


def finish_plan(
    start: Start,
    options: Options,
    egraph: EGraph,
    placement: Placement,
    search_report: dict[str, Any],
    checkers: Mapping[Device, Checker],
    candidates: Sequence[Sequence[Candidate]] | None = None,
) -> Plan:
    """Without the `candidates` that a search chose from, the report has no explanation."""
    graph, site, checks = start.written, start.site, start.checks
    if len(placement.extraction.outputs) > len(egraph.outputs):
        checks += (ACCURACY_GUARD,)
    target, catalogs = site.target, site.catalogs
    extraction = allow_donation(placement.extraction, egraph, len(checks), catalogs)
    for device, catalog in catalogs.items():
        groups = dict.fromkeys(launch.group for launch in extraction.launches if launch.device == device)
        chosen = [catalog.lowered(group)[1].best for group in groups]
        packers = [catalog.schedules(x.kernel).best for entry in chosen for x in entry.variant.packers]
        catalog.build_together([*chosen, *packers])
    verdicts = verify(extraction, catalogs, checkers)
    runs = choose_runs(extraction, catalogs)
    execution_schedule = add_transfers(egraph, *runs, extraction.outputs, site)
    assembly = assemble(egraph, execution_schedule, catalogs)
    graph_hash = structural_hash(graph)
    report = {
        "hash": graph_hash,
        "target": str(target),
        "numerics": options.numerics,
        "budget": options.budget,
        "arena_bytes": typical(assembly.call.arena_bytes) + typical(assembly.call.gpu_arena_bytes),
        **search_report,
        **steps_report(execution_schedule, placement, site, verdicts),
    }
    report["check_failures"] += search_report.get("check_failures", [])
    search = SearchState(graph, egraph, start.simplified, candidates or ())
    if candidates is not None:
        report["explanation"] = explain(search, extraction, *runs, catalogs, placement.lead)
    return Plan(
        hash=graph_hash,
        graph=start.text,
        target=target,
        options=options,
        inputs=graph.inputs,
        outputs=graph.output_types,
        checks=checks,
        constants=assembly.constants,
        kernels=assembly.kernels,
        prepare=assembly.prepare,
        prepared_bytes=assembly.prepared_bytes["cpu"],
        call=assembly.call,
        report=report,
        sizes=named_sizes(graph),
        nonempty=nonempty_axes(graph),
        gpu_prepared_bytes=assembly.prepared_bytes["cuda"],
        gpu_inputs=_on_gpu(site.homes.inputs),
        gpu_outputs=_on_gpu(site.homes.outputs),
        debug=_debug_info(search, runs[1], execution_schedule, report["kernels"]),
    )


def _debug_info(
    search: SearchState,
    call: Sequence[Run],
    execution_schedule: ExecutionSchedule,
    reported: Sequence[Mapping[str, Any]],
) -> DebugInfo:
    """The schedule has the runs of `call` in the same order, with transfers between them."""
    graph, egraph = search.graph, search.egraph
    computed = computed_nodes(graph, search.classes, egraph, members_of(egraph, call))
    beyond_views = [[id for id in ids if graph.nodes[id].op.role is not Role.VIEW] for ids in computed]
    launches = (
        Provenance(tuple(dict.fromkeys(entry["ops"])), is_guard=True)
        if entry["guard"]
        else provenance_of(entry["ops"], work_by_node(graph, [*own, *served]))
        for entry, own, served in zip(reported, computed, served_nodes(call, beyond_views), strict=True)
    )
    return DebugInfo(
        tuple(Provenance() if isinstance(x, Move) else next(launches) for x in execution_schedule.call)
    )


def _on_gpu(homes: Sequence[Device]) -> frozenset[int]:
    return frozenset(position for position, home in enumerate(homes) if home == "cuda")
