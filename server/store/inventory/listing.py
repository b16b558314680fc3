"""Searches, sorts and pages the plans of a team's store. A reader's words reach SQL only as parameters."""

import re
import time
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.inventory.outline import PlanOutline, read_outline, write_outline
from zyxc.server.store.schema import PRESENT_VERSIONS
from zyxc.server.store.sql import Execute, StoreError

SortKey: TypeAlias = Literal["last_used", "uses", "label", "target", "microseconds", "bytes"]

OUTLINING_SECONDS = 0.5
"""What one listing may spend on the plans that an earlier release stored without an outline."""

_SOURCE = f"{PRESENT_VERSIONS} LEFT JOIN labels ON labels.plan = id"
_ORDERS: dict[SortKey, str] = {
    "last_used": "last_used {}",
    "uses": "uses {}",
    "label": "folded IS NULL, folded {}",
    "target": "keywords {}",  # They start with the target, as it is shown.
    "microseconds": "microseconds {}",
    "bytes": "bytes {}",
}
_HAS_WORD = " OR ".join(f"{column} LIKE ? ESCAPE '!'" for column in ("id", "graph", "keywords", "folded"))


class PlanQuery(NamedTuple):
    search: str = ""
    """Each of its words must start a plan's id or hash, or occur in its label or its keywords, in any case."""
    sort: SortKey = "last_used"
    is_descending: bool = True

    def matches(self, ids: tuple[str, ...], text: str) -> bool:
        """What the SQL here does, for plans that are not rows."""
        text = text.casefold()
        return all(word in text or any(id.startswith(word) for id in ids) for word in self.words)

    @property
    def words(self) -> list[str]:
        return self.search.casefold().replace("\0", " ").split()


class Listing(NamedTuple):
    """A plan, and its present version."""

    key: CacheKey
    version: int
    cost: str
    """`measured` if every kernel of a call was timed on matching hardware, else `estimated`."""
    microseconds: float
    bytes: int
    uses: int
    last_used: float
    pinned: bool
    label: str | None
    outline: PlanOutline


def list_plans(execute: Execute, query: PlanQuery, limit: int, offset: int) -> list[Listing]:
    condition, patterns = _condition(query)
    order = _ORDERS[query.sort].format("DESC" if query.is_descending else "ASC")
    rows = execute(
        "SELECT graph, target, numerics, compiler, version, cost, microseconds, bytes, uses, last_used, pinned,"
        f" label, outline FROM {_SOURCE} WHERE {condition} ORDER BY {order}, id LIMIT ? OFFSET ?",
        (*patterns, limit, offset),
    )
    return [
        Listing._make(
            (CacheKey.from_parts(*row[:4]), *row[4:], bool(pinned), label, PlanOutline.from_text(text))
        )
        for *row, pinned, label, text in rows
    ]


def count_plans(execute: Execute, query: PlanQuery) -> int:
    condition, patterns = _condition(query)
    return int(execute(f"SELECT COUNT(*) FROM {_SOURCE} WHERE {condition}", patterns)[0][0])


def add_missing_outlines(execute: Execute) -> None:
    """The most recently used first. A store that cannot be written to is listed without them."""
    deadline = time.monotonic() + OUTLINING_SECONDS
    statement = (
        "SELECT graph, target, numerics, compiler, digest"
        f" FROM {PRESENT_VERSIONS} WHERE outline IS NULL ORDER BY last_used DESC"
    )
    with suppress(StoreError):
        for *parts, digest in execute(statement):
            key = CacheKey.from_parts(*parts)
            for (data,) in execute(
                "SELECT data FROM versions WHERE plan = ? AND digest = ?", (key.id, digest)
            ):
                write_outline(execute, key, read_outline(data))
            if time.monotonic() > deadline:
                break


def _condition(query: PlanQuery) -> tuple[str, list[str]]:
    words = [re.sub("[!%_]", r"!\g<0>", word) for word in query.words]
    patterns = [form.format(word) for word in words for form in ("{}%", "{}%", "%{}%", "%{}%")]
    return " AND ".join([f"({_HAS_WORD})"] * len(words)) or "TRUE", patterns
