"""`zyxc store copy`, and what a server says when it has left a store behind."""

import json
import re
import shutil
from contextlib import ExitStack, closing

import pytest
from saved_files import VERSION_1
from service_harness import Shell
from stored_plans import codes, key_of, publish
from typer.testing import CliRunner

import zyxc
from zyxc._cli.app import app
from zyxc.compiler.profiler import Timing
from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.store import copy as store_copy
from zyxc.server.store.schema import MIGRATIONS, migrate
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.team import TeamStore

TABLES = ("plans", "versions", "rolled_back", "searches", "labels", "timings", "passes", "counts")
A, B = key_of("a"), key_of("b")


def copy(source, target):
    return CliRunner().invoke(app, ["store", "copy", str(source), str(target)], catch_exceptions=False).output


def content(store):
    store.usage.flush()
    return {table: sorted(store.engine.execute(f"SELECT * FROM {table}")) for table in TABLES}


@pytest.fixture
def new_store(tmp_path_factory, request):
    with ExitStack() as stack:

        def new_store(kind):
            if kind == "sqlite":
                engine = SqliteEngine(place := tmp_path_factory.mktemp("home"))
            else:
                engine = PostgresEngine(place := request.getfixturevalue("postgres").new_schema())
            return place, stack.enter_context(closing(TeamStore(engine)))

        yield new_store


@pytest.fixture(params=[("sqlite", "postgresql"), ("postgresql", "sqlite")], ids="-".join)
def stores(request, new_store):
    """The source, the target, and the command that copies."""
    (here, source), (there, target) = map(new_store, request.param)
    return source, target, lambda: copy(here, there)


def test_every_row_arrives_and_a_second_copy_changes_nothing(stores, monkeypatch):
    monkeypatch.setattr(store_copy, "ROWS_AT_ONCE", 2)
    source, target, run = stores
    for key in (A, B):
        publish(source, key, "first")
        publish(source, key, "second", budget=3, is_timed=True, seconds=2)
    source.pin(A.id)
    source.roll_back(B.id)
    source.count_hit(A)
    source.labels.assign(A.id, "Ärger")
    for kernel in ("a", "B", "c-1", "c 2", "é"):
        source.measurements.add_timing("compiler", "hardware", kernel, Timing(1.5, 0.1, 3))
        source.measurements.add_pass("compiler", "target", kernel)
    before = content(source)
    assert all(before.values())
    for changed in (2, 0):
        assert re.search(f"2 plans, 1 pin and 5 timings.*: {changed}", run())
        assert content(target) == content(source) == before


def test_a_pin_beats_what_the_target_has_compiled_since_but_not_its_own_pin(stores):
    source, target, run = stores
    for key in (A, B):
        publish(source, key, "chosen")
        source.pin(key.id)
        publish(target, key, "fresh", budget=9, is_timed=True)
    target.pin(B.id)
    output = run()
    assert (codes(target, A), codes(target, B)) == (["chosen"], ["fresh"])
    assert all(listing.pinned for listing in target.plans(9))
    assert B.id[:12] in output and A.id[:12] not in output


def test_a_repeated_copy_undoes_neither_an_improvement_nor_a_rollback(stores):
    source, target, run = stores
    publish(source, A, "first")
    publish(source, B, "first")
    publish(source, B, "bad")
    run()
    publish(target, A, "better", budget=3, is_timed=True)
    target.roll_back(B.id)
    run()
    assert (codes(target, A), codes(target, B)) == (["better", "first"], ["first"])


def test_a_damaged_version_is_left_out_and_named(stores):
    source, target, run = stores
    publish(source, A, "first")
    publish(source, A, "second")
    source.engine.execute("UPDATE versions SET data = ? WHERE version = 2", (b"damaged",))
    assert f"{A.id[:12]} is damaged" in run()
    assert codes(target, A) == ["first"]


def test_the_released_store_goes_to_postgresql_and_back_and_is_not_touched(tmp_path, new_store):
    file = shutil.copy(VERSION_1 / "store.sqlite", tmp_path / "backup ?#%.sqlite")
    (url, _), (home, back) = new_store("postgresql"), new_store("sqlite")
    copy(file, url)
    copy(url, home)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == (VERSION_1 / "store.sqlite").read_bytes()
    with closing(TeamStore(SqliteEngine(file))) as released:
        assert content(back) == content(released)
    [listing] = back.plans(9)
    assert (listing.version, listing.pinned, listing.uses) == (2, True, 3)


def test_a_store_of_the_first_schema_is_copied_as_it_is(tmp_path, new_store):
    with closing(SqliteEngine(tmp_path)) as engine:
        migrate(engine, MIGRATIONS[:1])
        engine.execute(
            "INSERT INTO plans VALUES (?, ?, ?, ?, ?, 0, 0, 0, 0, 7, 0, 1)", (A.id, *A.parts.values())
        )
    home, target = new_store("sqlite")
    copy(tmp_path / "store", home)
    assert target.engine.execute("SELECT id, uses, pinned FROM plans") == [(A.id, 7, 1)]


def test_a_place_that_holds_no_store_is_refused_and_none_is_made(tmp_path, new_store):
    home, _ = new_store("sqlite")
    for source, target in (
        (tmp_path, home),
        (home, tmp_path / "typo"),
        ("host=db password=s3cret", tmp_path),
    ):
        with pytest.raises(zyxc.Error, match=r"holds no store|neither") as refusal:
            copy(source, target)
        assert "s3cret" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_server_that_starts_on_a_database_names_what_it_leaves_behind(new_store, postgres, caplog):
    (home, left), url = new_store("sqlite"), postgres.new_schema()
    publish(left, A)
    left.pin(A.id)
    shell = Shell(home, home)
    process = shell.start("serve", "--port", 0, "--database", url)
    try:
        assert process.stderr.readline().startswith("Serving on")
        warning = json.loads(process.stderr.readline())
    finally:
        process.terminate()
        shell.finish(process)
    assert warning["level"] == "warning"
    assert re.search(rf"plans \(1\) and pins \(1\).*`zyxc store copy {home} URL`", warning["message"])

    copy(home, url)
    with closing(PostgresEngine(url)) as engine:
        store_copy.warn_of_plans_left_behind(home, engine)
    assert caplog.messages == []
    store_copy.warn_of_plans_left_behind(home, left.engine)
    assert f"`zyxc store copy URL {home}`" in caplog.text
