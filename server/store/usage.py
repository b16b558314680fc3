"""The usage statistics of a team's store: counts of events, the uses of plans, and the workers that are present.

It is gathered in memory and written once a second, so that a hit commits nothing.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from zyxc.compiler.target import Target
from zyxc.server.store.cache_key import target_from_text, target_text
from zyxc.server.store.digest import compiler_digest
from zyxc.server.store.search_times import expected_wait, read_searches
from zyxc.server.store.sql import Execute, SqlEngine, StoreError
from zyxc.server.system.log import log

FLUSH_SECONDS = 1.0
HEARTBEAT_SECONDS = 5.0
GONE_SECONDS = 30.0
"""A worker that has been silent for this long is taken to be gone."""


class Worker(NamedTuple):
    name: str
    machine: Target
    compiler: str
    state: str
    last_seen: float


class UsageRecorder:
    def __init__(self, engine: SqlEngine) -> None:
        self._engine = engine
        self._counting, self._flushing = threading.Lock(), threading.RLock()
        self._counts: Counter[str] = Counter()
        self._uses: Counter[tuple[str, float]] = Counter()
        """By the plan's id and the request's budget."""
        self._last_used: dict[str, float] = {}
        self._registered: dict[str, tuple[Target, Callable[[], str]]] = {}
        self._written: dict[str, Worker] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="usage", daemon=True)
        self._thread.start()

    def count(self, event: str) -> None:
        with self._counting:
            self._counts[event] += 1

    def count_hit(self, id: str, budget: float) -> None:
        with self._counting:
            self._counts["hits"] += 1
            self._uses[id, budget] += 1
            self._last_used[id] = time.time()

    def counts(self) -> dict[str, float]:
        """Of all the servers and workers on the store, since it was made."""
        with self._flushing:
            self.flush()
            totals = Counter(dict(self._engine.execute("SELECT name, amount FROM counts")))
            with self._counting:
                return dict(totals + self._counts)

    def register_worker(self, name: str, machine: Target, state: Callable[[], str]) -> None:
        """Lists a worker of this process until `close`. `state` is asked from another thread."""
        with self._flushing:
            self._registered[name] = machine, state
            self.flush()

    def workers(self) -> list[Worker]:
        rows = self._engine.execute(
            "SELECT name, machine, compiler, state, last_seen FROM workers WHERE last_seen > ? ORDER BY name",
            (time.time() - GONE_SECONDS,),
        )
        return [Worker(name, target_from_text(machine), *rest) for name, machine, *rest in rows]

    def flush(self) -> None:
        """What the database will not take now is kept for the next time."""
        with self._flushing:
            with self._counting:
                counts, uses, last_used = self._counts.copy(), self._uses.copy(), self._last_used.copy()
            workers = self._workers_with_news()
            if not (counts or uses or workers):
                return
            try:
                with self._engine.transaction() as execute:
                    _write_counts(execute, counts, uses, last_used)
                    _write_workers(execute, workers)
            except StoreError as error:
                log.debug("counts are not yet stored: %s", error)
                return
            self._written |= {worker.name: worker for worker in workers}
            with self._counting:
                self._counts -= counts
                self._uses -= uses
                self._last_used = {id: self._last_used[id] for id, _ in self._uses}

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with self._flushing:
            names, self._registered = self._registered, {}
            self.flush()
        with suppress(StoreError):
            for name in names:
                self._engine.execute("DELETE FROM workers WHERE name = ?", (name,))

    def _keep_up(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            self.flush()

    def _workers_with_news(self) -> list[Worker]:
        def is_news(worker: Worker) -> bool:
            old = self._written.get(worker.name)
            return (
                not old or old.state != worker.state or worker.last_seen - old.last_seen > HEARTBEAT_SECONDS
            )

        workers = (
            Worker(name, machine, compiler_digest(), state(), time.time())
            for name, (machine, state) in self._registered.items()
        )
        return list(filter(is_news, workers))


def _write_counts(
    execute: Execute, counts: Counter[str], uses: Counter[tuple[str, float]], last_used: dict[str, float]
) -> None:
    saved = 0.0
    for (id, budget), times in uses.items():
        execute("UPDATE plans SET uses = uses + ?, last_used = ? WHERE id = ?", (times, last_used[id], id))
        saved += times * expected_wait(read_searches(execute, id), budget)
    for name, amount in (*counts.items(), ("saved_seconds", saved)):
        execute(
            "INSERT INTO counts VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET amount = counts.amount + excluded.amount",
            (name, float(amount)),
        )


def _write_workers(execute: Execute, workers: list[Worker]) -> None:
    for name, machine, *rest in workers:
        execute("DELETE FROM workers WHERE name = ? OR last_seen < ?", (name, time.time() - GONE_SECONDS))
        execute("INSERT INTO workers VALUES (?, ?, ?, ?, ?)", (name, target_text(machine), *rest))
