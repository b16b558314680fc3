"""The plan files in a home folder. Reading one is all that a client with a warm cache does."""

import re
from pathlib import Path
from typing import NamedTuple

from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan_file import decode_plan, write_atomically
from zyxc.server.cache_key import CacheKey
from zyxc.server.home import make_folder
from zyxc.server.log import log


def is_plan_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


class StoredPlan(NamedTuple):
    """A plan, with the file that it is."""

    plan: Plan
    data: bytes

    @classmethod
    def decode(cls, data: bytes) -> "StoredPlan":
        return cls(decode_plan(data)[0], data)


class PlanCache:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "plans"

    def path(self, id: str) -> Path:
        return self.folder / f"{id}.zyxc"

    def find(self, key: CacheKey, budget: float) -> Plan | None:
        """The plan under `key`, if it is whole and its search had at least `budget`."""
        stored = self.read(key.id)
        if stored is None or not key.matches(stored.plan) or stored.plan.options.budget < budget:
            return None
        return stored.plan

    def read(self, id: str) -> StoredPlan | None:
        if not is_plan_id(id):
            return None
        try:
            return StoredPlan.decode(self.path(id).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, BadInputError) as error:
            log.info("%s cannot be used: %s", self.path(id), error)
            return None

    def write(self, id: str, data: bytes) -> None:
        make_folder(self.home, self.folder.name)
        write_atomically(self.path(id), data)

    def clear(self) -> int:
        """Removes every plan, with what a writer that was killed left behind, and counts the plans."""
        paths = list(self.folder.iterdir()) if self.folder.is_dir() else []
        for path in paths:
            path.unlink(missing_ok=True)
        return sum(path.suffix == ".zyxc" for path in paths)
