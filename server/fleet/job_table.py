"""A fleet's jobs and its queue consumers, as the database holds them.

A job's row and its message in the broker change in one transaction. Each attempt has a message of its own, so a
worker that was given up for dead, and comes back, can no longer complete the job.

In the schema, a job's message is its `ticket`, and a consumer is a `taker`.
"""

import json
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from zyxc.compiler.ir.errors import Error, ServiceError
from zyxc.server.fleet.broker import Broker
from zyxc.server.fleet.postgres_engine import Connection, PostgresEngine, execute_on
from zyxc.server.fleet.queues import HardwareQueue, choose_queue
from zyxc.server.jobs.queue import MAX_FINISHED_JOBS, Job
from zyxc.server.jobs.runner import MAX_ATTEMPTS
from zyxc.server.protocol import Json, QueueFullError, UnavailableError, read_error, write_error
from zyxc.server.store.cache_key import CacheKey, target_from_text, target_text
from zyxc.server.system.log import log

STALLED_SECONDS = 10.0
"""A consumer without a heartbeat for this long, by the database's clock, is given up for dead."""

_KEY = "graph, target, numerics, compiler"


class Attempt(NamedTuple):
    message: int
    """Its id in the broker."""
    key: CacheKey
    budget: float
    request: bytes


class JobTable:
    """Any thread may call it. Every fault of the database is a `StoreError`."""

    def __init__(self, engine: PostgresEngine) -> None:
        self._engine = engine

    def submit(self, key: CacheKey, budget: float, request: bytes, capacity: int) -> Job:
        """An open job for `key` with at least `budget`, or a new one."""
        parts = tuple(key.parts.values())
        with self._transaction() as transaction:
            if shared := transaction.jobs(
                f"outcome IS NULL AND ({_KEY}) = (?, ?, ?, ?) AND budget >= ?", *parts, budget
            ):
                return shared[0]
            [(waiting,)] = transaction.execute(
                "SELECT count(*) FROM jobs WHERE outcome IS NULL AND taker IS NULL"
            )
            if waiting >= capacity:
                raise QueueFullError(f"the team's queue is full, with {capacity} jobs; try again later")
            id = secrets.token_hex(16)
            transaction.execute(
                f"INSERT INTO jobs (id, {_KEY}, budget, request) VALUES (?, ?, ?, ?, ?, ?, ?)",
                (id, *parts, budget, request),
            )
            transaction.enqueue(id, key)
            return transaction.jobs("id = ?", id)[0]

    def jobs(self, ids: list[str]) -> list[Job]:
        with self._engine.connection() as connection:
            return _Statements(connection).jobs("id = ANY(?)", ids)

    def open_jobs(self) -> list[Job]:
        with self._engine.connection() as connection:
            return _Statements(connection).jobs("outcome IS NULL")

    def finished_jobs(self) -> list[Job]:
        with self._engine.connection() as connection:
            return _Statements(connection).jobs("outcome IS NOT NULL")

    def heartbeat(self, consumer: int | None, queue: HardwareQueue) -> int:
        """The consumer's id, which is a new one if it had none, or was given up for dead."""
        with self._engine.connection() as connection, connection.transaction():
            broker = Broker(connection)
            if consumer is not None:
                broker.heartbeat(consumer)
                if execute_on(connection, "SELECT 1 FROM takers WHERE id = ?", (consumer,)):
                    return consumer
            consumer, machine = broker.register(), queue.machine and target_text(queue.machine)
            execute_on(connection, "INSERT INTO takers VALUES (?, ?, ?)", (consumer, queue.compiler, machine))
            return consumer

    def claim(self, consumer: int, queue: HardwareQueue) -> Attempt | None:
        """The next job of `queue`, for a consumer that is running none."""
        with self._transaction() as transaction:
            # It may have claimed one all the same, if the answer to a commit was lost.
            for (message,) in transaction.execute("SELECT ticket FROM jobs WHERE taker = ?", (consumer,)):
                transaction.retry(message, ServiceError("its worker lost touch with the database"))
            if not transaction.execute("SELECT 1 FROM takers WHERE id = ?", (consumer,)):
                return None
            if (message := transaction.broker.fetch(queue.name, consumer)) is None:
                return None
            [(*parts, budget, request)] = transaction.execute(
                "UPDATE jobs SET taker = ?, progress = 'reading the graph' WHERE ticket = ?"
                f" RETURNING {_KEY}, budget, request",
                (consumer, message),
            )
            return Attempt(message, CacheKey.from_parts(*parts), budget, request)

    def set_progress(self, message: int, progress: str) -> None:
        self._engine.execute("UPDATE jobs SET progress = ? WHERE ticket = ?", (progress, message))

    def complete(self, message: int, outcome: Json | Error) -> None:
        """A failure that another attempt might not meet leads to one."""
        with self._transaction() as transaction:
            if isinstance(outcome, UnavailableError):
                transaction.retry(message, outcome)
            else:
                transaction.finish(message, outcome)

    def unregister(self, consumer: int) -> None:
        """Hands its job on, at no cost to the job's attempts, and those that were waiting for it alone."""
        with self._transaction() as transaction:
            transaction.broker.unregister(consumer)
            for (message,) in transaction.execute("SELECT ticket FROM jobs WHERE taker = ?", (consumer,)):
                transaction.requeue(message)
            transaction.move_stranded()

    def requeue_stalled(self) -> None:
        """Finds other consumers for the jobs of the dead."""
        with self._transaction() as transaction:
            for message in transaction.broker.stalled(STALLED_SECONDS):
                transaction.retry(message, ServiceError("its worker died, or fell silent"))
            transaction.move_stranded()

    def set_store_cap(self, size: int) -> None:
        """It is the whole fleet's, since whoever publishes a plan evicts."""
        self._engine.execute("UPDATE fleet SET store_cap = ?", (size,))

    def store_cap(self) -> int | None:
        size: int | None = self._engine.execute("SELECT store_cap FROM fleet")[0][0]
        return size

    @contextmanager
    def _transaction(self) -> Iterator["_Statements"]:
        with self._engine.exclusive_transaction("jobs") as connection:
            yield _Statements(connection)


class _Statements:
    """The steps that a `JobTable`'s transactions are made of. A message that is no longer a job's is ignored."""

    def __init__(self, connection: Connection) -> None:
        self.execute = partial(execute_on, connection)
        self.broker = Broker(connection)

    def jobs(self, condition: str, *parameters: object) -> list[Job]:
        rows = self.execute(
            f"SELECT {_KEY}, budget, id, extract(epoch FROM now() - created)::float,"
            " extract(epoch FROM finished - created)::float, taker, progress, outcome"
            f" FROM jobs WHERE {condition} ORDER BY created",
            parameters,
        )
        return [_job(CacheKey.from_parts(*row[:4]), *row[4:]) for row in rows]

    def loads(self) -> dict[HardwareQueue, float]:
        """The open jobs for each consumer, in every queue that has one."""
        jobs = Counter(name for (name,) in self.execute("SELECT queue FROM jobs WHERE outcome IS NULL"))
        rows = self.execute("SELECT compiler, machine FROM takers")
        consumers = Counter(
            HardwareQueue(compiler, machine and target_from_text(machine)) for compiler, machine in rows
        )
        return {queue: jobs[queue.name] / count for queue, count in consumers.items()}

    def enqueue(self, id: str, key: CacheKey) -> None:
        queue = choose_queue(key, self.loads()) or HardwareQueue(key.compiler, None)
        self.execute(
            "UPDATE jobs SET ticket = ?, queue = ?, taker = NULL, progress = 'waiting for a worker' WHERE id = ?",
            (self.broker.publish(queue.name, key.id), queue.name, id),
        )

    def requeue(self, message: int) -> None:
        for job in self.jobs("ticket = ?", message):
            self.broker.delete(message)
            self.enqueue(job.id, job.key)

    def retry(self, message: int, cause: Error) -> None:
        statement = "UPDATE jobs SET setbacks = setbacks + 1 WHERE ticket = ? RETURNING graph, setbacks"
        for graph, failures in self.execute(statement, (message,)):
            log.warning("graph %.12s, attempt %d of %d: %s", graph, failures, MAX_ATTEMPTS, cause)
            if failures < MAX_ATTEMPTS:
                self.requeue(message)
            else:
                self.finish(message, type(cause)(f"the job failed {failures} times; the last time, {cause}"))

    def finish(self, message: int, outcome: Json | Error) -> None:
        text = json.dumps(write_error(outcome) if isinstance(outcome, Error) else outcome)
        if self.execute(
            "UPDATE jobs SET outcome = ?, finished = now(), request = NULL, ticket = NULL, taker = NULL"
            " WHERE ticket = ? RETURNING id",
            (text, message),
        ):
            self.broker.delete(message)
            self.execute(
                "DELETE FROM jobs WHERE id IN"
                " (SELECT id FROM jobs WHERE outcome IS NOT NULL ORDER BY finished DESC OFFSET ?)",
                (MAX_FINISHED_JOBS,),
            )

    def move_stranded(self) -> None:
        """A job that nobody at all can take is left for an hour, in case its server is only restarting."""
        queues = self.loads()
        for message, compiler, is_old in self.execute(
            "SELECT ticket, compiler, created < now() - interval '1 hour' FROM jobs"
            " WHERE outcome IS NULL AND taker IS NULL AND queue <> ALL(?) ORDER BY created",
            ([queue.name for queue in queues],),
        ):
            if any(queue.compiler == compiler for queue in queues):
                self.requeue(message)
            elif is_old:
                self.finish(
                    message, UnavailableError("no server or worker has the job's version of zyxc any more")
                )


def _job(
    key: CacheKey,
    budget: float,
    id: str,
    age: float,
    seconds: float,
    consumer: int | None,
    progress: str,
    text: str | None,
) -> Job:
    job = Job(key, budget, id, time.monotonic() - age, "queued" if consumer is None else "running", progress)
    if text is not None:
        outcome, job.finished = json.loads(text), job.created + seconds
        job.outcome.set_result(read_error(outcome) if "error" in outcome else outcome)
    return job
