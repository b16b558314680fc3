"""Which plans go when a user's cache or a team's store is past its size."""

from collections.abc import Iterable
from typing import NamedTuple


class CacheEntry(NamedTuple):
    """A plan that takes room."""

    id: str
    bytes: int
    last_used: float
    is_pinned: bool


def choose_evicted(plans: Iterable[CacheEntry], max_bytes: int, spared: str) -> list[CacheEntry]:
    """The least recently used, until the rest fit. Never a pinned plan, nor `spared`, which someone awaits."""
    oldest_first = sorted(plans, key=lambda plan: plan.last_used)
    excess = sum(plan.bytes for plan in oldest_first) - max_bytes
    evicted = []
    for plan in oldest_first:
        if excess > 0 and not plan.is_pinned and plan.id != spared:
            evicted.append(plan)
            excess -= plan.bytes
    return evicted
