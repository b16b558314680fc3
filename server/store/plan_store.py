"""What a `Service` and a `Runner` need of the place where plans are kept: a user's cache, or a team's store."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.measurements import Measurements
from zyxc.server.store.plan_cache import StoredPlan


class PlanFile(NamedTuple):
    """A plan that has been checked, in the form in which it is handed out."""

    digest: str
    """The SHA-256 of `data`."""
    data: bytes
    report: bytes
    """As JSON, without `seconds`, which is each request's own."""

    @classmethod
    def of(cls, stored: StoredPlan) -> "PlanFile":
        report = {name: value for name, value in stored.plan.report.items() if name != "seconds"}
        text = json.dumps(report, separators=(",", ":"))
        return cls(hashlib.sha256(stored.data).hexdigest(), stored.data, text.encode())


class PlanOrigin(NamedTuple):
    """How a plan came about."""

    rival: str | None = None
    """The digest of the version that its search had to beat."""
    is_timed: bool = False
    """Whether the worker's hardware matched the target."""
    seconds: float = 0
    """How long a client had to wait for the search."""


class PlanStore(Protocol):
    @property
    def database(self) -> Measurements: ...

    def find(self, key: CacheKey, budget: float) -> PlanFile | None:
        """The plan under `key`, if it is whole and serves `budget`."""

    def read(self, id: str) -> PlanFile | None: ...

    def publish(self, key: CacheKey, stored: StoredPlan, origin: PlanOrigin) -> None: ...

    def miss_reason(self, key: CacheKey, budget: float) -> str: ...

    def count(self, event: str) -> None: ...

    def count_hit(self, key: CacheKey) -> None: ...

    def counts(self) -> Mapping[str, float]: ...

    def close(self) -> None: ...


def nearest_difference(key: CacheKey, budget: float, others: Iterable[tuple[CacheKey, float]]) -> str:
    """Names the part of the key in which the nearest plan of its graph differs, or else `budget` or `file`."""
    # The first reason counts only where no part differs.
    reasons = [
        [
            "budget" if its_budget < budget else "file",
            *(name for name, part in key.parts.items() if other.parts[name] != part),
        ]
        for other, its_budget in others
    ]
    return min(reasons, key=len, default=["graph"])[-1]
