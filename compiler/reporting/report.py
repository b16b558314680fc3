"""Writes down how a plan came to be, as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from zyxc.compiler.assemble import Run
from zyxc.compiler.checking.verify import Verdicts
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.kernel.work import nbytes
from zyxc.compiler.search.catalog import Catalog
from zyxc.compiler.search.egraph import EGraph

if TYPE_CHECKING:  # Eager mode writes reports too, and must not load egglog.
    from zyxc.compiler.search.saturate import Saturation
    from zyxc.compiler.search.tune import Tuning


def search_report(egraph: EGraph, saturation: Saturation, tuning: Tuning) -> dict[str, Any]:
    return {
        "rules": saturation.matches,
        "saturation": {
            "stop": str(saturation.stop),
            "iterations": saturation.iterations,
            "nodes": saturation.nodes,
            "classes": len(egraph.classes),
        },
        "tuning": asdict(tuning),
    }


def kernels_report(
    prepare: Sequence[Run], call: Sequence[Run], catalog: Catalog, verdicts: Verdicts
) -> dict[str, Any]:
    kernels = [_kernel(run, catalog, verdicts) for run in call]
    return {
        "microseconds": round(sum(kernel["microseconds"] for kernel in kernels), 3),
        "kernels": kernels,
        "prepare": [_kernel(run, catalog, verdicts) for run in prepare],
        "check_failures": [failure._asdict() for failure in verdicts.failures],
    }


def _kernel(run: Run, catalog: Catalog, verdicts: Verdicts) -> dict[str, Any]:
    code, kernel, timing = catalog.code(run.entry), run.entry.variant.main.kernel, run.entry.timing
    if run.launch:
        ops = _ops(run.launch.group, is_packed=run.entry.variant.packer is not None)
        estimate = run.launch.estimate
    else:
        ops, estimate = ["pack"], 2 * nbytes(kernel.outputs) / catalog.backend.roofline.bytes
    return {
        "name": code.name,
        "device": code.device,
        "kind": str(kernel.kind),
        "ops": ops,
        "schedule": str(run.entry.variant.schedule),
        "bytes": nbytes(kernel.inputs + kernel.outputs),
        "microseconds": round(timing.microseconds if timing else estimate, 3),
        "cost": "measured" if timing else "estimated",
        "check": "passed" if run.entry.digest in verdicts.passed else "unchecked",
    }


def _ops(group: Graph, *, is_packed: bool) -> list[str]:
    """What goes into a packed operand is left out, since the prepare stage computes it."""
    live = set(group.outputs)
    for id, node in reversed(list(enumerate(group.nodes))):
        if id in live:
            live.update(node.args[:1] if is_packed and node.op == "matmul" else node.args)
    ops = (group.nodes[id].op for id in sorted(live))
    return [op for op in ops if op not in ("input", "fill")] or ["copy"]
