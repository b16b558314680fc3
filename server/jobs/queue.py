"""Compile jobs, and what a `Service` needs of the queue that runs them."""

import secrets
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from zyxc.compiler.ir.errors import Error
from zyxc.server.protocol import JobState, Json
from zyxc.server.store.cache_key import CacheKey

MAX_WAITING_JOBS = 64
MAX_FINISHED_JOBS = 256
"""How many results stay to be asked for."""


@dataclass(eq=False)
class Job:
    key: CacheKey
    budget: float
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    created: float = field(default_factory=time.monotonic)
    state: JobState = "queued"
    """While it is open."""
    progress: str = "waiting for a worker"
    outcome: Future[Json | Error] = field(default_factory=Future)
    """What `JobRunner.run` gave. The plan itself is in the store."""
    awaited_until: float = field(default_factory=time.monotonic)
    """When the latest question about it is answered, at the latest."""
    finished: float | None = None
    """On the clock of `created`."""


class Queue(Protocol):
    """Bounded, and identical requests share one job. Any thread may call it."""

    @property
    def worker_pid(self) -> int | None:
        """This server's own worker process, if it has one."""

    def submit(self, key: CacheKey, budget: float, request: bytes) -> Job:
        """An open job for `key` with at least `budget`, or a new one. Raises `QueueFullError`."""

    def find(self, id: str) -> Job | None: ...

    def open_jobs(self) -> list[Job]:
        """Those that are waiting or running, oldest first."""

    def finished_jobs(self) -> list[Job]:
        """Those whose results are still kept, oldest first."""

    def close(self) -> None:
        """Gives every job that somebody here may wait for an outcome. It may be called again."""
