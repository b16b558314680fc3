"""Finds the written nodes that statements stand for, from the locations that the passes have carried along."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from zyxc.compiler.assemble.provenance import provenance_of, work_by_node
from zyxc.compiler.ir.canonical import Canonical
from zyxc.compiler.ir.graph import Graph, Location, Role
from zyxc.compiler.ir.local_sizes import is_unbounded
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.loops.statements import CallOut, Choose, Compute, Repeat, Suite
from zyxc.compiler.plan import Provenance

GUESSED_TRIPS = 100
"""Of a loop whose length only the data can tell."""


def ops_of(group: Graph) -> list[str]:
    return [node.op.name for node in group.nodes if node.op.role is not Role.SOURCE] or ["copy"]


def control_ops(program: Suite) -> list[str]:
    kinds = set(map(type, program.walk()))
    return [name for name, kind in (("loop", Repeat), ("cond", Choose)) if kind in kinds]


def of_statement(statement: Compute | CallOut) -> Provenance:
    if isinstance(statement, CallOut):
        return provenance_of([statement.call.name], _all_at(statement.location, 1))
    return provenance_of(ops_of(statement.group), _work(statement))


def of_region_step(step: Provenance, region: Graph, canonical: Canonical) -> Provenance:
    """`step` is of the plan for the `canonical` form of `region`."""
    work: defaultdict[int, float] = defaultdict(float)
    for node, share in zip(step.nodes, step.shares, strict=True):
        if isinstance(location := region.nodes[canonical.node_origins[node]].location, int):
            work[location] += share
    return provenance_of(step.ops, work)._replace(is_guard=step.is_guard)


def of_driver(program: Suite, is_inlined: Callable[[Compute], bool]) -> Provenance:
    """Its own work is the steps of its loops and its inlined statements, as often as each is likely to run."""
    work: defaultdict[int, float] = defaultdict(float)

    def add(amounts: Mapping[int, float], times: int) -> None:
        for node, amount in amounts.items():
            work[node] += amount * times

    def visit(block: Suite, times: int) -> None:
        for statement in block.statements:
            match statement:
                case Compute() if is_inlined(statement):
                    add(_work(statement), times)
                case Repeat(index, _, body, location):
                    trips = GUESSED_TRIPS if is_unbounded(index.extent) else max(typical(index.extent), 1)
                    add(_all_at(location, trips), times)
                    visit(body, times * trips)
                case Choose(_, then, otherwise):
                    visit(then, times)
                    visit(otherwise, times)
                case Compute(location=location) | CallOut(location=location):
                    add(_all_at(location, 1), times)

    visit(program, 1)
    return provenance_of(control_ops(program), work)


def of_copy(location: Location | None) -> Provenance:
    return provenance_of(["copy"], _all_at(location, 1))


def _work(statement: Compute) -> dict[int, float]:
    group = statement.group
    work = work_by_node(group, (id for id, node in enumerate(group.nodes) if node.location is not None))
    for node, amount in _all_at(statement.location, typical(group.output_types[0].elements)).items():
        work[node] = work.get(node, 0) + amount  # That of storing the result.
    return work


def _all_at(location: Location | None, amount: float) -> dict[int, float]:
    return {location: amount} if isinstance(location, int) else {}
