"""The part that a graph's own rules have in one compile."""

from collections.abc import Callable
from dataclasses import replace

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.user_rules.contests import Contests, by_time
from zyxc.compiler.user_rules.identity import identity
from zyxc.compiler.user_rules.validation import check_rules, validate

CONTEST_SHARE = 0.2
"""Of the budget, for each side of a contest."""


class UserRules:
    def __init__(
        self, graph: Graph, options: Options, compile: Callable[[Graph, Options], Plan], roofline: Roofline
    ) -> None:
        """A rule may have come in a file or a request, so it is tried here, whoever has tried it before."""
        check_rules(graph.rules, options.numerics)
        for rule in graph.rules:
            validate(rule)
        each = replace(options, budget=CONTEST_SHARE * options.budget)
        judge = by_time(lambda side: compile(side, each).report["microseconds"], roofline)
        self._rules = graph.rules
        self.contests = None if all(x.is_saturable for x in graph.rules) else Contests(graph.rules, judge)

    def reported(self, plan: Plan) -> Plan:
        if not self._rules:
            return plan
        report = plan.report | {"user_rules": {rule.name: identity(rule) for rule in self._rules}}
        if self.contests and (details := report.get("explanation")):
            report["explanation"] = details | {"rewrites": {**self.contests.wins, **details["rewrites"]}}
        return replace(plan, report=report)
