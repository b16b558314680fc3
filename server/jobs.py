"""A bounded queue of compile jobs, in which identical requests share one job."""

import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from zyxc.compiler.ir.errors import Error
from zyxc.compiler.ir.graph import Graph
from zyxc.server.cache_key import CacheKey
from zyxc.server.protocol import Json, QueueFullError, UnavailableError

MAX_WAITING_JOBS = 64
MAX_FINISHED_JOBS = 256
"""How many results stay to be asked for."""


@dataclass(eq=False)
class Job:
    key: CacheKey
    budget: float
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    created: float = field(default_factory=time.monotonic)
    state: str = "queued"
    progress: str = "waiting for a worker"
    outcome: Future[Json | Error] = field(default_factory=Future)
    """The report, or what went wrong."""


class JobQueue:
    def __init__(self, capacity: int = MAX_WAITING_JOBS) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Job, Graph]] = deque()
        self._open: dict[str, Job] = {}
        self._finished: dict[str, Job] = {}
        self.is_closed = False

    def __len__(self) -> int:
        """How many jobs are waiting or running."""
        return len(self._open)

    def submit(self, key: CacheKey, budget: float, graph: Graph) -> Job:
        with self._changed:
            if self.is_closed:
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
            self._waiting.append((job, graph))
            self._changed.notify()
            return job

    def find(self, id: str) -> Job | None:
        with self._changed:
            return self._open.get(id) or self._finished.get(id)

    def take(self) -> tuple[Job, Graph] | None:
        """Waits for the next job. None means that the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.is_closed)
            return None if self.is_closed else self._waiting.popleft()

    def finish(self, job: Job, outcome: Json | Error) -> None:
        """The first outcome of a job stands."""
        with self._changed:
            if self._open.pop(job.id, None) is None:
                return
            self._finished[job.id] = job
            if len(self._finished) > MAX_FINISHED_JOBS:
                del self._finished[next(iter(self._finished))]
            job.outcome.set_result(outcome)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            for job in list(self._open.values()):
                self.finish(job, UnavailableError("the server stopped before the job was done"))
            self._changed.notify_all()
