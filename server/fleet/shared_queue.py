"""The `Queue` of a server in a fleet. Any server can answer for any job."""

import re
import threading
from contextlib import suppress

from zyxc.compiler.ir.errors import Error
from zyxc.server.fleet.consumer import QueueConsumer
from zyxc.server.fleet.job_table import JobTable
from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.jobs.queue import MAX_WAITING_JOBS, Job
from zyxc.server.jobs.runner import JobRunner
from zyxc.server.protocol import Json, UnavailableError
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.sql import StoreError
from zyxc.server.store.team import TeamStore

POLL_SECONDS = 0.05
OUTAGE_SECONDS = 30.0
"""After so long without a database that writes, those who wait for a job are told. The job itself stays."""


class SharedQueue:
    """`runner` is for the jobs that come while the fleet has no worker."""

    def __init__(
        self, engine: PostgresEngine, store: TeamStore, runner: JobRunner, capacity: int = MAX_WAITING_JOBS
    ) -> None:
        self._table, self._runner, self._capacity = JobTable(engine), runner, capacity
        self._table.set_store_cap(store.max_bytes)
        self._consumer = QueueConsumer(engine, store, runner)
        self._changed = threading.Condition()
        self._followed: dict[str, Job] = {}
        """The open jobs that somebody here has asked about."""
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._consumer.run, name="consumer", daemon=True),
            threading.Thread(target=self._keep_following, name="follower", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    @property
    def worker_pid(self) -> int:
        return self._runner.pid

    def submit(self, key: CacheKey, budget: float, request: bytes) -> Job:
        with self._changed:
            alike = [job for job in self._followed.values() if job.key == key and job.budget >= budget]
        with suppress(StoreError):
            self._refresh(alike)  # One may have failed since the last look, and this request be the retry.
        for job in alike:
            if not job.outcome.done():
                return job
        return self._follow(self._table.submit(key, float(budget), request, self._capacity))

    def find(self, id: str) -> Job | None:
        if job := self._followed.get(id):
            return job
        found = self._table.jobs([id]) if re.fullmatch("[0-9a-f]{32}", id) else []
        return self._follow(found[0]) if found else None

    def open_jobs(self) -> list[Job]:
        return self._table.open_jobs()

    def finished_jobs(self) -> list[Job]:
        return self._table.finished_jobs()

    def close(self) -> None:
        """The jobs go on, for the other servers to answer."""
        with self._changed:
            self._closed.set()
            for job in list(self._followed.values()):
                self._finish(job, UnavailableError("the server stopped before the job was done"))
            self._changed.notify()
        self._consumer.stop()
        for thread in self._threads:
            thread.join()

    def _follow(self, job: Job) -> Job:
        if job.outcome.done():
            return job
        with self._changed:
            if self._closed.is_set():
                raise UnavailableError("the server is stopping")
            self._changed.notify()
            return self._followed.setdefault(job.id, job)

    def _keep_following(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            with self._changed:
                self._changed.wait_for(lambda: self._followed or self._closed.is_set())
                jobs = list(self._followed.values())
            with suppress(StoreError):
                self._refresh(jobs)
            if jobs and (fault := self._consumer.outage(OUTAGE_SECONDS)):
                for job in jobs:
                    self._finish(job, fault)

    def _refresh(self, jobs: list[Job]) -> None:
        latest = {job.id: job for job in self._table.jobs([job.id for job in jobs])} if jobs else {}
        for job in jobs:
            if (now := latest.get(job.id)) is None:
                self._finish(job, UnavailableError("the team's database no longer has the job"))
            elif now.outcome.done():
                self._finish(job, now.outcome.result())
            else:
                job.state, job.progress = now.state, now.progress

    def _finish(self, job: Job, outcome: Json | Error) -> None:
        with self._changed:
            if self._followed.get(job.id) is job:
                del self._followed[job.id]
                job.outcome.set_result(outcome)
