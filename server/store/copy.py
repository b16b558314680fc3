"""Copies one team store into another, on any two engines, and notices a server that has left a store behind."""

import hashlib
import shlex
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.compiler.ir.errors import ServiceError
from zyxc.server.store.schema import MIGRATIONS, migrate, schema_version
from zyxc.server.store.sql import Execute, SqlEngine
from zyxc.server.store.sqlite_engine import SqliteEngine, store_path
from zyxc.server.system.home import make_folder
from zyxc.server.system.log import log

ROWS_AT_ONCE = 1000
"""Servers on the target wait for each transaction."""

_LAST_COLUMNS = {1: "pinned", 2: "fruitless"}
"""Of a `_Plan`, in each earlier version of the schema."""
_ANNOTATIONS = ("searches", "labels")
"""Tables of rows about a plan, since version 3. Where both stores have a row, the target's stands."""
_MEASUREMENT_KEYS = {"timings": "compiler, hardware, kernel", "passes": "compiler, target, kernel"}


class _Plan(NamedTuple):
    """A row of `plans`, but for a worker's claim."""

    id: str
    graph: str
    target: str
    numerics: str
    compiler: str
    budget: float
    timed: float
    seconds: float
    last_version: int
    uses: int
    last_used: float
    pinned: int
    fruitless: int = 0
    outline: str | None = None
    keywords: str = ""


class _Version(NamedTuple):
    """A row of `versions`."""

    plan: str
    version: int
    digest: str
    code: str
    cost: str
    microseconds: float
    bytes: int
    created: float
    data: Any

    @property
    def is_whole(self) -> bool:
        return isinstance(self.data, bytes) and hashlib.sha256(self.data).hexdigest() == self.digest


class _History(NamedTuple):
    """All that one store holds of one plan."""

    plan: _Plan
    versions: list[_Version]
    """The present one first. None of them is damaged."""
    rolled_back: set[str]
    is_damaged: bool
    annotations: list[tuple[str, Any]]
    """Each row with its table."""

    @property
    def code(self) -> str | None:
        return self.versions[0].code if self.versions else None

    def rank(self, rolled_back: set[str]) -> tuple[float, ...]:
        """What people decided comes before what searches found. Of two pins, neither is the better."""
        if not self.versions:
            return ()
        is_wanted = self.code not in rolled_back
        if self.plan.pinned:
            return is_wanted, True
        return is_wanted, False, self.plan.timed, self.plan.budget, self.versions[0].created


@dataclass
class Copied:
    plans: int = 0
    """In the source."""
    changed: int = 0
    """Those that the target lacked, or had a lesser version of."""
    pins: int = 0
    timings: int = 0
    disputed: list[str] = field(default_factory=list)
    """Plans that the source pins, and of which the target keeps other code."""
    damaged: list[str] = field(default_factory=list)
    """Plans of which a version was left out."""


def copy_store(source: SqlEngine, target: SqlEngine) -> Copied:
    """Only reads `source`, whatever its schema. Each plan is one transaction, and a second copy changes nothing."""
    schema = schema_version(source.execute)
    migrate(target)
    copied = Copied()
    for (id,) in source.execute("SELECT id FROM plans ORDER BY id"):
        if theirs := _read_history(source.execute, id, schema):  # A server may have evicted it since.
            with target.transaction() as execute:
                _merge(execute, theirs, copied)
    for table, key in _MEASUREMENT_KEYS.items():
        for rows in _pages(source, table, key):
            with target.transaction() as execute:
                for row in rows:
                    _insert(execute, table, row)
            copied.timings += len(rows) * (table == "timings")
    counts = source.execute("SELECT name, amount FROM counts") if schema > 1 else []
    with target.transaction() as execute:
        for name, amount in counts:  # The larger stands, since a sum would grow with each copy.
            _insert(execute, "counts", (name, amount))
            execute("UPDATE counts SET amount = ? WHERE name = ? AND amount < ?", (amount, name, amount))
    return copied


def warn_of_plans_left_behind(home: Path, engine: SqlEngine) -> None:
    """For a server that starts on `engine`, in a home where one may have run on the other kind of store."""
    mark, place = store_path(home).with_name("uses-database"), shlex.quote(str(home))
    if isinstance(engine, SqliteEngine):
        if mark.exists():
            mark.unlink()
            log.warning(
                "this server last ran with --database, and does not see the plans and pins that are there."
                " `zyxc store copy URL %s` brings them here",
                place,
            )
        return
    with suppress(OSError):  # A fleet's server needs no folder.
        make_folder(home, mark.parent.name)
        mark.touch()
    try:
        plans, pins = _count_left_behind(home, engine)
    except (ServiceError, OSError) as error:
        log.warning("this server may have left plans and pins behind in SQLite: %s", error)
        return
    if plans or pins:
        log.warning(
            "the SQLite store %s holds plans (%d) and pins (%d) that the database lacks."
            " Bring them over with `zyxc store copy %s URL`, or else remove that file",
            *(store_path(home), plans, pins, place),
        )


def _count_left_behind(home: Path, engine: SqlEngine) -> tuple[int, int]:
    if not store_path(home).exists():
        return 0, 0
    with closing(SqliteEngine(home, is_read_only=True)) as left:
        here, there = (dict(each.execute("SELECT id, pinned FROM plans")) for each in (left, engine))
    return len(here.keys() - there.keys()), sum(pinned > there.get(id, 0) for id, pinned in here.items())


def _read_history(execute: Execute, id: str, schema: int = len(MIGRATIONS)) -> _History | None:
    columns = ", ".join(_Plan._fields[: _Plan._fields.index(_LAST_COLUMNS.get(schema, "keywords")) + 1])
    # Versions come first, so that none that is published meanwhile has a number past `last_version`.
    versions = [
        _Version(*row)
        for row in execute("SELECT * FROM versions WHERE plan = ? ORDER BY version DESC", (id,))
    ]
    rolled_back = {code for (code,) in execute("SELECT code FROM rolled_back WHERE plan = ?", (id,))}
    if not (rows := execute(f"SELECT {columns} FROM plans WHERE id = ?", (id,))):
        return None
    whole = [version for version in versions if version.is_whole]
    annotations = [
        (table, row)
        for table in (_ANNOTATIONS if schema > 2 else ())
        for row in execute(f"SELECT * FROM {table} WHERE plan = ?", (id,))
    ]
    return _History(_Plan(*rows[0]), whole, rolled_back, len(whole) < len(versions), annotations)


def _merge(execute: Execute, theirs: _History, copied: Copied) -> None:
    id = theirs.plan.id
    ours = _read_history(execute, id)
    both = [ours, theirs] if ours else [theirs]
    rolled_back = {code for each in both for code in each.rolled_back}
    winner = max(both, key=lambda each: each.rank(rolled_back))
    if winner is theirs:
        execute("DELETE FROM plans WHERE id = ?", (id,))
        _insert(execute, f"plans ({', '.join(_Plan._fields)})", theirs.plan)
        for version in theirs.versions:
            _insert(execute, "versions", version)
    for column in ("last_version", "uses", "last_used"):
        most = max(getattr(each.plan, column) for each in both)
        execute(f"UPDATE plans SET {column} = ? WHERE id = ?", (most, id))
    for code in rolled_back:
        _insert(execute, "rolled_back", (id, code))
    for each in both:
        for table, row in each.annotations:
            _insert(execute, table, row)

    copied.plans += 1
    copied.changed += winner is theirs
    copied.pins += theirs.plan.pinned
    if theirs.plan.pinned and winner.code != theirs.code:
        copied.disputed.append(id)
    if theirs.is_damaged:
        copied.damaged.append(id)


def _pages(source: SqlEngine, table: str, key: str) -> Iterator[list[Any]]:
    statement = f"SELECT * FROM {table} WHERE ({key}) > (?, ?, ?) ORDER BY {key} LIMIT {ROWS_AT_ONCE}"
    last = "", "", ""
    while rows := source.execute(statement, last):
        yield rows
        last = rows[-1][: len(last)]


def _insert(execute: Execute, table: str, row: tuple[Any, ...]) -> None:
    execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))}) ON CONFLICT DO NOTHING", row)
