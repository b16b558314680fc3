"""The plan cache and the database, when files are damaged, written by many or cannot be written."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from service_harness import small_graph

import zyxc
from zyxc.compiler.profiler import Timing
from zyxc.server.store.local import LocalStore
from zyxc.server.store.measurements import StoredTimings
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.store.schema import MIGRATIONS

TIMING = Timing(12.5, 0.04, 9)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def compile_and_check(scale=2, budget=0):
    program = zyxc.compile(small_graph(scale=scale), budget=budget)
    a, b = np.random.default_rng(0).integers(99, size=(2, 3, 5)).astype(np.float32)
    np.testing.assert_array_equal(program({"a": a, "b": b})["y"], (a - b) * scale)
    return program.report


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: flip(data, 0), lambda data: flip(data, -100)],
    ids=["empty", "cut short", "first byte", "late byte"],
)
def test_a_damaged_plan_is_rebuilt(home, damage):
    path = PlanCache(home).path(compile_and_check()["plan"])
    path.write_bytes(damage(path.read_bytes()))
    assert compile_and_check()["miss_reason"] == "file"
    assert compile_and_check()["cache"] == "hit"


def test_a_whole_plan_under_the_wrong_name_is_not_used(home):
    double, triple = (PlanCache(home).path(compile_and_check(scale)["plan"]) for scale in (2, 3))
    triple.replace(double)
    assert compile_and_check(2)["cache"] == "miss"


def test_writers_that_race_never_show_a_reader_half_a_plan(home):
    cache = PlanCache(home)
    id = compile_and_check()["plan"]
    data = cache.path(id).read_bytes()

    def write_and_read(_):
        cache.write(id, data)
        return cache.read(id).data

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) == {data}
    assert list(cache.folder.iterdir()) == [cache.path(id)]


def test_a_plan_serves_budgets_up_to_its_own(home):
    reports = [compile_and_check(budget=budget) for budget in (0, 0.05, 0.05, 0.01, 0)]
    assert [report.get("miss_reason") for report in reports] == ["graph", "budget", None, None, None]


def test_a_home_that_cannot_be_written_costs_only_the_caching(home):
    home.touch()
    assert [compile_and_check(budget=0.05)["cache"] for _ in range(2)] == ["miss", "miss"]


def test_timings_last_and_belong_to_one_compiler_and_hardware(home):
    StoredTimings(LocalStore(home).measurements, "compiler").put("hardware", "kernel", TIMING)
    assert StoredTimings(LocalStore(home).measurements, "compiler").get("hardware", "kernel") == TIMING
    assert StoredTimings(LocalStore(home).measurements, "compiler").get("other", "kernel") is None
    assert StoredTimings(LocalStore(home).measurements, "other").get("hardware", "kernel") is None


def test_a_damaged_database_is_made_again(home):
    database, path = LocalStore(home).measurements, home / "index" / "zyxc.sqlite"
    database.add_timing("compiler", "hardware", "old", TIMING)
    path.write_bytes(b"not a database" * 100)
    database.add_timing("compiler", "hardware", "new", TIMING)
    assert database.timing("compiler", "hardware", "new") == TIMING


def test_a_database_of_a_newer_schema_is_left_alone(home):
    database, path = LocalStore(home).measurements, home / "index" / "zyxc.sqlite"
    database.add_timing("compiler", "hardware", "old", TIMING)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("INSERT INTO schema_version VALUES (?)", [len(MIGRATIONS) + 1])
    before = path.read_bytes()
    timings = StoredTimings(database, "compiler")
    timings.put("hardware", "new", TIMING)
    assert (timings.get("hardware", "old"), timings.get("hardware", "new")) == (None, TIMING)
    assert path.read_bytes() == before
