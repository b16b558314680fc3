"""The `SqlEngine` of a fleet. Its connections come back when the database does, and no message holds their password."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import psycopg
from procrastinate.exceptions import ConnectorException
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from zyxc.compiler.ir.errors import BadValueError
from zyxc.server.store.sql import Execute, StoreError

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

MAX_CONNECTIONS = 8
PATIENCE_SECONDS = 3
"""For a connection. The pool gives up as soon, or after a long outage it would be slow to try again."""
DEFAULT_SETTINGS = {
    "application_name": "zyxc",
    "connect_timeout": "10",
    # Without these, a database whose machine has vanished is waited for for hours.
    "keepalives_idle": "10",
    "tcp_user_timeout": "30000",
}
# The timeout frees the lock of a process that has frozen.
TAKE_LOCK = """SELECT set_config('idle_in_transaction_session_timeout', '15s', true),
    pg_advisory_xact_lock(hashtextextended(%s, 0))"""


class PostgresEngine:
    def __init__(self, url: str) -> None:
        self._settings: dict[str, Any] = DEFAULT_SETTINGS | _read_url(url) | {"autocommit": True}
        with self.session():  # The pool would not say why it cannot connect.
            pass
        # It would warn of each attempt to connect. Those who need a connection say so once.
        logging.getLogger("psycopg.pool").setLevel(logging.ERROR)
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            kwargs=self._settings,
            min_size=1,
            max_size=MAX_CONNECTIONS,
            timeout=PATIENCE_SECONDS,
            reconnect_timeout=PATIENCE_SECONDS,
            check=self._check,
            open=True,
        )

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        with self.connection() as connection:
            return execute_on(connection, statement, parameters)

    @contextmanager
    def transaction(self) -> Iterator[Execute]:
        with self.exclusive_transaction("store") as connection:
            yield partial(execute_on, connection)

    @contextmanager
    def exclusive_transaction(self, name: str) -> Iterator[Connection]:
        """A transaction, which begins when no other of that `name` is open."""
        with self.connection() as connection, connection.transaction():
            connection.execute(TAKE_LOCK, [f"zyxc {name}"])
            yield connection

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with _naming_faults(), self._pool.connection() as connection:
            yield connection

    @contextmanager
    def session(self) -> Iterator[Connection]:
        """A connection apart from the pool, to be held for long."""
        with _naming_faults(), psycopg.connect(**self._settings) as connection:
            yield connection

    def check(self, statement: str) -> None:
        self.execute(statement)

    def close(self) -> None:
        self._pool.close(timeout=1)

    def _check(self, connection: Connection) -> None:
        try:
            ConnectionPool.check_connection(connection)
        except psycopg.Error:
            self._pool.drain()  # The others are dead too, and the pool would pause ever longer after each.
            raise


def execute_on(connection: Connection, statement: str, parameters: Sequence[Any] = (), /) -> list[Any]:
    cursor = connection.execute(statement.replace("%", "%%").replace("?", "%s"), parameters, binary=True)
    return cursor.fetchall() if cursor.description else []


@contextmanager
def _naming_faults() -> Iterator[None]:
    try:
        yield
    except (PoolTimeout, PoolClosed):
        raise StoreError("the team's database cannot be reached") from None
    except (psycopg.Error, ConnectorException) as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise StoreError(f"the team's database cannot be used: {cause}") from None


def _read_url(url: str) -> dict[str, Any]:
    """libpq's own messages quote the URL, and it takes part of a password with an @ or / for a host or port."""
    refusal = BadValueError(
        "the database must be a URL such as postgresql://USER:PASSWORD@HOST:PORT/NAME,"
        " with any @, / or % in the password percent-encoded"
    )
    if not url.startswith(("postgresql://", "postgres://")):
        raise refusal
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise refusal from None
    is_port = not str(settings.get("port", "")).strip("0123456789,")
    if not is_port or any("@" in str(settings.get(name, "")) for name in ("host", "dbname")):
        raise refusal
    return settings
