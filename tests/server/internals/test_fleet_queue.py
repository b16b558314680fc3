"""A fleet's queue, schema and connections, on a real PostgreSQL, with no compiler behind them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from postgres_harness import PASSWORD, execute, silence
from procrastinate.schema import SchemaManager
from service_harness import PATIENCE_SECONDS, assert_refused, wait_until

from zyxc.compiler.ir.errors import BadValueError, ServiceError
from zyxc.runtime.host.targets import resolve_target
from zyxc.server.fleet import job_table, shared_queue
from zyxc.server.fleet.consumer import QueueConsumer
from zyxc.server.fleet.job_table import JobTable
from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.fleet.queues import HardwareQueue
from zyxc.server.fleet.schema import migrate_queue
from zyxc.server.fleet.shared_queue import SharedQueue
from zyxc.server.jobs.runner import MAX_ATTEMPTS, JobCancelledError
from zyxc.server.protocol import QueueFullError
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.sql import StoreError
from zyxc.server.store.team import TeamStore

X86, ARM = resolve_target("cpu:x86-64-v3"), resolve_target("cpu:aarch64")
SERVERS, X86_WORKERS, ARM_WORKERS = (HardwareQueue("ours", machine) for machine in (None, X86, ARM))
KEY = CacheKey("a" * 64, X86, "default", "ours")
DONE = {"cache": "miss"}


@pytest.fixture
def url(postgres):
    return postgres.new_schema()


@pytest.fixture
def engine(url):
    with closing(PostgresEngine(url)) as engine:
        yield engine


@pytest.fixture
def table(engine):
    migrate_queue(engine)
    return JobTable(engine)


def submit(table, key=KEY, budget=0.0, capacity=9):
    return table.submit(key, budget, b"request", capacity)


def outcome_of(table, job):
    [now] = table.jobs([job.id])
    return now.outcome.result() if now.outcome.done() else None


def test_requests_that_race_share_a_job_while_it_waits_and_while_it_runs(table):
    consumer = table.heartbeat(None, X86_WORKERS)
    with ThreadPoolExecutor(8) as pool:
        [id] = set(pool.map(lambda _: submit(table, budget=2.0).id, range(16)))
    attempt = table.claim(consumer, X86_WORKERS)
    assert attempt[1:] == (KEY, 2, b"request")
    assert (submit(table, budget=1.0).id, submit(table).state) == (id, "running")


def test_a_larger_budget_waits_for_the_search_in_progress(table):
    first, second = (table.heartbeat(None, X86_WORKERS) for _ in range(2))
    assert submit(table).id != submit(table, budget=5.0).id
    attempt = table.claim(first, X86_WORKERS)
    assert table.claim(second, X86_WORKERS) is None
    table.complete(attempt.message, DONE)
    assert table.claim(second, X86_WORKERS).budget == 5


def test_a_full_queue_takes_only_requests_that_share_a_job(table):
    assert submit(table, capacity=1).id == submit(table, capacity=1).id
    with pytest.raises(QueueFullError):
        submit(table, replace(KEY, graph="b" * 64), capacity=1)


@pytest.mark.parametrize("broken", ["jobs", "procrastinate_jobs"])
def test_a_job_and_its_message_are_made_together_or_not_at_all(table, url, broken):
    execute(url, f"ALTER TABLE {broken} ADD CHECK ({'ticket' if broken == 'jobs' else 'id'} IS NULL)")
    with pytest.raises(StoreError, match="check constraint"):
        submit(table)
    assert execute(url, "SELECT 1 FROM jobs UNION SELECT 1 FROM procrastinate_jobs") == []


def test_a_job_goes_to_its_hardware_then_any_worker_then_a_server_but_never_another_compiler(table):
    order = [X86_WORKERS, ARM_WORKERS, SERVERS]
    consumers = {
        queue: table.heartbeat(None, queue) for queue in [HardwareQueue("theirs", X86), *order[::-1]]
    }
    job = submit(table)
    for _ in range(MAX_ATTEMPTS + 1):  # A clean stop costs the job none of them.
        assert table.claim(consumers[X86_WORKERS], X86_WORKERS)
        successor = table.heartbeat(None, X86_WORKERS)
        table.unregister(consumers[X86_WORKERS])
        consumers[X86_WORKERS] = successor
    for expected in order:
        assert [queue for queue, id in consumers.items() if table.claim(id, queue)] == [expected]
        table.unregister(consumers.pop(expected))
    [(queue, stranger)] = consumers.items()
    table.requeue_stalled()
    assert table.claim(stranger, queue) is None and outcome_of(table, job) is None


def test_a_job_that_waits_for_a_dead_worker_moves_and_one_that_nobody_can_take_ends(table, url):
    dead, server = table.heartbeat(None, X86_WORKERS), table.heartbeat(None, SERVERS)
    _, orphan = submit(table), submit(table, replace(KEY, compiler="gone"))
    assert table.claim(server, SERVERS) is None
    silence(url, dead)
    execute(url, "UPDATE jobs SET created = created - interval '2 hours'")
    table.requeue_stalled()
    assert table.claim(server, SERVERS).key == KEY
    assert "version of zyxc" in str(outcome_of(table, orphan))


def test_a_job_that_kills_every_worker_is_not_retried_for_ever(table, url):
    consumer, job, attempts = table.heartbeat(None, X86_WORKERS), submit(table), 0
    while table.claim(consumer, X86_WORKERS):
        assert (attempts := attempts + 1) <= MAX_ATTEMPTS
        silence(url, consumer)
        consumer = table.heartbeat(None, X86_WORKERS)
        table.requeue_stalled()
    assert f"failed {MAX_ATTEMPTS} times; the last time, its worker died" in str(outcome_of(table, job))
    assert execute(url, "SELECT 1 FROM procrastinate_jobs") == []


def test_a_worker_that_was_given_up_cannot_complete_its_job_and_joins_anew(table, url):
    slow, other, job = table.heartbeat(None, X86_WORKERS), table.heartbeat(None, X86_WORKERS), submit(table)
    late = table.claim(slow, X86_WORKERS)
    silence(url, slow)
    table.requeue_stalled()
    assert table.claim(slow, X86_WORKERS) is None
    attempt = table.claim(other, X86_WORKERS)
    table.complete(late.message, ServiceError("too late"))
    table.complete(attempt.message, DONE)
    assert outcome_of(table, job) == DONE
    assert table.heartbeat(other, X86_WORKERS) == other and table.heartbeat(slow, X86_WORKERS) not in (
        slow,
        other,
    )


def test_a_job_whose_consumer_never_heard_that_it_had_it_is_taken_again(table):
    consumer, _ = table.heartbeat(None, X86_WORKERS), submit(table)
    lost, again = (table.claim(consumer, X86_WORKERS) for _ in range(2))
    assert again.key == KEY and again.message != lost.message


def test_a_finished_job_keeps_the_time_that_it_took(table, url):
    consumer, job = table.heartbeat(None, X86_WORKERS), submit(table)
    table.complete(table.claim(consumer, X86_WORKERS).message, DONE)
    execute(url, "UPDATE jobs SET created = now() - interval '60 s', finished = now() - interval '53 s'")
    submit(table)
    [done] = table.finished_jobs()
    assert (done.id, done.finished - done.created) == (job.id, pytest.approx(7))


def test_a_failure_keeps_its_kind_and_only_the_last_results_stay(table, monkeypatch):
    monkeypatch.setattr(job_table, "MAX_FINISHED_JOBS", 1)
    consumer, jobs = table.heartbeat(None, X86_WORKERS), []
    for outcome in (DONE, BadValueError("no such op")):
        jobs.append(submit(table).id)
        table.complete(table.claim(consumer, X86_WORKERS).message, outcome)
    [kept] = table.jobs(jobs)
    assert repr(kept.outcome.result()) == repr(outcome)


class BlockedRunner:
    """A server's, whose first job lasts until the server stops."""

    def __init__(self):
        self.stopped = threading.Event()
        self.stop = self.close = self.stopped.set

    def run(self, *job):
        self.stopped.wait(PATIENCE_SECONDS)
        return JobCancelledError("stopped")


def test_a_long_outage_is_told_to_those_who_wait_and_their_job_stays(engine, table, url, monkeypatch):
    monkeypatch.setattr(shared_queue, "OUTAGE_SECONDS", 0)
    with closing(TeamStore(engine)) as store, closing(SharedQueue(engine, store, BlockedRunner())) as queue:
        job = queue.submit(CacheKey("a" * 64, X86, "default"), 0, b'{"graph": {}}')
        execute(url, "ALTER TABLE procrastinate_workers ADD CONSTRAINT broken CHECK (false) NOT VALID")
        assert "broken" in str(job.outcome.result(PATIENCE_SECONDS))
        execute(url, "ALTER TABLE procrastinate_workers DROP CONSTRAINT broken")
        again = queue.find(job.id)
        wait_until(lambda: again.state == "running")
    assert "server stopped" in str(again.outcome.result())
    assert execute(url, "SELECT id, taker, outcome FROM jobs") == [(job.id, None, None)]


def test_a_request_never_joins_a_job_that_ended_before_its_server_noticed(engine, table, monkeypatch):
    monkeypatch.setattr(shared_queue, "POLL_SECONDS", PATIENCE_SECONDS)
    consumer = table.heartbeat(None, X86_WORKERS)
    with closing(TeamStore(engine)) as store, closing(SharedQueue(engine, store, BlockedRunner())) as queue:
        job = queue.submit(KEY, 0, b"request")
        assert queue.submit(KEY, 0, b"request") is job
        table.complete(table.claim(consumer, X86_WORKERS).message, ServiceError("it crashed"))
        assert queue.submit(KEY, 0, b"request").id != job.id
        assert "it crashed" in str(job.outcome.result(0))


def test_a_worker_evicts_by_the_servers_cap(engine, table):
    table.set_store_cap(12345)
    with closing(TeamStore(engine)) as store, ThreadPoolExecutor(1) as pool:
        consumer = QueueConsumer(engine, store, BlockedRunner())
        running = pool.submit(consumer.run)
        try:
            wait_until(lambda: store.max_bytes == 12345)
        finally:
            consumer.stop()
        running.result()


def test_processes_that_start_together_make_the_schema_once(url):
    def start(_):
        with closing(TeamStore(PostgresEngine(url))) as store:
            migrate_queue(store.engine)
            return JobTable(store.engine).heartbeat(None, SERVERS)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(start, range(4))) == [1, 2, 3, 4]


def test_an_older_procrastinate_is_migrated_and_a_newer_one_refused(engine, url):
    execute(url, "CREATE TABLE procrastinate_scripts (name TEXT PRIMARY KEY)")
    for script in sorted(Path(SchemaManager.get_migrations_path()).glob("0[01].*.sql")):
        execute(url, script.read_text())
        execute(url, "INSERT INTO procrastinate_scripts VALUES (%s)", script.name)
    migrate_queue(engine)
    table = JobTable(engine)
    consumer, _ = table.heartbeat(None, SERVERS), submit(table)
    assert table.claim(consumer, SERVERS).key == KEY
    execute(url, "INSERT INTO procrastinate_scripts VALUES ('99.00.00_01_future.sql')")
    with pytest.raises(ServiceError, match="newer procrastinate"):
        migrate_queue(engine)


@pytest.mark.parametrize(
    "url",
    [
        "mysql://zyxc:secret@127.0.0.1:{port}/postgres",
        "postgresql://zyxc:secret%zz@127.0.0.1:{port}/postgres",
        "postgresql://zyxc:a@secret@127.0.0.1:{port}/postgres?hostaddr=127.0.0.1",
        "postgresql://zyxc:secret/a@127.0.0.1:{port}/postgres?hostaddr=127.0.0.1",
        "postgresql://zyxc:secret@127.0.0.1:{port}/postgres?no_such_setting=1",
    ],
)
def test_a_bad_url_is_refused_without_its_password(postgres, url):
    with pytest.raises(BadValueError, match="percent-encoded") as refusal:
        PostgresEngine(url.format(port=postgres.port))
    assert "secret" not in str(refusal.value) and not refusal.value.__cause__


def test_a_wrong_password_is_named_as_the_cause_and_not_shown(postgres):
    with pytest.raises(StoreError, match="password authentication failed") as refusal:
        PostgresEngine(postgres.url().replace(PASSWORD, "secret"))
    assert "secret" not in str(refusal.value)


def test_without_the_extra_the_command_says_what_to_install(postgres, tmp_path):
    code = "import sys; sys.modules['procrastinate'] = None; from zyxc._cli import main; main()"
    command = [sys.executable, "-c", code, "worker", "--database", postgres.url()]
    assert_refused(
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True), "zyxc[team]", status=1
    )
