"""The `options` of `torch.compile`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from zyxc._compile import compile, resolve_targets
from zyxc._program import Program
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.ops.messages import unknown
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
        resolve_targets(settings.target)
        return settings

    def compile(self, graph: NamedGraph, is_on_gpu: bool = False) -> Program:
        target = "cuda" if is_on_gpu and self.target is None else self.target
        return compile(graph, target=target, server=self.server, numerics=self.numerics, budget=self.budget)
