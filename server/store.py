"""The plan cache together with its index, as whoever compiles uses them."""

from pathlib import Path

from zyxc.server.cache_key import CacheKey
from zyxc.server.database import Database, Entry
from zyxc.server.log import log
from zyxc.server.plan_cache import PlanCache, StoredPlan

MAX_UNSAVED_PLANS = 8


class Store:
    def __init__(self, home: Path) -> None:
        self.cache = PlanCache(home)
        self.database = Database(home)
        self._unsaved: dict[str, bytes] = {}

    def publish(self, key: CacheKey, stored: StoredPlan) -> None:
        """If the disk will not take the plan, it stays in memory for those who are about to fetch it."""
        self._unsaved.pop(key.id, None)
        try:
            self.cache.write(key.id, stored.data)
        except OSError as error:
            log.warning("the plan is not cached, since %s cannot be written: %s", self.cache.folder, error)
            self._unsaved[key.id] = stored.data
            if len(self._unsaved) > MAX_UNSAVED_PLANS:
                del self._unsaved[next(iter(self._unsaved))]
        else:
            self.database.add_plan(key, stored.plan.options.budget, len(stored.data))

    def read(self, id: str) -> bytes | None:
        if data := self._unsaved.get(id):
            return data
        return stored.data if (stored := self.cache.read(id)) else None

    def entries(self) -> list[Entry]:
        return [entry for entry in self.database.plans() if self.cache.path(entry.key.id).exists()]

    def miss_reason(self, key: CacheKey, budget: float) -> str:
        """Names the part of the key in which the nearest plan differs, or else `budget` or `file`."""
        reasons = [_differences(entry, key, budget) for entry in self.database.plans(key.graph)]
        return min(reasons, key=len, default=["graph"])[-1]

    def clear(self) -> int:
        self.database.clear()
        return self.cache.clear()


def _differences(entry: Entry, key: CacheKey, budget: float) -> list[str]:
    """The last is the one to report."""
    stored = entry.key.parts
    parts = [name for name, part in key.parts.items() if stored[name] != part]
    return ["budget" if entry.budget < budget else "file", *parts]
