"""A user's `PlanStore`: the plan cache with its index. All of it may be deleted at any time."""

import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from zyxc.compiler.plan import Plan
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.eviction import CacheEntry
from zyxc.server.store.folder_cache import BLOB_FOLDERS, BlobCache
from zyxc.server.store.inventory.outline import PlanOutline, read_outline, write_outline
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.store.plan_store import PlanOrigin, PlanStore, add_to_index
from zyxc.server.store.search_times import expected_wait, read_searches
from zyxc.server.store.sqlite_engine import CacheIndex
from zyxc.server.store.stored_plan import PlanFile, StoredPlan

MAX_UNSAVED_PLANS = 8


class CachedPlan(NamedTuple):
    file: CacheEntry
    key: CacheKey | None = None
    """None if the index lacks the plan: eager mode adds nothing to it, and it may have been deleted."""
    budget: float = 0
    served_as: str | None = None
    """For a copy of a server's plan, the id that it has there."""
    label: str | None = None
    outline: PlanOutline | None = None
    """None if an earlier release indexed it."""

    @property
    def ids(self) -> tuple[str, ...]:
        """All that it is known by, its graph's hash included."""
        return tuple(filter(None, (self.file.id, self.served_as, self.key.graph if self.key else None)))


class LocalStore(PlanStore):
    def __init__(self, home: Path) -> None:
        self.cache = PlanCache(home)
        self.index = CacheIndex(home)
        super().__init__(self.index.execute)
        self.home = home
        self._unsaved: dict[str, StoredPlan] = {}
        self._latest: tuple[StoredPlan, PlanFile | None] | None = None
        """A new plan is asked for twice at once, and a large one takes a second to decode."""
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._counting = threading.Lock()

    def find(self, key: CacheKey, budget: float) -> PlanFile | None:
        stored = self._stored(key.id)
        return self._file(stored) if stored and self.cache.serves(stored.plan, key, budget) else None

    def read(self, id: str) -> PlanFile | None:
        return self._file(stored) if (stored := self._stored(id)) else None

    def ids_starting(self, prefix: str) -> list[str]:
        cached = [plan.file.id for plan in self.plans() if any(id.startswith(prefix) for id in plan.ids)]
        return [*cached, *(id for id in list(self._unsaved) if id.startswith(prefix))]

    def publish(self, key: CacheKey, stored: StoredPlan, origin: PlanOrigin | None = None) -> None:
        """If the disk will not take the plan, it stays in memory for those who are about to fetch it."""
        self._unsaved.pop(key.id, None)
        self._latest = stored, None
        if self.cache.write(key.id, stored.data):
            plan, budget = stored.plan, stored.plan.options.budget
            add_to_index(self._execute, key, PlanOutline.of(plan), budget, origin or PlanOrigin())
            statement = "UPDATE plans SET budget = ?, last_used = ?, served_as = ? WHERE id = ?"
            self._execute(statement, (budget, time.time(), plan.report.get("plan"), key.id))
        else:
            self._unsaved[key.id] = stored
            if len(self._unsaved) > MAX_UNSAVED_PLANS:
                del self._unsaved[next(iter(self._unsaved))]

    def plans(self) -> list[CachedPlan]:
        """The most recently used first."""
        rows = self._execute(
            "SELECT id, graph, target, numerics, compiler, budget, served_as, label, outline"
            " FROM plans LEFT JOIN labels ON plan = COALESCE(served_as, id)"
        )
        indexed = {
            id: (CacheKey.from_parts(*parts), budget, served_as, label, text and PlanOutline.from_text(text))
            for id, *parts, budget, served_as, label, text in rows
        }
        files = sorted(self.cache.entries(), key=lambda file: -file.last_used)
        return [CachedPlan(file, *indexed.get(file.id, ())) for file in files]

    def outline(self, key: CacheKey) -> PlanOutline:
        """For a plan that an earlier release indexed. To read it here is no use of it."""
        try:
            outline = read_outline(self.cache.path(key.id).read_bytes())
        except OSError:
            return PlanOutline()
        write_outline(self._execute, key, outline)
        return outline

    def count(self, event: str, amount: float = 1) -> None:
        with self._counting:
            self._counts[event] += amount

    def count_hit(self, key: CacheKey, budget: float = 0) -> None:
        self.count("hits")
        self.count("saved_seconds", expected_wait(read_searches(self._execute, key.id), budget))

    def counts(self) -> dict[str, float]:
        with self._counting:
            return dict(self._counts)

    def clear(self) -> int:
        self.index.clear()
        for name in BLOB_FOLDERS:
            BlobCache(self.cache.home, name).clear()
        return self.cache.clear()

    def close(self) -> None:
        """It holds nothing open."""

    def _plan_to_check(self, key: CacheKey) -> Plan | None:
        return stored.plan if (stored := self._stored(key.id)) else None

    def _stored(self, id: str) -> StoredPlan | None:
        return self._unsaved.get(id) or self.cache.read(id, self._latest[0] if self._latest else None)

    def _file(self, stored: StoredPlan) -> PlanFile:
        known, file = self._latest or (None, None)
        if file is None or known is not stored:
            self._latest = stored, (file := PlanFile.of(stored))
        return file
