"""What a store needs of a database.

Statements are written in what SQLite and PostgreSQL have in common, with `?` for each parameter.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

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
