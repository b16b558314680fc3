"""The tables of a team's store, which a user's index has too, and how they are brought up to date."""

from collections.abc import Sequence

from zyxc.compiler.ir.errors import ServiceError
from zyxc.server.store.sql import Execute, SqlEngine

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
    (
        # These take the place of `plans.seconds`, which is still read for a plan that has none.
        """CREATE TABLE searches (
            plan TEXT NOT NULL REFERENCES plans ON DELETE CASCADE, budget DOUBLE PRECISION NOT NULL,
            seconds DOUBLE PRECISION NOT NULL, tuning_seconds DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (plan, budget)
        )""",
        # A job has its label before there is a plan. The databases fold only ASCII alike, so Python does it.
        """CREATE TABLE labels (
            plan TEXT PRIMARY KEY, label TEXT NOT NULL, folded TEXT NOT NULL, assigned DOUBLE PRECISION NOT NULL
        )""",
        "ALTER TABLE plans ADD COLUMN outline TEXT",
        "ALTER TABLE plans ADD COLUMN keywords TEXT NOT NULL DEFAULT ''",
        # In a user's index, the id that a copy of a server's plan has on that server.
        "ALTER TABLE plans ADD COLUMN served_as TEXT",
    ),
)
"""A schema's version is the number of these that it has had. Append to them, and never change one."""

PRESENT_VERSIONS = (
    "plans JOIN versions ON versions.plan = id"
    " AND version = (SELECT MAX(version) FROM versions WHERE plan = id)"
)

INDEX_MIGRATIONS = (
    (
        # A user's index may be from before it had this schema. Its plans stay listed, since they may be pinned.
        # Its timings and passes are another compiler's, and so of no use.
        "CREATE TABLE IF NOT EXISTS plans (id, graph, target, numerics, compiler, budget, created)",
        "CREATE TEMP TABLE listed AS SELECT id, graph, target, numerics, compiler, budget, created FROM plans",
        *(f"DROP TABLE IF EXISTS {table}" for table in ("plans", "timings", "passes")),
        *MIGRATIONS[0],
        "INSERT INTO plans (id, graph, target, numerics, compiler, budget, last_used) SELECT * FROM listed",
    ),
    *MIGRATIONS[1:],
)


def migrate(
    engine: SqlEngine, migrations: Sequence[Sequence[str]] = MIGRATIONS, table: str = "schema_version"
) -> None:
    """Brings the schema up to date, in one transaction. `table` is where its version is kept."""
    with engine.transaction() as execute:
        for statement in pending_statements(execute, migrations, table):
            execute(statement)


def pending_statements(
    execute: Execute, migrations: Sequence[Sequence[str]], table: str = "schema_version"
) -> list[str]:
    """Those that would bring the schema up to date."""
    execute(f"CREATE TABLE IF NOT EXISTS {table} (version INTEGER NOT NULL)")
    version = schema_version(execute, len(migrations), table)
    return [
        statement
        for number, statements in enumerate(migrations[version:], version + 1)
        for statement in (*statements, f"INSERT INTO {table} VALUES ({number})")
    ]


def schema_version(execute: Execute, latest: int = len(MIGRATIONS), table: str = "schema_version") -> int:
    """Refuses a schema that is newer than this zyxc."""
    [(version,)] = execute(f"SELECT COALESCE(MAX(version), 0) FROM {table}")
    if version > latest:
        raise ServiceError(
            f"the store's schema has version {version}, and this zyxc knows {latest}: upgrade zyxc"
        )
    return int(version)
