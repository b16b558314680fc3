"""Builds loops and conditionals, and copies graphs that hold them.

A body is written in the builder of the graph around it, so it may use any earlier value. Then it is closed: its nodes
move into a graph of their own, in canonical order, and the earlier values become that graph's inputs. Constants and
views are copied in, since kernels must see them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Body, Graph, Input, InputRef, Node, Role, TensorType, dependencies
from zyxc.compiler.ir.library.calls import add_call, may_fail
from zyxc.compiler.ir.local_sizes import MOST_TRIPS, LocalSize
from zyxc.compiler.ir.primitives.attributes import (
    Assertion,
    Binding,
    BodyParameter,
    Branches,
    Destination,
    Elements,
    FunctionCall,
    Looping,
    Pullback,
    Result,
    Violation,
)
from zyxc.compiler.ir.primitives.checks import require
from zyxc.compiler.ir.primitives.control import TOKEN
from zyxc.compiler.ir.primitives.control import control as control_primitive
from zyxc.compiler.ir.sizes import Shape, Size, Symbol
from zyxc.compiler.ir.substitution import G, Substitution
from zyxc.compiler.ir.walk import postorder

Step: TypeAlias = Callable[[Size, list[Value]], Sequence[Value]]
"""From a loop's index and its state to the next state."""
Branch: TypeAlias = Callable[[], Sequence[Value]]

_GONE = Node(prims.CONSTANT, (), Elements(TOKEN, b"\0"), TOKEN)
"""Takes the place of a node that has moved into a body, so that the others keep their numbers."""
PARAMETER = control_primitive("parameter", 0, BodyParameter, lambda tag, type: type)
"""Stands for an input of a body that is still open. No finished graph has one."""


class Results(NamedTuple):
    token: Value
    values: list[Value]


def loop(
    builder: Builder, trips: Size, state: Sequence[Value], step: Step, *, is_conditional: bool = False
) -> Results:
    """Takes `trips` steps, or none if that is negative. A conditional one ends early once its first state is false."""
    index, start = LocalSize.up_to(trips - 1), len(builder.nodes)
    with _open(builder):
        parameters = [parameter(builder, x.type) for x in state]
        following = list(step(index.expr, parameters))
        require(len(following) == len(state), "a step changes the number of arrays in the state")
    are_steady = [new.id == old.id for new, old in zip(following, parameters, strict=True)]
    closed = _Closure(builder, start, parameters, following, index)
    body, args = closed.body(closed.captured), [*state, *closed.captured]
    if not any(are_steady[is_conditional:]):
        return _results(builder.apply(prims.LOOP, args, Looping(body, is_conditional)), body)

    changing = [n for n, is_steady in enumerate(are_steady) if not is_steady or n < is_conditional]

    def with_fewer(at: Size, rest: list[Value]) -> list[Value]:
        results = Copier(builder).inline(body, _replaced(args, changing, rest), {index: at})
        return [results[n] for n in changing]

    token, ends = loop(
        builder, trips, [state[n] for n in changing], with_fewer, is_conditional=is_conditional
    )
    return Results(token, _replaced(state, changing, ends))


def cond(condition: Value, then: Branch, otherwise: Branch) -> Results:
    builder, closures = condition.builder, []
    for branch in (then, otherwise):
        start = len(builder.nodes)
        with _open(builder):
            closures.append(_Closure(builder, start, [], branch()))
    captured = list({x.id: x for each in closures for x in each.captured}.values())
    bodies = Branches(*(each.body(captured) for each in closures))
    return _results(builder.apply(prims.COND, [condition, *captured], bodies), bodies.then)


def scan(
    builder: Builder, trips: Size, state: Sequence[Value], step: Step, *, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """The last state, and what `step` gives beyond the next state, stacked along a new first axis."""
    start, index = len(builder.nodes), LocalSize.up_to(trips - 1)
    with _open(builder):
        parameters = [parameter(builder, x.type) for x in state]
        closed = _Closure(builder, start, parameters, step(index.expr, parameters), index)
    body, kept = closed.body(closed.captured), len(state)
    stacks = [builder.full(TensorType(x.dtype, (trips, *x.shape)), 0) for x in body.result_types[kept:]]

    def stacking(number: Size, both: list[Value]) -> list[Value]:
        at = trips - 1 - number if reverse else number
        results = Copier(builder).inline(body, [*both[:kept], *closed.captured], {index: at})
        pairs = zip(both[kept:], results[kept:], strict=True)
        return [*results[:kept], *(with_row(stack, at, x) for stack, x in pairs)]

    ends = loop(builder, trips, [*state, *stacks], stacking).values
    return ends[:kept], ends[kept:]


def bind(value: Value, high: Size, problem: Violation = Violation.SIZE) -> tuple[Value, LocalSize]:
    """A size with this value. The call fails unless that is from 0 to `high`. An index may count from the end."""
    symbol = LocalSize.up_to(high)
    return value.apply(prims.BIND, attrs=Binding(symbol, problem)), symbol


def trip_count(value: Value) -> Size:
    bounded = value.astype(DType.INT64).apply(prims.MAXIMUM, 0)
    with value.builder.hiding(False):
        return bind(bounded.apply(prims.MINIMUM, MOST_TRIPS), MOST_TRIPS)[1].expr


def check(condition: Value, problem: Violation = Violation.ASSERTION) -> Value:
    return condition.apply(prims.CHECK, attrs=Assertion(problem))


def with_pullback(attrs: Pullback, args: Sequence[Value]) -> Results:
    token, results = (
        args[0].builder.apply(prims.PULLBACK, args, attrs),
        args[attrs.body.results :][: attrs.results],
    )
    return Results(token, [token.apply(prims.RESULT, attrs=Result(n, x.type)) for n, x in enumerate(results)])


def update(x: Value, part: Value, starts: Shape, steps: tuple[int, ...] | None = None) -> Value:
    """`x` with `part` in the place of a slice, in the one form that equal updates share."""
    if 0 in part.shape:
        return x
    pairs = zip(steps or (1,) * x.ndim, part.shape, strict=True)
    place = Destination(tuple(starts), tuple(1 if length == 1 else step for step, length in pairs))
    is_whole = part.shape == x.shape and set(place.steps) <= {1}
    return part if is_whole else x.apply(prims.UPDATE, part, attrs=place)


def row(x: Value, at: Size) -> Value:
    return x.slice(0, at, 1).reshape(x.shape[1:])


def with_row(x: Value, at: Size, value: Value) -> Value:
    return update(x, value.reshape((1, *value.shape)), (at, *(0,) * value.ndim))


def parameter(builder: Builder, type: TensorType) -> Value:
    """A value that depends on nothing, and is equal to no other."""
    return builder.apply(PARAMETER, (), BodyParameter(object(), type))


def has_effect(node: Node) -> bool:
    """Whether it can make a call fail, and so runs even if nothing uses it."""
    bodies = (body for body in node.attrs if isinstance(body, Body))
    match node.attrs:
        case Binding(problem=problem):
            return problem is not Violation.COUNT
        case FunctionCall() as attrs:
            return may_fail(attrs)
        case Looping() | Branches():
            return any(has_effect(each) for body in bodies for each in body.nodes)
    return node.op is prims.CHECK


def with_effects(graph: G) -> G:
    """The nodes that may fail become further outputs, so that no pass takes them for dead."""
    known = set(graph.outputs)
    effects = (id for id, node in enumerate(graph.nodes) if id not in known and has_effect(node))
    return replace(graph, outputs=(*graph.outputs, *effects))


def is_stateful(node: Node) -> bool:
    """Whether to run it twice would not be as to run it once."""
    if isinstance(node.attrs, FunctionCall):
        return node.attrs.foreign is not None and node.attrs.foreign.is_stateful
    return any(is_stateful(each) for body in node.attrs if isinstance(body, Body) for each in body.nodes)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """With those of its bodies."""
    for node in graph.nodes:
        yield node
        if node.op.role is Role.CONTROL:
            yield from (each for body in node.attrs if isinstance(body, Body) for each in all_nodes(body))


@contextmanager
def _open(builder: Builder) -> Iterator[None]:
    """A body that raises leaves nothing behind, so that its caller can try another way."""
    start = len(builder.nodes)
    try:
        yield
    except Exception:
        discard(builder, start)
        raise


def discard(builder: Builder, start: int) -> None:
    """Takes back the nodes from `start` on."""
    own = (
        id
        for id in range(start, len(builder.nodes))
        if builder.nodes[id].op not in (prims.INPUT, prims.PRIVATE)
    )
    builder.retire(start, dict.fromkeys(own, _GONE))


def without_dead_nodes(body: Body) -> Body:
    """Closing a branch leaves its nodes behind too. In a copy they would come first, and take its work out of it."""
    nodes, ids = body.nodes, range(len(body.nodes))
    roots = [*body.outputs, *(id for id in ids if has_effect(nodes[id]))]
    numbers = {id: number for number, id in enumerate(sorted(postorder(roots, dependencies(nodes, ids))))}
    kept = tuple(nodes[id]._replace(args=tuple(numbers[arg] for arg in nodes[id].args)) for id in numbers)
    return replace(body, nodes=kept, outputs=tuple(numbers[id] for id in body.outputs))


def _results(token: Value, body: Body) -> Results:
    parts = enumerate(body.result_types)
    return Results(token, [token.apply(prims.RESULT, attrs=Result(n, type)) for n, type in parts])


def _replaced(values: Sequence[Value], positions: Sequence[int], others: Sequence[Value]) -> list[Value]:
    changes = dict(zip(positions, others, strict=True))
    return [changes.get(n, value) for n, value in enumerate(values)]


def is_copied_in(node: Node) -> bool:
    return node.op.is_free_view or (
        node.op.role is Role.SOURCE and node.op not in (prims.INPUT, prims.PRIVATE)
    )


class _Closure:
    """Takes the nodes from `start` on out of a builder."""

    def __init__(
        self,
        builder: Builder,
        start: int,
        parameters: Sequence[Value],
        results: Sequence[Value],
        index: LocalSize | None = None,
    ) -> None:
        nodes, own = builder.nodes, range(start, len(builder.nodes))
        self._parameters, self._index, self._results = parameters, index, len(results)
        needs = dependencies(nodes, own)

        def is_inside(id: int) -> bool:
            return is_copied_in(node := nodes[id]) or (
                id >= start and bool(node.args or node.op in (prims.LOOP, prims.CALL))
            )

        def children(id: int) -> Sequence[int]:
            return needs(id) if is_inside(id) else ()

        self._outputs = [x.id for x in results]
        reached = set(postorder(self._outputs, children))
        for id in own:
            if id not in reached and has_effect(nodes[id]):
                self._outputs.append(id)
                reached.update(postorder([id], lambda id: () if id in reached else children(id)))
        order, given = list(postorder(self._outputs, children)), {x.id for x in parameters}
        self._nodes = {id: nodes[id] for id in order if is_inside(id)}
        self.captured = [builder.value(id) for id in order if id not in self._nodes and id not in given]

        gone, bound = (
            set(given),
            {index, *(x.attrs_as(Binding).symbol for x in nodes[start:] if x.op is prims.BIND)},
        )
        for id in own:
            node = nodes[id]
            if has_effect(node) or not (gone.isdisjoint(node.args) and bound.isdisjoint(node.symbols)):
                gone.add(id)
        builder.retire(start, dict.fromkeys(gone, _GONE))

    def body(self, captured: Sequence[Value]) -> Body:
        builder = Builder()
        numbers = {x.id: builder.input(Input(x.type)).id for x in (*self._parameters, *captured)}
        for id, node in self._nodes.items():
            numbers[id] = builder.add(node._replace(args=tuple(numbers[arg] for arg in node.args))).id
        outputs = tuple(numbers[id] for id in self._outputs)
        return Body(tuple(builder.inputs), tuple(builder.nodes), outputs, self._results, self._index)


class Copier:
    """Adds the nodes of a graph to a builder, with new local sizes. A pass overrides what it changes."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    @classmethod
    def run(cls, graph: Graph) -> tuple[Graph, list[int]]:
        """The graph after this pass, with dead nodes, and what each node became."""
        builder = Builder()
        values = cls(builder).copy(graph, [builder.input(spec) for spec in graph.inputs])
        return builder.finish([values[id] for id in graph.outputs]), [x.id for x in values]

    def inline(
        self, body: Body, args: Sequence[Value], sizes: Mapping[Symbol, Size] | None = None
    ) -> list[Value]:
        """Its results."""
        values = self.copy(body, args, sizes)
        return [values[id] for id in body.outputs[: body.results]]

    def copy(
        self, graph: Graph, args: Sequence[Value], sizes: Mapping[Symbol, Size] | None = None
    ) -> list[Value]:
        """The copy of each node."""
        values: list[Value] = []
        results: dict[int, list[Value]] = {}
        known = dict(sizes or {})
        changed = Substitution(known)
        for id in self.builder.at_each(graph.nodes, range(len(graph.nodes))):
            node = graph.nodes[id]
            operands = [values[arg] for arg in node.args]
            match node.attrs:
                case InputRef(position):
                    value = args[position]
                case Result(position):
                    value = results[node.args[0]][position]
                case Looping() as attrs:
                    trips = changed(attrs.index.extent)
                    value, results[id] = self.loop(attrs, trips, operands, known)
                case Branches() as attrs:
                    value, results[id] = self.cond(attrs, operands[0], operands[1:], known)
                case FunctionCall() as attrs:
                    value, results[id] = self.call(changed(attrs), operands)
                case Pullback() as attrs:
                    value, results[id] = self.pullback(changed(attrs), operands)
                case Binding(symbol, problem):
                    value, known[symbol] = self.bind(operands[0], changed(symbol.high), problem)
                case _:
                    value = self.node(
                        changed.node(node)._replace(args=tuple(x.id for x in operands)), operands
                    )
            values.append(value)
        return values

    def node(self, node: Node, args: Sequence[Value]) -> Value:
        return self.builder.add(node)

    def bind(self, value: Value, high: Size, problem: Violation) -> tuple[Value, Size]:
        token, symbol = bind(value, high, problem)
        return token, symbol.expr

    def loop(
        self, attrs: Looping, trips: Size, args: Sequence[Value], sizes: Mapping[Symbol, Size]
    ) -> Results:
        body = attrs.body

        def step(at: Size, state: list[Value]) -> list[Value]:
            return self.inline(body, [*state, *args[body.results :]], {**sizes, attrs.index: at})

        return loop(self.builder, trips, args[: body.results], step, is_conditional=attrs.is_conditional)

    def cond(
        self, attrs: Branches, condition: Value, args: Sequence[Value], sizes: Mapping[Symbol, Size]
    ) -> Results:
        return cond(
            condition,
            lambda: self.inline(attrs.then, args, sizes),
            lambda: self.inline(attrs.otherwise, args, sizes),
        )

    def call(self, attrs: FunctionCall, args: Sequence[Value]) -> Results:
        return Results(*add_call(self.builder, attrs, args))

    def pullback(self, attrs: Pullback, args: Sequence[Value]) -> Results:
        return with_pullback(attrs, args)

    def token(self) -> Value:
        """Stands for a node that a pass has made needless."""
        return self.builder.constant(np.array(False))
