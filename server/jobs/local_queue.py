"""The `Queue` of a single server: in memory, with one thread that takes the jobs to one `JobRunner`."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from zyxc.compiler.ir.errors import Error
from zyxc.server.jobs.queue import MAX_FINISHED_JOBS, MAX_WAITING_JOBS, Job
from zyxc.server.jobs.runner import JobRunner
from zyxc.server.protocol import Json, QueueFullError, UnavailableError
from zyxc.server.store.cache_key import CacheKey

IDLE_SECONDS = 1.0


class LocalQueue:
    """Jobs run in turn, since timings taken together would lie.

    `when_idle` is called after each second without a job. It is given what tells it that one has come.
    A job that nobody has asked about for `patience` seconds is cancelled if it holds up one that is awaited.
    """

    def __init__(
        self,
        runner: JobRunner,
        when_idle: Callable[[Callable[[], bool]], object] | None = None,
        capacity: int = MAX_WAITING_JOBS,
        patience: float = math.inf,
    ) -> None:
        self._runner, self._when_idle, self._capacity = runner, when_idle, capacity
        self._patience = patience
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Job, bytes]] = deque()
        self._open: dict[str, Job] = {}
        self._finished: dict[str, Job] = {}
        self._is_closed = False
        self._dispatcher = threading.Thread(target=self._dispatch, name="dispatcher", daemon=True)
        self._dispatcher.start()

    @property
    def worker_pid(self) -> int:
        return self._runner.pid

    def submit(self, key: CacheKey, budget: float, request: bytes) -> Job:
        with self._changed:
            if self._is_closed:
                raise UnavailableError("the server is stopping")
            for job in self._open.values():
                if job.key == key and job.budget >= budget:
                    return job
            if len(self._waiting) >= self._capacity:
                raise QueueFullError(
                    f"the server's queue is full, with {self._capacity} jobs; try again later"
                )
            job = Job(key, budget)
            self._open[job.id] = job
            self._waiting.append((job, request))
            self._changed.notify()
            return job

    def find(self, id: str) -> Job | None:
        with self._changed:
            return self._open.get(id) or self._finished.get(id)

    def open_jobs(self) -> list[Job]:
        with self._changed:
            return list(self._open.values())

    def finished_jobs(self) -> list[Job]:
        with self._changed:
            return list(self._finished.values())

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for job in self.open_jobs():
                self._finish(job, UnavailableError("the server stopped before the job was done"))
            self._changed.notify()
        self._runner.stop()
        self._dispatcher.join()

    def _is_wanted(self) -> bool:
        return bool(self._waiting) or self._is_closed

    def _is_in_the_way(self, job: Job) -> bool:
        lately = time.monotonic() - self._patience
        with self._changed:
            return job.awaited_until < lately and any(x.awaited_until >= lately for x, _ in self._waiting)

    def _dispatch(self) -> None:
        while not self._is_closed:
            if not self._run_next() and self._when_idle:
                self._when_idle(self._is_wanted)
        self._runner.close()

    def _run_next(self) -> bool:
        """Whether a job came in time."""
        with self._changed:
            self._changed.wait_for(self._is_wanted, IDLE_SECONDS if self._when_idle else None)
            if self._is_closed or not self._waiting:
                return False
            job, request = self._waiting.popleft()
        progress, should_yield = partial(_note, job), partial(self._is_in_the_way, job)
        self._finish(job, self._runner.run(job.key, job.budget, request, progress, should_yield))
        return True

    def _finish(self, job: Job, outcome: Json | Error) -> None:
        """The first outcome of a job stands."""
        with self._changed:
            if self._open.pop(job.id, None) is None:
                return
            self._finished[job.id] = job
            if len(self._finished) > MAX_FINISHED_JOBS:
                del self._finished[next(iter(self._finished))]
            job.finished = time.monotonic()
            job.outcome.set_result(outcome)


def _note(job: Job, progress: str) -> None:
    job.state, job.progress = "running", progress
