"""What a server does, apart from HTTP: answers from its store, and queues the rest."""

import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from zyxc.compiler.ir.errors import Error
from zyxc.server.jobs.admission import Admitted
from zyxc.server.jobs.background_tuner import BackgroundTuner
from zyxc.server.jobs.hardware import hardware_name
from zyxc.server.jobs.job_listing import describe_job, job_state
from zyxc.server.jobs.local_queue import LocalQueue
from zyxc.server.jobs.queue import Job, Queue
from zyxc.server.jobs.runner import JobRunner
from zyxc.server.jobs.worker_process import JobLimits, WorkerProcess
from zyxc.server.protocol import ForbiddenError, JobState, Json, NotFoundError
from zyxc.server.protocol.ids import is_id_prefix, only_match
from zyxc.server.store.cache_key import CacheKey, is_plan_id
from zyxc.server.store.digest import compiler_digest
from zyxc.server.store.inventory.listing import PlanQuery
from zyxc.server.store.local import LocalStore
from zyxc.server.store.plan_store import PlanStore
from zyxc.server.store.sql import SqlEngine, StoreError
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.stored_plan import PlanFile
from zyxc.server.store.team import MAX_STORE_BYTES, TeamStore
from zyxc.server.system.log import log

COUNTS = (
    "compiles",
    "failures",
    "hits",
    "misses",
    "read_only_misses",
    "idle_searches",
    "improvements",
    "damaged",
)
DAEMON_PATIENCE_SECONDS = 2.0
"""Its clients ask four times a second. A team's may leave a job, and come back for it much later."""


class Report(NamedTuple):
    digest: str
    """The SHA-256 of the plan's file."""
    body: bytes
    """JSON. Nearly all of it was encoded once, when the plan was first read."""


class Caller(NamedTuple):
    """What a request for a plan brings that is no part of the plan's key."""

    may_write: bool = True
    """If not, it starts no search and sets no label."""
    label: str | None = None


_WRITER = Caller()


class Service:
    """Any thread may call it. All but `idle_seconds` may wait for the database. It owns the store and the queue.

    Wherever it takes the id of a plan or a job, it takes a prefix too, as `plan_id` does.
    """

    def __init__(self, store: PlanStore, queue: Queue) -> None:
        self._store, self._queue = store, queue
        self._started = self._last_used = time.monotonic()

    @classmethod
    def for_user(cls, home: Path, worker: WorkerProcess) -> "Service":
        """The daemon's. It keeps plans in the user's cache, and spends no time on them unasked."""
        store = LocalStore(home)
        return cls(store, LocalQueue(JobRunner(store, worker), patience=DAEMON_PATIENCE_SECONDS))

    @classmethod
    def for_team(
        cls, home: Path, max_bytes: int = MAX_STORE_BYTES, limits: JobLimits | None = None
    ) -> "Service":
        """A server that needs nothing but its folder. Its first worker process dies with the calling thread."""
        store = TeamStore(SqliteEngine(home), max_bytes)
        runner = JobRunner(store, limits=limits)
        return cls(store, LocalQueue(runner, BackgroundTuner(store, runner).tune))

    def compile(self, admitted: Admitted, caller: Caller = _WRITER) -> Report | Job:
        """The report of a stored plan, or else the job that will make one."""
        if report := self._hit(admitted.key, admitted.budget, caller):
            return report
        self._count_miss(caller)
        if not caller.may_write:
            raise ForbiddenError(
                "the server has no plan for this graph, and a read-only token starts no search"
            )
        job = self._queue.submit(admitted.key, admitted.budget, admitted.request)
        self._label(job.key, caller)
        return job

    def look_up(
        self, key: CacheKey, budget: float, caller: Caller = _WRITER, will_compile: bool = False
    ) -> Report:
        """The key may have a prefix of the hash. If the caller `will_compile`, it is that request that misses."""
        if is_id_prefix(key.graph):
            if not is_plan_id(key.graph) and (graphs := self._store.graphs_starting(key.graph)):
                key = replace(key, graph=only_match(graphs, key.graph, "graph"))
            if report := self._hit(key, budget, caller):
                return report
        if not will_compile:
            self._count_miss(caller)
        raise NotFoundError("the server has no plan for that graph, target, numerics and budget")

    def job(self, id: str) -> Job:
        if (job := self._queue.find(id) or self._queue.find(self._job_id(id))) is None:
            raise NotFoundError(f"the server has no job {id!r}")
        return job

    def jobs(self, limit: int, state: JobState | None = None) -> Json:
        """The open jobs, with those that run first, and then the finished ones, the latest first."""
        jobs = [job for job in self._known_jobs() if state in (None, job_state(job))]
        jobs.sort(key=lambda job: (1, -job.finished) if job.finished else (0, job.state != "running"))
        labels = self._store.labels.of({job.key.id for job in jobs[:limit]})
        return {
            "jobs": [describe_job(job, labels.get(job.key.id)) for job in jobs[:limit]],
            "total": len(jobs),
        }

    def result(self, job: Job) -> Report:
        """The report of a job that has its outcome. Raises the error of one that failed."""
        if isinstance(outcome := job.outcome.result(), Error):
            # A copy, or each raise would add frames to what the job keeps.
            raise type(outcome)(*outcome.args)
        return _report(job.key, self.plan_file(job.key.id), job.created, outcome)

    def plan_id(self, text: str) -> str:
        """Of the one plan whose id, or whose graph's hash, starts with `text`."""
        return only_match(self._store.ids_starting(text) if is_id_prefix(text) else (), text, "plan")

    def plan_file(self, id: str) -> PlanFile:
        if (file := self._store.read(id) or self._store.read(self.plan_id(id))) is None:
            raise NotFoundError(f"the server has no plan {id!r}")
        return file

    def plans(self, limit: int, offset: int, query: PlanQuery | None = None) -> Json:
        store, query = self._team_store(), query or PlanQuery()
        listed = []
        for listing in store.plans(limit, offset, query):
            facts = listing._asdict()
            key, outline = facts.pop("key"), asdict(facts.pop("outline"))
            parts = {"hash": key.graph, "target": str(key.target), "numerics": key.numerics}
            is_current = key.compiler == compiler_digest()
            listed.append({"id": key.id, **parts, "current": is_current, **facts, **outline})
        return {"plans": listed, "total": store.count_plans(query)}

    def versions(self, id: str) -> Json:
        """The present version first."""
        store, id = self._team_store(), self.plan_id(id)
        listed = []
        for version in store.versions(id):
            facts = version._asdict()
            file = facts.pop("file")
            listed.append(
                {**facts, "bytes": len(file.data), "digest": file.digest, "report": json.loads(file.report)}
            )
        return {"id": id, "versions": listed}

    def pin(self, id: str, is_pinned: bool) -> Json:
        self._team_store().pin(id := self.plan_id(id), is_pinned)
        return {"id": id, "pinned": is_pinned}

    def roll_back(self, id: str) -> Json:
        """The `versions` that are left."""
        self._team_store().roll_back(id := self.plan_id(id))
        return self.versions(id)

    def stats(self) -> Json:
        counts, jobs = self._store.counts(), self._queue.open_jobs()
        workers = self._store.usage.workers() if isinstance(self._store, TeamStore) else []
        return {
            **{name: int(counts.get(name, 0)) for name in COUNTS},
            "lookups": int(counts.get("hits", 0) + counts.get("misses", 0)),
            "saved_seconds": float(counts.get("saved_seconds", 0)),
            "jobs": len(jobs),
            "queue": [
                {"id": job.id, "state": job.state, "progress": job.progress, "hash": job.key.graph}
                for job in jobs
            ],
            "workers": [
                {"name": name, "hardware": hardware_name(machine), "state": state, "last_seen": last_seen}
                for name, machine, _, state, last_seen in workers
            ],
            "worker_pid": self._queue.worker_pid,
            "uptime": time.monotonic() - self._started,
        }

    @property
    def engine(self) -> SqlEngine:
        return self._team_store().engine

    def check_store(self) -> None:
        """Raises a `StoreError` if plans or jobs cannot be read. A daemon works without its cache."""
        if isinstance(self._store, TeamStore):
            self._store.check()
            self._queue.open_jobs()

    @property
    def idle_seconds(self) -> float:
        """For the daemon, which asks often enough to see a job end."""
        if self._queue.open_jobs():
            self._last_used = time.monotonic()
        return time.monotonic() - self._last_used

    def close(self) -> None:
        """Answers those who wait for a job, and ends the worker. It may be called again."""
        self._queue.close()
        self._store.close()

    def _hit(self, key: CacheKey, budget: float, caller: Caller) -> Report | None:
        started = self._last_used = time.monotonic()
        pinned = self._store.pinned_keys(key) if isinstance(self._store, TeamStore) else []
        for each in (*pinned, key):
            if file := self._store.find(each, budget):
                self._store.count_hit(each, budget)
                self._label(each, caller)
                return _report(each, file, started, {"cache": "hit"})
        return None

    def _count_miss(self, caller: Caller) -> None:
        self._store.count("misses")
        if not caller.may_write:
            self._store.count("read_only_misses")

    def _label(self, key: CacheKey, caller: Caller) -> None:
        """A store that cannot write still serves its plans."""
        if caller.may_write and caller.label is not None:
            try:
                self._store.labels.assign(key.id, caller.label)
            except StoreError as error:
                log.debug("the label of plan %.12s is not stored: %s", key.id, error)

    def _job_id(self, text: str) -> str:
        known = self._known_jobs() if is_id_prefix(text) else []
        return only_match((job.id for job in known if job.id.startswith(text)), text, "job")

    def _known_jobs(self) -> list[Job]:
        """A job that ends between the two questions is in both answers, and the later one stands."""
        return list(
            {job.id: job for job in (*self._queue.open_jobs(), *self._queue.finished_jobs())}.values()
        )

    def _team_store(self) -> TeamStore:
        if not isinstance(self._store, TeamStore):
            raise NotFoundError(
                "only a team's server lists, pins and rolls back plans; this is a user's daemon"
            )
        return self._store


def _report(key: CacheKey, file: PlanFile, started: float, cache: Json) -> Report:
    """Splices the request's own keys into the stored report, which is then never parsed or encoded again."""
    own = {**cache, "seconds": time.monotonic() - started, "plan": key.id, "digest": file.digest}
    return Report(file.digest, b",".join((memoryview(file.report)[:-1], json.dumps(own).encode()[1:])))
