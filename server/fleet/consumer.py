"""Takes a fleet's jobs one after another, and outlasts the database. A worker is one of these, and so is a server."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psycopg

from zyxc.compiler.ir.errors import Error, ServiceError
from zyxc.compiler.options import Options
from zyxc.server.fleet.board import STALLED_SECONDS, Attempt, Board
from zyxc.server.fleet.postgres_engine import Connection, PostgresEngine
from zyxc.server.fleet.queues import Station
from zyxc.server.fleet.tickets import Tickets
from zyxc.server.jobs.improver import Improver
from zyxc.server.jobs.runner import JobRunner
from zyxc.server.protocol import Json, UnavailableError, read_request, write_request
from zyxc.server.store.digest import compiler_digest, read_compiler_digest
from zyxc.server.store.sql import StoreError
from zyxc.server.store.team import TeamStore
from zyxc.server.system.log import log

HEARTBEAT_SECONDS = 2.0
IDLE_SECONDS = 1.0
WATCH_SECONDS = 0.2


class QueueConsumer:
    """Without an `improver` it is a server's, which stands in when there is no worker, and times nothing."""

    def __init__(
        self, engine: PostgresEngine, store: TeamStore, runner: JobRunner, improver: Improver | None = None
    ) -> None:
        self._engine, self._board, self._store = engine, Board(engine), store
        self._runner, self._improver = runner, improver
        self._station = Station(compiler_digest(), improver.machine if improver else None)
        self._id = self._board.beat(None, self._station)
        self._stopped = threading.Event()
        self._has_news = False
        self._beating = threading.Lock()
        self._last_beat = time.monotonic()

    def run(self) -> None:
        """Until `stop`. Its thread must be the one that `runner` is for."""
        heart = threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True)
        heart.start()
        try:
            while not self._stopped.is_set():
                try:
                    with self._engine.session() as listener:
                        Tickets(listener).listen(self._station.queue)
                        self._take_jobs(listener)
                except StoreError as error:
                    log.debug("no job can be taken: %s", error)
                    self._stopped.wait(IDLE_SECONDS)
        finally:
            self._stopped.set()
            self._runner.close()
            heart.join()
            with suppress(StoreError):
                self._board.leave(self._id)

    def stop(self) -> None:
        """Any thread may call this. The job in hand goes to another taker."""
        self._stopped.set()
        self._runner.stop()

    def outage(self, seconds: float) -> StoreError | None:
        """Why the database has taken no heartbeat for so long and still takes none, if that is so."""
        try:
            if time.monotonic() - self._last_beat > seconds:
                self._beat()
        except StoreError as error:
            return error
        return None

    def _take_jobs(self, listener: Connection) -> None:
        is_wanted = partial(self._is_wanted, listener)
        while not (self._stopped.is_set() or listener.closed):
            is_wanted()  # The news so far is of tickets that `take` will see.
            self._has_news = False
            self._store.max_bytes = self._board.store_cap() or self._store.max_bytes
            if attempt := self._board.take(self._id, self._station):
                self._settle(attempt, self._outcome(attempt))
            elif not (self._improver and self._improver.improve(is_wanted)):
                # No news comes of a ticket that was only waiting for its lock.
                end = time.monotonic() + IDLE_SECONDS
                while time.monotonic() < end and not is_wanted(WATCH_SECONDS):
                    pass

    def _is_wanted(self, listener: Connection, seconds: float = 0) -> bool:
        with suppress(psycopg.OperationalError):
            self._has_news |= bool(list(listener.notifies(timeout=seconds, stop_after=1)))
        return self._has_news or listener.closed or self._stopped.is_set()

    def _outcome(self, attempt: Attempt) -> Json | Error:
        _, key, budget, request = attempt
        progress = partial(self._note, attempt)
        if self._improver:
            return self._runner.run(key, budget, request, progress)
        try:
            untimed = replace(read_request(request), options=Options(key.numerics, budget=0))
            outcome = self._runner.run(key, 0, write_request(untimed), progress)
            if not isinstance(outcome, Error):
                self._store.owe_search(key, budget)
        except Error as error:
            return error
        return outcome

    def _note(self, attempt: Attempt, progress: str) -> None:
        with suppress(StoreError):
            self._board.note(attempt.ticket, progress)

    def _settle(self, attempt: Attempt, outcome: Json | Error) -> None:
        is_setback = isinstance(outcome, UnavailableError)
        if is_setback and self._stopped.is_set():
            return None
        if is_setback and self._improver and read_compiler_digest() != self._station.compiler:
            raise ServiceError("zyxc has changed on disk since the worker started; restart the worker")
        while True:
            with suppress(StoreError):
                return self._board.settle(attempt.ticket, outcome)
            if self._stopped.wait(IDLE_SECONDS):
                return None

    def _beat(self) -> None:
        with self._beating:
            self._id = self._board.beat(self._id, self._station)
            self._last_beat = time.monotonic()

    def _keep_beating(self) -> None:
        is_down, calm = False, 0.0
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            try:
                self._beat()
                if time.monotonic() > calm:
                    self._board.sweep()
            except StoreError as error:
                if not is_down:
                    log.warning("%s", error)
                # An outage silences everybody, so all get time to be heard again before any is given up.
                is_down, calm = True, time.monotonic() + STALLED_SECONDS
            else:
                if is_down:
                    log.info("the team's database is back")
                is_down = False
