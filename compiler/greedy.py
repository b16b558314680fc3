"""Compiles without a search, for eager mode: no e-graph, no timing, and each array takes its best kernel at once."""

from zyxc.compiler.backends import backend_for
from zyxc.compiler.checks import add_checks
from zyxc.compiler.finish import finish_plan
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.search.catalog import Catalog
from zyxc.compiler.search.cover import make_cover, wanted_outputs
from zyxc.compiler.search.cuts import enumerate_candidates
from zyxc.compiler.search.egraph import as_written
from zyxc.compiler.search.select import select
from zyxc.compiler.simplify import simplify
from zyxc.compiler.target import Target


def compile_greedily(graph: Graph, target: Target) -> Plan:
    """`graph` is canonical. No rule is applied, so the plan meets strict numerics."""
    catalog = Catalog(backend_for(target))
    checked, checks = add_checks(graph)
    egraph = as_written(simplify(checked))
    candidates = enumerate_candidates(egraph, catalog.backend.roofline)
    selection = select(candidates, wanted_outputs(egraph), lambda kernel: kernel.estimate, passes=0)
    cover = make_cover(egraph, selection, catalog.backend.roofline)
    return finish_plan(graph, target, Options("strict", 0), checks, egraph, cover, catalog, {"rules": {}})
