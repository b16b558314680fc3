"""Autotunes while a team's worker has no job: it checks and measures plans, and searches on for the most used."""

import json
import os
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from zyxc.compiler.ir.errors import Error
from zyxc.compiler.options import Options
from zyxc.server.jobs.hardware import can_check_more, measures, this_machine
from zyxc.server.jobs.runner import JobCancelledError, JobRunner
from zyxc.server.protocol import CompileRequest, write_request
from zyxc.server.store.cache_key import CacheKey, target_from_text
from zyxc.server.store.digest import compiler_digest
from zyxc.server.store.sql import StoreError
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.store.team import MAX_FRUITLESS, TeamStore
from zyxc.server.system.log import log

GROWTH = 4
AMPLE_CALLS = 100
"""With time for fewer calls than this, a search may end early only because it can afford no trial."""
CLAIM_SECONDS = 300
"""Beyond the budget. After that, the plan of a worker that died is another's to take."""


class TuningPolicy(NamedTuple):
    """For more search on a plan that already has all that was asked for."""

    least_uses: int = 5
    quiet_seconds: float = 30
    """How long the worker must have had no job. A job that interrupts a search waits for a new process."""
    first_budget: float = 3
    last_budget: float = 200


class BackgroundTuner:
    """Lists `runner` among the store's workers, and has it publish only a plan that beats the present one."""

    def __init__(self, store: TeamStore, runner: JobRunner, policy: TuningPolicy | None = None) -> None:
        self._store, self._runner, self._policy = store, runner, policy or TuningPolicy()
        self._examined: set[str] = set()
        self.machine = this_machine()
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        store.usage.register_worker(self.name, self.machine, lambda: runner.state)

    def tune(self, should_yield: Callable[[], bool]) -> bool:
        """Runs one search, if one is likely to pay, and says so. It never raises.

        Call it from the runner's thread. It asks `should_yield` ten times a second, and leaves when that holds.
        """
        try:
            if should_yield() or not (claimed := self._claim_unchecked(should_yield) or self._claim()):
                return False
            key, budget = claimed
            try:
                self._search(key, budget, should_yield)
            finally:
                self._store.engine.execute("UPDATE plans SET claimed_until = 0 WHERE id = ?", (key.id,))
        except (JobCancelledError, StoreError) as error:
            log.debug("an idle search was put off: %s", error)
            return False
        except Exception:
            log.exception("an idle search broke the server's own code")
            return False
        return True

    def _claim_unchecked(self, should_yield: Callable[[], bool]) -> tuple[CacheKey, float] | None:
        """A plan whose kernels this machine can check, and its maker could not. A timed plan is none of those."""
        rows = self._store.engine.execute(
            "SELECT id, graph, target, numerics, budget FROM plans"
            " WHERE compiler = ? AND pinned = 0 AND fruitless < ? AND claimed_until < ? AND timed = 0",
            (compiler_digest(), MAX_FRUITLESS, time.time()),
        )
        for id, graph, text, numerics, budget in rows:
            if id in self._examined or should_yield():
                continue
            key = CacheKey(graph, target_from_text(text), numerics)
            file = self._store.find(key, 0)
            if not (file and can_check_more(json.loads(file.report), key.target)):
                self._examined.add(id)
            elif self._take(id, budget, timed=0.0):
                return key, budget
        return None

    def _claim(self) -> tuple[CacheKey, float] | None:
        """First the plans that were asked to be measured and were not, and among equals the most used."""
        policy, engine, now = self._policy, self._store.engine, time.time()
        is_quiet = time.monotonic() - self._runner.last_job >= policy.quiet_seconds
        most_timed = float(policy.last_budget if is_quiet else 0)
        rows = engine.execute(
            "SELECT id, graph, target, numerics, budget, timed FROM plans"
            " WHERE compiler = ? AND pinned = 0 AND fruitless < ? AND claimed_until < ?"
            " AND (timed < budget OR (uses >= ? AND timed < ?)) ORDER BY timed < budget DESC, uses DESC",
            (compiler_digest(), MAX_FRUITLESS, now, policy.least_uses, most_timed),
        )
        for id, graph, text, numerics, budget, timed in rows:
            if not measures(self.machine, target := target_from_text(text)):
                continue
            if timed >= budget:
                budget = min(max(policy.first_budget, GROWTH * timed), policy.last_budget)
            if self._take(id, budget, timed):
                return CacheKey(graph, target, numerics), budget
        return None

    def _take(self, id: str, budget: float, timed: float) -> bool:
        """Fails if another worker has the plan, or has searched on it since."""
        now = time.time()
        statement = (
            "UPDATE plans SET claimed_until = ? WHERE id = ? AND claimed_until < ? AND timed = ? RETURNING id"
        )
        return bool(self._store.engine.execute(statement, (now + budget + CLAIM_SECONDS, id, now, timed)))

    def _search(self, key: CacheKey, budget: float, should_yield: Callable[[], bool]) -> None:
        is_better = is_exhausted = False
        try:
            if present := self._store.find(key, 0):
                before, started = self._last_version(key), time.monotonic()
                plan = StoredPlan.decode(present.data).plan
                graph = json.loads(plan.graph)
                request = write_request(CompileRequest(graph, (key.target,), Options(key.numerics, budget)))
                self._runner.search(key, budget, request, should_yield=should_yield, is_idle_work=True)
                self._store.count("idle_searches")
                if is_better := self._last_version(key) != before:
                    self._store.count("improvements")
                is_ample = budget > AMPLE_CALLS * plan.report["microseconds"] / 1e6
                is_quick = time.monotonic() - started < budget / 2
                is_exhausted = is_ample and is_quick and measures(self.machine, key.target)
        except JobCancelledError:
            raise
        except Error as error:
            log.warning("more search on graph %.12s failed: %s", key.graph, error)
        execute = self._store.engine.execute
        if is_exhausted:  # It ran out of things to try.
            execute("UPDATE plans SET fruitless = ? WHERE id = ?", (MAX_FRUITLESS, key.id))
        elif is_better:
            execute("UPDATE plans SET fruitless = 0 WHERE id = ?", (key.id,))
        else:
            execute("UPDATE plans SET fruitless = fruitless + 1 WHERE id = ?", (key.id,))

    def _last_version(self, key: CacheKey) -> list[tuple[int]]:
        return self._store.engine.execute("SELECT last_version FROM plans WHERE id = ?", (key.id,))
