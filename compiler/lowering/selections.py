"""Removes the arrays that a mask selects, wherever the same work can be done on whole arrays under that mask.

So `a[m] = f(a[m])` becomes a `where`, and `x[m].mean()` two masked sums. What is left is gathered by its positions.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.control import Copier, check
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.empty_axes import maxima_with_an_initial
from zyxc.compiler.ir.graph import Graph, Node, Role, TensorType
from zyxc.compiler.ir.local_sizes import locals_in
from zyxc.compiler.ir.ops.reductions import count_nonzero
from zyxc.compiler.ir.primitives.attributes import Extent, Violation
from zyxc.compiler.ir.sizes import Size, Symbol, product, symbols, typical, with_axis
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.ir.typecheck.promotion import size_as_array

LONGEST_MASKED_ROW = 8
"""It is quicker to gather the selected rows than to visit all, if they have more elements than this."""


class _Selected(NamedTuple):
    """An array that is `whole` without the places, along `axis`, where `mask` is false."""

    whole: Value
    axis: int
    mask: Value
    length: Symbol

    def masked(self, otherwise: Value) -> Value:
        whole = self.whole
        lined_up = self.mask.reshape(with_axis((1,) * whole.ndim, self.axis, *self.mask.shape))
        return lined_up.broadcast_to(whole.shape).select(whole, otherwise)


class SelectionRemover(Copier):
    """It copies every node, and also notes the whole array that each is a part of. The copies then go unused."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._counts: dict[Size, tuple[Symbol, Value]] = {}
        self._selections: dict[int, _Selected] = {}
        self._positions: set[int] = set()

    def copy(
        self, graph: Graph, args: Sequence[Value], sizes: Mapping[Symbol, Size] | None = None
    ) -> list[Value]:
        """An extreme under a mask still fails if that selects nothing, unless it has an initial value."""
        values, exempt = super().copy(graph, args, sizes), maxima_with_an_initial(graph)
        for id, node in enumerate(graph.nodes):
            if node.op.needs_elements and node.op.combiner and id not in exempt:
                selected = self._selections.get(values[node.args[0]].id)
                if selected and selected.axis in node.axes:
                    check(self._counts[selected.length.expr][1] > 0, Violation.EMPTY)
        return values

    def bind(self, value: Value, high: Size, problem: Violation) -> tuple[Value, Size]:
        token, size = super().bind(value, high, problem)
        if problem is Violation.COUNT:
            [symbol] = symbols(size)
            self._counts[size] = symbol, value
        return token, size

    def node(self, node: Node, args: Sequence[Value]) -> Value:
        if node.op is prims.NONZERO:
            return self._nonzero(args[0], node.attrs_as(Extent).size)
        if node.op is prims.SIZE and (size := node.attrs_as(Extent).size) in self._counts:
            return self._counts[size][1]
        found = [self._selections.get(x.id) for x in args]
        if not (first := next(filter(None, found), None)):
            return super().node(node, args)
        if without := self._without_selecting(node, args, found, first):
            return without
        copy = super().node(node, args)
        if selection := self._selection(copy, args, first):
            self._selections[copy.id] = selection
        return copy

    def _nonzero(self, mask: Value, size: Size) -> Value:
        positions = _true_positions(mask, size)
        symbol, count = self._counts.get(size, (None, None))
        if symbol and count and count.id == count_nonzero(mask).id and not locals_in(mask.shape[0]):
            self._selections[positions.id] = _Selected(mask.iota(*mask.shape), 0, mask, symbol)
            self._positions.add(positions.id)
        return positions

    def _without_selecting(
        self, node: Node, args: Sequence[Value], found: Sequence[_Selected | None], first: _Selected
    ) -> Value | None:
        """For a node whose own shape does not depend on the mask."""
        op = node.op
        if op.role is Role.REDUCTION and op.combiner and first.axis in node.axes:
            identity = first.whole.like(op.identity(node.type.dtype))
            return first.masked(identity).reduce(op, node.axes)
        if op is prims.MATMUL and _contracts_selected(*found):
            left, right = (each.masked(each.whole.like(0)) for each in filter(None, found))
            return left.apply(op, right)
        if op.role is not Role.SCATTER or args[1].id not in self._positions or found[0]:
            return None
        updates = self._whole(args[2], first)
        if not (updates and updates.shape == args[0].shape and _is_narrow(updates, node.axis)):
            return None
        new = updates if op is prims.SCATTER else args[0] + updates
        return first._replace(whole=new, axis=node.axis).masked(args[0])

    def _selection(self, copy: Value, args: Sequence[Value], first: _Selected) -> _Selected | None:
        node, count = copy.node, first.length
        axes = [axis for axis, size in enumerate(copy.shape) if count in symbols(size)]
        if len(axes) != 1 or copy.shape[axis := axes[0]] != count.expr:
            return None
        if node.op is prims.TAKE:
            is_plain = args[1].id in self._positions and args[0].shape[axis] == first.mask.shape[0]
            is_plain &= args[0].id not in self._selections and _is_narrow(args[0], axis)
            return first._replace(whole=args[0], axis=axis) if is_plain else None
        wholes = [whole for x in args if (whole := self._whole(x, first))]
        if len(wholes) < len(args) or not _keeps_places_apart(node, args[0], first.axis, axis):
            return None
        attrs = Substitution({count: first.mask.shape[0]})(node.attrs)
        return first._replace(whole=self.builder.apply(node.op, wholes, attrs), axis=axis)

    def _whole(self, x: Value, like: _Selected) -> Value | None:
        """Also of an array that is the same all along the selected axis."""
        if own := self._selections.get(x.id):
            return own.whole if (own.mask.id, own.length) == (like.mask.id, like.length) else None
        node = x.node
        if like.length not in node.symbols:
            return x
        is_stretched = node.op in (prims.BROADCAST_TO, prims.FILL) and all(
            like.length not in symbols(arg.type.elements) for arg in x.args
        )
        if not is_stretched and node.op not in (prims.RESHAPE, prims.ASTYPE):
            return None
        if not is_stretched and not (node.op is prims.ASTYPE or _adds_unit_axes(x)):
            return None
        wholes = [whole for arg in x.args if (whole := self._whole(arg, like))]
        attrs = Substitution({like.length: like.mask.shape[0]})(node.attrs)
        return self.builder.apply(node.op, wholes, attrs) if len(wholes) == len(node.args) else None


def _contracts_selected(left: _Selected | None, right: _Selected | None) -> bool:
    if not (left and right and left.mask.id == right.mask.id):
        return False
    return (left.axis, right.axis) == (left.whole.ndim - 1, right.whole.ndim - 2)


def _is_narrow(x: Value, axis: int) -> bool:
    return typical(product(x.shape[axis + 1 :])) <= LONGEST_MASKED_ROW


def _adds_unit_axes(x: Value) -> bool:
    return [n for n in x.shape if n != 1] == [n for n in x.args[0].shape if n != 1]


def _keeps_places_apart(node: Node, x: Value, before: int, after: int) -> bool:
    """Whether each place along the axis comes from just the same place of the arguments, and none can fail."""
    if node.op.role is Role.ELEMENTWISE:
        return not (node.op is prims.POW and node.type.dtype.kind == "i")
    if node.op is prims.RESHAPE:
        return product(x.shape[:before]) == product(node.type.shape[:after])
    if node.op in (prims.SLICE, prims.CONCAT) or node.op.role in (Role.SCAN, Role.SORT):
        return node.axis != after
    return node.op in (prims.BROADCAST_TO, prims.PERMUTE_DIMS) or node.op.role is Role.REDUCTION


def _true_positions(mask: Value, size: Size) -> Value:
    """Each true element writes its position at its rank, and all others write to one place beyond the end."""
    builder, (length,) = mask.builder, mask.shape
    room = length if always_at_least(length, size) else length + size
    ranks = mask.astype(DType.INT64).along(prims.CUMULATIVE_SUM, axis=0) - 1
    places = mask.select(ranks, size_as_array(builder, room).broadcast_to(mask.shape))
    spread = builder.full(TensorType(DType.INT64, (room + 1,)), 0)
    return spread.along(prims.SCATTER, places, mask.iota(length), axis=0).slice(0, 0, size)
