"""Hands the compiler this machine's stopwatch and stored timings. Workers and embedded compiles run this."""

from collections.abc import Callable

from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.plan_file import encode_plan
from zyxc.compiler.target import Target
from zyxc.runtime.host import can_run, host_target
from zyxc.runtime.stopwatch import CpuStopwatch
from zyxc.server.database import Database, StoredTimings
from zyxc.server.digest import compiler_digest
from zyxc.server.plan_cache import StoredPlan


def search(
    graph: Graph, target: Target, options: Options, database: Database, progress: Callable[[str], None]
) -> StoredPlan:
    stopwatch = CpuStopwatch(target) if can_measure(target) else None
    timings = StoredTimings(database, compiler_digest())
    plan = compile_graph(graph, target, options, stopwatch, timings, progress)
    return StoredPlan(plan, encode_plan(plan))


def can_measure(target: Target) -> bool:
    """Whether timings taken on this machine are true of `target`."""
    if target.device != "cpu" or not can_run(target):
        return False
    host = host_target()
    is_generic = target.model == "generic" or target.model.startswith("x86-64")
    return target.threads <= host.threads and (is_generic or target.model == host.model)
