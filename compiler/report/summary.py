"""Writes down how a plan came to be, as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zyxc.compiler.assemble.execution_schedule import ExecutionSchedule, Move, Run
from zyxc.compiler.autotune.catalog import Catalog
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.kernel.work import nbytes, points
from zyxc.compiler.placement.place import Decision, Placement
from zyxc.compiler.placement.topology import Topology
from zyxc.compiler.placement.transfer_cost import Link
from zyxc.compiler.verify.kernels import Verdicts

if TYPE_CHECKING:  # Eager mode writes reports too, and must not load egglog.
    from zyxc.compiler.autotune.fusion_tuner import Tuning
    from zyxc.compiler.egraph.saturate import Saturation


def search_report(egraph: EGraph, saturation: Saturation, tuning: Tuning) -> dict[str, Any]:
    return {
        "rules": saturation.matches,
        "saturation": {
            "stop": str(saturation.stop),
            "iterations": saturation.iterations,
            "nodes": saturation.nodes,
            "classes": len(egraph.classes),
            "held_back": saturation.held_back,
            "blocks": dict(zip(("all", "distinct"), saturation.blocks, strict=True)),
        },
        "tuning": {"rounds": tuning.rounds, "timed": tuning.timed},
        "check_failures": [failure._asdict() for failure in tuning.failures],
    }


def steps_report(
    execution_schedule: ExecutionSchedule, placement: Placement, site: Topology, verdicts: Verdicts
) -> dict[str, Any]:
    launches: dict[str, list[dict[str, Any]]] = {"prepare": [], "call": []}
    transfers = []
    for stage, works in (("prepare", execution_schedule.prepare), ("call", execution_schedule.call)):
        for work in works:
            if isinstance(work, Move):
                transfers.append(
                    {"stage": stage, "before": len(launches[stage]), **_transfer(work, site.link)}
                )
                continue
            launches[stage].append(entry := _kernel(work, site.catalogs[work.device], verdicts))
            if decision := placement.decisions.get(work.outputs):
                entry["placement"] = _decision(decision)
    report = {
        "microseconds": call_microseconds(launches["call"], transfers),
        "kernels": launches["call"],
        "prepare": launches["prepare"],
        "transfers": transfers,
        "check_failures": [failure._asdict() for failure in verdicts.failures],
    }
    if site.target.gpu:
        report |= {"fused_for": placement.lead, "link": _link(site.link)}
    return report


def call_microseconds(kernels: Sequence[dict[str, Any]], transfers: Sequence[dict[str, Any]]) -> float:
    steps = (*kernels, *(transfer for transfer in transfers if transfer["stage"] == "call"))
    return round(sum((step["microseconds"] for step in steps), 0.0), 3)


def _basis(is_measured: bool) -> str:
    return "measured" if is_measured else "estimated"


def _transfer(move: Move, link: Link) -> dict[str, Any]:
    """Its time is worked out from the link's figures. It is never timed itself."""
    size = typical(move.nbytes)
    return {"to": move.device, "bytes": size, "microseconds": round(link.microseconds(size, move.device), 3)}


def _link(link: Link) -> dict[str, Any]:
    ways = {
        to: {"latency": round(link.latency[to], 3), "bandwidth": round(link.bandwidth[to], 3)}
        for to in link.latency
    }
    return {"to": ways, "cost": _basis(link.is_measured)}


def _decision(decision: Decision) -> dict[str, Any]:
    costs = {
        device: {"microseconds": round(cost.microseconds, 3), "cost": _basis(cost.is_measured)}
        for device, cost in decision.costs.items()
    }
    return {"reason": str(decision.reason), "costs": costs}


def _kernel(run: Run, catalog: Catalog, verdicts: Verdicts) -> dict[str, Any]:
    code, kernel, timing = catalog.code(run.entry), run.entry.variant.main.kernel, run.entry.timing
    if run.launch:
        ops = _ops(run.launch.group, is_packed=bool(run.entry.variant.packers))
        estimate = run.launch.estimate
    else:
        ops, estimate = ["pack"], 2 * nbytes(kernel.outputs) / catalog.backend.roofline.bytes
    return {
        "name": code.name,
        "device": code.device,
        "kind": str(kernel.kind),
        "ops": ops,
        "guard": bool(run.launch and run.launch.is_guard),
        "schedule": str(run.entry.variant.schedule),
        "bytes": launch_bytes(run),
        "microseconds": round(timing.microseconds if timing else estimate, 3),
        "cost": _basis(timing is not None),
        "check": "passed" if run.entry.digest in verdicts.passed else "unchecked",
    }


def launch_bytes(run: Run) -> int:
    """Of the arrays that it reads and writes. A scatter in place touches only its updates' part of two of them."""
    kernel = run.entry.variant.main.kernel
    if not run.launch or run.launch.overwrites is None:
        return nbytes(kernel.inputs + kernel.outputs)
    updates = points(kernel.outer + kernel.stores[-1].loops) * kernel.outputs[0].dtype.itemsize
    return nbytes(kernel.inputs) - nbytes(kernel.outputs) + updates


def _ops(group: Graph, *, is_packed: bool) -> list[str]:
    """What goes into a packed operand is left out, since the prepare stage computes it."""
    live = set(group.outputs)
    for id, node in reversed(list(enumerate(group.nodes))):
        if id in live:
            live.update(node.args[:1] if is_packed and node.op is prims.MATMUL else node.args)
    ops = (group.nodes[id].op for id in sorted(live))
    return [op.name for op in ops if op not in (prims.INPUT, prims.FILL)] or ["copy"]
