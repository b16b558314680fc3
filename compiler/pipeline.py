"""The compiler's entry: a graph and a target in, a plan out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from zyxc import rules
from zyxc.compiler.backends import backend_for
from zyxc.compiler.checking.verify import Checker
from zyxc.compiler.checks import add_checks
from zyxc.compiler.finish import finish_plan
from zyxc.compiler.ir.collector import without_cycle_collection
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.reporting.explanation import Search
from zyxc.compiler.reporting.report import search_report
from zyxc.compiler.search.catalog import Catalog
from zyxc.compiler.search.cuts import enumerate_candidates
from zyxc.compiler.search.saturate import saturate
from zyxc.compiler.search.tune import Meter, extract
from zyxc.compiler.simplify import simplify_and_follow
from zyxc.compiler.target import Target
from zyxc.compiler.timing import Stopwatch, TimingStore

TUNING_SHARE = 0.9
"""Of the budget. The rest is for whoever times the plan as a whole."""


@without_cycle_collection()
def compile_graph(
    graph: Graph,
    target: Target,
    options: Options,
    stopwatch: Stopwatch | None = None,
    timings: TimingStore | None = None,
    progress: Callable[[str], None] | None = None,
    checker: Checker | None = None,
    rule_files: Sequence[str] = rules.FILES,
) -> Plan:
    """`graph` is canonical. Without a stopwatch, or a budget for it, all costs are estimates."""
    start, progress = time.monotonic(), progress or (lambda stage: None)
    catalog = Catalog(backend_for(target))
    meter = Meter(stopwatch, timings, TUNING_SHARE * options.budget) if stopwatch and options.budget else None

    progress("saturating")
    checked, checks = add_checks(graph)
    simpler, simplified = simplify_and_follow(checked)
    egraph, saturation = saturate(simpler, options.numerics, rule_files)
    progress("finding kernels")
    candidates = enumerate_candidates(egraph, catalog.backend.roofline)
    cover, tuning = extract(egraph, candidates, catalog, meter, progress)
    progress("building and checking kernels")
    report = search_report(egraph, saturation, tuning)
    search = Search(graph, egraph, simplified, candidates)
    plan = finish_plan(graph, target, options, checks, egraph, cover, catalog, report, checker, search)
    return replace(plan, report=plan.report | {"seconds": round(time.monotonic() - start, 3)})
