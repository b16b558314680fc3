"""Equality saturation: applies the rules to a graph until nothing is new, or a limit is reached."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from zyxc import rules
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Numerics
from zyxc.compiler.search.egraph import EGraph, order_classes
from zyxc.compiler.search.engine import Engine, load


class Stop(StrEnum):
    SATURATED = "saturated"
    ITERATIONS = "iteration limit"
    NODES = "node limit"
    TIME = "time limit"


@dataclass(frozen=True)
class Limits:
    iterations: int = 64
    """A slice moves one op toward the inputs in each."""
    growth: float = 2.0
    """The e-graph may hold this many terms for each that it was loaded with, and `spare_nodes` more."""
    spare_nodes: int = 2000
    seconds: float = 10.0


@dataclass(frozen=True)
class Saturation:
    stop: Stop
    iterations: int
    nodes: int
    matches: dict[str, int]
    """For each rule that matched, how often."""


def saturate(
    graph: Graph, numerics: Numerics, files: Sequence[str] = rules.FILES, limits: Limits | None = None
) -> tuple[EGraph, Saturation]:
    rulesets = ("exact",) if numerics == "strict" else ("exact", "reordering")
    with load(graph, map(rules.source, files)) as engine:
        report = _run(engine, rulesets, limits or Limits())
        contents = engine.read()
    return order_classes(graph, contents), report


def _run(engine: Engine, rulesets: Sequence[str], limits: Limits) -> Saturation:
    nodes = engine.term_count()
    deadline = time.monotonic() + limits.seconds
    matches: Counter[str] = Counter()
    stop, iterations = None, 0
    engine.analyse()
    while stop is None:
        changed = False
        iterations += 1
        for ruleset in rulesets:
            updated, found = engine.run(ruleset)
            changed |= updated
            matches += found
            if updated:
                engine.analyse()
                if engine.term_count() > limits.growth * nodes + limits.spare_nodes:
                    stop = Stop.NODES
                    break
        else:
            if not changed:
                stop = Stop.SATURATED
            elif iterations >= limits.iterations:
                stop = Stop.ITERATIONS
            elif time.monotonic() > deadline:
                stop = Stop.TIME
    matches += engine.run("fusion")[1]
    return Saturation(stop, iterations, engine.term_count(), dict(sorted(matches.items())))
