"""Compiles without a search, for eager mode: no e-graph, no timing, and each array takes its best kernel at once."""

from zyxc.compiler.assemble.finish import finish_plan
from zyxc.compiler.egraph.egraph import as_written
from zyxc.compiler.extract.extraction import make_extraction, wanted_outputs
from zyxc.compiler.extract.select import select
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.lowering.pipeline import lower_graph
from zyxc.compiler.options import Options
from zyxc.compiler.passes.preprocess import start_plan
from zyxc.compiler.placement.place import lead_candidates, place
from zyxc.compiler.placement.topology import Topology
from zyxc.compiler.plan import Plan
from zyxc.compiler.profiler import KernelStore
from zyxc.compiler.target import Target


def compile_greedily(
    graph: Graph, target: Target, kernels: KernelStore | None = None, *, fuses: bool = True
) -> Plan:
    """`graph` is canonical. No rule is applied, so the plan meets strict numerics.

    Unless it `fuses`, each op outside of loops has a kernel of its own, which reads its operands through their views.
    """
    lowered = lower_graph(graph, "strict")
    if (graph := lowered.graph).has_control_flow:
        # Here, so that eager mode loads it only for a loop.
        from zyxc.compiler.autotune.call_timer import CallTimer
        from zyxc.compiler.loops.pipeline import compile_loops

        def region(graph: Graph, target: Target, options: Options) -> Plan:
            return compile_greedily(graph, target, kernels)

        timer = CallTimer.of(target, None)
        return lowered.as_written(
            compile_loops(lowered, target, Options("strict", 0), region, {}, {}, timer, kernels)
        )
    site = Topology.of(graph, target, kernels=kernels)
    start = start_plan(graph, site)
    egraph = start.joined(as_written(start.simpler, fuses=fuses))
    lead, candidates = lead_candidates(egraph, site)
    selection = select(candidates, wanted_outputs(egraph), lambda kernel: kernel.estimate, passes=0)
    extraction = make_extraction(egraph, selection, site.catalogs[lead].backend.roofline)
    placement = place(egraph, extraction, lead, site)
    return lowered.as_written(finish_plan(start, Options("strict", 0), egraph, placement, {"rules": {}}, {}))
