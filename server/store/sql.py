"""What a team's store needs of a database, and the schema that it keeps there.

Statements are written in what SQLite and PostgreSQL have in common, with `?` for each parameter.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from zyxc.compiler.ir.errors import ServiceError
from zyxc.server.protocol import UnavailableError


class StoreError(UnavailableError):
    """The database is out of reach, full or damaged. What it was asked to do has not happened."""


class Execute(Protocol):
    def __call__(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """The rows, as tuples. Empty for a statement that gives none."""


class SqlEngine(Protocol):
    """Any thread may call it. Every fault of the database is a `StoreError`."""

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """One statement by itself. A read never waits for a transaction."""

    def transaction(self) -> AbstractContextManager[Execute]:
        """All or nothing, and durable. Of all the processes on one database, one at a time is in here."""

    def check(self, statement: str) -> None:
        """Raises unless the database itself, and not just what a connection remembers of it, answers a query."""

    def close(self) -> None: ...


MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE plans (
            id TEXT PRIMARY KEY,
            graph TEXT NOT NULL, target TEXT NOT NULL, numerics TEXT NOT NULL, compiler TEXT NOT NULL,
            budget DOUBLE PRECISION NOT NULL DEFAULT 0,  -- the largest that it has been searched with
            timed DOUBLE PRECISION NOT NULL DEFAULT 0,  -- the same, on matching hardware
            seconds DOUBLE PRECISION NOT NULL DEFAULT 0,  -- the longest that a client has waited for it
            last_version INTEGER NOT NULL DEFAULT 0,
            uses BIGINT NOT NULL DEFAULT 0, last_used DOUBLE PRECISION NOT NULL,
            pinned INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX plans_by_graph ON plans (graph)",
        """CREATE TABLE versions (
            plan TEXT NOT NULL REFERENCES plans ON DELETE CASCADE, version INTEGER NOT NULL,
            digest TEXT NOT NULL, code TEXT NOT NULL, cost TEXT NOT NULL,
            microseconds DOUBLE PRECISION NOT NULL, bytes BIGINT NOT NULL, created DOUBLE PRECISION NOT NULL,
            data BYTEA NOT NULL,
            PRIMARY KEY (plan, version)
        )""",
        """CREATE TABLE rolled_back (
            plan TEXT NOT NULL REFERENCES plans ON DELETE CASCADE, code TEXT NOT NULL,
            PRIMARY KEY (plan, code)
        )""",
        """CREATE TABLE timings (
            compiler TEXT NOT NULL, hardware TEXT NOT NULL, kernel TEXT NOT NULL,
            microseconds DOUBLE PRECISION NOT NULL, spread DOUBLE PRECISION NOT NULL, samples INTEGER NOT NULL,
            PRIMARY KEY (compiler, hardware, kernel)
        )""",
        """CREATE TABLE passes (
            compiler TEXT NOT NULL, target TEXT NOT NULL, kernel TEXT NOT NULL,
            PRIMARY KEY (compiler, target, kernel)
        )""",
    ),
    (
        "CREATE TABLE counts (name TEXT PRIMARY KEY, amount DOUBLE PRECISION NOT NULL)",
        """CREATE TABLE workers (
            name TEXT PRIMARY KEY, machine TEXT NOT NULL, compiler TEXT NOT NULL,
            state TEXT NOT NULL, last_seen DOUBLE PRECISION NOT NULL
        )""",
        # How many idle searches in a row have found nothing, and until when a worker is at one.
        "ALTER TABLE plans ADD COLUMN fruitless INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE plans ADD COLUMN claimed_until DOUBLE PRECISION NOT NULL DEFAULT 0",
    ),
)
"""A schema's version is the number of these that it has had. Append to them, and never change one."""


def migrate(
    engine: SqlEngine, migrations: Sequence[Sequence[str]] = MIGRATIONS, table: str = "schema_version"
) -> None:
    """Brings the schema up to date, in one transaction. `table` is where its version is kept."""
    with engine.transaction() as execute:
        execute(f"CREATE TABLE IF NOT EXISTS {table} (version INTEGER NOT NULL)")
        version = schema_version(execute, len(migrations), table)
        for number, statements in enumerate(migrations[version:], version + 1):
            for statement in statements:
                execute(statement)
            execute(f"INSERT INTO {table} VALUES (?)", (number,))


def schema_version(execute: Execute, latest: int = len(MIGRATIONS), table: str = "schema_version") -> int:
    """Refuses a schema that is newer than this zyxc."""
    [(version,)] = execute(f"SELECT COALESCE(MAX(version), 0) FROM {table}")
    if version > latest:
        raise ServiceError(
            f"the store's schema has version {version}, and this zyxc knows {latest}: upgrade zyxc"
        )
    return int(version)
