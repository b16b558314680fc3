"""Opens the SQLite files: a server's store, which must never be lost, and a user's index, which may be."""

import os
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from zyxc.compiler.ir.errors import ServiceError
from zyxc.server.store.schema import INDEX_MIGRATIONS, pending_statements
from zyxc.server.store.sql import Execute, StoreError
from zyxc.server.system.forks import no_fork
from zyxc.server.system.home import make_folder
from zyxc.server.system.log import log

LOCK_SECONDS = 30
INDEX_LOCK_SECONDS = 5
SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 16777216;
PRAGMA synchronous = NORMAL;
PRAGMA foreign_keys = ON;
"""


def store_path(home: Path) -> Path:
    return home / "store" / "zyxc.sqlite"


class SqliteEngine:
    """The `SqlEngine` of a server that has only its folder. Its file is never made anew."""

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
            return _execute(connection, statement, parameters)

    @contextmanager
    def transaction(self) -> Iterator[Execute]:
        with self._connection() as connection:
            connection.execute("PRAGMA synchronous = FULL")
            try:
                with _transaction(connection) as execute:
                    yield execute
            finally:
                connection.execute("PRAGMA synchronous = NORMAL")

    def check(self, statement: str) -> None:
        if self._known_damage:  # It may lie in a page that the statement does not read.
            raise self._damage(self._known_damage)
        with self._naming_faults():
            self._check_file()
            # The write-ahead log would hide a file that has been overwritten, and `immutable` ignores the log.
            # A checkpoint may be under way, so all that counts here is whether the file is a database.
            with closing(_open(self.path, "immutable=1")) as connection:
                try:
                    connection.execute("PRAGMA schema_version")
                except sqlite3.DatabaseError as error:
                    if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                        raise
            with closing(_open(self.path, "mode=rw")) as connection:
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
            return _open(
                self.path, "mode=ro" if Path(f"{self.path.resolve()}-wal").exists() else "immutable=1"
            )
        is_new = not self.path.exists()
        connection = _open(self.path, "mode=rwc")
        try:
            # This one writes, so on a file that exists it would wait for a transaction.
            connection.executescript("PRAGMA auto_vacuum = FULL;" * is_new + SETTINGS)
        except sqlite3.Error:
            connection.close()
            raise
        self._identity = self._identity or self.path.stat()
        return connection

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
            if _is_damage(error):
                self._known_damage = str(error)
                raise self._damage(str(error)) from None
            raise StoreError(f"the store {self.path} cannot be used: {error}") from None

    def _damage(self, cause: str) -> StoreError:
        return StoreError(
            f"the store {self.path} is damaged ({cause}): restore it from a backup,"
            " or move its folder away to start with no plans, pins or history"
        )


class CacheIndex:
    """The database of a user's cache. All of it can be found again, so no fault of this file fails a compile."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.path = home / "index" / "zyxc.sqlite"

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        """Gives no rows in place of an error. A damaged file is made anew."""
        for _ in range(2):
            try:
                with self._connection() as connection:
                    return _execute(connection, statement, parameters)
            except (OSError, sqlite3.Error, ServiceError) as error:
                log.info("%s cannot be used: %s", self.path, error)
                if not _is_damage(error):
                    break
                with suppress(OSError):
                    self.clear()
        return []

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """One for each statement suits any thread, and lets the file be deleted at any time."""
        make_folder(self.home, self.path.parent.name)
        with no_fork, closing(_open(self.path, "mode=rwc", INDEX_LOCK_SECONDS)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            if pending_statements(partial(_execute, connection), INDEX_MIGRATIONS):
                with _transaction(connection) as execute:  # Another process may have run them by now.
                    for statement in pending_statements(execute, INDEX_MIGRATIONS):
                        execute(statement)
            yield connection


def _open(path: Path, options: str, lock_seconds: float = LOCK_SECONDS) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, lock_seconds, isolation_level=None, check_same_thread=False, uri=True)


def _execute(connection: sqlite3.Connection, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
    return connection.execute(statement, parameters).fetchall()


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[Execute]:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield partial(_execute, connection)


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
