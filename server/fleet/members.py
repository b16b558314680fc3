"""Puts together the two kinds of process that a fleet has: servers and workers."""

import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from zyxc.server.fleet.consumer import QueueConsumer
from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.fleet.schema import migrate_queue
from zyxc.server.fleet.shared_queue import SharedQueue
from zyxc.server.jobs.background_tuner import BackgroundTuner
from zyxc.server.jobs.hardware import hardware_name
from zyxc.server.jobs.runner import JobRunner
from zyxc.server.jobs.worker_process import JobLimits
from zyxc.server.service import Service
from zyxc.server.store.team import MAX_STORE_BYTES, TeamStore


def open_server(url: str, max_bytes: int = MAX_STORE_BYTES, limits: JobLimits | None = None) -> Service:
    """Its first worker process dies with the calling thread."""
    with ExitStack() as stack:
        engine, store, runner = _join(stack, url, max_bytes, limits)
        service = Service(store, SharedQueue(engine, store, runner))
        stack.pop_all()
        return service


def work(url: str, limits: JobLimits, announce: Callable[[str], None]) -> None:
    """Calls `announce` with the name of its hardware, and returns after SIGTERM or SIGINT."""
    with ExitStack() as stack:
        engine, store, runner = _join(stack, url, MAX_STORE_BYTES, limits)
        tuner = BackgroundTuner(store, runner)
        consumer = QueueConsumer(engine, store, runner, tuner)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: consumer.stop())
        announce(hardware_name(tuner.machine))
        # In another thread, so that a signal's handler never interrupts code that holds a lock which it needs.
        with ThreadPoolExecutor(1, "consumer") as thread:
            thread.submit(consumer.run).result()


def _join(
    stack: ExitStack, url: str, max_bytes: int, limits: JobLimits | None
) -> tuple[PostgresEngine, TeamStore, JobRunner]:
    engine = PostgresEngine(url)
    store = stack.enter_context(closing(TeamStore(engine, max_bytes)))
    migrate_queue(engine)
    return engine, store, stack.enter_context(closing(JobRunner(store, limits=limits)))
