"""The part that a graph's own rules have in one compile."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.ir.graph import Graph, UserRule
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.user_rules.contests import Contests, by_time
from zyxc.compiler.user_rules.identity import identity
from zyxc.compiler.user_rules.pattern import LEFT, RIGHT
from zyxc.compiler.user_rules.validation import check_rules, validate

CONTEST_SHARE, CONTROL_SHARE = 0.2, 0.5
"""Of the budget, for each side of a contest, and for the plan without the rules."""


class UserRules:
    def __init__(
        self, graph: Graph, options: Options, compile: Callable[[Graph, Options], Plan], roofline: Roofline
    ) -> None:
        """A rule may have come in a file or a request, so it is tried here, whoever has tried it before."""
        check_rules(graph.rules, options.numerics)
        for rule in graph.rules:
            validate(rule)
        self._rules, self._options, self._compile = graph.rules, options, compile
        self._uses: Counter[str] = Counter()
        self.saturable = tuple(rule for rule in graph.rules if rule.is_saturable)
        will_have_regions = graph.has_control_flow or self.saturable != graph.rules
        judge = by_time(lambda side: self._plan(side, CONTEST_SHARE).report["microseconds"], roofline)
        self.contests = Contests(graph.rules, judge) if graph.rules and will_have_regions else None

    def or_without(self, plan: Plan, graph: Graph) -> Plan:
        """`plan`, unless `graph` is faster without the rules. One that adds many forms can crowd out the best."""
        if not (matches := {x.name: n for x in self.saturable if (n := plan.report["rules"].get(x.name))}):
            return plan
        control = self._plan(graph, CONTROL_SHARE)
        if plan.report["microseconds"] < control.report["microseconds"]:
            # A rule that only removes ops leaves no term in the plan to be known by.
            self._uses.update(
                {x.name: matches[x.name] for x in self.saturable if x.name in matches and _only_removes(x)}
            )
            return plan
        kept = {key: plan.report[key] for key in ("budget", "saturation")}
        report = control.report | kept | {"rules": control.report["rules"] | matches}
        return replace(control, options=plan.options, report=report)

    def reported(self, plan: Plan) -> Plan:
        if not self._rules:
            return plan
        report: dict[str, Any] = plan.report | {"user_rules": {x.name: identity(x) for x in self._rules}}
        if details := report.get("explanation"):
            uses = self._uses + self.contests.wins if self.contests else self._uses
            report["explanation"] = details | {"rewrites": {**uses, **details["rewrites"]}}
        return replace(plan, report=report)

    def _plan(self, graph: Graph, share: float) -> Plan:
        return self._compile(graph, replace(self._options, budget=share * self._options.budget))


def _only_removes(rule: UserRule) -> bool:
    """Nodes are numbered from the left side on."""
    return rule.sides.outputs[RIGHT] < rule.sides.outputs[LEFT]
