"""The tables of a fleet's queue, procrastinate's among them, and how they are brought up to date."""

from pathlib import Path

from procrastinate.schema import SchemaManager

from zyxc.compiler.ir.errors import ServiceError
from zyxc.server.fleet.postgres_engine import PostgresEngine
from zyxc.server.store.schema import migrate

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY,
            graph TEXT NOT NULL, target TEXT NOT NULL, numerics TEXT NOT NULL, compiler TEXT NOT NULL,
            budget DOUBLE PRECISION NOT NULL, created TIMESTAMPTZ NOT NULL DEFAULT now(),
            request BYTEA,  -- only while it is open
            ticket BIGINT UNIQUE, queue TEXT,  -- procrastinate's job, for the present attempt
            taker BIGINT, progress TEXT NOT NULL DEFAULT '', setbacks INTEGER NOT NULL DEFAULT 0,
            outcome TEXT, finished TIMESTAMPTZ
        )""",
        """CREATE TABLE takers (
            id BIGINT PRIMARY KEY REFERENCES procrastinate_workers ON DELETE CASCADE,
            compiler TEXT NOT NULL, machine TEXT  -- none for a server
        )""",
        "CREATE TABLE fleet (store_cap BIGINT)",
        "INSERT INTO fleet VALUES (NULL)",
    ),
)
"""As for the store's: append to them, and never change one."""


def migrate_queue(engine: PostgresEngine) -> None:
    """Any number of processes may do this at once."""
    while _migrate_procrastinate(engine):
        pass
    migrate(engine, MIGRATIONS, "queue_version")


def _migrate_procrastinate(engine: PostgresEngine) -> bool:
    """Takes one step, if one is left: a value that one script adds to an enum is not usable until it commits.

    procrastinate ships its scripts, and leaves it to its users to remember which have been run.
    """
    scripts = {path.name: path for path in Path(SchemaManager.get_migrations_path()).glob("*.sql")}
    with engine.exclusive_transaction("store") as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS procrastinate_scripts (name TEXT PRIMARY KEY)")
        done = {name for (name,) in connection.execute("SELECT name FROM procrastinate_scripts")}
        if done - scripts.keys():
            raise ServiceError("the database's queue was made by a newer procrastinate: upgrade zyxc[team]")
        if not (left := sorted(scripts.keys() - done)):
            return False
        connection.execute(scripts[left[0]].read_bytes() if done else SchemaManager.get_schema())
        connection.execute(
            "INSERT INTO procrastinate_scripts SELECT unnest(%s::text[])", [left[:1] if done else left]
        )
        return True
