"""A fleet's jobs, and those who take them, as the database holds them.

A job's row and its ticket change in one transaction. Each attempt has a ticket of its own, so a worker that was
given up for dead, and comes back, can no longer settle the job.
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
from zyxc.server.fleet.postgres_engine import Connection, PostgresEngine, execute_on
from zyxc.server.fleet.queues import Station, choose_station
from zyxc.server.fleet.tickets import Tickets
from zyxc.server.jobs.queue import MAX_FINISHED_JOBS, Job
from zyxc.server.jobs.runner import MAX_ATTEMPTS
from zyxc.server.protocol import Json, QueueFullError, UnavailableError, read_error, write_error
from zyxc.server.store.cache_key import CacheKey, target_from_text, target_text
from zyxc.server.system.log import log

STALLED_SECONDS = 10.0
"""A taker without a heartbeat for this long, by the database's clock, is given up for dead."""

_KEY = "graph, target, numerics, compiler"


class Attempt(NamedTuple):
    ticket: int
    key: CacheKey
    budget: float
    request: bytes


class Board:
    """Any thread may call it. Every fault of the database is a `StoreError`."""

    def __init__(self, engine: PostgresEngine) -> None:
        self._engine = engine

    def post(self, key: CacheKey, budget: float, request: bytes, capacity: int) -> Job:
        """An open job for `key` with at least `budget`, or a new one."""
        parts = tuple(key.parts.values())
        with self._turn() as turn:
            if shared := turn.jobs(
                f"outcome IS NULL AND ({_KEY}) = (?, ?, ?, ?) AND budget >= ?", *parts, budget
            ):
                return shared[0]
            [(waiting,)] = turn.execute("SELECT count(*) FROM jobs WHERE outcome IS NULL AND taker IS NULL")
            if waiting >= capacity:
                raise QueueFullError(f"the team's queue is full, with {capacity} jobs; try again later")
            id = secrets.token_hex(16)
            turn.execute(
                f"INSERT INTO jobs (id, {_KEY}, budget, request) VALUES (?, ?, ?, ?, ?, ?, ?)",
                (id, *parts, budget, request),
            )
            turn.enqueue(id, key, choose_station(key, turn.loads()) or Station(key.compiler, None))
            return turn.jobs("id = ?", id)[0]

    def jobs(self, ids: list[str]) -> list[Job]:
        with self._engine.connection() as connection:
            return _Statements(connection).jobs("id = ANY(?)", ids)

    def open_jobs(self) -> list[Job]:
        with self._engine.connection() as connection:
            return _Statements(connection).jobs("outcome IS NULL")

    def beat(self, taker: int | None, station: Station) -> int:
        """The taker's id, which is a new one if it had none, or was given up for dead."""
        with self._engine.connection() as connection, connection.transaction():
            tickets = Tickets(connection)
            if taker is not None:
                tickets.beat(taker)
                if execute_on(connection, "SELECT 1 FROM takers WHERE id = ?", (taker,)):
                    return taker
            taker, machine = tickets.register(), station.machine and target_text(station.machine)
            execute_on(connection, "INSERT INTO takers VALUES (?, ?, ?)", (taker, station.compiler, machine))
            return taker

    def take(self, taker: int, station: Station) -> Attempt | None:
        """For a taker that has no job in hand."""
        with self._turn() as turn:
            # It may have taken one all the same, if the answer to a commit was lost.
            for (ticket,) in turn.execute("SELECT ticket FROM jobs WHERE taker = ?", (taker,)):
                turn.set_back(ticket, ServiceError("its worker lost touch with the database"))
            if not turn.execute("SELECT 1 FROM takers WHERE id = ?", (taker,)):
                return None
            if (ticket := turn.tickets.take(station.queue, taker)) is None:
                return None
            [(*parts, budget, request)] = turn.execute(
                "UPDATE jobs SET taker = ?, progress = 'reading the graph' WHERE ticket = ?"
                f" RETURNING {_KEY}, budget, request",
                (taker, ticket),
            )
            return Attempt(ticket, CacheKey.from_parts(*parts), budget, request)

    def note(self, ticket: int, progress: str) -> None:
        self._engine.execute("UPDATE jobs SET progress = ? WHERE ticket = ?", (progress, ticket))

    def settle(self, ticket: int, outcome: Json | Error) -> None:
        """A failure that another attempt might not meet leads to one."""
        with self._turn() as turn:
            if isinstance(outcome, UnavailableError):
                turn.set_back(ticket, outcome)
            else:
                turn.finish(ticket, outcome)

    def leave(self, taker: int) -> None:
        """Hands its job on, at no cost to the job's attempts, and those that were waiting for it alone."""
        with self._turn() as turn:
            turn.tickets.unregister(taker)
            for (ticket,) in turn.execute("SELECT ticket FROM jobs WHERE taker = ?", (taker,)):
                turn.requeue(ticket)
            turn.move_stranded()

    def sweep(self) -> None:
        """Finds other takers for the jobs of the dead."""
        with self._turn() as turn:
            for ticket in turn.tickets.stalled(STALLED_SECONDS):
                turn.set_back(ticket, ServiceError("its worker died, or fell silent"))
            turn.move_stranded()

    def set_store_cap(self, size: int) -> None:
        """It is the whole fleet's, since whoever publishes a plan evicts."""
        self._engine.execute("UPDATE fleet SET store_cap = ?", (size,))

    def store_cap(self) -> int | None:
        size: int | None = self._engine.execute("SELECT store_cap FROM fleet")[0][0]
        return size

    @contextmanager
    def _turn(self) -> Iterator["_Statements"]:
        with self._engine.turn("jobs") as connection:
            yield _Statements(connection)


class _Statements:
    """The steps that a `Board`'s transactions are made of. A ticket that is no longer a job's is ignored."""

    def __init__(self, connection: Connection) -> None:
        self.execute = partial(execute_on, connection)
        self.tickets = Tickets(connection)

    def jobs(self, condition: str, *parameters: object) -> list[Job]:
        rows = self.execute(
            f"SELECT {_KEY}, budget, id, extract(epoch FROM now() - created)::float, taker, progress, outcome"
            f" FROM jobs WHERE {condition} ORDER BY created",
            parameters,
        )
        return [_job(CacheKey.from_parts(*row[:4]), *row[4:]) for row in rows]

    def loads(self) -> dict[Station, float]:
        """The open jobs for each taker, at every station that has one."""
        jobs = Counter(queue for (queue,) in self.execute("SELECT queue FROM jobs WHERE outcome IS NULL"))
        rows = self.execute("SELECT compiler, machine FROM takers")
        takers = Counter(
            Station(compiler, machine and target_from_text(machine)) for compiler, machine in rows
        )
        return {station: jobs[station.queue] / count for station, count in takers.items()}

    def enqueue(self, id: str, key: CacheKey, station: Station) -> None:
        self.execute(
            "UPDATE jobs SET ticket = ?, queue = ?, taker = NULL, progress = 'waiting for a worker' WHERE id = ?",
            (self.tickets.issue(station.queue, key.id), station.queue, id),
        )

    def requeue(self, ticket: int) -> None:
        for job in self.jobs("ticket = ?", ticket):
            self.tickets.destroy(ticket)
            station = choose_station(job.key, self.loads())
            self.enqueue(job.id, job.key, station or Station(job.key.compiler, None))

    def set_back(self, ticket: int, cause: Error) -> None:
        statement = "UPDATE jobs SET setbacks = setbacks + 1 WHERE ticket = ? RETURNING graph, setbacks"
        for graph, setbacks in self.execute(statement, (ticket,)):
            log.warning("graph %.12s, attempt %d of %d: %s", graph, setbacks, MAX_ATTEMPTS, cause)
            if setbacks < MAX_ATTEMPTS:
                self.requeue(ticket)
            else:
                self.finish(ticket, type(cause)(f"the job failed {setbacks} times; the last time, {cause}"))

    def finish(self, ticket: int, outcome: Json | Error) -> None:
        text = json.dumps(write_error(outcome) if isinstance(outcome, Error) else outcome)
        if self.execute(
            "UPDATE jobs SET outcome = ?, finished = now(), request = NULL, ticket = NULL, taker = NULL"
            " WHERE ticket = ? RETURNING id",
            (text, ticket),
        ):
            self.tickets.destroy(ticket)
            self.execute(
                "DELETE FROM jobs WHERE id IN"
                " (SELECT id FROM jobs WHERE outcome IS NOT NULL ORDER BY finished DESC OFFSET ?)",
                (MAX_FINISHED_JOBS,),
            )

    def move_stranded(self) -> None:
        """A job that nobody at all can take is left for an hour, in case its server is only restarting."""
        stations = self.loads()
        for ticket, compiler, is_old in self.execute(
            "SELECT ticket, compiler, created < now() - interval '1 hour' FROM jobs"
            " WHERE outcome IS NULL AND taker IS NULL AND queue <> ALL(?) ORDER BY created",
            ([station.queue for station in stations],),
        ):
            if any(station.compiler == compiler for station in stations):
                self.requeue(ticket)
            elif is_old:
                self.finish(
                    ticket, UnavailableError("no server or worker has the job's version of zyxc any more")
                )


def _job(
    key: CacheKey, budget: float, id: str, age: float, taker: int | None, progress: str, text: str | None
) -> Job:
    job = Job(key, budget, id, time.monotonic() - age, "queued" if taker is None else "running", progress)
    if text is not None:
        outcome = json.loads(text)
        job.outcome.set_result(read_error(outcome) if "error" in outcome else outcome)
    return job
