"""Gets the plan of a graph, and makes a Program of it with the graph's names and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from zyxc._api.graph import UserGraph
from zyxc._api.program import Program, make_program, program_of
from zyxc._api.targets import resolve_targets
from zyxc._plans.source import Answer, find_plan, obtain_plan
from zyxc._precision.tolerance import ErrorBudget
from zyxc._privacy.conceal import conceal
from zyxc._privacy.functions import without_functions
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import DeviceError
from zyxc.compiler.ir.graph import NamedGraph, UserRule
from zyxc.compiler.options import Options
from zyxc.compiler.placement.targets import choose_target, join_targets
from zyxc.compiler.target import Target
from zyxc.runtime.callees import Functions
from zyxc.server.system.log import configure_log


@dataclass(frozen=True)
class Compiler:
    """The keywords of a compile. It has the targets by name, since a pickled Program may call it on another machine."""

    targets: tuple[str, ...]
    options: Options
    server: str | None
    rules: tuple[UserRule, ...] = ()

    def __call__(self, graph: UserGraph, error_budget: ErrorBudget | None = None) -> Program:
        if error_budget is None:
            program = compile_named(
                graph._named.with_rules(self.rules),
                resolve_targets(self.targets),
                self.options,
                self.server,
                graph._functions,
            )
            return bind_constants(program, graph)
        from zyxc._precision.user_graphs import calibrate_graph  # Here, since a warm start needs none of it.

        return calibrate_graph(graph, error_budget.samples, partial(self._calibrate, error_budget.tolerance))

    def find(self, hash: str) -> Answer | None:
        """The plan of a graph that pins nothing to a device, if it needs no compile."""
        configure_log()
        return find_plan(hash, join_targets(resolve_targets(self.targets)), self.options, self.server)

    def _calibrate(
        self, tolerance: float, graph: UserGraph, weights: Mapping[int, Array], samples: Sequence[Any]
    ) -> Program:
        from zyxc._precision.calibrate import calibrate

        targets = resolve_targets(self.targets)
        program = calibrate(
            graph._named.with_rules(self.rules),
            weights,
            samples,
            tolerance,
            targets,
            self.options,
            self.server,
        )
        return bind_constants(program, graph)


def bind_constants(program: Program, graph: UserGraph) -> Program:
    if graph._bounds or graph._built_in:
        inputs = tuple(replace(x, bounds=graph._bounds.get(x.name)) for x in program._attachment.inputs)
        program = program_of(
            program._plan, replace(program._attachment, inputs=inputs, built_in=graph._built_in)
        )
    return bind_weights(program, graph._constants)


def bind_weights(program: Program, weights: Mapping[str, Array]) -> Program:
    """A plan for another machine cannot be loaded here, and so holds them unprepared, to be saved."""
    if not weights:
        return program
    try:
        return program.bind(weights)
    except DeviceError:
        used = {name: array for name, array in weights.items() if name in program._positions}
        return program_of(
            program._plan, replace(program._attachment, weights={**program._attachment.weights, **used})
        )


def compile_named(
    named: NamedGraph,
    targets: tuple[Target, ...],
    options: Options,
    server: str | None,
    functions: Functions | None = None,
) -> Program:
    configure_log()
    graph, own = without_functions(named.graph)
    canonical, private = conceal(graph)
    target = choose_target(canonical.graph, targets)
    callees = {**own, **(functions or {})}
    plan, report = obtain_plan(canonical.graph, target, options, server, callees)
    return make_program(plan, named, canonical, report, private, callees)
