"""The `options` of `torch.compile`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from zyxc._api.compile import compile_named
from zyxc._api.program import Program
from zyxc._api.targets import default_targets, resolve_targets, target_names
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.typecheck.messages import unknown
from zyxc.compiler.options import Numerics, Options


@dataclass(frozen=True)
class Settings:
    fallback: bool = True
    frozen: bool = False
    target: str | Iterable[str] | None = None
    server: str | None = None
    numerics: Numerics = Options.numerics
    budget: float = Options.budget

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self:
        """Checks all of them now, since a part is compiled only when it first runs."""
        names = [field.name for field in fields(cls)]
        for name, value in options.items():
            if name not in names:
                raise BadValueError(unknown("option", name, names))
            if name in ("fallback", "frozen") and not isinstance(value, bool):
                raise BadTypeError(f"option {name!r} must be True or False, not {value!r}")
        settings = cls(**options)
        Options(settings.numerics, settings.budget)
        if targets := target_names(settings.target):
            resolve_targets(targets)
        return replace(settings, target=targets)

    def compile(self, graph: NamedGraph, is_on_gpu: bool = False) -> Program:
        targets = resolve_targets(self.target) if self.target else default_targets(is_on_gpu)
        return compile_named(graph, targets, Options(self.numerics, self.budget), self.server)
