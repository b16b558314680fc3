"""The `Engine` of a server that has only its folder. Unlike a user's cache, this file is never made anew."""

import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zyxc.server.database import DAMAGE_CODES
from zyxc.server.home import make_folder
from zyxc.server.sql import Execute, StoreError

LOCK_SECONDS = 30
SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 16777216;
PRAGMA synchronous = NORMAL;
PRAGMA foreign_keys = ON;
"""


class SqliteEngine:
    def __init__(self, home: Path) -> None:
        self.path = home / "store" / "zyxc.sqlite"
        self._spare: deque[sqlite3.Connection] = deque()
        with self._naming_faults():
            make_folder(home, self.path.parent.name)
            if self.path.exists() and not self.path.stat().st_size:  # SQLite would take it for a new one.
                raise self._damage("the file is empty")

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        with self._connection() as connection:
            return connection.execute(statement, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[Execute]:
        with self._connection() as connection:
            connection.execute("PRAGMA synchronous = FULL")
            try:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield lambda statement, parameters=(): connection.execute(
                        statement, parameters
                    ).fetchall()
            finally:
                connection.execute("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._naming_faults():
            try:
                connection = self._spare.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            finally:
                self._spare.append(connection)

    def _connect(self) -> sqlite3.Connection:
        is_new = not self.path.exists()
        connection = sqlite3.connect(
            self.path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            # This one writes, so on a file that exists it would wait for a transaction.
            connection.executescript("PRAGMA auto_vacuum = FULL;" * is_new + SETTINGS)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) in DAMAGE_CODES:
                raise self._damage(str(error)) from None
            raise StoreError(f"the store {self.path} cannot be used: {error}") from None

    def _damage(self, cause: str) -> StoreError:
        return StoreError(
            f"the store {self.path} is damaged ({cause}): restore it from a backup,"
            " or move its folder away to start with no plans, pins or history"
        )
