"""A user's `PlanStore`: the plan cache with its index. All of it may be deleted at any time."""

import threading
from collections import Counter
from pathlib import Path

from zyxc.server.jobs.hardware import can_check_more
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.interface import PlanFile, PlanOrigin, nearest_difference
from zyxc.server.store.local_index import Database, IndexEntry
from zyxc.server.store.plan_cache import PlanCache, StoredPlan

MAX_UNSAVED_PLANS = 8


class LocalStore:
    def __init__(self, home: Path) -> None:
        self.cache = PlanCache(home)
        self.database = Database(home)
        self._unsaved: dict[str, StoredPlan] = {}
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()

    def find(self, key: CacheKey, budget: float) -> PlanFile | None:
        stored = self._stored(key.id)
        return PlanFile.of(stored) if stored and self.cache.serves(stored.plan, key, budget) else None

    def read(self, id: str) -> PlanFile | None:
        return PlanFile.of(stored) if (stored := self._stored(id)) else None

    def publish(self, key: CacheKey, stored: StoredPlan, origin: PlanOrigin | None = None) -> None:
        """If the disk will not take the plan, it stays in memory for those who are about to fetch it."""
        self._unsaved.pop(key.id, None)
        if self.cache.write(key.id, stored.data):
            self.database.add_plan(key, stored.plan.options.budget, len(stored.data))
        else:
            self._unsaved[key.id] = stored
            if len(self._unsaved) > MAX_UNSAVED_PLANS:
                del self._unsaved[next(iter(self._unsaved))]

    def entries(self) -> list[IndexEntry]:
        return [entry for entry in self.database.plans() if self.cache.path(entry.key.id).exists()]

    def unlisted_pins(self) -> list[str]:
        """The index may have been deleted, and a pin must still be found to be lifted."""
        listed = {entry.key.id for entry in self.entries()}
        return [id for id in self.cache.pinned() if id not in listed and self.cache.path(id).exists()]

    def miss_reason(self, key: CacheKey, budget: float) -> str:
        if (stored := self._stored(key.id)) and can_check_more(stored.plan.report, key.target):
            return "check"
        others = ((entry.key, entry.budget) for entry in self.database.plans(key.graph))
        return nearest_difference(key, budget, others)

    def count(self, event: str) -> None:
        with self._counting:
            self._counts[event] += 1

    def count_hit(self, key: CacheKey) -> None:
        self.count("hits")

    def counts(self) -> dict[str, float]:
        with self._counting:
            return dict(self._counts)

    def clear(self) -> int:
        self.database.clear()
        return self.cache.clear()

    def close(self) -> None:
        """It holds nothing open."""

    def _stored(self, id: str) -> StoredPlan | None:
        return self._unsaved.get(id) or self.cache.read(id)
