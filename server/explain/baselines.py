"""Times a plan in turns with its graph as written, which no search has seen."""

from collections.abc import Iterator

from zyxc.compiler.greedy import compile_greedily
from zyxc.compiler.ir.control import all_nodes
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.primitives.attributes import Looping
from zyxc.compiler.plan import Plan
from zyxc.compiler.profiler import KernelStore
from zyxc.compiler.report.formula import trip_count
from zyxc.runtime.profiling.plans import least_seconds, race
from zyxc.server.explain.gain import Timings
from zyxc.server.jobs.hardware import measures, this_machine

SAMPLING_SHARE = 0.2
"""Of the budget, for samples beyond the fewest."""


def time_baselines(
    graph: Graph, plan: Plan, budget: float, kernels: KernelStore | None = None
) -> Timings | None:
    """None if the plan cannot be timed here, or if the fewest calls of it would take longer than `budget`."""
    if (
        not (budget and _is_timed_here(plan) and _runs_on_any_input(graph, plan))
        or least_seconds(plan) > budget
    ):
        return None
    plans = dict(_baselines(graph, plan, kernels)) | {"chosen": plan}
    timings = race(graph, list(plans.values()), SAMPLING_SHARE * budget)
    return dict(zip(plans, timings, strict=True)) if timings else None


def _baselines(graph: Graph, plan: Plan, kernels: KernelStore | None) -> Iterator[tuple[str, Plan]]:
    """Control flow is always compiled with its statements fused."""
    if not graph.has_control_flow:
        yield "unfused", compile_greedily(graph, plan.target, kernels, fuses=False)
    yield "fused", compile_greedily(graph, plan.target, kernels)


def _is_timed_here(plan: Plan) -> bool:
    if not measures(this_machine(), plan.target):
        return False
    if "cuda" not in plan.target.devices:
        return True
    from zyxc.runtime.cuda.device import current_gpu  # Here, so that a plan for the CPU starts no GPU.

    return current_gpu().is_hardware


def _runs_on_any_input(graph: Graph, plan: Plan) -> bool:
    """On made-up inputs, a loop whose length the data decides might never end. No file holds a user's function."""
    loops = (node.attrs for node in all_nodes(graph) if isinstance(node.attrs, Looping))
    trips = (trip_count(loop.index, is_conditional=loop.is_conditional) for loop in loops)
    return None not in trips and not plan.calls_its_user
