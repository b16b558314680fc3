"""Bounds chosen elements of a graph's nodes, and evaluates only what those elements need."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import TypeAlias

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import Array, from_bytes
from zyxc.compiler.ir.graph import Graph, Node, Role
from zyxc.compiler.ir.primitives.attributes import Axis, NewShape, Pad, Permutation, Slice, Windows
from zyxc.compiler.ir.reference import evaluate_node
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.ir.typecheck.extents import MAX_RANK
from zyxc.compiler.verify import intervals
from zyxc.compiler.verify.intervals import Bounds

Index: TypeAlias = tuple[Array, ...]
"""Positions along each axis. They broadcast together, so a grid of elements stays as cheap as its sides."""

MOST_ELEMENTS = 1 << 23
"""That one `Sampler` evaluates, over all nodes."""

_FIRST = np.zeros((), np.int64)


class OutOfReachError(Exception):
    """The elements that were asked for take too much work, or a primitive that has no rule here."""


class Sampler:
    def __init__(self, graph: Graph, inputs: Sequence[Array]) -> None:
        self._nodes, self._inputs = graph.nodes, inputs
        self._known: dict[tuple[object, ...], Bounds] = {}
        self._work = 0

    def at(self, id: int, index: Index) -> Bounds:
        """Bounds that broadcast to the shape of `index`. The recursion is no deeper than the graph is large."""
        index = tuple(
            _FIRST if n == 1 else np.asarray(i) for i, n in zip(index, self._shape(id), strict=True)
        )
        key = (id, *((i.shape, i.tobytes()) for i in index))
        if key not in self._known:
            self._spend(prod(_extent(index)))
            with np.errstate(all="ignore"):
                self._known[key] = self._compute(self._nodes[id], index).map(np.asarray)
        return self._known[key]

    def _shape(self, id: int) -> tuple[int, ...]:
        return tuple(map(fixed, self._nodes[id].type.shape))

    def _spend(self, elements: int) -> None:
        self._work += elements
        if self._work > MOST_ELEMENTS:
            raise OutOfReachError

    def _compute(self, node: Node, index: Index) -> Bounds:
        dtype = node.type.dtype
        match node.op.role:
            case Role.SOURCE if node.op is prims.IOTA:
                return Bounds.exactly(index[0], dtype)
            case Role.SOURCE if node.op is prims.FILL:
                return Bounds.exactly(from_bytes(node.data, dtype)[0], dtype)
            case Role.SOURCE:
                whole = self._inputs[node.position] if node.op is prims.INPUT else evaluate_node(node, ())
                return Bounds.exactly(whole[index], dtype)
            case Role.ELEMENTWISE:
                args = [self.at(arg, index) for arg in node.args]
                return intervals.elementwise(node, args, self._nodes[node.args[-1]].type.dtype)
            case Role.VIEW:
                return self._view(node, index)
            case Role.GATHER:
                return self._take(node, index)
            case Role.REDUCTION:
                return self._reduce(node, index)
            case Role.CONTRACTION:
                return self._matmul(node, index)
            case Role.SCAN | Role.SORT:
                return self._along(node, index)
            case Role.SCATTER:
                return self._scatter(node, index)
        raise OutOfReachError

    def _view(self, node: Node, index: Index) -> Bounds:
        x, shape = node.args[0], self._shape(node.args[0])
        match node.attrs:
            case NewShape() if node.op is prims.RESHAPE:
                return self.at(x, _reshaped(index, tuple(map(fixed, node.type.shape)), shape))
            case Permutation(axes):
                return self.at(x, tuple(index[axis] for axis in np.argsort(axes).tolist()))
            case NewShape():
                return self.at(x, index)
            case Slice(axis, start, step):
                return self.at(x, _put(index, axis, fixed(start) + step * index[axis]))
            case Windows(axis, _, step, dilation):
                return self.at(x, _put(index[:-1], axis, step * index[axis] + dilation * index[-1]))
            case Pad(widths, fill):
                shifted = tuple(i - fixed(before) for i, (before, _) in zip(index, widths, strict=True))
                border = Bounds.exactly(from_bytes(fill, node.type.dtype)[0], node.type.dtype)
                return self._within(x, shifted, border)
            case Axis(axis):
                beyond = np.maximum(index[axis] - shape[axis], 0)
                return self._within(x, index, self.at(node.args[1], _put(index, axis, beyond)))
        raise OutOfReachError

    def _within(self, id: int, index: Index, outside: Bounds) -> Bounds:
        nearest = tuple(np.clip(i, 0, n - 1) for i, n in zip(index, self._shape(id), strict=True))
        is_inside = np.asarray(True)
        for asked, found in zip(index, nearest, strict=True):
            is_inside = is_inside & (asked == found)
        return intervals.choose(is_inside, self.at(id, nearest), outside)

    def _look_up(self, id: int, index: Index, length: int) -> tuple[Array, Array]:
        """The positions that a node's elements name, and whether each is known and in range."""
        found = self.at(id, index)
        return found.low % length, found.is_exact & (-length <= found.low) & (found.low < length)

    def _take(self, node: Node, index: Index) -> Bounds:
        (x, indices), axis = node.args, node.axis
        end = axis + len(self._shape(indices))
        found, is_valid = self._look_up(indices, index[axis:end], self._shape(x)[axis])
        return self.at(x, (*index[:axis], found, *index[end:])).only_where(is_valid, node.type.dtype)

    def _sweep(self, index: Index, extents: Sequence[int]) -> tuple[Index, tuple[int, ...]]:
        """Every position in `extents`, along a new first axis, and the shape that this makes with `index`."""
        extent = _extent(index)
        if len(extent) >= MAX_RANK:
            raise OutOfReachError
        self._spend(prod(extents) * prod(extent) // 4)
        positions = np.arange(prod(extents)).reshape(-1, *[1] * len(extent))
        return _unflatten(positions, extents), (prod(extents), *extent)

    def _lines(self, id: int, index: Index, axes: Sequence[int]) -> Bounds:
        """All of a node along `axes`, as the first axis."""
        for axis in axes:
            index = _put(index, axis, _FIRST)
        sweep, shape = self._sweep(index, [self._shape(id)[axis] for axis in axes])
        for axis, positions in zip(axes, sweep, strict=True):
            index = _put(index, axis, positions)
        return _stretched(self.at(id, index), shape)

    def _reduce(self, node: Node, index: Index) -> Bounds:
        lines, dtype = self._lines(node.args[0], index, node.axes), node.type.dtype
        match node.op:
            case prims.SUM:
                return intervals.total(lines, dtype)
            case prims.PROD:
                return intervals.total_product(lines, dtype)
            case prims.MAX | prims.MIN:
                return intervals.extreme(node.op, lines, dtype)
            case prims.ARGMAX | prims.ARGMIN:
                return intervals.extreme_position(node.op, lines)
        raise OutOfReachError

    def _matmul(self, node: Node, index: Index) -> Bounds:
        (left, right), (*batch, row, column) = node.args, index
        [step], _ = self._sweep(index, self._shape(left)[-1:])
        factors = self.at(left, (*batch, row, step)), self.at(right, (*batch, step, column))
        first, second = (_stretched(x, _extent((x.low, step))) for x in factors)
        return intervals.dot(first, second, node.type.dtype)

    def _along(self, node: Node, index: Index) -> Bounds:
        axis, dtype = node.axis, node.type.dtype
        lines = self._lines(node.args[0], index, [axis])
        match node.op:
            case prims.CUMULATIVE_SUM:
                results = intervals.total(lines, dtype, running=True)
            case prims.CUMULATIVE_PROD:
                results = intervals.total_product(lines, dtype, running=True)
            case prims.ARGSORT:
                results = Bounds.exactly(np.argsort(lines.low, axis=0, kind="stable"), dtype)
                results = results.only_where(lines.is_exact.all(axis=0), dtype)
            case _:
                raise OutOfReachError
        return results.map(lambda x: _pick(x, index[axis]))

    def _scatter(self, node: Node, index: Index) -> Bounds:
        (x, indices, updates), axis, dtype = node.args, node.axis, node.type.dtype
        sweep, shape = self._sweep(index, self._shape(indices))
        found, is_valid = self._look_up(indices, sweep, self._shape(x)[axis])
        lands = np.broadcast_to(found == index[axis], shape)
        start = _stretched(self.at(x, index), (1, *shape[1:]))
        moved = self.at(updates, (*index[:axis], *sweep, *index[axis + 1 :]))
        moved = intervals.choose(lands, moved, Bounds.exactly(_FIRST, dtype))
        terms = Bounds(np.concatenate((start.low, moved.low)), np.concatenate((start.high, moved.high)))
        if node.op is prims.SCATTER_ADD:
            return intervals.total(terms, dtype).only_where(is_valid.all(), dtype)
        last = np.where(lands.any(axis=0), len(lands) - lands[::-1].argmax(axis=0), 0)
        return terms.map(lambda each: _pick(each, last)).only_where(is_valid.all(), dtype)


def _extent(index: Index) -> tuple[int, ...]:
    """As `np.broadcast_shapes`, which takes no more than 32 axes."""
    backwards = zip_longest(*(np.shape(positions)[::-1] for positions in index), fillvalue=1)
    return tuple(max(sizes) if all(sizes) else 0 for sizes in backwards)[::-1]


def _put(index: Index, axis: int, positions: Array) -> Index:
    return (*index[:axis], positions, *index[axis + 1 :])


def _stretched(values: Bounds, shape: tuple[int, ...]) -> Bounds:
    return values.map(lambda x: np.broadcast_to(x, shape))


def _pick(lines: Array, positions: Array) -> Array:
    """From each line along the first axis, the element at its position."""
    return np.asarray(lines[(positions, *np.indices(lines.shape[1:], sparse=True))])


def _unflatten(flat: Array, shape: Sequence[int]) -> Index:
    return tuple(flat // prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape))


def _reshaped(index: Index, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Index:
    """Runs of axes with equal products are mapped one by one, so that a grid stays a grid where it can."""
    result: Index = ()
    flat, run = _FIRST, 1
    for positions, extent in zip(index, shape, strict=True):
        flat, run = flat * extent + positions, run * extent
        rest = new_shape[len(result) :]
        if count := next((n for n in range(1, len(rest) + 1) if prod(rest[:n]) == run), 0):
            result += _unflatten(flat, rest[:count])
            flat, run = _FIRST, 1
    return result + (_FIRST,) * (len(new_shape) - len(result))
