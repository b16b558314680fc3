"""Applies users' rules where saturation cannot: across loops and branches, and if a rule makes a call.

Wherever one matches, its two sides are compiled alone, and the right side takes the left's place if it is faster. Only
the user's process can time the user's function, so it does that first, and sends the timings with the rule.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum, auto
from functools import cache
from typing import Any, TypeAlias

from zyxc.compiler.autotune.call_timer import PYTHON_MICROSECONDS, time_trial
from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.control import PARAMETER
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Graph, Node, UserRule, can_be_frozen
from zyxc.compiler.ir.library.calls import made_up
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.profiler import NOISE
from zyxc.compiler.user_rules.matching import Folding, Match, RuleMatcher
from zyxc.compiler.user_rules.pattern import LEFT, RIGHT

Judge: TypeAlias = Callable[[UserRule, Graph, Graph], bool]
"""Whether the right side is to replace the left. Both are canonical, and have typical sizes."""


class _Changes(IntEnum):
    """How often a value does."""

    NEVER = auto()
    EACH_CALL = auto()
    EACH_STEP = auto()


class Contests(Folding):
    def __init__(self, rules: Sequence[UserRule], judge: Judge) -> None:
        super().__init__(Builder())
        self._matchers = [RuleMatcher(rule, self._terms) for rule in rules]
        self._judge, self._changes = cache(judge), list[_Changes]()
        self.matches: Counter[str] = Counter()
        self.wins: Counter[str] = Counter()

    def rewrite(self, graph: Graph) -> tuple[Graph, list[int]]:
        """As `Copier.run`."""
        builder = self.builder
        values = self.copy(graph, [builder.input(spec) for spec in graph.inputs])
        return builder.finish([values[id] for id in graph.outputs]), [x.id for x in values]

    def node(self, node: Node, args: Sequence[Value]) -> Value:
        value = super().node(node, args)
        if node.device is not None or self._changes_of(value.id) is _Changes.NEVER:
            return value
        for match in (match for matcher in self._matchers for match in matcher.matches(value.id)):
            self.matches[match.rule.name] += 1
            if self._judge(match.rule, self._alone(match, LEFT), self._alone(match, RIGHT)):
                self.wins[match.rule.name] += 1
                start = len(self.builder.nodes)
                value = match.build(RIGHT, self.builder, [self.builder.value(arg) for arg in match.args])
                self.builder.nodes[start:] = (
                    _timed(x, match.rule.timings) for x in self.builder.nodes[start:]
                )
                return value
        return value

    def _terms(self, id: int) -> Sequence[Node]:
        return (self.builder.nodes[id],)

    def _changes_of(self, id: int) -> _Changes:
        known = self._changes
        for node in self.builder.nodes[len(known) : id + 1]:
            if node.op is PARAMETER or any(isinstance(symbol, LocalSize) for symbol in node.symbols):
                own = _Changes.EACH_STEP
            else:
                own = _Changes.NEVER if can_be_frozen(node, self.builder.inputs) else _Changes.EACH_CALL
            known.append(max([own, *(known[arg] for arg in node.args)]))
        return known[id]

    def _alone(self, match: Match, side: int) -> Graph:
        """What a loop does not change is frozen in it, since work on that alone would be hoisted."""

        def terms(id: int) -> Sequence[Node]:
            node = self.builder.nodes[id]
            sizes = {symbol: typical(symbol.expr) for symbol in node.symbols}
            return (Substitution(sizes).node(node),)

        at_typical = match._replace(sizes=tuple((symbol, typical(size)) for symbol, size in match.sizes))
        often = self._changes_of(match.root)
        return canonicalize(at_typical.instance(side, terms, lambda id: self._changes_of(id) < often)).graph


def by_time(microseconds: Callable[[Graph], float], roofline: Roofline) -> Judge:
    """A call fuses with nothing, so it must also pay for one more pass over its result."""

    def judge(rule: UserRule, left: Graph, right: Graph) -> bool:
        calls = _own_calls(right)
        if any(call.signature not in rule.timings for call in calls):
            return False
        right = replace(right, nodes=tuple(_timed(node, rule.timings) for node in right.nodes))
        one_pass = 2 * typical(right.output_types[0].nbytes) / roofline.bytes
        overhead = len(calls) * PYTHON_MICROSECONDS + right.has_control_flow * one_pass
        return microseconds(right) + overhead < (1 - NOISE) * microseconds(left)

    return judge


def with_timings(graph: Graph, functions: Mapping[str, Any]) -> Graph:
    """Times the `functions` of its rules at each size at which one of those matches."""
    timings: dict[str, dict[str, float]] = {rule.name: {} for rule in graph.rules}

    def time(rule: UserRule, left: Graph, right: Graph) -> bool:
        for call in _own_calls(right):
            if call.name in functions and call.signature not in timings[rule.name]:
                args = [*map(made_up, call.arguments)]
                # A user's function may raise anything, and then loses for want of a timing.
                with suppress(Exception):
                    timings[rule.name][call.signature] = _microseconds(functions[call.name], args)
        return False

    Contests([rule for rule in graph.rules if _own_calls(rule.sides)], time).rewrite(graph)
    return replace(
        graph, rules=tuple(replace(x, timings={**x.timings, **timings[x.name]}) for x in graph.rules)
    )


def _microseconds(function: Callable[..., Any], args: Sequence[Array]) -> float:
    """With the copies that a call gives it."""
    return round(time_trial(lambda: function(*(x.copy() for x in args))).microseconds, 1)


def _own_calls(graph: Graph) -> list[FunctionCall]:
    return [x.attrs for x in graph.nodes if isinstance(x.attrs, FunctionCall) and x.attrs.foreign]


def _timed(node: Node, timings: Mapping[str, float]) -> Node:
    if not (isinstance(call := node.attrs, FunctionCall) and call.foreign):
        return node
    return node._replace(
        attrs=call._replace(foreign=replace(call.foreign, microseconds=timings[call.signature]))
    )
