"""Whether a cached plan serves a request, and the `miss_reason` that a report gives when none does."""

from collections.abc import Mapping

from zyxc.compiler.plan import Plan
from zyxc.server.jobs.hardware import can_check_more
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.digest import compiler_digest

MISS_REASONS = {
    "graph": "a new graph",
    "target": "the cached plan is for another target",
    "numerics": "the cached plan has other numerics",
    "compiler": "the cached plan is from another build of zyxc",
    "budget": "the cached plan had a smaller budget",
    "check": "the cached plan's kernels could not be checked, and now they can",
    "file": "the cached plan was evicted, lost or damaged",
}


def is_sufficient(plan: Plan, key: CacheKey, budget: float) -> bool:
    """Whether a new search on this machine would add nothing to the plan that is stored under `key`."""
    return plan.options.budget >= budget and not _needs_check(plan, key)


def find_miss_reason(
    key: CacheKey, budget: float, indexed: Mapping[CacheKey, float], cached: Plan | None
) -> str:
    """One of `MISS_REASONS`: the part of the key in which the nearest plan differs, or else what that plan lacks.

    `indexed` has the budget of each known plan of the same graph. `cached` is the plan under `key` itself, if
    it is this machine's to check.
    """
    if cached and _needs_check(cached, key):
        return "check"
    # The first reason counts only where no part differs.
    reasons = [
        [
            "budget" if its_budget < budget else "file",
            *(name for name, part in key.parts.items() if other.parts[name] != part),
        ]
        for other, its_budget in indexed.items()
    ]
    return min(reasons, key=len, default=["graph"])[-1]


def _needs_check(plan: Plan, key: CacheKey) -> bool:
    # A copy of a server's plan is the server's to check.
    return key.compiler == compiler_digest() and can_check_more(plan.report, plan.target)
