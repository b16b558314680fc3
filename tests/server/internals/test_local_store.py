"""The plan cache and the database, when files are damaged, written by many or cannot be written."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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


def test_writers_that_race_never_show_a_reader_half_a_plan(home):
    cache = PlanCache(home)
    id = zyxc.compile(small_graph(), budget=0).report["plan"]
    data = cache.path(id).read_bytes()

    def write_and_read(_):
        cache.write(id, data)
        return cache.read(id).data

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) == {data}
    assert list(cache.folder.iterdir()) == [cache.path(id)]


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


def test_many_small_files_stay_under_the_cap(home, monkeypatch):
    monkeypatch.setenv("ZYXC_CACHE_SIZE", "20 kB")
    ids = [f"{number:064x}" for number in range(300)]
    for id in ids:
        PlanCache(home).write(id, bytes(100))
        assert sum(path.stat().st_size for path in home.glob("plans/*")) <= 20_000
    assert {path.stem for path in home.glob("plans/*")} >= set(ids[-190:])
