"""The `Engine` of a server that has only its folder. Unlike a user's cache, this file is never made anew."""

import os
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from zyxc.server.store.local_index import DAMAGE_CODES
from zyxc.server.store.sql import Execute, StoreError
from zyxc.server.system.home import make_folder

LOCK_SECONDS = 30
SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 16777216;
PRAGMA synchronous = NORMAL;
PRAGMA foreign_keys = ON;
"""


def store_path(home: Path) -> Path:
    return home / "store" / "zyxc.sqlite"


class SqliteEngine:
    def __init__(self, place: Path, *, is_read_only: bool = False) -> None:
        """`place` is a server's home, or a store's file that exists, such as a backup."""
        self.path = place if place.is_file() else store_path(place)
        self._is_read_only = is_read_only
        self._spare: deque[sqlite3.Connection] = deque()
        self._identity: os.stat_result | None = None
        self._known_damage: str | None = None
        with self._naming_faults():
            if not self.path.exists() and not is_read_only:
                make_folder(place, self.path.parent.name)
            elif not self.path.stat().st_size:  # SQLite would take it for a new one.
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

    def check(self, statement: str) -> None:
        if self._known_damage:  # It may lie in a page that the statement does not read.
            raise self._damage(self._known_damage)
        with self._naming_faults():
            self._check_file()
            # The write-ahead log would hide a file that has been overwritten, and `immutable` ignores the log.
            # A checkpoint may be under way, so all that counts here is whether the file is a database.
            with closing(self._open("immutable=1")) as connection:
                try:
                    connection.execute("PRAGMA schema_version")
                except sqlite3.DatabaseError as error:
                    if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                        raise
            with closing(self._open("mode=rw")) as connection:
                connection.execute(statement).fetchall()

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._naming_faults():
            self._check_file()
            try:
                connection = self._spare.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            finally:
                self._spare.append(connection)

    def _connect(self) -> sqlite3.Connection:
        if self._is_read_only:
            # Without a log no server has it open, and `mode=ro` would leave a log beside it.
            return self._open("mode=ro" if Path(f"{self.path.resolve()}-wal").exists() else "immutable=1")
        is_new = not self.path.exists()
        connection = self._open("mode=rwc")
        try:
            # This one writes, so on a file that exists it would wait for a transaction.
            connection.executescript("PRAGMA auto_vacuum = FULL;" * is_new + SETTINGS)
        except sqlite3.Error:
            connection.close()
            raise
        self._identity = self._identity or self.path.stat()
        return connection

    def _open(self, options: str) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?{options}"
        return sqlite3.connect(uri, LOCK_SECONDS, isolation_level=None, check_same_thread=False, uri=True)

    def _check_file(self) -> None:
        """Open connections would go on writing to a file that has lost its name, and all that would be lost."""
        if self._identity is None:
            return
        status = self.path.stat()
        if not os.path.samestat(status, self._identity):
            raise StoreError(f"the store {self.path} has been replaced: restart the server")
        if not status.st_size:
            raise self._damage("the file is empty")

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) in DAMAGE_CODES:
                self._known_damage = str(error)
                raise self._damage(str(error)) from None
            raise StoreError(f"the store {self.path} cannot be used: {error}") from None

    def _damage(self, cause: str) -> StoreError:
        return StoreError(
            f"the store {self.path} is damaged ({cause}): restore it from a backup,"
            " or move its folder away to start with no plans, pins or history"
        )
