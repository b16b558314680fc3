"""What a user's cache and a team's store have in common, which is all that a `Service` and a `JobRunner` need."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from zyxc.compiler.plan import Plan
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.cache_miss import find_miss_reason
from zyxc.server.store.inventory.labels import Labels
from zyxc.server.store.inventory.outline import PlanOutline, write_outline
from zyxc.server.store.measurements import SqlMeasurements
from zyxc.server.store.search_times import SearchTime, record_search
from zyxc.server.store.sql import Execute
from zyxc.server.store.stored_plan import PlanFile, StoredPlan


class PlanOrigin(NamedTuple):
    """How a plan came about."""

    incumbent: str | None = None
    """The digest of the version that its search had to beat."""
    is_timed: bool = False
    """Whether the worker's hardware matched the target."""
    seconds: float = 0
    """How long the search took."""
    tuning_seconds: float = 0
    """How much of that went to timing kernels."""
    is_idle_work: bool = False
    """Whether no client had asked for it."""


class PlanStore(ABC):
    """`execute` runs a statement on a database that has the tables of `schema`."""

    home: Path | None = None
    """Where workers keep the kernels that they build. Without one, each keeps them only while it lasts."""

    def __init__(self, execute: Execute) -> None:
        self._execute = execute
        self.measurements = SqlMeasurements(execute)
        self.labels = Labels(execute)

    @abstractmethod
    def find(self, key: CacheKey, budget: float) -> PlanFile | None:
        """The plan under `key`, if it is whole and serves `budget`."""

    @abstractmethod
    def read(self, id: str) -> PlanFile | None: ...

    @abstractmethod
    def ids_starting(self, prefix: str) -> list[str]:
        """Of the plans whose id or graph's hash starts with these hexadecimal digits."""

    @abstractmethod
    def publish(self, key: CacheKey, stored: StoredPlan, origin: PlanOrigin) -> None: ...

    @abstractmethod
    def count(self, event: str) -> None: ...

    @abstractmethod
    def counts(self) -> Mapping[str, float]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def count_hit(self, key: CacheKey, budget: float = 0) -> None:
        """Also credits the time that a request with this budget would have waited."""

    def graphs_starting(self, prefix: str) -> list[str]:
        """The hashes that start with these hexadecimal digits."""
        return [
            graph for (graph,) in self._execute("SELECT graph FROM plans WHERE graph LIKE ?", (f"{prefix}%",))
        ]

    def indexed(self, graph: str | None = None) -> dict[CacheKey, float]:
        """The budget of each plan of one graph, or of all. The most recently used come first."""
        condition, parameters = ("", ()) if graph is None else ("WHERE graph = ?", (graph,))
        rows = self._execute(
            f"SELECT graph, target, numerics, compiler, budget FROM plans {condition} ORDER BY last_used DESC",
            parameters,
        )
        return {CacheKey.from_parts(*parts): budget for *parts, budget in rows}

    def miss_reason(self, key: CacheKey, budget: float) -> str:
        return find_miss_reason(key, budget, self.indexed(key.graph), self._plan_to_check(key))

    def _plan_to_check(self, key: CacheKey) -> Plan | None:
        """The plan under `key`, in a store that compiles an unchecked plan again before it serves it."""
        return None


def add_to_index(
    execute: Execute, key: CacheKey, outline: PlanOutline, budget: float, origin: PlanOrigin
) -> None:
    execute(
        "INSERT INTO plans (id, graph, target, numerics, compiler, last_used) VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO NOTHING",
        (key.id, *key.parts.values(), time.time()),
    )
    write_outline(execute, key, outline)
    if origin.seconds:
        record_search(execute, key.id, SearchTime(budget, origin.seconds, origin.tuning_seconds))
