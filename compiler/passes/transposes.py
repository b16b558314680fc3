"""Cancels transposes that face each other across ops which do not care how their axes are ordered.

A convolution computes with its channels last, between two transposes. What lies between two convolutions, such as
a norm, an activation or a pool, can run in that order too, and then both transposes go. Only a whole region gains
from the change, which no step of a local search would show, so it is decided here, before the search.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import TypeAlias

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.graph import Attrs, Graph, Node, Role
from zyxc.compiler.ir.primitives.attributes import Axes, Axis, NewShape, Pad, Slice, Windows
from zyxc.compiler.ir.primitives.views import moves_last_axis
from zyxc.compiler.ir.sizes import Shape, typical

Order: TypeAlias = tuple[int, ...]
"""An array's axes, as they lie in memory: the outermost first."""


def cancel_transposes(graph: Graph) -> tuple[Graph, list[int]]:
    """The graph with fewer elements to transpose, and each node's counterpart in it. Some nodes are left dead."""
    orders = _worthwhile(graph, _postponed(graph))
    if not orders:
        return graph, list(range(len(graph.nodes)))
    rewriter = _Rewriter(graph, orders)
    outputs = [rewriter.ordered(id, _plain(graph.nodes[id])) for id in graph.outputs]
    return rewriter.builder.finish(outputs), [value.id for value in rewriter.values]


def _postponed(graph: Graph) -> dict[int, Order]:
    """The order that nodes would have if each transpose were put off for as long as it can be."""
    nodes = graph.nodes
    orders: dict[int, Order] = {}
    for id, node in enumerate(nodes):
        if node.op is prims.PERMUTE_DIMS and nodes[node.args[0]].op is prims.WINDOWS:
            continue  # Windows overlap, so they have no order in memory to keep.
        transposed = [arg for arg in node.args if _is_transposed(nodes[arg], orders.get(arg))]
        if transposed:
            if (
                order := _inherited(node, nodes[transposed[0]].type.shape, orders[transposed[0]])
            ) is not None:
                orders[id] = order
        elif node.op is prims.PERMUTE_DIMS and id not in graph.frozen_nodes and moves_last_axis(node):
            orders[id] = _unmoved(node, _plain(node))
    return orders


def _inherited(node: Node, shape: Shape, order: Order) -> Order | None:
    """The order in which a node comes out, if it can take an argument of `shape` in `order`."""
    if node.op is prims.PERMUTE_DIMS:
        return _unmoved(node, order)
    if node.op is prims.RESHAPE:
        return _regrouped(shape, order, node.type.shape)
    if node.op is prims.WINDOWS:
        return (*order, len(order))
    return order if node.op.role in (Role.ELEMENTWISE, Role.VIEW, Role.REDUCTION, Role.SCAN) else None


def _regrouped(shape: Shape, order: Order, new_shape: Shape) -> Order | None:
    """The order of a reshape's result, if the axes that it merges are neighbours in memory."""
    old = _long(shape, range(len(shape)))
    old_ends = [1, *accumulate((shape[axis] for axis in old), mul)]
    new_ends = [1, *accumulate(new_shape, mul)]
    # Where both shapes have covered as many elements, a run of old axes has become a run of new ones.
    cuts = [(at, new_ends.index(end)) for at, end in enumerate(old_ends[:-1]) if end in new_ends]
    runs = [(old[a:b], range(c, d)) for (a, c), (b, d) in pairwise([*cuts, (len(old), len(new_shape))])]
    runs.sort(key=lambda run: order.index(run[0][0]))
    if [axis for axes, _ in runs for axis in axes] != _long(shape, order):
        return None
    return tuple(axis for _, axes in runs for axis in axes)


def _worthwhile(graph: Graph, orders: dict[int, Order]) -> dict[int, Order]:
    """The orders of those connected regions that leave fewer elements to transpose if they take them."""
    if not orders:
        return orders
    nodes, frozen, regions = graph.nodes, graph.frozen_nodes, _regions(graph, orders)
    gains: Counter[int] = Counter()
    copies: set[tuple[int, int, Order]] = set()
    """A region, an array, and an order other than its own in which it would be needed."""
    for id, node in enumerate(nodes):
        if id in orders and node.op is prims.PERMUTE_DIMS:
            if moves_last_axis(node):
                gains[regions[id]] += typical(node.type.elements)
        elif id in orders and node.op is not prims.RESHAPE:
            copies.update((regions[id], arg, orders[id][: len(nodes[arg].type.shape)]) for arg in node.args)
        elif id not in orders:
            copies.update((regions[arg], arg, _plain(nodes[arg])) for arg in node.args if arg in orders)
    copies.update((regions[id], id, _plain(nodes[id])) for id in graph.outputs if id in orders)
    for region, id, order in copies:
        while id not in orders and nodes[id].op is prims.BROADCAST_TO:
            [id] = nodes[id].args
        shape, own = nodes[id].type.shape, orders.get(id, _plain(nodes[id]))
        if id not in frozen and nodes[id].op is not prims.FILL and _long(shape, order) != _long(shape, own):
            gains[region] -= typical(nodes[id].type.elements)
    return {id: order for id, order in orders.items() if gains[regions[id]] > 0}


def _regions(graph: Graph, orders: dict[int, Order]) -> dict[int, int]:
    """For each node that has an order, one node that stands for all those it is connected with."""
    parents = {id: id for id in orders}

    def root(id: int) -> int:
        while parents[id] != id:
            parents[id] = id = parents[parents[id]]
        return id

    for id in orders:
        for arg in graph.nodes[id].args:
            if _is_transposed(graph.nodes[arg], orders.get(arg)):
                parents[root(id)] = root(arg)
    return {id: root(id) for id in orders}


class _Rewriter:
    def __init__(self, graph: Graph, orders: dict[int, Order]) -> None:
        self._nodes, self._orders = graph.nodes, orders
        self.builder = Builder(graph.inputs)
        self.values: list[Value] = []
        """Each node, with its axes in the order that it has."""
        for id, node in enumerate(graph.nodes):
            self.builder.device = node.device
            self.values.append(self._transposed(node, orders[id]) if id in orders else self._as_written(node))

    def ordered(self, id: int, order: Order) -> Value:
        """A node with its axes in `order`."""
        node, value, own = self._nodes[id], self.values[id], self._order(id)
        shape = _picked(node.type.shape, order)
        if order == own:
            return value
        if node.op is prims.FILL:
            return self.builder.fill(node.type._replace(shape=shape), node.data)
        if node.op is prims.BROADCAST_TO:
            return self.ordered(node.args[0], order).broadcast_to(shape)
        if _long(node.type.shape, order) == _long(node.type.shape, own):
            return value.reshape(shape)
        return value.permute(tuple(map(own.index, order)))

    def _order(self, id: int) -> Order:
        return self._orders.get(id, _plain(self._nodes[id]))

    def _as_written(self, node: Node) -> Value:
        args = (self.ordered(arg, _plain(self._nodes[arg])) for arg in node.args)
        return self.builder.add(node._replace(args=tuple(arg.id for arg in args)))

    def _transposed(self, node: Node, order: Order) -> Value:
        if node.op is prims.PERMUTE_DIMS:
            return self.ordered(node.args[0], tuple(node.axes[axis] for axis in order))
        if node.op is prims.RESHAPE:
            return self.values[node.args[0]].reshape(_picked(node.type.shape, order))
        args = [self.ordered(arg, order[: len(self._nodes[arg].type.shape)]) for arg in node.args]
        return self.builder.apply(node.op, args, _turned_attrs(node, order))


def _turned_attrs(node: Node, order: Order) -> Attrs:
    """The attributes with which a node does the same to arguments in `order`."""
    match node.attrs:
        case Axis() | Slice() | Windows() as attrs:
            return attrs._replace(axis=order.index(attrs.axis))
        case Axes(axes):
            return Axes(tuple(sorted(map(order.index, axes))))
        case NewShape(shape):
            return NewShape(_picked(shape, order))
        case Pad(widths, fill):
            return Pad(tuple(widths[axis] for axis in order), fill)
    return node.attrs


def _plain(node: Node) -> Order:
    return tuple(range(len(node.type.shape)))


def _picked(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def _unmoved(permutation: Node, order: Order) -> Order:
    """The order of a `permute_dims` that moves no element of an argument in `order`."""
    return tuple(map(permutation.axes.index, order))


def _long(shape: Shape, axes: Sequence[int]) -> list[int]:
    """Where an axis of size 1 stands makes no difference to memory."""
    return [axis for axis in axes if shape[axis] != 1]


def _is_transposed(node: Node, order: Order | None) -> bool:
    return order is not None and (axes := _long(node.type.shape, order)) != sorted(axes)
