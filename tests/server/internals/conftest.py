"""A team's store, on each kind of database."""

from contextlib import ExitStack, closing

import pytest

from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.team import TeamStore


@pytest.fixture(params=["sqlite", "postgresql"])
def connect(request, tmp_path):
    """Each call gives another engine on one database, which starts empty."""
    if request.param == "sqlite":
        return lambda: SqliteEngine(tmp_path)
    url = request.getfixturevalue("postgres").new_schema()
    return lambda: PostgresEngine(url)


@pytest.fixture
def open_store(connect):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(TeamStore(connect(), **settings)))


@pytest.fixture
def store(open_store):
    return open_store()
