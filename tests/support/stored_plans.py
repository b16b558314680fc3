"""Plans to fill a store with: one real one, and variants of it that cost no compile."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

from service_harness import small_graph

from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.plan.file import encode_plan
from zyxc.server.jobs.admission import admit
from zyxc.server.protocol.limits import RequestLimits
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.plan_store import PlanOrigin
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.store.team import TeamStore


def admitted(scale=2, budget=0, target="cpu"):
    body = {"graph": small_graph(scale=scale), "targets": [target], "options": {"budget": budget}}
    return admit(json.dumps(body).encode(), RequestLimits())


@cache
def real_plan():
    key, _, request = admitted()
    return compile_graph(read_graph(json.loads(request)["graph"]).graph, key.target, Options(budget=0))


def key_of(name="a"):
    return CacheKey(name * 64, real_plan().target, "default")


def variant(key, code="first", budget=0, cost="estimated", microseconds=1.0):
    """Its report's `code` tells it from others."""
    plan = real_plan()
    kernels = tuple(replace(kernel, source=code) for kernel in plan.kernels)
    report = plan.report | {
        "code": code,
        "microseconds": microseconds,
        "kernels": [each | {"cost": cost} for each in plan.report["kernels"]],
    }
    options = Options(budget=budget)
    plan = replace(plan, hash=key.graph, target=key.target, kernels=kernels, options=options, report=report)
    return StoredPlan(plan, encode_plan(plan))


def publish(store, key, code="first", budget=0, is_timed=False, seconds=0, tuning_seconds=0):
    """As a plan that has beaten the present version."""
    incumbent = store.find(key, 0)
    stored = variant(key, code, budget, "measured" if is_timed else "estimated")
    store.publish(key, stored, PlanOrigin(incumbent and incumbent.digest, is_timed, seconds, tuning_seconds))
    return stored


def codes(store, key):
    """Of the present version and its predecessor."""
    return [json.loads(version.file.report)["code"] for version in store.versions(key.id)]


def publish_successor(home, report):
    """As a worker does when its search has won."""
    with closing(TeamStore(SqliteEngine(home))) as store:
        plan = StoredPlan.decode(store.read(report["plan"]).data).plan
        kernels = tuple(replace(kernel, source=f"{kernel.source}\n") for kernel in plan.kernels)
        launches = [{**launch, "schedule": "a better one"} for launch in plan.report["kernels"]]
        plan = replace(plan, kernels=kernels, report={**plan.report, "kernels": launches})
        key = CacheKey(plan.hash, plan.target, plan.options.numerics)
        store.publish(key, StoredPlan(plan, encode_plan(plan)), PlanOrigin(incumbent=report["digest"]))
