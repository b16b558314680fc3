"""Rewrites products with inverses as the cheapest solves that `rules/inverses.egg` finds for them.

An inverse that is no longer needed stays in the graph, since it must still refuse a singular matrix. Only its
factorisation is then computed, which the solves share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from zyxc.compiler.autotune.call_timer import CallTimer
from zyxc.compiler.egraph.matrices import MatrixEGraph, MatrixTerm, saturate_matrices
from zyxc.compiler.extract.integer_program import PricedTerm, cheapest_terms
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.control import check, with_effects
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Body, Location, Node, TensorType
from zyxc.compiler.ir.library.calls import call
from zyxc.compiler.ir.library.lapack import solve_call
from zyxc.compiler.ir.ops.elementwise import abs_
from zyxc.compiler.ir.ops.reductions import any_, extreme
from zyxc.compiler.ir.primitives.attributes import Branches, FunctionCall, Looping, NewShape, Violation
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.ir.substitution import G
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.loops.liveness import in_order
from zyxc.compiler.lowering.matrix_structure import is_transposed, transposed

MOST_WRITTEN_TERMS = 120
"""A graph with more, which is an unrolled loop, is taken in runs of so many."""
MOST_EXTRACTIONS = 3
_FREE = 1e-3
"""Microseconds. No term costs nothing, or the solver might choose those that nobody needs."""


class InverseRewriter:
    def __init__(self, timer: CallTimer) -> None:
        self._timer = timer
        self.matches = Counter[str]()
        """By rule."""
        self.rewrites = Counter[str]()
        """By rule, the chosen terms that it made."""

    def rewritten(self, graph: G) -> G:
        graph = replace(graph, nodes=tuple(map(self._with_rewritten_bodies, graph.nodes)))
        builder = Builder(graph.inputs, graph.nodes)
        if not any(_inverted(builder.value(id)) for id in range(len(graph.nodes))):
            return graph
        changes: dict[int, Node] = {}
        for loader in _runs(graph, builder):
            changes |= self._cheapest(graph, loader)
        nodes = tuple(changes.get(id, node) for id, node in enumerate(builder.nodes))
        return in_order(with_effects(replace(graph, nodes=nodes)), nodes)

    def _with_rewritten_bodies(self, node: Node) -> Node:
        match attrs := node.attrs:
            case Looping(body):
                return node._replace(attrs=attrs._replace(body=self.rewritten(body)))
            case Branches(then, otherwise):
                return node._replace(attrs=Branches(self.rewritten(then), self.rewritten(otherwise)))
        return node

    def _cheapest(self, graph: G, loader: _Loader) -> dict[int, Node]:
        """What takes the place of each product that the rest of the graph uses."""
        if not (roots := loader.roots(graph.outputs)):
            return {}
        egraph = saturate_matrices(loader.terms)
        self.matches += egraph.matches
        prices = _Prices(egraph, graph, self._timer)
        wanted = [egraph.written[loader.positions[id]] for id in roots]
        for _ in range(MOST_EXTRACTIONS):
            if (positions := cheapest_terms(prices.priced(), wanted)) is None:
                return {}
            chosen = {owner: egraph.classes[owner][position] for owner, position in positions.items()}
            if not prices.time(chosen):
                break
        self.rewrites.update(rule for term in chosen.items() for rule in egraph.makers.get(term, ()))
        locations = {egraph.written[term]: graph.nodes[id].location for id, term in loader.positions.items()}
        writer = _Writer(loader.builder, chosen, dict.fromkeys(egraph.written) | locations)
        products = loader.builder.at_each(
            graph.nodes, (x for x in roots if graph.nodes[x].op is prims.MATMUL)
        )
        values = {id: writer.value(egraph.written[loader.positions[id]]) for id in products}
        return {id: Node(prims.RESHAPE, (x.id,), NewShape(x.shape), x.type) for id, x in values.items()}


def _inverted(x: Value) -> tuple[str, list[Value]] | None:
    """If it is an inverse or a solve: its constructor, and its operands."""
    if (
        x.node.op is prims.RESULT
        and isinstance(attrs := x.args[0].node.attrs, FunctionCall)
        and not attrs.foreign
    ):
        constructor = {"inv": "Inverse", "solve": "Solve"}.get(attrs.name)
        return (constructor, x.args[0].args) if constructor else None
    return None


def _runs(graph: G, builder: Builder) -> list[_Loader]:
    loaders = [_Loader(builder, len(graph.nodes))]
    for id in range(len(graph.nodes)):
        if len(loaders[-1].terms) > MOST_WRITTEN_TERMS:
            loaders.append(_Loader(builder, len(graph.nodes)))
        loaders[-1].add(builder.value(id))
    return loaders


class _Loader:
    """Writes down the inverses, and all that follows from them by transposing, scaling and multiplying."""

    def __init__(self, builder: Builder, count: int) -> None:
        """The first `count` nodes are the graph's."""
        self.builder, self._count = builder, count
        self.terms: list[MatrixTerm] = []
        self.positions: dict[int, int] = {}
        """Among the terms, of each node that comes from an inverse."""

    def add(self, x: Value) -> None:
        if inverted := _inverted(x):
            constructor, (a, *others) = inverted
            operands = (self._term("Given", node=a.id), *map(self._operand, others))
            self.positions[x.id] = self._term(constructor, *operands)
            return
        used = [arg for arg in x.args if arg.unreshaped().id in self.positions]
        if not used or x.node.op is prims.RESHAPE:
            return
        if x.node.op is prims.MATMUL:
            self.positions[x.id] = self._term("Product", *map(self._operand, x.args))
        elif is_transposed(x):
            self.positions[x.id] = self._term("Transposed", self._operand(used[0]))
        elif len(used) == 1 and _scales(x, used[0]):
            self.positions[x.id] = self._term("Scaled", self._operand(used[0]), node=x.id)

    def roots(self, outputs: Sequence[int]) -> list[int]:
        """The products and inverses that something else needs, through views and scalings or directly."""
        nodes = self.builder.nodes[: self._count]
        users = (
            node for id, node in enumerate(nodes) if id not in self.positions and node.op is not prims.RESHAPE
        )
        given = (term.node for term in self.terms if term.constructor == "Given" and term.node is not None)

        def is_view(id: int) -> bool:
            return nodes[id].op is prims.RESHAPE or (
                id in self.positions and nodes[id].op not in (prims.MATMUL, prims.RESULT)
            )

        starts = [*outputs, *given, *(arg for node in users for arg in node.args)]
        reached = postorder(starts, lambda id: nodes[id].args if is_view(id) else ())
        return sorted(id for id in reached if id in self.positions and not is_view(id))

    def _operand(self, x: Value) -> int:
        """A vector is reshaped to a row or a column as each product needs it."""
        source = x.unreshaped()
        if source.id in self.positions and source.shape == x.shape:
            return self.positions[source.id]
        is_turned = source.shape == (*x.shape[:-2], x.shape[-1], x.shape[-2]) and 1 in x.shape[-2:]
        if source.id in self.positions and is_turned:
            return self._term("Transposed", self.positions[source.id])
        return self._term("Given", node=x.id)

    def _term(self, constructor: str, *operands: int, node: int | None = None) -> int:
        self.terms.append(MatrixTerm(constructor, operands, node))
        return len(self.terms) - 1


def _scales(x: Value, matrix: Value) -> bool:
    others = [arg for arg in x.args if arg.id != matrix.id]
    is_linear = x.node.op in (prims.NEGATIVE, prims.MULTIPLY) or (
        x.node.op is prims.DIVIDE and x.args[0].id == matrix.id
    )
    return is_linear and x.ndim >= 2 and x.type.elements != 1 and all(map(_scalar, others))


def _scalar(x: Value) -> Value | None:
    """The one element that it repeats."""
    source = x.args[0].unreshaped() if x.node.op is prims.BROADCAST_TO else x
    return source.reshape(()) if source.type.elements == 1 else None


class _Prices:
    """In microseconds for one run of the graph. In a loop's body, the steps share what is the same in each."""

    def __init__(self, egraph: MatrixEGraph, graph: G, timer: CallTimer) -> None:
        self._classes, self._nodes, self._timer = egraph.classes, graph.nodes, timer
        self._varying: set[int] = set()
        self._steps = 1
        if isinstance(graph, Body) and graph.index:
            self._steps = max(typical(graph.index.extent), 1)
            own = {graph.index, *(node.binds for node in graph.nodes)}
            for id, node in enumerate(graph.nodes):
                is_state = node.op is prims.INPUT and node.position < graph.results
                if is_state or not (self._varying.isdisjoint(node.args) and own.isdisjoint(node.symbols)):
                    self._varying.add(id)
        self._type, self._varies = cache(self._find_type), cache(self._find_variation)

    def priced(self) -> list[list[PricedTerm]]:
        return [
            [
                PricedTerm(
                    _FREE + self._cost(owner, x) / (1 if self._varies(owner) else self._steps), x.operands
                )
                for x in terms
            ]
            for owner, terms in enumerate(self._classes)
        ]

    def time(self, chosen: dict[int, MatrixTerm]) -> bool:
        """Has the chosen calls timed, and says whether any had not been."""
        calls = filter(None, (self._call(owner, term) for owner, term in chosen.items()))
        return sum(map(self._timer.measure, calls)) > 0

    def _cost(self, owner: int, term: MatrixTerm) -> float:
        if solve := self._call(owner, term):
            return self._timer.price(solve).microseconds
        if term.constructor not in ("Product", "Scaled"):
            return 0
        roofline, types = self._timer.roofline, [self._type(x) for x in (owner, *term.operands)]
        depth = typical(types[1].shape[-1]) if term.constructor == "Product" else 0
        flops = (
            2 * depth * typical(types[0].nbytes) / DType.FLOAT32.itemsize * (1 + types[0].dtype.is_complex)
        )
        return flops / roofline.flops + sum(typical(type.nbytes) for type in types) / roofline.bytes

    def _call(self, owner: int, term: MatrixTerm) -> FunctionCall | None:
        if term.constructor not in ("Inverse", "Solve", "SolveRight"):
            return None
        result, is_right = self._type(owner), term.constructor == "SolveRight"
        return solve_call(self._type(term.operands[is_right]), result.shape[-1 - is_right])

    def _find_type(self, owner: int) -> TensorType:
        constructor, operands, node = self._classes[owner][0]
        if constructor == "Given":
            assert node is not None
            return self._nodes[node].type
        (dtype, first), (_, last) = self._type(operands[0]), self._type(operands[-1])
        rows, columns = (first[-1], first[-2]) if constructor == "Transposed" else (first[-2], last[-1])
        return TensorType(dtype, (*first[:-2], rows, columns))

    def _find_variation(self, owner: int) -> bool:
        _, operands, node = self._classes[owner][0]
        return node in self._varying or any(map(self._varies, operands))


class _Writer:
    """Adds the chosen terms to the graph. A matrix that the written form lacks is checked to be in range."""

    def __init__(
        self, builder: Builder, chosen: dict[int, MatrixTerm], written: Mapping[int, Location | None]
    ) -> None:
        """`written` has the classes of the written form."""
        self._builder, self._chosen, self._written = builder, chosen, written
        self.value = cache(self._located)

    def _located(self, owner: int) -> Value:
        with self._builder.at(self._written.get(owner)):
            return self._build(owner)

    def _build(self, owner: int) -> Value:
        constructor, classes, node = self._chosen[owner]
        operands = list(map(self.value, classes))
        match constructor, operands:
            case "Transposed", [x]:
                return transposed(x)
            case "Scaled", [x]:
                assert node is not None
                written = self._builder.value(node)
                args = (
                    (scalar.broadcast_to(x.shape) if (scalar := _scalar(arg)) else x) for arg in written.args
                )
                result = self._builder.apply(written.node.op, list(args))
            case "Product", [x, y]:
                result = x.apply(prims.MATMUL, y)
            case "Inverse", [a]:
                return call("inv", a)[0]
            case "Solve", [a, b]:
                [result] = call("solve", a, b)
            case "SolveRight", [b, a]:
                result = call("solve", transposed(a), transposed(b))[0].transposed()
            case _:
                assert node is not None
                return self._builder.value(node)
        if owner not in self._written:
            _require_in_range(result, min(operands, key=lambda x: typical(x.type.elements)))
        return result


def _require_in_range(x: Value, factor: Value) -> None:
    """It may not have overflowed or underflowed, unless it is zero because a factor is."""
    limits = np.finfo(x.dtype.numpy)
    greatest = extreme(prims.MAX, abs_(x), tuple(range(x.ndim))).reshape(())
    is_normal = (greatest >= float(limits.tiny / limits.eps)).apply(
        prims.BITWISE_AND, greatest <= float(limits.max)
    )
    check(is_normal.apply(prims.BITWISE_OR, any_(factor).equals(False)), Violation.ACCURACY)
