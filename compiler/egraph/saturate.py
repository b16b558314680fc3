"""Equality saturation: applies the rules to a graph until nothing is new, or a limit is reached."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import zyxc.rules as rules
from zyxc.compiler.egraph.backoff import BackOff
from zyxc.compiler.egraph.egraph import EGraph, order_classes
from zyxc.compiler.egraph.engine import EgglogEngine, load
from zyxc.compiler.egraph.instances import Instantiator
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Numerics


class Stop(StrEnum):
    SATURATED = "saturated"
    ITERATIONS = "iteration limit"
    NODES = "node limit"
    TIME = "time limit"


@dataclass(frozen=True)
class SaturationLimits:
    iterations: int = 64
    """A slice moves one op toward the inputs in each."""
    growth: float = 2.0
    """The e-graph may hold this many terms for each that it has after one iteration, and `spare_nodes` more.

    That iteration has only the written terms to match, so it cannot explode, though one match may add many terms.
    """
    spare_nodes: int = 2000
    """The rules that regroup have room for half of these, however much the others took."""
    seconds: float = 10.0


@dataclass(frozen=True)
class Saturation:
    stop: Stop
    iterations: int
    nodes: int
    matches: dict[str, int]
    """For each rule that matched, how often."""
    held_back: list[str]
    """The rules that matched too often for the e-graph's size, and were stopped while the others went on."""
    blocks: tuple[int, int] = (1, 1)
    """How many blocks the graph was cut into, and how many of them differ."""


_FAITHFUL = {"strict": ("exact",), "default": ("exact", "reordering", "rounding")}
"""The rule sets that need no guard."""


def load_rules() -> None:
    """Spares this thread's first `saturate` most of its time."""
    with load(Graph((), (), ()), map(rules.source, rules.FILES)):
        pass


def saturate(
    graph: Graph,
    numerics: Numerics,
    files: Sequence[str] = rules.FILES,
    limits: SaturationLimits | None = None,
) -> tuple[EGraph, Saturation]:
    """The rules that regroup come last, so that the terms which depend on them can be told from the others.

    The graph's own rules need no guard, and so run before them.
    """
    for may_regroup in (numerics == "default", False):
        with load(graph, map(rules.source, files)) as engine:
            run = _Scheduler(engine, limits or SaturationLimits())
            stop = run.until_saturated(_FAITHFUL[numerics], Instantiator(engine, graph))
            if may_regroup and stop is Stop.SATURATED:
                classes = engine.mark()
                run.keep_room()
                if run.apply("regrouping"):
                    stop = run.until_saturated((*_FAITHFUL[numerics], "regrouping"))
                # If the graph has two groupings of one value, no guard could tell which of them a reader was given.
                if engine.marked_classes() < classes:
                    continue
            report, contents = run.finish(stop), engine.read()
            break
    return order_classes(graph, contents), report


class _Scheduler:
    def __init__(self, engine: EgglogEngine, limits: SaturationLimits) -> None:
        self._engine, self._limits, self._back_off = engine, limits, BackOff()
        self._deadline = time.monotonic() + limits.seconds
        self._iterations, self._terms, self._most_terms = 0, engine.term_count(), math.inf
        engine.analyse()

    @property
    def _room(self) -> float:
        """Never quite none, so that a rule which has seldom matched goes on."""
        return max(self._most_terms - self._terms, self._limits.spare_nodes / 32)

    def keep_room(self) -> None:
        self._most_terms = max(self._most_terms, self._terms + self._limits.spare_nodes / 2)

    def apply(self, tag: str) -> bool:
        """Says whether anything changed."""
        return self._note(*self._engine.run(tag, without=self._back_off.banned(self._room)))

    def _instantiate(self, users: Instantiator) -> bool:
        matches = users.run(self._back_off.banned(self._room), int(min(self._room, self._limits.spare_nodes)))
        return self._note(bool(matches), matches)

    def _note(self, updated: bool, matches: Counter[str]) -> bool:
        self._back_off.matches += matches
        if updated:
            self._engine.analyse()
            self._terms = self._engine.term_count()
        return updated

    def until_saturated(self, tags: Sequence[str], users: Instantiator | None = None) -> Stop:
        """Saturated means that no rule finds anything new, apart from those that are held back."""
        while True:
            self._iterations += 1
            changed = bool([tag for tag in tags if self.apply(tag)])
            # They read the whole e-graph back, so after their first turn they wait until it is at rest.
            if users and (self._iterations == 1 or not changed):
                changed |= self._instantiate(users)
            if self._iterations == 1:
                self._most_terms = self._limits.growth * self._terms + self._limits.spare_nodes
            if not (changed or self._back_off.relax(self._room)):
                self._back_off.end_stage(self._room)
                return Stop.SATURATED
            if self._iterations >= self._limits.iterations:
                return Stop.ITERATIONS
            if time.monotonic() > self._deadline:
                return Stop.TIME

    def finish(self, stop: Stop) -> Saturation:
        """Marks the edges that can fuse. Those rules add no terms, so none is ever held back."""
        held_back = sorted(
            self._back_off.held_back if stop is Stop.SATURATED else self._back_off.banned(self._room)
        )
        matches = dict(sorted((self._back_off.matches + self._engine.run("fusion")[1]).items()))
        stop = Stop.NODES if held_back and stop is Stop.SATURATED else stop
        return Saturation(stop, self._iterations, self._terms, matches, held_back)
