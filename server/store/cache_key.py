"""What a plan is stored under."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from zyxc.compiler.options import Numerics
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Recipe
from zyxc.compiler.target import Target
from zyxc.server.store.digest import compiler_digest


@dataclass(frozen=True)
class CacheKey:
    """The budget is no part of it: a plan that was searched for longer serves those who asked for less."""

    graph: str
    """The structural hash."""
    target: Target
    numerics: Numerics
    compiler: str = field(default_factory=compiler_digest)

    @classmethod
    def from_parts(cls, graph: str, target: str, numerics: Numerics, compiler: str) -> "CacheKey":
        return cls(graph, target_from_text(target), numerics, compiler)

    @property
    def parts(self) -> dict[str, str]:
        return {**vars(self), "target": target_text(self.target)}

    @property
    def id(self) -> str:
        """Names the plan, in the cache's folder and over HTTP."""
        return hashlib.sha256(json.dumps(self.parts).encode()).hexdigest()

    def matches(self, plan: Plan | Recipe) -> bool:
        return (plan.hash, plan.target, plan.options.numerics) == (self.graph, self.target, self.numerics)


def is_plan_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def target_text(target: Target) -> str:
    return json.dumps(vars(target))


def target_from_text(text: str) -> Target:
    """For text that `target_text` wrote. A client's is checked by the protocol."""
    given = json.loads(text)
    return Target(**{**given, "features": tuple(given["features"])})
