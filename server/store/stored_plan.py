"""The two forms in which a store holds a plan: decoded, to be run, and encoded, to be handed out."""

import hashlib
import json
from typing import NamedTuple

from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import decode_plan


class StoredPlan(NamedTuple):
    """A plan, with the file that it is."""

    plan: Plan
    data: bytes

    @classmethod
    def decode(cls, data: bytes) -> "StoredPlan":
        return cls(decode_plan(data)[0], data)


class PlanFile(NamedTuple):
    """A plan that has been checked, in the form in which it is handed out."""

    digest: str
    """The SHA-256 of `data`."""
    data: bytes
    report: bytes
    """As JSON, without `seconds`, which is each request's own."""

    @classmethod
    def of(cls, stored: StoredPlan) -> "PlanFile":
        report = {name: value for name, value in stored.plan.report.items() if name != "seconds"}
        text = json.dumps(report, separators=(",", ":"))
        return cls(hashlib.sha256(stored.data).hexdigest(), stored.data, text.encode())
