"""The `options` of `torch.compile`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from zyxc._api.compiler import compile_named
from zyxc._api.program import Program
from zyxc._api.rules import collect_rules
from zyxc._api.targets import default_targets, resolve_targets, target_names
from zyxc._precision.tolerance import ErrorBudget, read_error_budget
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import NamedGraph, UserRule
from zyxc.compiler.ir.typecheck.messages import unknown
from zyxc.compiler.options import Numerics, Options
from zyxc.compiler.target import Target


@dataclass(frozen=True)
class Settings:
    fallback: bool = True
    frozen: bool = False
    wait: bool = True
    target: str | Iterable[str] | None = None
    server: str | None = None
    numerics: Numerics = Options.numerics
    budget: float = Options.budget
    tolerance: float | None = None
    samples: Iterable[Any] | None = None
    rules: tuple[UserRule, ...] = ()

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self:
        """Checks all of them now, since a part is compiled only when it first runs."""
        names = [field.name for field in fields(cls)]
        for name, value in options.items():
            if name not in names:
                raise BadValueError(unknown("option", name, names))
            if name in ("fallback", "frozen", "wait") and not isinstance(value, bool):
                raise BadTypeError(f"option {name!r} must be True or False, not {value!r}")
        settings = cls(**options)
        Options(settings.numerics, settings.budget)
        settings = replace(settings, rules=collect_rules(options.get("rules", ()), settings.numerics))
        if targets := target_names(settings.target):
            resolve_targets(targets)
        if (error_budget := settings.error_budget) is None:
            return replace(settings, target=targets)
        if not settings.frozen:
            raise BadValueError(
                "a tolerance is calibrated for one set of weights, so it needs the option frozen=True"
            )
        if isinstance(settings.samples, Iterator):
            raise BadTypeError(
                "option 'samples' is read for each graph, so it must be a list and not an iterator"
            )
        return replace(settings, target=targets, samples=tuple(error_budget.samples.values()))

    @property
    def error_budget(self) -> ErrorBudget | None:
        return read_error_budget(self.tolerance, self.samples, self.numerics)

    def for_device(self, is_on_gpu: bool) -> tuple[tuple[Target, ...], Options, str | None]:
        targets = resolve_targets(self.target) if self.target else default_targets(is_on_gpu)
        return targets, Options(self.numerics, self.budget), self.server

    def compile(self, graph: NamedGraph, is_on_gpu: bool = False) -> Program:
        return compile_named(graph.with_rules(self.rules), *self.for_device(is_on_gpu))
