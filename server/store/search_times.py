"""How long each plan's searches took, and from that, how long a request would have waited had it missed."""

from collections.abc import Sequence
from typing import NamedTuple

from zyxc.server.store.sql import Execute


class SearchTime(NamedTuple):
    budget: float
    seconds: float
    tuning_seconds: float
    """The part of `seconds` that went to timing kernels, which a smaller budget would have cut short."""


def record_search(execute: Execute, id: str, search: SearchTime) -> None:
    """The first search with a budget stands, since a later one finds its timings stored."""
    execute("INSERT INTO searches VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", (id, *map(float, search)))


def read_searches(execute: Execute, id: str) -> list[SearchTime]:
    """An earlier release kept only the longest wait. All of that may have been tuning, as far as the budget goes."""
    rows = execute("SELECT budget, seconds, tuning_seconds FROM searches WHERE plan = ?", (id,))
    earlier = execute("SELECT budget, seconds FROM plans WHERE id = ? AND seconds > 0", (id,))
    return [
        *map(SearchTime._make, rows),
        *(SearchTime(budget, seconds, min(budget, seconds)) for budget, seconds in earlier if not rows),
    ]


def expected_wait(searches: Sequence[SearchTime], budget: float) -> float:
    """The time of the search with this budget, or else of the next larger, less the tuning that would not fit.

    Only a pinned plan serves a budget beyond all its searches, and it is credited with the last of them.
    """
    if not searches:
        return 0.0
    search = min((each for each in searches if each.budget >= budget), default=max(searches))
    if search.budget <= budget:
        return search.seconds
    return search.seconds - max(0.0, search.tuning_seconds - budget)
