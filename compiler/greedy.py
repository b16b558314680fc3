"""Compiles without a search, for eager mode: no e-graph, no timing, and each array takes its best kernel at once."""

from zyxc.compiler.backends import backend_for
from zyxc.compiler.checks import add_checks
from zyxc.compiler.finish import finish_plan
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.placement import find_homes
from zyxc.compiler.placing.pins import cut_at_pins
from zyxc.compiler.placing.place import lead_candidates, place
from zyxc.compiler.placing.site import Site
from zyxc.compiler.plan import Plan
from zyxc.compiler.search.catalog import Catalog
from zyxc.compiler.search.cover import make_cover, wanted_outputs
from zyxc.compiler.search.egraph import as_written
from zyxc.compiler.search.select import select
from zyxc.compiler.simplify import simplify
from zyxc.compiler.target import Target


def compile_greedily(graph: Graph, target: Target) -> Plan:
    """`graph` is canonical. No rule is applied, so the plan meets strict numerics."""
    catalogs = {device: Catalog(backend_for(target.on(device))) for device in target.devices}
    site = Site(target, catalogs, find_homes(graph, target))
    checked, checks = add_checks(graph)
    pieces = cut_at_pins(checked, target)
    simpler = simplify(pieces.graph)
    egraph = pieces.join(simpler, as_written(simpler))
    lead, candidates = lead_candidates(egraph, site)
    selection = select(candidates, wanted_outputs(egraph), lambda kernel: kernel.estimate, passes=0)
    placement = place(egraph, make_cover(egraph, selection, catalogs[lead].backend.roofline), lead, site)
    return finish_plan(graph, site, Options("strict", 0), checks, egraph, placement, {"rules": {}}, {})
