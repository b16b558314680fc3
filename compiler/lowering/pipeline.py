"""Lowers a graph to one that has only kernels, control flow and calls, and gives its plan the written graph's face."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import named_sizes, structural_hash
from zyxc.compiler.ir.control import all_nodes, with_effects
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.locations import relocated
from zyxc.compiler.ir.unmarking import without_dead_nodes
from zyxc.compiler.lowering.factorize import Factorizer, StrictFactorizer
from zyxc.compiler.lowering.selections import SelectionRemover
from zyxc.compiler.lowering.split_complex import ComplexSplitter, StrictComplexSplitter
from zyxc.compiler.options import Numerics
from zyxc.compiler.plan import Plan
from zyxc.compiler.report.program import in_written_terms

if TYPE_CHECKING:
    from zyxc.compiler.autotune.call_timer import CallTimer
    from zyxc.compiler.user_rules.contests import Contests


@dataclass(frozen=True)
class LoweredGraph:
    written: Graph
    graph: Graph
    """It has the same inputs and outputs, byte for byte. With control flow, what may fail is a further output."""
    matches: Mapping[str, int]
    """By rule."""
    rewrites: Mapping[str, int]
    """How often `graph` uses each of those rules."""

    @property
    def origins(self) -> Sequence[int]:
        """For each node of `graph`, the written one that it comes from."""
        if self.graph is self.written:
            return range(len(self.graph.nodes))
        return [node.location if isinstance(node.location, int) else 0 for node in self.graph.nodes]

    def as_written(self, plan: Plan) -> Plan:
        """The plan of `graph`, as one of the written graph."""
        if self.graph is self.written:
            return plan
        hash, origins = structural_hash(self.written), self.origins
        report = plan.report | {"hash": hash, "rules": {**self.matches, **plan.report["rules"]}}
        if "explanation" in report and self.graph.nodes is not self.written.nodes:
            report["explanation"] = in_written_terms(
                plan.report["explanation"], self.written, origins, self.rewrites
            )
        return replace(
            plan,
            hash=hash,
            graph=json.dumps(write_graph(self.written), separators=(",", ":")),
            inputs=self.written.inputs,
            outputs=self.written.output_types,
            sizes=named_sizes(self.written),
            checks=tuple(
                replace(x, node=origins[x.node]) if x.kind in ("index", "exponent") else x
                for x in plan.checks
            ),
            nonempty=tuple(x._replace(node=origins[x.node]) for x in plan.nonempty),
            report=report,
        )


def lower_graph(
    written: Graph, numerics: Numerics, timer: "CallTimer | None" = None, contests: "Contests | None" = None
) -> LoweredGraph:
    """Products with inverses are rewritten only if there is a `timer` to price them. The result has no rules."""
    if written.has_control_flow or written.has_complex or written.rules:
        written = relocated(written, lambda number: number)
    graph, matches = replace(written, rules=()) if written.rules else written, dict[str, int]()
    rewrites: Mapping[str, int] = {}
    if contests:
        rewritten, matches = _after(contests.rewrite, graph), contests.matches
        graph = rewritten if contests.wins else graph
    ops = {node.op for node in all_nodes(graph)} if graph.has_control_flow else set()
    is_strict = numerics == "strict"
    if prims.NONZERO in ops:
        graph = _after(SelectionRemover.run, graph)
    if prims.CALL in ops:
        if timer and not is_strict:
            from zyxc.compiler.lowering.inverses import (
                InverseRewriter,  # Here, since eager mode has no rules.
            )

            graph = (rewriter := InverseRewriter(timer)).rewritten(graph)
            matches = {**matches, **rewriter.matches}
            rewrites = {**rewrites, **rewriter.rewrites}
        graph = _after((StrictFactorizer if is_strict else Factorizer).run, graph)
    if graph.has_complex:
        graph = _after((StrictComplexSplitter if is_strict else ComplexSplitter).run, graph)
    return LoweredGraph(written, graph, matches, rewrites)


def _after(rewrite: Callable[[Graph], tuple[Graph, list[int]]], graph: Graph) -> Graph:
    """Without dead nodes."""
    return without_dead_nodes(with_effects(rewrite(graph)[0]), ())[0]
