"""Makes a plan of the cover that a search has chosen."""

import json
from typing import Any

from zyxc.compiler.assemble import assemble, choose_runs
from zyxc.compiler.checking.verify import Checker, Verdicts, verify
from zyxc.compiler.checks import nonempty_axes
from zyxc.compiler.donation import allow_donation
from zyxc.compiler.ir.canonical import named_sizes, structural_hash
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Check, Plan
from zyxc.compiler.reporting.explanation import Search, explain
from zyxc.compiler.reporting.report import kernels_report
from zyxc.compiler.search.catalog import Catalog
from zyxc.compiler.search.cover import Cover
from zyxc.compiler.search.egraph import EGraph
from zyxc.compiler.target import Target


def finish_plan(
    graph: Graph,
    target: Target,
    options: Options,
    checks: tuple[Check, ...],
    egraph: EGraph,
    cover: Cover,
    catalog: Catalog,
    search_report: dict[str, Any],
    checker: Checker | None = None,
    search: Search | None = None,
) -> Plan:
    """Without a `checker` every kernel is unchecked, and without a `search` the report has no explanation."""
    cover = allow_donation(cover, egraph, len(checks), catalog)
    verdicts = verify(cover, catalog, checker) if checker else Verdicts()
    runs = choose_runs(cover, catalog)
    assembly = assemble(egraph, cover, runs, catalog.code)
    graph_hash = structural_hash(graph)
    report = {
        "hash": graph_hash,
        "target": str(target),
        "numerics": options.numerics,
        "budget": options.budget,
        "arena_bytes": typical(assembly.call.arena_bytes),
        **search_report,
        **kernels_report(*runs, catalog, verdicts),
    }
    if search:
        report["explanation"] = explain(search, cover, *runs, catalog)
    return Plan(
        hash=graph_hash,
        graph=json.dumps(write_graph(graph), separators=(",", ":")),
        target=target,
        options=options,
        inputs=graph.inputs,
        outputs=graph.output_types,
        checks=checks,
        constants=assembly.constants,
        kernels=assembly.kernels,
        prepare=assembly.prepare,
        prepared_bytes=assembly.prepared_bytes,
        call=assembly.call,
        report=report,
        sizes=named_sizes(graph),
        nonempty=nonempty_axes(graph),
    )
