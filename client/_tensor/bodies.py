"""Records control flow: Tensors that were computed from placeholders become a body, and a node holds bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from zyxc._tensor.node import LazyNode, Scope, is_tracing, next_serial, this_thread
from zyxc._tensor.realize import realize
from zyxc._tensor.record import line_of, users_frame
from zyxc._tensor.signature import intern
from zyxc._tensor.tensor import Tensor, wrap
from zyxc._tensor.trace import ControlOp, Trace, lower_marked, walk
from zyxc.compiler.ir import control
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.control import Copier, Results
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Body, TensorType
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.locations import places_in
from zyxc.compiler.ir.primitives.attributes import Binding, PrivateElements, Tag, Violation
from zyxc.compiler.ir.primitives.control import TOKEN
from zyxc.compiler.ir.sizes import Size, Symbol
from zyxc.compiler.target import Device


class Recorded(NamedTuple):
    body: Body
    captured: list[LazyNode]
    """Its inputs after the parameters."""

    @property
    def may_fail(self) -> bool:
        return any(map(control.has_effect, self.body.nodes))


def placeholder(type: TensorType, device: Device | None = None) -> Tensor:
    return wrap(LazyNode(type, scope=this_thread.scope, device=device))


def trace_of(start: int, results: Sequence[Tensor], effects: Sequence[LazyNode] = ()) -> Trace:
    """Of what was recorded from the serial number `start` on. Effects come first, since they bind sizes."""
    return walk([*effects, *(x._node for x in results)], lambda node: node.serial < start)


def record_body(trace: Trace, parameters: Sequence[Tensor], results: Sequence[Tensor]) -> Recorded:
    _refuse_partial_gradients(trace)
    first = [x._node for x in parameters]
    graph, leaves = lower_marked(trace, [x._node for x in results], first=first, hides=True, is_body=True)
    # Tags by position make the bodies of two calls equal, so that the second finds the first one's plan.
    nodes = tuple(
        node._replace(attrs=node.attrs._replace(tag=id))
        if isinstance(node.attrs, PrivateElements | Tag)
        else node
        for id, node in enumerate(graph.nodes)
    )
    body = control.without_dead_nodes(Body(graph.inputs, nodes, graph.outputs, len(results)))
    return Recorded(body, leaves[len(first) :])


def record_control(
    op: ControlOp, args: Sequence[LazyNode], types: Sequence[TensorType] = (), bodies: Sequence[Recorded] = ()
) -> tuple[LazyNode, list[Tensor]]:
    """The node itself, and its results."""
    scope, devices = this_thread.scope, {x.device for x in args}
    device: Device | None = "cuda" if "cuda" in devices else "cpu" if "cpu" in devices else None
    # Equal ops share a signature, so bodies that differ only in where they were written must be told apart.
    places = tuple(place for each in bodies for place in places_in(each.body).values())
    signature = intern(
        "control", tuple(x.type for x in args), {"build": op, "places": places}, TOKEN, heavy=True
    )
    node = LazyNode(TOKEN, signature, tuple(args), scope=scope, device=device)
    if is_tracing():
        node.place = line_of(users_frame())
    signatures = (intern("result", (TOKEN,), {"index": n}, type) for n, type in enumerate(types))
    return node, [wrap(LazyNode(each.type, each, (node,), scope=scope, device=device)) for each in signatures]


def trace_body(function: Callable[..., list[Tensor]], types: Sequence[TensorType]) -> Recorded:
    with _body_scope() as effects:
        start = next_serial()
        parameters = list(map(placeholder, types))
        results = function(*parameters)
        return record_body(trace_of(start, results, effects), parameters, results)


@contextmanager
def _body_scope() -> Iterator[list[LazyNode]]:
    """One in which nothing runs. It gives the checks that are recorded in it."""
    outer = this_thread.scope
    if outer is not None and outer.control is not None:
        with outer.control.function_body() as effects:
            yield effects
        return
    this_thread.scope = Scope(history=outer.history if outer else None, is_body=True)
    try:
        yield []
    finally:
        this_thread.scope = outer


def apply_control(
    op: ControlOp,
    args: Sequence[Tensor],
    bodies: Sequence[Recorded],
    types: Sequence[TensorType],
    may_fail: bool = False,
) -> list[Tensor]:
    """The op's arguments are `args`, and then what each body has captured."""
    nodes = [*(x._node for x in args), *(node for body in bodies for node in body.captured)]
    node, results = record_control(op, nodes, types, bodies)
    if (scope := this_thread.scope) is None or scope.at_once:
        realize([x._node for x in results], scope)
    elif scope.control is not None and (may_fail or any(body.may_fail for body in bodies)):
        scope.control.keep(node)
    return results


def inline(
    builder: Builder, body: Body, args: Sequence[Value], sizes: dict[Symbol, Size] | None = None
) -> list[Value]:
    return Copier(builder).inline(with_own_tags(body), args, sizes)


def with_own_tags(body: Body) -> Body:
    """So that its private constants and watched nodes stay apart from those of any other graph."""
    own = id(body)
    nodes = tuple(
        x._replace(attrs=x.attrs._replace(tag=(own, x.attrs.tag)))
        if isinstance(x.attrs, PrivateElements | Tag)
        else x
        for x in body.nodes
    )
    return replace(body, nodes=nodes)


@dataclass(frozen=True)
class LoopOp:
    body: Body
    index: LocalSize
    is_conditional: bool

    def __call__(self, builder: Builder, args: Sequence[Value]) -> Results:
        state, others = args[: self.body.results], args[self.body.results :]

        def step(at: Size, state: list[Value]) -> list[Value]:
            return inline(builder, self.body, [*state, *others], {self.index: at})

        return control.loop(builder, self.index.extent, state, step, is_conditional=self.is_conditional)


@dataclass(frozen=True)
class CondOp:
    """Of the condition, and then the inputs of each body in turn."""

    then: Body
    otherwise: Body

    def __call__(self, builder: Builder, args: Sequence[Value]) -> Results:
        condition, *inputs = args
        count = len(self.then.inputs)
        return control.cond(
            condition,
            lambda: inline(builder, self.then, inputs[:count]),
            lambda: inline(builder, self.otherwise, inputs[count:]),
        )


@dataclass(frozen=True)
class BindOp:
    binding: Binding

    def __call__(self, builder: Builder, args: Sequence[Value]) -> Results:
        return Results(args[0].apply(prims.BIND, attrs=self.binding), [])


@dataclass(frozen=True)
class CheckOp:
    def __call__(self, builder: Builder, args: Sequence[Value]) -> Results:
        return Results(control.check(args[0], Violation.ASSERTION), [])


def _refuse_partial_gradients(trace: Trace) -> None:
    """A body sees what it captures as unrelated inputs."""
    leaves = set(trace.leaves)
    gradients = (
        x for x in trace.positions if x not in leaves and x.signature and x.signature.op == "gradients"
    )
    sources = {source for node in gradients for source in node.args[1:] if source in leaves}
    if sources and not sources.isdisjoint(walk([arg for leaf in leaves for arg in leaf.args]).positions):
        raise BadValueError(
            "a gradient within a loop or a branch would miss the work that was done before it"
        )
