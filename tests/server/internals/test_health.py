"""`/healthz`, while a server's store is destroyed under it."""

import asyncio
import shutil
import threading
from contextlib import closing
from unittest.mock import Mock

import httpx
import pytest
from postgres_harness import execute
from stored_plans import key_of, publish

from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.http import health
from zyxc.server.http.app import make_app
from zyxc.server.service import Service
from zyxc.server.store.sql import StoreError
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.team import TeamStore


def ask(store, times=1):
    async def ask_at_once():
        transport = httpx.ASGITransport(make_app(Service(store, Mock()), Mock()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await asyncio.gather(*(http.get("/healthz") for _ in range(times)))

    return asyncio.run(ask_at_once())[0]


def replace(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


DESTRUCTIONS = {
    "deleted": lambda path: path.unlink(),
    "its folder deleted": lambda path: shutil.rmtree(path.parent),
    "emptied": lambda path: path.write_bytes(b""),
    "overwritten": lambda path: path.write_bytes(b"x" * path.stat().st_size),
    "replaced": replace,
}


@pytest.mark.parametrize("destruction", DESTRUCTIONS)
def test_a_server_whose_file_is_destroyed_is_not_healthy(tmp_path, destruction):
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        publish(store, key_of("a"))
        assert ask(store).json() == {"status": "ok"}
        DESTRUCTIONS[destruction](store.engine.path)
        answer = ask(store)
    assert answer.status_code == 503
    assert str(tmp_path) not in answer.text


def test_a_file_that_is_cut_short_is_not_healthy(tmp_path):
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        publish(store, key_of("a"))
        store.engine.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        store.engine.path.write_bytes(store.engine.path.read_bytes()[:8192])
        assert ask(store).status_code == 503


def test_a_pin_is_refused_and_not_lost_once_the_file_is_gone(tmp_path):
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        publish(store, key_of("a"))
        store.engine.path.unlink()
        with pytest.raises(StoreError, match=r"zyxc\.sqlite"):
            store.pin(key_of("a").id)
        assert not store.engine.path.exists()


def test_a_server_is_healthy_only_while_its_database_has_its_tables(postgres):
    url = postgres.new_schema()
    with closing(TeamStore(PostgresEngine(url))) as store:
        assert ask(store).status_code == 200
        execute(url, "ALTER TABLE versions RENAME TO lost")
        assert ask(store).status_code == 503
        execute(url, "ALTER TABLE lost RENAME TO versions")
        assert ask(store).status_code == 200


def test_a_store_that_hangs_is_not_healthy_and_is_asked_once(monkeypatch):
    monkeypatch.setattr(health, "PATIENCE_SECONDS", 0.05)
    store = Mock(TeamStore, check=Mock(side_effect=lambda: threading.Event().wait(0.5)))
    assert ask(store, times=5).status_code == 503
    assert store.check.call_count == 1
