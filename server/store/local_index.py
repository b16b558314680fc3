"""The SQLite file that holds kernel timings, the kernels that passed their checks, and the index of cached plans.

All of it can be found again, so no fault of this file fails a compile.
"""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.measurements import SqlMeasurements
from zyxc.server.system.forks import no_fork
from zyxc.server.system.home import make_folder
from zyxc.server.system.log import log

SCHEMA_VERSION = 2
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS plans (
    id TEXT PRIMARY KEY,
    graph TEXT NOT NULL, target TEXT NOT NULL, numerics TEXT NOT NULL, compiler TEXT NOT NULL,
    budget REAL NOT NULL, bytes INTEGER NOT NULL, created REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS plans_by_graph ON plans (graph);
CREATE TABLE IF NOT EXISTS timings (
    compiler TEXT NOT NULL, hardware TEXT NOT NULL, kernel TEXT NOT NULL,
    microseconds REAL NOT NULL, spread REAL NOT NULL, samples INTEGER NOT NULL,
    PRIMARY KEY (compiler, hardware, kernel)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS passes (
    compiler TEXT NOT NULL, target TEXT NOT NULL, kernel TEXT NOT NULL,
    PRIMARY KEY (compiler, target, kernel)
) WITHOUT ROWID;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class IndexEntry(NamedTuple):
    """A plan, as the index knows it."""

    key: CacheKey
    budget: float
    bytes: int
    created: float


class Database(SqlMeasurements):
    def __init__(self, home: Path) -> None:
        super().__init__(self._execute)
        self.home = home
        self.path = home / "index" / "zyxc.sqlite"

    def add_plan(self, key: CacheKey, budget: float, size: int) -> None:
        self._execute(
            "REPLACE INTO plans VALUES (:id, :graph, :target, :numerics, :compiler, :budget, :size, :now)",
            {**key.parts, "id": key.id, "budget": budget, "size": size, "now": time.time()},
        )

    def plans(self, graph: str | None = None) -> list[IndexEntry]:
        """The plans of one graph or of all, newest first."""
        rows = self._execute(
            "SELECT graph, target, numerics, compiler, budget, bytes, created FROM plans"
            f" {'' if graph is None else 'WHERE graph = :graph'} ORDER BY created DESC",
            {"graph": graph},
        )
        return [IndexEntry(CacheKey.from_parts(*row[:4]), *row[4:]) for row in rows]

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)

    def _execute(self, statement: str, parameters: Sequence[Any] | dict[str, Any]) -> list[Any]:
        for _ in range(2):
            try:
                return self._execute_once(statement, parameters)
            except (OSError, sqlite3.Error) as error:
                log.info("%s cannot be used: %s", self.path, error)
                if getattr(error, "sqlite_errorcode", None) not in DAMAGE_CODES:
                    break
                with suppress(OSError):
                    self.clear()
        return []

    def _execute_once(self, statement: str, parameters: Sequence[Any] | dict[str, Any]) -> list[Any]:
        make_folder(self.home, self.path.parent.name)
        # A connection for each statement suits any thread, and lets the file be deleted at any time.
        with no_fork, closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version < SCHEMA_VERSION:
                connection.executescript(SCHEMA)
            elif version != SCHEMA_VERSION:
                raise sqlite3.NotSupportedError(f"its schema has version {version}, not {SCHEMA_VERSION}")
            return connection.execute(statement, parameters).fetchall()
