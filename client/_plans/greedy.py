"""Plans that keep a graph as it was written, made in this process: for eager mode, and behind an accuracy guard."""

from zyxc.compiler.ir.canonical import structural_hash
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import encode_plan
from zyxc.compiler.plan.written import graph_of
from zyxc.compiler.target import Target
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.digest import compiler_digest
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.system.home import find_home
from zyxc.server.system.log import log


def greedy_plan(graph: Graph, target: Target) -> Plan:
    # It counts as another compiler's work, so that no search ever takes it for its own.
    key = CacheKey(structural_hash(graph), target, "strict", f"{compiler_digest()} greedy")
    cache = PlanCache(find_home())
    if (plan := cache.find(key, budget=0)) is None:
        from zyxc.compiler.greedy import compile_greedily  # Here, since a warm cache needs no compiler.
        from zyxc.server.store.built_kernels import BuiltKernels

        plan = compile_greedily(graph, key.target, BuiltKernels(cache.home))
        cache.write(key.id, encode_plan(plan))
    return plan


def plan_as_written(plan: Plan) -> Plan:
    """For the calls of `plan` whose accuracy guard trips."""
    log.info("graph %.12s: regrouping loses accuracy on some inputs, which run as written", plan.hash)
    return greedy_plan(graph_of(plan), plan.target)
