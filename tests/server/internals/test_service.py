"""One team server, with real workers: shared jobs, limits, faults and idle work."""

import hashlib
import json
import os
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from service_harness import PATIENCE_SECONDS, has_ended, wait_until
from stored_plans import admitted, codes, key_of, publish, real_plan

from zyxc.compiler.ir.errors import ServiceError
from zyxc.compiler.plan.file import decode_plan, encode_plan
from zyxc.compiler.target import Target
from zyxc.runtime.executable import Executable
from zyxc.runtime.host.cpu_models import MODELS
from zyxc.runtime.host.targets import resolve_target
from zyxc.server.jobs import local_queue
from zyxc.server.jobs.background_tuner import BackgroundTuner
from zyxc.server.jobs.hardware import hardware_name, measures
from zyxc.server.jobs.local_queue import LocalQueue
from zyxc.server.jobs.runner import MAX_ATTEMPTS, JobRunner
from zyxc.server.jobs.worker_process import JobLimits, WorkerProcess
from zyxc.server.protocol import ForbiddenError, QueueFullError, UnavailableError, status_of
from zyxc.server.service import Caller, Service
from zyxc.server.store import sqlite_engine
from zyxc.server.store.plan_store import PlanOrigin
from zyxc.server.store.sql import StoreError
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.store.team import TeamStore

READER = Caller(may_write=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def service(home):
    with closing(Service.for_team(home)) as service:
        yield service


def report_of(service, answer):
    if hasattr(answer, "outcome"):
        answer.outcome.result(PATIENCE_SECONDS)
        answer = service.result(answer)
    return json.loads(answer.body)


def assert_serves(service, report, scale):
    data = service.plan_file(report["plan"]).data
    assert hashlib.sha256(data).hexdigest() == report["digest"]
    executable = Executable(decode_plan(data)[0])
    inputs = [np.full((3, 5), value, np.float32) for value in (7, 4)]
    [y] = executable.run(executable.prepare({}), inputs)
    np.testing.assert_array_equal(abs(y), np.full((3, 5), 3 * scale))


def suspend_worker(service):
    os.kill(pid := service.stats()["worker_pid"], signal.SIGSTOP)
    return pid


def test_fifty_clients_cause_one_search_and_hits_pass_it(service):
    report_of(service, service.compile(admitted(scale=2)))
    before, worker, request = service.stats(), suspend_worker(service), admitted(scale=3)
    with ThreadPoolExecutor(50) as pool:
        [job] = set(pool.map(service.compile, [request] * 50))
    assert report_of(service, service.compile(admitted(scale=2), READER))["cache"] == "hit"
    assert [(each["id"], each["hash"]) for each in service.stats()["queue"]] == [(job.id, request.key.graph)]
    os.kill(worker, signal.SIGCONT)
    assert_serves(service, report_of(service, service.job(job.id)), 3)
    after = service.stats()
    assert [after[name] - before[name] for name in ("compiles", "misses", "hits")] == [1, 50, 1]
    assert after["saved_seconds"] > before["saved_seconds"]


def test_a_reader_starts_no_search(service):
    with pytest.raises(ForbiddenError, match="read-only"):
        service.compile(admitted(scale=9), READER)
    assert service.stats()["queue"] == []


def test_a_damaged_plan_is_compiled_again(service, home):
    request, plan = admitted(scale=2), real_plan()
    key = replace(request.key, numerics="strict")
    request = request._replace(key=key, request=request.request.replace(b'"default"', b'"strict"'))
    with closing(TeamStore(SqliteEngine(home))) as store:
        store.publish(key, StoredPlan(plan, encode_plan(plan)), PlanOrigin())
        store.engine.execute("UPDATE versions SET data = zeroblob(bytes) WHERE plan = ?", (key.id,))
    report = report_of(service, service.compile(request))
    assert (report["miss_reason"], service.stats()["damaged"]) == ("file", 1)
    assert_serves(service, report, 2)


def test_a_job_whose_worker_is_always_killed_fails_with_the_cause_and_the_next_is_retried(service):
    def kill_next():
        pid = wait_until(lambda: {service.stats()["worker_pid"]} - killed).pop()
        os.kill(pid, signal.SIGKILL)
        killed.add(pid)

    killed = set()
    suspend_worker(service)
    job = service.compile(admitted(scale=4))
    wait_until(lambda: job.state == "running")
    for _ in range(MAX_ATTEMPTS):
        kill_next()
    with pytest.raises(ServiceError, match=f"{MAX_ATTEMPTS} times.*signal 9"):
        report_of(service, job)
    job = service.compile(admitted(scale=4))
    kill_next()
    assert_serves(service, report_of(service, job), 4)


def test_a_full_disk_fails_the_job_with_its_cause_and_loses_no_plan(tmp_path, monkeypatch):
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        publish(store, key_of())
    # SQLite then refuses to let the file grow, with the error that a full disk gives.
    monkeypatch.setattr(sqlite_engine, "SETTINGS", sqlite_engine.SETTINGS + "PRAGMA max_page_count = 1;")
    with closing(Service.for_team(tmp_path)) as service:
        with pytest.raises(StoreError, match="disk is full"):
            report_of(service, service.compile(admitted()))
        assert json.loads(service.look_up(key_of(), 0).body)["code"] == "first"
        assert len(service.plans(9, 0)["plans"]) == service.stats()["failures"] == 1


@pytest.mark.parametrize("content", [b"", b"not a database" * 100], ids=["emptied", "overwritten"])
def test_a_damaged_store_is_refused_and_left_as_it_is(tmp_path, content):
    TeamStore(engine := SqliteEngine(tmp_path)).close()
    engine.path.write_bytes(content)
    with pytest.raises(StoreError, match=r"is damaged.*backup"):
        Service.for_team(tmp_path)
    assert engine.path.read_bytes() == content


def test_the_store_can_be_copied_while_it_serves(tmp_path):
    with closing(TeamStore(engine := SqliteEngine(tmp_path))) as store:
        publish(store, key_of())
        (tmp_path / "copy" / "store").mkdir(parents=True)
        with closing(sqlite3.connect(engine.path)) as connection:
            connection.execute("VACUUM INTO ?", [str(tmp_path / "copy" / "store" / engine.path.name)])
    with closing(TeamStore(SqliteEngine(tmp_path / "copy"))) as copy:
        assert codes(copy, key_of()) == ["first"]


@pytest.mark.parametrize(
    ("limits", "cause"), [(JobLimits(seconds=0), "0 s beyond"), (JobLimits(memory_bytes=1 << 20), "1 MiB")]
)
def test_a_job_past_a_limit_fails_at_once_with_that_limit_and_its_worker_ends(tmp_path, limits, cause):
    with closing(Service.for_team(tmp_path, limits=limits)) as service:
        worker = service.stats()["worker_pid"]
        with pytest.raises(ServiceError, match=cause):
            report_of(service, service.compile(admitted()))
        assert has_ended(worker) and service.stats()["worker_pid"] == worker


def test_a_full_queue_takes_only_requests_that_share_a_job_and_a_stop_answers_all(tmp_path):
    store = TeamStore(SqliteEngine(tmp_path))
    with closing(Service(store, LocalQueue(JobRunner(store), capacity=1))) as service:
        worker = suspend_worker(service)
        running = service.compile(admitted(scale=2, budget=1))
        wait_until(lambda: running.state == "running")
        waiting = service.compile(admitted(scale=3))
        assert service.compile(admitted(scale=2, budget=0)) is running
        assert service.compile(admitted(scale=3)) is waiting
        with pytest.raises(QueueFullError) as refusal:
            service.compile(admitted(scale=2, budget=2))
        assert status_of(refusal.value) == 429
    assert has_ended(worker)
    assert all(isinstance(job.outcome.result(0), UnavailableError) for job in (running, waiting))


def test_a_job_that_is_still_asked_about_keeps_its_turn(tmp_path):
    store = TeamStore(SqliteEngine(tmp_path))
    with closing(Service(store, LocalQueue(JobRunner(store), patience=0))) as service:
        first = service.compile(admitted(scale=2))
        first.awaited_until += PATIENCE_SECONDS
        second = service.compile(admitted(scale=3))
        second.awaited_until += PATIENCE_SECONDS
        assert [report_of(service, job)["cache"] for job in (first, second)] == ["miss", "miss"]


def test_an_estimated_plan_is_measured_once_a_worker_matches_but_jobs_go_first(tmp_path, monkeypatch):
    quiet = "from zyxc.runtime.profiling import cpu; cpu.waited_seconds = float; from {} import main; main()"
    monkeypatch.setattr(
        "zyxc.server.jobs.worker_process.python_command",
        lambda module, *args: [sys.executable, "-c", quiet.format(module), *map(str, args)],
    )
    monkeypatch.setattr(local_queue, "IDLE_SECONDS", 0.01)
    key, store = admitted().key, TeamStore(SqliteEngine(tmp_path))
    plan = replace(real_plan(), options=replace(real_plan().options, budget=60))
    store.publish(key, StoredPlan(plan, encode_plan(plan)), PlanOrigin(is_timed=False))
    runner = JobRunner(store)
    os.kill(runner.pid, signal.SIGSTOP)
    with closing(Service(store, LocalQueue(runner, BackgroundTuner(store, runner).tune))) as service:
        wait_until(lambda: [worker["state"] for worker in service.stats()["workers"]] == ["improving"])
        assert [each["cost"] for each in service.plans(9, 0)["plans"]] == ["estimated"]
        assert_serves(service, report_of(service, service.compile(admitted(scale=3))), 3)
        wait_until(lambda: service.stats()["idle_searches"])
        report = report_of(service, service.look_up(key, 60))
        assert {kernel["cost"] for kernel in report["kernels"]} == {"measured"}
        assert_serves(service, report, 2)
        assert store.engine.execute("SELECT 1 FROM timings") and store.engine.execute("SELECT 1 FROM passes")


def test_a_daemon_that_cannot_write_still_hands_out_its_plan(tmp_path):
    home = tmp_path / "a file"
    home.touch()
    with closing(Service.for_user(home, WorkerProcess())) as service:
        assert_serves(service, report_of(service, service.compile(admitted())), 2)


def test_a_machine_measures_only_targets_of_its_own_kind():
    v3 = replace(resolve_target("cpu:x86-64-v3"), system="linux", threads=8)
    cpu, gpu = replace(v3, model="haswell"), Target("cuda", "sm_90", gpu_model="NVIDIA H100")
    cpu = replace(cpu, features=tuple(sorted({*cpu.features, *MODELS["x86_64"]["haswell"]})))
    machine = cpu.beside(gpu)
    assert hardware_name(machine) == "linux-x86_64-haswell-8t-sm_90-NVIDIA_H100"
    for target in (machine, cpu, gpu, replace(v3, threads=2), Target("cuda", "sm_90")):
        assert measures(machine, target)
    changes = ({"threads": 9}, {"system": "darwin"}, {"model": "znver3"}, {"features": ("avx512f",)})
    others = (Target("cuda", "sm_80"), replace(gpu, gpu_model="NVIDIA H200"), resolve_target("cpu:aarch64"))
    for target in (*(replace(cpu, **change) for change in changes), *others):
        assert not measures(machine, target)
    assert not measures(cpu, machine) and not measures(cpu, gpu)
