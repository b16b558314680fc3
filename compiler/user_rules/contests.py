"""Applies the rules for which the e-graph has no terms, such as those that call a user's own kernel.

Wherever one matches, its two sides are compiled alone, and the right side takes the left's place if it is faster. Only
the user's process can time the user's function, so it does that first, and sends the timings with the rule.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from zyxc.compiler.autotune.call_timer import PYTHON_MICROSECONDS, time_trial
from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Graph, Node, UserRule, can_be_frozen
from zyxc.compiler.ir.library.calls import made_up
from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.profiler import NOISE
from zyxc.compiler.user_rules.matching import LEFT, RIGHT, Folding, Match, RuleMatcher

Judge: TypeAlias = Callable[[UserRule, Graph, Graph], bool]
"""Whether the right side is to replace the left. Both are canonical, and have typical sizes."""


class Contests(Folding):
    def __init__(self, rules: Sequence[UserRule], judge: Judge) -> None:
        super().__init__(Builder())
        self._matchers = [RuleMatcher(rule, self._terms) for rule in rules if not rule.is_saturable]
        self._judge, self._is_frozen = cache(judge), list[bool]()
        self.matches: Counter[str] = Counter()
        self.wins: Counter[str] = Counter()

    def rewrite(self, graph: Graph) -> tuple[Graph, list[int]]:
        """As `Copier.run`."""
        builder = self.builder
        values = self.copy(graph, [builder.input(spec) for spec in graph.inputs])
        return builder.finish([values[id] for id in graph.outputs]), [x.id for x in values]

    def node(self, node: Node, args: Sequence[Value]) -> Value:
        value = super().node(node, args)
        if node.device is not None or self._frozen(value.id):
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

    def _frozen(self, id: int) -> bool:
        known = self._is_frozen
        for node in self.builder.nodes[len(known) : id + 1]:
            known.append(all(known[arg] for arg in node.args) and can_be_frozen(node, self.builder.inputs))
        return known[id]

    def _alone(self, match: Match, side: int) -> Graph:
        def terms(id: int) -> Sequence[Node]:
            node = self.builder.nodes[id]
            sizes = {symbol: typical(symbol.expr) for symbol in node.symbols}
            return (Substitution(sizes).node(node),)

        at_typical = match._replace(sizes=tuple((symbol, typical(size)) for symbol, size in match.sizes))
        return canonicalize(at_typical.instance(side, terms, self._frozen)).graph


def by_time(microseconds: Callable[[Graph], float], roofline: Roofline) -> Judge:
    """A call fuses with nothing, so it must also pay for one more pass over its result."""

    def judge(rule: UserRule, left: Graph, right: Graph) -> bool:
        calls = _own_calls(right)
        if any(call.signature not in rule.timings for call in calls):
            return False
        right = replace(right, nodes=tuple(_timed(node, rule.timings) for node in right.nodes))
        overhead = len(calls) * PYTHON_MICROSECONDS
        overhead += right.has_control_flow * 2 * typical(right.output_types[0].nbytes) / roofline.bytes
        return microseconds(right) + overhead < (1 - NOISE) * microseconds(left)

    return judge


def with_timings(graph: Graph, functions: Mapping[str, Any]) -> Graph:
    """Times the `functions` of its rules at each size at which one of those matches."""
    timings: dict[str, dict[str, float]] = {rule.name: {} for rule in graph.rules}

    def time(rule: UserRule, left: Graph, right: Graph) -> bool:
        for call in _own_calls(right):
            if call.name in functions:
                timings[rule.name][call.signature] = _microseconds(
                    functions[call.name], [*map(made_up, call.arguments)]
                )
        return False

    Contests(graph.rules, time).rewrite(graph)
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
