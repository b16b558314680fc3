"""The queue consumer of a worker or a server: it runs a fleet's jobs one by one, and outlasts database outages."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psycopg

from zyxc.compiler.ir.errors import Error, ServiceError
from zyxc.compiler.options import Options
from zyxc.server.fleet.broker import Broker
from zyxc.server.fleet.job_table import STALLED_SECONDS, Attempt, JobTable
from zyxc.server.fleet.postgres_engine import Connection, PostgresEngine
from zyxc.server.fleet.queues import HardwareQueue
from zyxc.server.jobs.background_tuner import BackgroundTuner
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
    """Without a `tuner` it is a server's, which is the fallback while there is no worker, and times nothing."""

    def __init__(
        self,
        engine: PostgresEngine,
        store: TeamStore,
        runner: JobRunner,
        tuner: BackgroundTuner | None = None,
    ) -> None:
        self._engine, self._table, self._store = engine, JobTable(engine), store
        self._runner, self._tuner = runner, tuner
        self._queue = HardwareQueue(compiler_digest(), tuner.machine if tuner else None)
        self._id = self._table.heartbeat(None, self._queue)
        self._stopped = threading.Event()
        self._is_notified = False
        self._heartbeat_lock = threading.Lock()
        self._last_heartbeat = time.monotonic()

    def run(self) -> None:
        """Until `stop`. Its thread must be the one that `runner` is for."""
        heartbeat = threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True)
        heartbeat.start()
        try:
            while not self._stopped.is_set():
                try:
                    with self._engine.session() as listener:
                        Broker(listener).listen(self._queue.name)
                        self._consume(listener)
                except StoreError as error:
                    log.debug("no job can be taken: %s", error)
                    self._stopped.wait(IDLE_SECONDS)
        finally:
            self._stopped.set()
            self._runner.close()
            heartbeat.join()
            with suppress(StoreError):
                self._table.unregister(self._id)

    def stop(self) -> None:
        """Any thread may call this. The running job goes to another consumer."""
        self._stopped.set()
        self._runner.stop()

    def outage(self, seconds: float) -> StoreError | None:
        """Why the database has taken no heartbeat for so long and still takes none, if that is so."""
        try:
            if time.monotonic() - self._last_heartbeat > seconds:
                self._heartbeat()
        except StoreError as error:
            return error
        return None

    def _consume(self, listener: Connection) -> None:
        is_wanted = partial(self._is_wanted, listener)
        while not (self._stopped.is_set() or listener.closed):
            is_wanted()  # The notifications so far are of messages that `claim` will see.
            self._is_notified = False
            self._store.max_bytes = self._table.store_cap() or self._store.max_bytes
            if attempt := self._table.claim(self._id, self._queue):
                self._complete(attempt, self._outcome(attempt))
            elif not (self._tuner and self._tuner.tune(is_wanted)):
                # No notification comes of a message that was only waiting for its lock.
                end = time.monotonic() + IDLE_SECONDS
                while time.monotonic() < end and not is_wanted(WATCH_SECONDS):
                    pass

    def _is_wanted(self, listener: Connection, seconds: float = 0) -> bool:
        with suppress(psycopg.OperationalError):
            self._is_notified |= bool(list(listener.notifies(timeout=seconds, stop_after=1)))
        return self._is_notified or listener.closed or self._stopped.is_set()

    def _outcome(self, attempt: Attempt) -> Json | Error:
        _, key, budget, request = attempt
        progress = partial(self._set_progress, attempt)
        if self._tuner:
            return self._runner.run(key, budget, request, progress)
        try:
            untimed = replace(read_request(request), options=Options(key.numerics, budget=0))
            outcome = self._runner.run(key, 0, write_request(untimed), progress)
            if not isinstance(outcome, Error):
                self._store.owe_search(key, budget)
        except Error as error:
            return error
        return outcome

    def _set_progress(self, attempt: Attempt, progress: str) -> None:
        with suppress(StoreError):
            self._table.set_progress(attempt.message, progress)

    def _complete(self, attempt: Attempt, outcome: Json | Error) -> None:
        may_retry = isinstance(outcome, UnavailableError)
        if may_retry and self._stopped.is_set():
            return None
        if may_retry and self._tuner and read_compiler_digest() != self._queue.compiler:
            raise ServiceError("zyxc has changed on disk since the worker started; restart the worker")
        while True:
            with suppress(StoreError):
                return self._table.complete(attempt.message, outcome)
            if self._stopped.wait(IDLE_SECONDS):
                return None

    def _heartbeat(self) -> None:
        with self._heartbeat_lock:
            self._id = self._table.heartbeat(self._id, self._queue)
            self._last_heartbeat = time.monotonic()

    def _send_heartbeats(self) -> None:
        is_down, grace_ends = False, 0.0
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            try:
                self._heartbeat()
                if time.monotonic() > grace_ends:
                    self._table.requeue_stalled()
            except StoreError as error:
                if not is_down:
                    log.warning("%s", error)
                # An outage silences everybody, so all get time to be heard again before any is given up.
                is_down, grace_ends = True, time.monotonic() + STALLED_SECONDS
            else:
                if is_down:
                    log.info("the team's database is back")
                is_down = False
