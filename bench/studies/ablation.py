"""Shows what each layer of the search buys: four plans of each workload's graph, timed in turns in one process."""

import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from bench.harness import machine, table
from bench.harness.checking import RunnerError, check
from bench.harness.result import Result
from bench.harness.timing import time_turn, turns
from bench.workloads import catalogue
from bench.workloads.graph import Arrays
from bench.workloads.workload import Call
from zyxc import rules
from zyxc._api.program import make_program
from zyxc._privacy.conceal import conceal
from zyxc.compiler.greedy import compile_greedily
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.plan import Plan
from zyxc.compiler.target import Target
from zyxc.runtime.host.targets import host_target
from zyxc.server.jobs.search import search
from zyxc.server.store.local import LocalStore

Results: TypeAlias = Mapping[str, Result]

UNFUSED, GREEDY, MODELLED, MEASURED = "no fusion", "greedy fusion", "model's costs", "measured costs"
TOLERANCE = 1e-4
"""Between two plans, each of which rounds in its own way."""
LEGEND = (
    "Each ratio is greedy fusion's time over that plan's: above 1, the plan is faster. The last column gives\n"
    "the quartiles of the ratio for measured costs, taken round by round."
)

_NO_REWRITES = rules.FILES[: rules.FILES.index("identities.egg")]


def _measured(graph: Graph, target: Target) -> Plan:
    """What a worker does for a compile with the default options, and no stored timings."""
    with machine.scratch_folder() as home:
        return search(graph, target, Options(), LocalStore(home).measurements, lambda stage: None).plan


COMPILERS: dict[str, Callable[[Graph, Target], Plan]] = {
    UNFUSED: partial(compile_graph, options=Options(budget=0), rule_files=_NO_REWRITES),
    GREEDY: compile_greedily,
    MODELLED: partial(compile_graph, options=Options(budget=0)),
    MEASURED: _measured,
}


def measure(names: Sequence[str], rounds: int, turn_seconds: float) -> dict[str, Results]:
    return {name: _ablate(name, rounds, turn_seconds) for name in names}


def _ablate(name: str, rounds: int, turn_seconds: float) -> Results:
    print(f"ablating on {name}", file=sys.stderr)
    document, inputs = catalogue.find_graph(name)
    calls = {column: _set_up(compiler, document, inputs) for column, compiler in COMPILERS.items()}
    results = {column: Result() for column in calls}
    firsts = {column: [np.asarray(x) for x in call()] for column, call in calls.items()}
    for column, result in results.items():
        try:
            result.error = check(firsts[column], firsts[UNFUSED], TOLERANCE)
        except RunnerError as error:
            result.failure = str(error)
    for column in turns(calls, rounds):
        results[column].rounds.append(statistics.median(time_turn(calls[column], turn_seconds, fewest=1)))
    return results


def _set_up(compiler: Callable[[Graph, Target], Plan], document: dict[str, Any], inputs: Arrays) -> Call:
    named = read_graph(document)
    canonical, private = conceal(named.graph)
    program = make_program(compiler(canonical.graph, host_target()), named, canonical, {}, private)
    model = program.bind({x.name: inputs[x.name] for x in program.inputs if x.frozen})
    # A training step overwrites its state, so each plan has its own.
    data = {x.name: inputs[x.name].copy() for x in program.inputs if not x.frozen}
    return lambda: model(data).values()


def markdown(ablations: Mapping[str, Results]) -> str:
    """Each kind of workload has its own mean, since one over both would only show how many of each there are."""
    contrived = {name: each for name, each in ablations.items() if name in catalogue.WRITTEN_FOR_A_RULE}
    real = {name: each for name, each in ablations.items() if name not in contrived}
    rows = [*_rows(real, "real models and layers"), *_rows(contrived, "programs written for a rule")]
    return table.markdown(["workload", *COMPILERS, "quartiles"], rows)


def _rows(ablations: Mapping[str, Results], kind: str) -> list[list[str]]:
    rows = [
        [name, *(_cell(results, column) for column in COMPILERS), _quartiles(results)]
        for name, results in ablations.items()
    ]
    if not rows:
        return []
    means = [_geometric_mean([_gain(each, column) for each in ablations.values()]) for column in COMPILERS]
    return [*rows, [f"**geometric mean of {kind}**", *means, ""]]


def _gain(results: Results, column: str) -> float:
    return (results[GREEDY].seconds or math.nan) / (results[column].seconds or math.nan)


def _cell(results: Results, column: str) -> str:
    seconds = results[column].seconds
    if seconds is None:
        return results[column].failure or "right"
    return f"{table.milliseconds(seconds)} ms" if column == GREEDY else f"{_gain(results, column):.2f}x"


def _quartiles(results: Results) -> str:
    ratios = np.divide(results[GREEDY].rounds, results[MEASURED].rounds)
    return "{:.2f}-{:.2f}".format(*np.quantile(ratios, [0.25, 0.75])) if ratios.size else "-"


def _geometric_mean(gains: Sequence[float]) -> str:
    return "-" if any(map(math.isnan, gains)) else f"{statistics.geometric_mean(gains):.2f}x"
