"""The labels that clients give their plans. A label is kept by the plan's id, from the request for it onwards."""

import time
from collections.abc import Collection

from zyxc.server.store.sql import Execute

ORPHAN_SECONDS = 7 * 24 * 3600
"""How long a label is kept that has no plan, as when its job has failed."""


class Labels:
    def __init__(self, execute: Execute) -> None:
        self._execute = execute

    def of(self, ids: Collection[str]) -> dict[str, str]:
        """By id, for those of these plans that have one."""
        statement = f"SELECT plan, label FROM labels WHERE plan IN ({', '.join('?' * len(ids))})"
        return dict(self._execute(statement, tuple(ids))) if ids else {}

    def assign(self, id: str, label: str) -> None:
        """An empty label removes the one that the plan has. To repeat a label writes nothing."""
        if self.of([id]).get(id, "") == label:
            return
        now = time.time()
        self._execute(
            "DELETE FROM labels WHERE plan = ?"
            " OR (assigned < ? AND plan NOT IN (SELECT COALESCE(served_as, id) FROM plans))",
            (id, now - ORPHAN_SECONDS),
        )
        if label:
            self._execute(
                "INSERT INTO labels VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
                (id, label, label.casefold(), now),
            )
