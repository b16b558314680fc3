"""Lets users' rules take part in saturation. They are matched here, and reach egglog only as rows of terms."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace
from itertools import islice

from zyxc.compiler.egraph.egraph import order_classes
from zyxc.compiler.egraph.engine import EgglogEngine
from zyxc.compiler.egraph.loading import Equality
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.user_rules.matching import RuleMatcher
from zyxc.compiler.user_rules.pattern import RIGHT


class Instantiator:
    def __init__(self, engine: EgglogEngine, graph: Graph) -> None:
        self._engine, self._graph = engine, graph
        self._rules = [rule for rule in graph.rules if rule.is_saturable]
        self._stated: list[Equality] = []

    def run(self, without: Container[str], room: int) -> Counter[str]:
        """Applies each rule once, everywhere, as far as there is room for its terms. Says what matched anew."""
        if not (rules := [rule for rule in self._rules if rule.name not in without]):
            return Counter()
        builder = self._engine.builder
        egraph = order_classes(
            replace(self._graph, nodes=tuple(builder.nodes)),
            replace(self._engine.read(with_added_nodes=True), last_resorts=set()),
        )
        values = {owner: builder.value(id) for id, owner in enumerate(egraph.written) if owner is not None}
        known = {(x.rule, *(egraph.written[id] for id in (x.left, *x.args))) for x in self._stated}

        def value(owner: int) -> Value:
            """A class that only rules have made is loaded as one of its terms."""
            for each in postorder([owner], lambda x: () if x in values else egraph.classes[x].nodes[0].args):
                if each not in values:
                    term = egraph.classes[each].nodes[0]
                    values[each] = builder.add(term._replace(args=tuple(values[arg].id for arg in term.args)))
            return values[owner]

        found = []
        for rule in rules:
            matcher = RuleMatcher(rule, lambda owner: egraph.classes[owner].all_nodes)
            matches = (x for root in range(len(egraph.classes)) for x in matcher.matches(root))
            new = (x for x in matches if (rule.name, x.root, *x.args) not in known)
            for match in islice(new, 1 + room // len(rule.sides.nodes)):
                args = [value(arg) for arg in match.args]
                right = match.build(RIGHT, builder, args)
                found.append(Equality(rule.name, value(match.root).id, right.id, tuple(x.id for x in args)))
        self._engine.equate(found)
        self._stated += found
        return Counter(x.rule for x in found)
