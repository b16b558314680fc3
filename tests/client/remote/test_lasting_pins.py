"""What becomes of pinned plans when zyxc is upgraded."""

import platform
import secrets
import shutil
import socket
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from command_line import RefusedError, command
from saved_files import VERSION_1, WEIGHTS, assert_computes, join_plan, split_plan
from service_harness import small_graph

import zyxc

A, B = np.arange(30, dtype=np.float32).reshape(2, 3, 5) ** 2
EARLIER_INDEX = """
CREATE TABLE plans (id PRIMARY KEY, graph, target, numerics, compiler, budget, bytes NOT NULL, created NOT NULL);
CREATE INDEX plans_by_graph ON plans (graph);
CREATE TABLE timings (compiler, hardware, kernel, microseconds, spread, samples);
CREATE TABLE passes (compiler, target, kernel);
PRAGMA user_version = 2;
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def old():
    """The id of another build's plan. It is a new one, since a process warns of each plan only once."""
    return secrets.token_hex(32)


def compiled(scale=2, **keywords):
    return zyxc.compile(small_graph(scale=scale), **{"target": "cpu", "budget": 0, **keywords})


def cache(*args):
    return command("cache", *args)


def pin(home, id, data):
    (home / "plans").mkdir(exist_ok=True)
    (home / "plans" / f"{id}.zyxc").write_bytes(data)
    (home / "plans" / f"{id}.pin").touch()


def pin_as_another_build(home, old, change=lambda data: data):
    """Leaves the cache as an upgrade finds it, and gives the plan's file."""
    own = home / "plans" / f"{compiled().report['plan']}.zyxc"
    pin(home, old, data := change(own.read_bytes()))
    own.unlink()
    return data


def test_a_pinned_plan_outlasts_an_upgrade_until_it_is_unpinned(home, old, caplog):
    pin_as_another_build(home, old)
    shutil.rmtree(home / "index")
    program = compiled(budget=60)
    assert (program.report["cache"], program.report["plan"], caplog.messages) == ("hit", old, [])
    np.testing.assert_array_equal(program({"a": A, "b": B})["y"], (A - B) * 2)
    assert compiled(numerics="strict").report["plan"] != old
    assert old[:12] in cache("list").stdout
    cache("unpin", old[:12])
    assert compiled().report["cache"] == "miss"


def test_a_pinned_plan_of_the_first_release_serves_its_graph(home, monkeypatch):
    with closing(sqlite3.connect(f"file:{VERSION_1}/store.sqlite?immutable=1", uri=True)) as store:
        [(id, data)] = store.execute("SELECT plan, data FROM versions WHERE version = 2")
    pin(home, id, data)
    monkeypatch.setenv("ZYXC_THREADS", "2")
    program = zyxc.compile(VERSION_1 / "graph.json", target="cpu:x86-64-v2", numerics="strict")
    assert (program.report["cache"], program.report["plan"]) == ("hit", id)
    if platform.machine() == "x86_64":
        assert_computes(lambda tokens: program.bind(WEIGHTS)({"tokens": tokens}))


def of_another_convention(data):
    header, blobs = split_plan(data)
    header["plan"]["convention"] = 0
    return join_plan(header, blobs)


@pytest.mark.parametrize(
    ("change", "cause"), [(of_another_convention, "another release"), (lambda data: data[:-1], "cut short")]
)
def test_a_pinned_plan_that_cannot_run_is_kept_and_told_of_once(home, old, caplog, change, cause):
    data = pin_as_another_build(home, old, change)
    assert [compiled().report["cache"] for _ in range(2)] == ["miss", "hit"]
    [warning] = caplog.messages
    assert old[:12] in warning and cause in warning
    assert (home / "plans" / f"{old}.pin").exists()
    assert (home / "plans" / f"{old}.zyxc").read_bytes() == data


def test_a_pin_is_told_of_if_a_new_release_may_have_changed_its_graph(home, old, caplog):
    pin_as_another_build(home, old)
    zyxc.compile(small_graph(shape=(2, 2)), budget=0)
    assert caplog.messages == []
    np.testing.assert_array_equal(compiled(scale=3)({"a": A, "b": B})["y"], (A - B) * 3)
    assert old[:12] in caplog.text


def test_a_pin_here_holds_whatever_the_server():
    id = compiled().report["plan"]
    cache("pin", id)
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert compiled(server=f"http://127.0.0.1:{server.getsockname()[1]}").report["plan"] == id
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("action", ["list", "pin", "unpin", "clear", "path"])
def test_a_command_on_the_cache_says_that_it_leaves_the_server_alone(monkeypatch, action):
    id = compiled().report["plan"]
    assert cache("list").stderr == ""
    monkeypatch.setenv("ZYXC_SERVER", "http://ada:s3cret@localhost")
    note = cache(action, *[id] * ("pin" in action)).stderr
    assert "only the local cache" in note and "s3cret" not in note
    with pytest.raises(RefusedError, match="add --server"):
        cache("pin", "absent")


def test_a_pinned_plan_stays_listed_when_an_upgrade_changes_the_schema_of_the_index(home):
    report = compiled().report
    cache("pin", report["plan"])
    listing = cache("list").stdout
    with closing(sqlite3.connect(home / "index" / "zyxc.sqlite")) as index:
        [row] = index.execute("SELECT id, graph, target, numerics, compiler, budget FROM plans")
    (home / "index" / "zyxc.sqlite").unlink()
    with closing(sqlite3.connect(home / "index" / "zyxc.sqlite", isolation_level=None)) as index:
        index.executescript(EARLIER_INDEX)
        index.execute("INSERT INTO plans VALUES (?, ?, ?, ?, ?, ?, 1, 1)", row)
    assert cache("list").stdout == listing and report["hash"][:12] in listing
    assert compiled(numerics="strict").report["miss_reason"] == "numerics"
    assert "2 plans," in cache("list").stdout
