"""What becomes of pinned and of unchecked plans when zyxc or the machine changes."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from emulated_gpu import EmulatedGpu
from saved_files import VERSION_1, WEIGHTS, assert_computes, join_plan, split_plan
from service_harness import small_graph
from stored_plans import key_of, publish, variant
from typer.testing import CliRunner

import zyxc
from zyxc._cli.app import app
from zyxc.compiler.plan.file import decode_plan, encode_plan
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.host import targets
from zyxc.server.jobs.admission import Admitted
from zyxc.server.jobs.background_tuner import BackgroundTuner
from zyxc.server.service import Service
from zyxc.server.store import pins
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.store.plan_store import PlanOrigin
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.store.team import TeamStore

A, B = np.arange(30, dtype=np.float32).reshape(2, 3, 5) ** 2
OLD = "0" * 64
EARLIER_INDEX = """
CREATE TABLE plans (id PRIMARY KEY, graph, target, numerics, compiler, budget, bytes NOT NULL, created NOT NULL);
CREATE INDEX plans_by_graph ON plans (graph);
CREATE TABLE timings (compiler, hardware, kernel, microseconds, spread, samples);
CREATE TABLE passes (compiler, target, kernel);
PRAGMA user_version = 2;
"""


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    pins._warn_once.cache_clear()
    return PlanCache(tmp_path)


def compiled(scale=2, **keywords):
    return zyxc.compile(small_graph(scale=scale), **{"target": "cpu", "budget": 0, **keywords})


def cache(*args):
    return CliRunner().invoke(app, ["cache", *args], catch_exceptions=False)


def pin_as_another_build(plans, change=lambda data: data):
    """Leaves the cache as an upgrade finds it, and gives the plan's file."""
    own = plans.path(compiled().report["plan"])
    plans.path(OLD).write_bytes(change(own.read_bytes()))
    own.unlink()
    plans.pin(OLD, True)
    return plans.path(OLD).read_bytes()


def test_a_pinned_plan_outlasts_an_upgrade_until_it_is_unpinned(plans, caplog):
    pin_as_another_build(plans)
    shutil.rmtree(plans.home / "index")
    program = compiled(budget=60)
    assert (program.report["cache"], program.report["plan"], caplog.messages) == ("hit", OLD, [])
    np.testing.assert_array_equal(program({"a": A, "b": B})["y"], (A - B) * 2)
    assert compiled(numerics="strict").report["plan"] != OLD
    assert OLD[:12] in cache("list").stdout
    cache("unpin", OLD[:12])
    assert compiled().report["cache"] == "miss"


def test_a_pinned_plan_of_the_first_release_serves_its_graph(plans, monkeypatch):
    with closing(sqlite3.connect(f"file:{VERSION_1}/store.sqlite?immutable=1", uri=True)) as store:
        [(id, data)] = store.execute("SELECT plan, data FROM versions WHERE version = 2")
    plans.write(id, data)
    plans.pin(id, True)
    monkeypatch.setenv("ZYXC_THREADS", "2")
    program = zyxc.compile(VERSION_1 / "graph.json", target="cpu:x86-64-v2", numerics="strict")
    assert (program.report["cache"], program.report["plan"]) == ("hit", id)
    if targets.host_architecture() == "x86_64":
        assert_computes(lambda tokens: program.bind(WEIGHTS)({"tokens": tokens}))


def of_another_convention(data):
    header, blobs = split_plan(data)
    header["plan"]["convention"] = 0
    return join_plan(header, blobs)


@pytest.mark.parametrize(
    ("change", "cause"), [(of_another_convention, "another release"), (lambda data: data[:-1], "cut short")]
)
def test_a_pinned_plan_that_cannot_run_is_kept_and_told_of_once(plans, caplog, change, cause):
    data = pin_as_another_build(plans, change)
    assert [compiled().report["cache"] for _ in range(2)] == ["miss", "hit"]
    [warning] = caplog.messages
    assert OLD[:12] in warning and cause in warning
    assert plans.is_pinned(OLD) and plans.path(OLD).read_bytes() == data


def test_a_pin_is_told_of_if_a_new_release_may_have_changed_its_graph(plans, caplog):
    pin_as_another_build(plans)
    zyxc.compile(small_graph(shape=(2, 2)), budget=0)
    assert caplog.messages == []
    np.testing.assert_array_equal(compiled(scale=3)({"a": A, "b": B})["y"], (A - B) * 3)
    assert OLD[:12] in caplog.text


def test_a_pin_here_holds_whatever_the_server(plans, monkeypatch):
    id = compiled().report["plan"]
    plans.pin(id, True)
    monkeypatch.setattr("zyxc._plans.connection.Connection.to_url", Mock(side_effect=AssertionError))
    assert compiled(server="http://localhost").report["plan"] == id


@pytest.mark.parametrize("command", ["list", "pin", "unpin", "clear", "path"])
def test_a_command_on_the_cache_says_that_it_leaves_the_server_alone(monkeypatch, command):
    id = compiled().report["plan"]
    assert cache("list").stderr == ""
    monkeypatch.setenv("ZYXC_SERVER", "http://ada:s3cret@localhost")
    note = cache(command, *[id] * ("pin" in command)).stderr
    assert "only the local cache" in note and "s3cret" not in note
    with pytest.raises(zyxc.Error, match="add --server"):
        cache("pin", "absent")


def test_a_pin_on_a_server_outlasts_its_upgrade(tmp_path):
    new = key_of("a")
    old = replace(new, compiler="older")
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        publish(store, old, "chosen")
        publish(store, new, "fresh")
        service = Service(store, Mock())
        store.pin(old.id)
        for report in (service.look_up(new, 60), service.compile(Admitted(new, 60, b""))):
            answer = json.loads(report.body)
            assert (answer["code"], answer["plan"]) == ("chosen", old.id)
        store.pin(old.id, False)
        assert json.loads(service.look_up(new, 0).body)["code"] == "fresh"


def test_an_unchecked_cuda_plan_is_checked_once_there_is_a_gpu(monkeypatch):
    monkeypatch.setattr(targets, "driver_gpu", lambda: None)
    gpu = EmulatedGpu()
    target = f"cuda:{gpu.architecture}"
    reports = [compiled(target=target).report for _ in range(2)]
    with emulating(gpu):
        reports += [compiled(target=target).report for _ in range(2)]
    assert [(report["cache"], report["kernels"][0]["check"]) for report in reports] == [
        ("miss", "unchecked"),
        ("hit", "unchecked"),
        ("miss", "passed"),
        ("hit", "passed"),
    ]
    assert reports[2]["miss_reason"] == "check"


def test_an_idle_worker_checks_a_plan_that_its_maker_could_not(tmp_path):
    def checked_on(key: CacheKey, *devices):
        plan = decode_plan(variant(key).data)[0]
        plan = replace(plan, report=plan.report | {"checked_on": devices})
        incumbent = store.find(key, 0)
        store.publish(key, StoredPlan(plan, encode_plan(plan)), PlanOrigin(incumbent and incumbent.digest))

    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        checked_on(key_of("a"), "cpu")
        checked_on(key_of("b"))
        checked_on(replace(key_of("c"), target=replace(key_of().target, system="another")))
        runner = Mock(state="idle", last_job=0)
        runner.search.side_effect = lambda key, *args, **keywords: checked_on(key, "cpu")
        tuner = BackgroundTuner(store, runner)
        assert [tuner.tune(lambda: False) for _ in range(2)] == [True, False]
        assert runner.search.call_args.args[0] == key_of("b")


def test_a_pinned_plan_stays_listed_when_an_upgrade_changes_the_schema_of_the_index(plans):
    report = compiled().report
    cache("pin", report["plan"])
    listing = cache("list").stdout
    with closing(sqlite3.connect(plans.home / "index" / "zyxc.sqlite")) as index:
        [row] = index.execute("SELECT id, graph, target, numerics, compiler, budget FROM plans")
    (plans.home / "index" / "zyxc.sqlite").unlink()
    with closing(sqlite3.connect(plans.home / "index" / "zyxc.sqlite", isolation_level=None)) as index:
        index.executescript(EARLIER_INDEX)
        index.execute("INSERT INTO plans VALUES (?, ?, ?, ?, ?, ?, 1, 1)", row)
    assert cache("list").stdout == listing and report["hash"][:12] in listing
    assert compiled(numerics="strict").report["miss_reason"] == "numerics"
    assert "2 plans," in cache("list").stdout
