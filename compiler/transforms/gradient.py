"""Reverse-mode differentiation, which only appends nodes to the graph, and so works to any order."""

import operator
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import reduce
from typing import Any

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import Node, Primitive, Role
from zyxc.compiler.ir.ops.network.nn import softmax_gradient
from zyxc.compiler.ir.ops.shapes import concat
from zyxc.compiler.ir.primitives.attributes import Pad, Pullback
from zyxc.compiler.ir.primitives.views import zero_padded_axis
from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.ir.unmarking import without_markers
from zyxc.compiler.transforms.control import pull_back
from zyxc.compiler.transforms.rules import RULES, Derivative

__all__ = ["gradients", "without_markers"]


def gradients(outputs: Sequence[Value], cotangents: Sequence[Value], wrt: Sequence[Value]) -> list[Value]:
    """For each of `wrt`, the gradient of the sum of `outputs` weighted by `cotangents`.

    All are values of one builder, and each cotangent has its output's type. Any node may be among `wrt`,
    and gradients flow on through it to the others.
    """
    _check(outputs, cotangents, wrt)
    if not wrt:
        return []
    builder, wanted = wrt[0].builder, {x.id for x in wrt}
    between = nodes_between(builder.nodes, wanted, [output.id for output in outputs])
    parts: defaultdict[int, list[Value]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        parts[output.id].append(cotangent)
    found: dict[int, Value] = {}
    of_results: defaultdict[int, dict[int, Value]] = defaultdict(dict)
    for id in builder.at_each(builder.nodes, reversed(between)):
        if id in of_results:
            args = builder.nodes[id].args
            positions = differentiated_arguments(builder.nodes, id, between, wanted)
            pulled = pull_back(builder.value(id), of_results.pop(id), positions, gradients)
            for position, part in zip(positions, pulled, strict=True):
                parts[args[position]].append(part)
        if id not in parts:
            continue
        node, g = builder.nodes[id], _total(parts.pop(id))
        if id in wanted:
            found[id] = g
        if node.op is prims.RESULT:
            if node.args[0] in between:
                of_results[node.args[0]][node.position] = g
            continue
        if (softmax := _written_softmax(builder.nodes, id, wanted)) and softmax[0] in between:
            source, axis = softmax
            parts[source].append(softmax_gradient(g, builder.value(id), builder.value(source), axis))
            continue
        operands = (builder.value(id), *map(builder.value, node.args), *node.attrs)
        for arg, derivative in edges(node):
            if arg in between:
                parts[arg].append(derivative(g, *operands))
    return [found.get(x.id) or x.like(0) for x in wrt]


def _check(outputs: Sequence[Value], cotangents: Sequence[Value], wrt: Sequence[Value]) -> None:
    for x in wrt:
        if not x.dtype.is_inexact:
            raise BadTypeError(f"a gradient is taken with respect to floats, not {x.type}")
    if len(outputs) != len(cotangents):
        raise BadValueError(f"outputs and cotangents differ in number: {len(outputs)} and {len(cotangents)}")
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if output.type != cotangent.type:
            raise BadValueError(f"an output and its cotangent differ: {output.type} and {cotangent.type}")


def edges(node: Node) -> Iterator[tuple[int, Derivative]]:
    """The arguments that a gradient flows to, and how."""
    for arg, derivative in zip(node.args, RULES[node.op].derivatives if node.args else (), strict=False):
        if derivative is not None:
            yield arg, derivative


def _written_softmax(nodes: Sequence[Node], id: int, wanted: set[int]) -> tuple[int, int] | None:
    """If a node is `e / sum(e)` with `e = exp(x - max(x))`, then `x` and the axis.

    Its gradient as a whole is leaner than that of its steps, and is the form in which attention is recognised.
    """

    def args_of(id: int, *ops: Primitive[Any]) -> tuple[int, ...]:
        """The arguments at the end of a chain of these ops, on which no gradient is wanted."""
        args: tuple[int, ...] = (id,)
        for op in ops:
            if len(args) != 1 or nodes[args[0]].op is not op or args[0] in wanted:
                return ()
            args = nodes[args[0]].args
        return args

    if nodes[id].op is not prims.DIVIDE:
        return None
    powers, totals = nodes[id].args
    shifted = args_of(powers, prims.EXP, prims.SUBTRACT)
    if not shifted or args_of(totals, prims.BROADCAST_TO, prims.SUM) != (powers,):
        return None
    x, highest = shifted
    if args_of(highest, prims.BROADCAST_TO, prims.MAX) != (x,):
        return None
    summed, maximised = (nodes[nodes[each].args[0]].axes for each in (totals, highest))
    return (x, summed[0]) if summed == maximised and len(summed) == 1 else None


def differentiated_arguments(
    nodes: Sequence[Node], id: int, between: Container[int], sources: set[int]
) -> list[int]:
    """Their positions, for a node that has several results."""
    args = nodes[id].args
    if isinstance(attrs := nodes[id].attrs, Pullback):
        args, results = args[: attrs.body.results], args[attrs.body.results :][: attrs.results]
        if nodes_between(nodes, sources, results, stops=args):
            raise BadValueError(
                "a function with a derivative of its own must take what is differentiated as an argument"
            )
    return [n for n, arg in enumerate(args) if arg in between and nodes[arg].type.dtype.is_inexact]


def nodes_between(
    nodes: Sequence[Node], sources: set[int], outputs: Sequence[int], stops: Container[int] = ()
) -> dict[int, None]:
    """The nodes on a differentiable path from a source to an output, as a set in the graph's order."""
    first, stack = min(sources), list(outputs)
    reached: dict[int, list[int]] = {}
    while stack:
        id = stack.pop()
        node = nodes[id]
        if (
            id >= first
            and id not in reached
            and id not in stops
            and (
                node.type.dtype.is_inexact or node.op in (prims.LOOP, prims.COND, prims.CALL, prims.PULLBACK)
            )
        ):
            reached[id] = list(node.args) if node.op.role is Role.CONTROL else [arg for arg, _ in edges(node)]
            stack += reached[id]
    between: dict[int, None] = {}
    for id in sorted(reached):
        if id in sources or not between.keys().isdisjoint(reached[id]):
            between[id] = None
    return between


def _total(parts: list[Value]) -> Value:
    """The sum of `parts`. Those that come from slices and gathers are mostly zeros, which are not added."""
    if len(parts) == 1:
        return parts[0]
    builder = parts[0].builder
    dense: list[Value] = []
    scatters: list[Value] = []
    padded: defaultdict[int, list[Value]] = defaultdict(list)
    for part in parts:
        if part.node.op is prims.SCATTER_ADD and part.node.args[0] == part.like(0).id:
            scatters.append(part)
        elif (axis := _padded_axis(part)) is not None:
            padded[axis].append(part)
        else:
            dense.append(part)
    for axis, group in padded.items():
        dense += _side_by_side(group, axis)
    total = reduce(operator.add, dense) if dense else scatters.pop()
    for node in (scatter.node for scatter in scatters):
        total = total.apply(node.op, *map(builder.value, node.args[1:]), attrs=node.attrs)
    return total


def _padded_axis(x: Value) -> int | None:
    """The axis along which `x` is something padded with zeros, if there is just one and it is fixed."""
    if (axis := zero_padded_axis(x.node)) is None:
        return None
    return axis if all(isinstance(size, int) for size in (x.shape[axis], *_widths(x, axis))) else None


def _widths(padded: Value, axis: int) -> tuple[Size, Size]:
    return padded.node.attrs_as(Pad).widths[axis]


def _side_by_side(parts: list[Value], axis: int) -> list[Value]:
    """Addends with the same sum as the padded `parts`, in which those that do not overlap are joined.

    Without this, the gradient of a sequence that is read one step at a time takes quadratic work.
    """
    joined: list[Value] = []
    overlapping: list[Value] = []
    end = 0
    for part in sorted(parts, key=lambda part: tuple(map(fixed, _widths(part, axis)))):
        start, piece = fixed(_widths(part, axis)[0]), part.args[0]
        if start < end:
            overlapping.append(part)
        else:
            joined.append(piece.pad(axis, start - end, 0))
            end = start + fixed(piece.shape[axis])
    if len(joined) == 1:
        return parts
    return [concat(*joined, axis=axis).pad(axis, 0, parts[0].shape[axis] - end), *overlapping]
