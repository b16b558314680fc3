"""Lowers a group of fused nodes, given as a small graph, to the description of one kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Graph, Node, Role
from zyxc.compiler.ir.primitives.attention import GUARDED, part_start
from zyxc.compiler.ir.primitives.attributes import (
    Blocks,
    BundlePart,
    Destination,
    Extent,
    Form,
    NewShape,
    Pad,
    Permutation,
    Slice,
    Windows,
)
from zyxc.compiler.ir.primitives.quantization import HIGHEST_CODE
from zyxc.compiler.ir.sizes import (
    Shape,
    Size,
    constant_term,
    extreme,
    fixed,
    flatten,
    index_symbol,
    never_negative,
    product,
)
from zyxc.compiler.kernel import attention, quantized
from zyxc.compiler.kernel.description import (
    Apply,
    Attention,
    Constant,
    Inside,
    Kernel,
    Kind,
    Load,
    Lookup,
    Loops,
    Operand,
    Position,
    Reduce,
    ScaledFactors,
    Store,
    in_doubt,
    is_never_inside,
)
from zyxc.compiler.kernel.domains import IterationDomain, domain_of, interleave, loops_over, reshape_index
from zyxc.compiler.kernel.loops import normalize_loops
from zyxc.compiler.kernel.values import Values


class InputSlice(NamedTuple):
    """Where a kernel's input starts: `offset` elements into the group's input at `position`."""

    position: int
    offset: int


@dataclass(frozen=True)
class Lowered:
    kernel: Kernel
    sources: tuple[InputSlice, ...]


class _Place(NamedTuple):
    """An element of an array that is asked for."""

    at: Shape
    predicates: tuple[Size, ...] = ()
    """If one is negative, `at` is outside the array and its value will not be used."""
    covering: Loops | None = None
    """If each element is asked for exactly once: the inner loops that this takes."""

    @classmethod
    def of(cls, domain: IterationDomain) -> _Place:
        return cls(domain.at, covering=domain.inner if domain.in_row else ())


def lower(group: Graph) -> Lowered:
    """The first output decides the loops. Any other is computed on the way to it, or has the same loops."""
    lowering = _Lowering(group)
    return Lowered(normalize_loops(lowering.kernel()), tuple(lowering.sources))


def lower_into(group: Graph, shape: Shape, placement: Destination) -> Lowered:
    """For a map whose one output goes into a slice of an array of this shape. The rest of that is not touched."""
    lowering = _Lowering(group)
    kernel, [type] = lowering.kernel(), group.output_types
    steps = zip(*placement, loops_over("i", type.shape)[1], strict=True)
    index = flatten(tuple(start + step * at for start, step, at in steps), shape)
    outputs, stores = (Operand(type.dtype, product(shape)),), (replace(kernel.stores[0], index=index),)
    return Lowered(normalize_loops(replace(kernel, outputs=outputs, stores=stores)), tuple(lowering.sources))


class _Lowering:
    def __init__(self, group: Graph) -> None:
        self.group = group
        self.sources: dict[InputSlice, int] = {}
        self._inputs: list[Operand] = []
        self._values = Values()
        self._elements: dict[tuple[int, _Place], int] = {}
        self._stores: dict[int, Store] = {}
        self._domains: list[IterationDomain | None] = []
        self._tiles: Attention | None = None
        self._scaled: ScaledFactors | None = None
        for node in group.nodes:
            domains = tuple(self._domains[arg] for arg in node.args)
            self._domains.append(domain_of(node, domains, tuple(map(self._shape, node.args))))
        self._is_attention = any(node.op.role is Role.ATTENTION for node in group.nodes)

    def kernel(self) -> Kernel:
        domains: list[IterationDomain] = []
        for output, id in enumerate(self.group.outputs):
            if output not in self._stores or not domains:
                outer, index = loops_over("i", self._shape(id))
                domains.append(domain := self._domains[id] or IterationDomain(Kind.MAP, outer, (), index))
                if domain.kind is Kind.ATTENTION and domain.is_final:
                    return self._finished(domain, self._bundle(self.group.nodes[id], domain))
                self._element(id, _Place.of(domain))
        stores = [self._stores[output] for output in range(len(self.group.outputs))]
        if domains[0].kind is Kind.SCATTER:
            stores.append(self._scatter(self.group.nodes[self.group.outputs[0]], domains[0]))
        return self._finished(domains[0], stores)

    def _finished(self, domain: IterationDomain, stores: list[Store]) -> Kernel:
        outputs = tuple(Operand(type.dtype, type.elements) for type in self.group.output_types)
        inputs, values = tuple(self._inputs), tuple(self._values.all)
        kernel = Kernel(domain.kind, inputs, outputs, domain.outer, values, tuple(stores), self._tiles)
        if domain.kind is not Kind.CONTRACTION:
            return kernel
        [matmul] = (node for node in self.group.nodes if node.op.role is Role.CONTRACTION)
        has_panels = bool(self._scaled) or self.group.nodes[matmul.args[1]].op is prims.DEQUANTIZE
        return replace(kernel, scaled=self._scaled, has_panels=has_panels)

    def _shape(self, id: int) -> Shape:
        return self.group.nodes[id].type.shape

    def _element(self, id: int, place: _Place) -> int:
        """The value of one element of a node. The recursion is no deeper than the group is large."""
        if domain := self._domains[id]:
            place = _Place.of(domain)
        if (id, place) not in self._elements:
            node = self.group.nodes[id]
            value = self._elements[id, place] = self._compute(node, place, domain)
            # A tile of scores may be skipped or computed twice, so nothing is stored from there.
            is_in_scores = self._is_attention and not place.covering
            if place.covering is not None and id in self.group.outputs and not is_in_scores:
                output = self.group.outputs.index(id)
                store = Store(output, flatten(place.at, node.type.shape), value, place.covering)
                self._stores.setdefault(output, store)
        return self._elements[id, place]

    def _compute(self, node: Node, place: _Place, domain: IterationDomain | None) -> int:
        role = node.op.role
        if role is Role.SOURCE:
            return self._source(node, place)
        if role is Role.ELEMENTWISE:
            args = tuple(self._element(arg, place) for arg in node.args)
            if node.op is prims.POW:
                return self._values.power(*args)
            return self._values.add(Apply(node.type.dtype, node.op, args))
        if role is Role.VIEW:
            return self._view(node, place)
        if role is Role.GATHER:
            return self._take(node, place)
        if role is Role.DECODE:
            return self._dequantize(node, place)[0]
        assert domain
        if node.op is prims.SCALED_MATMUL:
            return self._scaled_matmul(node, domain)
        if role is Role.SCATTER:
            return self._element(node.args[0], _Place(place.at))
        if role is Role.ATTENTION:
            return self._attend(node, domain)
        if role in (Role.SCAN, Role.SORT):
            return self._running(node, domain)
        return self._reduce(node, domain) if role is Role.REDUCTION else self._matmul(node, domain)

    def _source(self, node: Node, place: _Place) -> int:
        if node.op is prims.FILL:
            return self._values.add(Constant(node.type.dtype, node.data))
        if isinstance(node.attrs, Extent):
            return self._values.add(Position(place.at[0] if node.op is prims.IOTA else node.attrs.size))
        index = flatten(place.at, node.type.shape)
        # A slice's offset goes to the step, so that slices which differ only in it share a kernel.
        offset = constant_term(index)
        offset = offset if offset > 0 and never_negative(index - offset) else 0
        operand = self.sources.setdefault(InputSlice(node.position, offset), len(self.sources))
        if operand == len(self._inputs):
            self._inputs.append(Operand(node.type.dtype, 0, self.group.inputs[node.position].frozen))
        self._note_end(operand, extreme(index - offset, highest=True) + 1, node.type.elements - offset)
        return self._values.add(Load(node.type.dtype, operand, index - offset, place.predicates))

    def _note_end(self, operand: int, end: Size, limit: Size) -> None:
        """Notes how far a load may reach. Where named sizes leave that in doubt, it is the array's end, `limit`."""
        known = self._inputs[operand].elements
        if not never_negative(known - end):
            is_tight = never_negative(end - known) and never_negative(limit - end)
            self._inputs[operand] = self._inputs[operand]._replace(elements=end if is_tight else limit)

    def _view(self, node: Node, place: _Place) -> int:
        index, x = place.at, node.args[0]
        shape = self._shape(x)
        match node.attrs:
            case NewShape() if node.op is prims.RESHAPE:
                return self._element(x, place._replace(at=reshape_index(index, node.type.shape, shape)))
            case Permutation(axes):
                return self._element(x, place._replace(at=interleave(index, axes, index)))
            case NewShape():
                index = tuple(0 if extent == 1 else i for i, extent in zip(index, shape, strict=True))
                return self._element(x, _Place(index, place.predicates))
            case Slice(axis, start, step):
                index = interleave(index, [axis], (start + step * index[axis],))
                return self._element(x, _Place(index, place.predicates))
            case BundlePart() as part:
                position = part_start(*part) + flatten(index, node.type.shape)
                return self._element(x, _Place((position,), place.predicates))
            case Windows(axis, _, step, dilation):
                index = interleave(index[:-1], [axis], (step * index[axis] + dilation * index[-1],))
                return self._element(x, _Place(index, place.predicates))
            case Pad(widths, fill):
                index = tuple(i - before for i, (before, _) in zip(index, widths, strict=True))
                predicates = (*index, *(extent - 1 - i for i, extent in zip(index, shape, strict=True)))
                border = self._values.add(Constant(node.type.dtype, fill))
                inside = self._within(x, index, place, predicates)
                return self._choose(node.type.dtype, predicates, inside, border)
        return self._concat(node, place)

    def _concat(self, node: Node, place: _Place) -> int:
        (x, y), axis, index = node.args, node.axis, place.at
        beyond = index[axis] - self._shape(x)[axis]
        first = self._within(x, index, place, (-1 - beyond,))
        second = self._within(y, interleave(index, [axis], (beyond,)), place, (beyond,))
        return self._choose(node.type.dtype, (beyond,), second, first)

    def _within(self, id: int, index: Shape, place: _Place, predicates: tuple[Size, ...]) -> int:
        """An element that is only wanted where no predicate is negative."""
        if is_never_inside(predicates):
            dtype = self.group.nodes[id].type.dtype
            return self._values.add(Constant(dtype, bytes(dtype.itemsize)))
        return self._element(id, _Place(index, (*place.predicates, *in_doubt(predicates))))

    def _choose(self, dtype: DType, predicates: tuple[Size, ...], inside: int, outside: int) -> int:
        if is_never_inside(predicates):
            return outside
        if not in_doubt(predicates):
            return inside
        is_inside = self._values.add(Inside(in_doubt(predicates)))
        return self._values.add(Apply(dtype, prims.WHERE, (is_inside, inside, outside)))

    def _look_up(self, id: int, place: _Place, extent: Size) -> Size:
        arg = self._element(id, place)
        symbol = index_symbol(f"t{arg}<{extent}>", extent)
        self._values.add(Lookup(arg, symbol))
        return symbol.expr

    def _take(self, node: Node, place: _Place) -> int:
        (x, indices), axis = node.args, node.axis
        end = axis + len(self._shape(indices))
        found = self._look_up(indices, _Place(place.at[axis:end], place.predicates), self._shape(x)[axis])
        predicates = (*place.predicates, *in_doubt((self._shape(x)[axis] - 1,)))  # A named size may be 0.
        return self._element(x, _Place((*place.at[:axis], found, *place.at[end:]), predicates))

    def _dequantize(self, node: Node, place: _Place) -> tuple[int, list[int]]:
        """An element of the matrix that a node's last three arguments stand for, and their values there."""
        blocks, (row, column) = node.attrs_as(Blocks), place.at
        places = zip(node.args[-3:], quantized.stored_at(blocks, row, column), strict=True)
        stored = [self._element(arg, _Place(at, place.predicates)) for arg, at in places]
        return quantized.dequantized(self._values, blocks, row, *stored), stored

    def _scatter(self, node: Node, domain: IterationDomain) -> Store:
        (_, indices, updates), axis = node.args, node.axis
        loops, index = loops_over("j", self._shape(indices))
        found = self._look_up(indices, _Place(index), node.type.shape[axis])
        update = self._element(updates, _Place((*domain.at[:axis], *index, *domain.at[axis + 1 :])))
        target = flatten(interleave(domain.at, [axis], (found,)), node.type.shape)
        return Store(0, target, update, loops, scatter=node.op)

    def _reduce(self, node: Node, domain: IterationDomain) -> int:
        index = interleave(domain.at, node.axes, tuple(loop.expr for loop in domain.inner))
        arg = self._element(node.args[0], _Place(index, covering=domain.inner))
        dtype = node.type.dtype
        total = Reduce(dtype.widened, node.op, self._values.widen(arg), domain.inner)
        return self._values.cast(self._values.add(total), dtype)

    def _running(self, node: Node, domain: IterationDomain) -> int:
        arg, dtype = self._element(node.args[0], _Place(domain.at)), node.type.dtype
        if node.op.reduction is None:
            return self._values.add(Reduce(dtype, node.op, arg, domain.inner, running=True))
        # Each sum is a result, so none can be left to a second level of accumulators.
        wide = DType.FLOAT64 if dtype.is_float else dtype
        total = Reduce(wide, node.op.reduction, self._values.cast(arg, wide), domain.inner, running=True)
        return self._values.cast(self._values.add(total), dtype)

    def _matmul(self, node: Node, domain: IterationDomain) -> int:
        *batch, row, column = domain.at
        step = 0 if domain.inner[0].extent == 1 else domain.inner[0].expr
        # Attention does all its arithmetic in one dtype, which may be wider than that of its scores' matmul.
        attending = (n.type.dtype for n in self.group.nodes if n.op.role is Role.ATTENTION)
        wide = next(attending, node.type.dtype.widened)
        left, right = (
            self._values.cast(self._element(arg, _Place((*batch, *index))), wide)
            for arg, index in zip(node.args, [(row, step), (step, column)], strict=True)
        )
        return self._values.cast(self._values.sum_of_products(left, right, domain.inner[0]), node.type.dtype)

    def _scaled_matmul(self, node: Node, domain: IterationDomain) -> int:
        (row, column), [depth], (codes, scales, *_) = domain.at, domain.inner, node.args
        run = fixed(depth.extent // self._shape(scales)[1])
        code = self._element(codes, _Place((row, depth.expr)))
        largest = self._element(scales, _Place((row, depth.expr // run)))
        scale = self._values.apply(prims.DIVIDE, largest, self._values.number(HIGHEST_CODE, node.type.dtype))
        left = self._values.apply(prims.MULTIPLY, self._values.cast(code, node.type.dtype), scale)
        right, (word, step, zero) = self._dequantize(node, _Place((depth.expr, column)))
        self._scaled = ScaledFactors(code, scale, word, step, zero, node.attrs_as(Blocks).bits, run)
        return self._values.sum_of_products(left, right, depth)

    def _attend(self, node: Node, domain: IterationDomain) -> int:
        scores, values = node.args
        tile = self._domains[scores]
        assert tile
        weighted = self._element(values, _Place((*tile.at[:-2], tile.at[-1], domain.at[-1])))
        score = self._element(scores, _Place(tile.at))
        result, self._tiles = attention.forward(self._values, tile, domain.inner[-1], score, weighted)
        is_guarded = node.attrs_as(Form).form == GUARDED
        return attention.guarded(self._values, self._tiles, result) if is_guarded else result

    def _bundle(self, node: Node, domain: IterationDomain) -> list[Store]:
        """The stores of three arrays, end to end."""
        tile = self._domains[node.args[0]]
        assert tile
        (*batch, row, column), (*_, rows, columns), [depth] = tile.at, tile.outer, tile.inner
        parts: list[tuple[int, Shape, Shape, Loops]]
        if node.op is prims.ATTEND:
            result, shape = self._attend(node, domain), self._shape(node.args[0])[:-1]
            assert self._tiles and self._tiles.softmax
            parts = [(result, domain.at, (*shape, domain.inner[-1].extent), domain.inner)]
            parts += [(value, domain.at[:-1], shape, (rows,)) for value in self._tiles.softmax[1:]]
        else:
            by_row, by_column = (*batch, row, depth.expr), (*batch, column, depth.expr)
            places = zip(node.args, (tile.at, tile.at, by_row, by_row, by_column), strict=True)
            operands = [self._element(arg, _Place(at)) for arg, at in places]
            self._tiles = attention.backward(self._values, tile, *operands)
            dq, dk, dv = (product.total for product in self._tiles.results)
            parts = [(dq, by_row, self._shape(node.args[3]), (rows, depth))]
            parts += [(value, by_column, self._shape(node.args[4]), (columns, depth)) for value in (dk, dv)]
        shapes = [shape for _, _, shape, _ in parts]
        return [
            Store(0, part_start(position, *shapes) + flatten(at, shape), value, loops)
            for position, (value, at, shape, loops) in enumerate(parts)
        ]
