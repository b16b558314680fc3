"""A team's `PlanStore`, on any `SqlEngine`: plans with their versions, uses and pins, under a size cap."""

import hashlib
import threading
import time
from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from zyxc.compiler.ir.errors import BadInputError, BadValueError
from zyxc.compiler.plan import Plan
from zyxc.server.protocol import NotFoundError
from zyxc.server.store.cache_key import CacheKey, is_plan_id
from zyxc.server.store.eviction import CacheEntry, choose_evicted
from zyxc.server.store.inventory.listing import (
    Listing,
    PlanQuery,
    add_missing_outlines,
    count_plans,
    list_plans,
)
from zyxc.server.store.inventory.outline import PlanOutline
from zyxc.server.store.plan_store import PlanOrigin, PlanStore, add_to_index
from zyxc.server.store.schema import PRESENT_VERSIONS, migrate
from zyxc.server.store.sql import Execute, SqlEngine
from zyxc.server.store.stored_plan import PlanFile, StoredPlan
from zyxc.server.store.usage import UsageRecorder
from zyxc.server.system.log import log

MAX_STORE_BYTES = 10 << 30
MAX_MEMORY_BYTES = 32 << 20
"""For the plans that were last asked for."""
KEPT_VERSIONS = 2
MAX_FRUITLESS = 2
"""After this many idle searches in a row that found nothing better, a plan is left alone."""

_TABLES = ("plans", "versions", "rolled_back", "searches", "labels", "timings", "passes", "counts", "workers")
_OWE_SEARCH = "UPDATE plans SET budget = ?, fruitless = 0 WHERE id = ? AND budget < ?"


class PlanVersion(NamedTuple):
    version: int
    cost: str
    microseconds: float
    created: float
    file: PlanFile


class TeamStore(PlanStore):
    """Any thread may call it, and any number of processes may share its database. It owns `engine`."""

    def __init__(self, engine: SqlEngine, max_bytes: int = MAX_STORE_BYTES) -> None:
        try:
            migrate(engine)
        except BaseException:
            engine.close()
            raise
        super().__init__(engine.execute)
        self.engine = engine
        self.usage = UsageRecorder(engine)
        self.max_bytes = max_bytes
        self._recent = _RecentFiles()
        self._loading = threading.Lock()

    def find(self, key: CacheKey, budget: float) -> PlanFile | None:
        """A pinned plan serves any budget, since no search could replace it."""
        return self._present(key.id, budget)

    def pinned_keys(self, key: CacheKey) -> list[CacheKey]:
        """Those of the pinned plans for the same request, whichever compiler made them. Its own comes first."""
        rows = self.engine.execute(
            "SELECT compiler FROM plans WHERE graph = ? AND target = ? AND numerics = ? AND pinned = 1"
            " ORDER BY compiler = ? DESC, last_used DESC",
            tuple(key.parts.values()),
        )
        return [replace(key, compiler=compiler) for (compiler,) in rows]

    def read(self, id: str) -> PlanFile | None:
        return self._present(id, 0) if is_plan_id(id) else None

    def ids_starting(self, prefix: str) -> list[str]:
        statement = "SELECT id FROM plans WHERE id LIKE ? OR graph LIKE ?"
        return [id for (id,) in self.engine.execute(statement, [f"{prefix}%"] * 2)]

    def publish(self, key: CacheKey, stored: StoredPlan, origin: PlanOrigin) -> None:
        """Makes `stored` the present version, unless the present one has a right to stay."""
        self.usage.flush()  # Eviction goes by the latest uses.
        id, budget, outline = key.id, float(stored.plan.options.budget), PlanOutline.of(stored.plan)
        with self.engine.transaction() as execute:
            add_to_index(execute, key, outline, budget, origin)
            present = execute(
                f"SELECT version, digest, code, pinned, timed FROM {PRESENT_VERSIONS} WHERE id = ?", (id,)
            )
            code = _code_digest(stored.plan)
            if not present:
                execute("UPDATE plans SET budget = 0, timed = 0, fruitless = 0 WHERE id = ?", (id,))
                _add_version(execute, id, stored, code)
            else:
                [(version, digest, present_code, is_pinned, timed)] = present
                if is_pinned or digest != origin.incumbent:  # In the second case the two were never raced.
                    return
                was_rolled_back = execute("SELECT 1 FROM rolled_back WHERE plan = ? AND code = ?", (id, code))
                if not was_rolled_back and (origin.is_timed or not timed):
                    _add_version(execute, id, stored, code, version if code == present_code else None)
            if not origin.is_timed:  # A matching worker now owes it this budget, whatever it found before.
                execute(_OWE_SEARCH, (budget, id, budget))
            for column, least in (("budget", budget), ("timed", budget if origin.is_timed else 0.0)):
                execute(f"UPDATE plans SET {column} = ? WHERE id = ? AND {column} < ?", (least, id, least))
            if origin.seconds and not origin.is_idle_work:  # Somebody waited for it.
                execute("UPDATE plans SET last_used = ? WHERE id = ?", (time.time(), id))
            self._evict(execute, spared=id)

    def owe_search(self, key: CacheKey, budget: float) -> None:
        """Lets an estimated plan serve `budget`, until a worker of its hardware has searched for that long."""
        self.engine.execute(_OWE_SEARCH, (budget, key.id, budget))

    def plans(self, limit: int, offset: int = 0, query: PlanQuery | None = None) -> list[Listing]:
        """Without a `query`, the most recently used first."""
        self.usage.flush()
        add_missing_outlines(self.engine.execute)
        return list_plans(self.engine.execute, query or PlanQuery(), limit, offset)

    def count_plans(self, query: PlanQuery) -> int:
        return count_plans(self.engine.execute, query)

    def versions(self, id: str) -> list[PlanVersion]:
        """The present version, and then its predecessor if it has one."""
        _require(self.engine.execute, id)
        rows = self.engine.execute(
            "SELECT version, cost, microseconds, created, digest FROM versions WHERE plan = ? ORDER BY version DESC",
            (id,),
        )
        return [PlanVersion._make((*row, file)) for *row, digest in rows if (file := self._file(id, digest))]

    def pin(self, id: str, is_pinned: bool = True) -> None:
        with self.engine.transaction() as execute:
            _require(execute, id)
            execute("UPDATE plans SET pinned = ? WHERE id = ?", (int(is_pinned), id))

    def roll_back(self, id: str) -> None:
        """Drops the present version for its predecessor. A later search that finds the same code is ignored."""
        self.versions(id)  # This drops a damaged one.
        with self.engine.transaction() as execute:
            rows = execute("SELECT version, code FROM versions WHERE plan = ? ORDER BY version DESC", (id,))
            if len(rows) < KEPT_VERSIONS:
                raise BadValueError(f"plan {id} has no earlier version to roll back to")
            version, code = rows[0]
            execute("UPDATE plans SET fruitless = ? WHERE id = ?", (MAX_FRUITLESS, id))
            execute("INSERT INTO rolled_back VALUES (?, ?) ON CONFLICT DO NOTHING", (id, code))
            execute("DELETE FROM versions WHERE plan = ? AND version = ?", (id, version))

    def count(self, event: str) -> None:
        self.usage.count(event)

    def count_hit(self, key: CacheKey, budget: float = 0) -> None:
        self.usage.count_hit(key.id, budget)

    def counts(self) -> dict[str, float]:
        return self.usage.counts()

    def check(self) -> None:
        """Reads the first row of each table, which is as quick in a full store as in an empty one."""
        self.engine.check("SELECT " + ", ".join(f"EXISTS (SELECT * FROM {table})" for table in _TABLES))

    def close(self) -> None:
        self.usage.close()
        self.engine.close()

    def _present(self, id: str, budget: float) -> PlanFile | None:
        statement = f"SELECT digest FROM {PRESENT_VERSIONS} WHERE id = ? AND (pinned = 1 OR budget >= ?)"
        for _ in range(KEPT_VERSIONS + 1):  # A version may prove damaged, or be replaced meanwhile.
            if not (rows := self.engine.execute(statement, (id, float(budget)))):
                break
            if file := self._file(id, rows[0][0]):
                return file
        return None

    def _file(self, id: str, digest: str) -> PlanFile | None:
        if file := self._recent.get(digest):
            return file
        with self._loading:  # So that a crowd that wants one plan decodes it once.
            return self._recent.get(digest) or self._load(id, digest)

    def _load(self, id: str, digest: str) -> PlanFile | None:
        rows = self.engine.execute("SELECT data FROM versions WHERE plan = ? AND digest = ?", (id, digest))
        if not rows:
            return None
        if isinstance(data := rows[0][0], bytes) and hashlib.sha256(data).hexdigest() == digest:
            try:
                return self._recent.add(PlanFile.of(StoredPlan.decode(data)))
            except BadInputError as error:  # It is whole, so another build of zyxc can read it.
                log.warning("plan %s cannot be read: %s", id, error)
                return None
        log.error("a version of plan %s is damaged, and is dropped; its pin and other versions stay", id)
        self.count("damaged")
        with self.engine.transaction() as execute:
            # If it is the present version, the search that it came from is owed again.
            if execute(f"SELECT 1 FROM {PRESENT_VERSIONS} WHERE id = ? AND digest = ?", (id, digest)):
                execute("UPDATE plans SET timed = 0, fruitless = 0 WHERE id = ?", (id,))
            execute("DELETE FROM versions WHERE plan = ? AND digest = ?", (id, digest))
        return None

    def _evict(self, execute: Execute, spared: str) -> None:
        [(total,)] = execute("SELECT COALESCE(SUM(bytes), 0) FROM versions")
        if total <= self.max_bytes:
            return
        rows = execute(
            "SELECT id, SUM(bytes), last_used, pinned FROM plans JOIN versions ON plan = id"
            " GROUP BY id, last_used, pinned"
        )
        for plan in choose_evicted(map(CacheEntry._make, rows), self.max_bytes, spared):
            execute("DELETE FROM plans WHERE id = ?", (plan.id,))
            execute("DELETE FROM labels WHERE plan = ?", (plan.id,))


class _RecentFiles:
    """By digest, so that nothing here is ever out of date."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, PlanFile] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, digest: str) -> PlanFile | None:
        with self._lock:
            if digest in self._files:
                self._files.move_to_end(digest)
            return self._files.get(digest)

    def add(self, file: PlanFile) -> PlanFile:
        with self._lock:
            self._files[file.digest] = file
            total = sum(len(each.data) + len(each.report) for each in self._files.values())
            while total > MAX_MEMORY_BYTES and len(self._files) > 1:
                _, oldest = self._files.popitem(last=False)
                total -= len(oldest.data) + len(oldest.report)
        return file


def _require(execute: Execute, id: str) -> None:
    if not (is_plan_id(id) and execute("SELECT 1 FROM plans WHERE id = ?", (id,))):
        raise NotFoundError(f"the server has no plan {id!r}")


def _add_version(
    execute: Execute, id: str, stored: StoredPlan, code: str, version: int | None = None
) -> None:
    """With a `version`, it takes that one's place: the code is the same, and only the report is newer."""
    if version is None:
        execute("UPDATE plans SET last_version = last_version + 1 WHERE id = ?", (id,))
        [(version,)] = execute("SELECT last_version FROM plans WHERE id = ?", (id,))
        execute(
            "DELETE FROM versions WHERE plan = ? AND version < (SELECT MAX(version) FROM versions WHERE plan = ?)",
            (id, id),
        )
    else:
        execute("DELETE FROM versions WHERE plan = ? AND version = ?", (id, version))
    report, data = stored.plan.report, stored.data
    cost = "measured" if {kernel["cost"] for kernel in report["kernels"]} == {"measured"} else "estimated"
    digest = hashlib.sha256(data).hexdigest()
    execute(
        "INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (id, version, digest, code, cost, float(report["microseconds"]), len(data), time.time(), data),
    )


def _code_digest(plan: Plan) -> str:
    """The same for plans that run alike, whatever their reports say."""
    return hashlib.sha256(repr((plan.kernels, plan.prepare, plan.call)).encode()).hexdigest()
