"""Gives each node that can fail a check of its own, so that later passes may move or drop the node."""

from collections.abc import Mapping, Sequence

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.control import Copier, bind, check, cond, with_effects
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.empty_axes import maxima_with_an_initial
from zyxc.compiler.ir.graph import Graph, Node
from zyxc.compiler.ir.primitives.attributes import Violation
from zyxc.compiler.ir.sizes import Size, Symbol
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.ir.typecheck.promotion import size_as_array
from zyxc.compiler.passes.bounds_checks import are_in_range, zigzag


def with_checks(graph: Graph) -> Graph:
    """Its checks are further outputs."""
    return with_effects(_Checker.run(graph)[0])


class _Checker(Copier):
    def copy(
        self, graph: Graph, args: Sequence[Value], sizes: Mapping[Symbol, Size] | None = None
    ) -> list[Value]:
        values, exempt = super().copy(graph, args, sizes), maxima_with_an_initial(graph)
        for id in self.builder.at_each(graph.nodes, range(len(graph.nodes))):
            if id not in exempt:
                _add_check(graph.nodes[id], [values[arg] for arg in graph.nodes[id].args])
        return values


def _add_check(node: Node, args: Sequence[Value]) -> None:
    if node.op.takes_indices and 0 not in args[1].shape:
        if not are_in_range(args[1], extent := args[0].shape[node.axis]):
            _check_indices(args[1], extent)
    elif node.op is prims.POW and node.type.dtype.kind == "i" and 0 not in node.type.shape:
        check(_highest(args[1] < 0).equals(False), Violation.EXPONENT)
    elif node.op.needs_elements:
        for length in (args[0].shape[axis] for axis in node.axes):
            if not always_at_least(length, 1):
                check(size_as_array(args[0].builder, length) > 0, Violation.EMPTY)


def _check_indices(indices: Value, extent: Size) -> None:
    """The worst of no indices is 0, which an empty axis must not refuse."""

    def check_worst() -> list[Value]:
        worst = _highest(zigzag(indices).astype(DType.UINT64))
        half = worst.apply(prims.BITWISE_RIGHT_SHIFT, 1).astype(DType.INT64)
        sign = -worst.apply(prims.BITWISE_AND, 1).astype(DType.INT64)
        bind(half.apply(prims.BITWISE_XOR, sign), extent - 1, Violation.INDEX)
        return []

    if always_at_least(extent, 1) or always_at_least(count := indices.type.elements, 1):
        check_worst()
    else:
        cond(size_as_array(indices.builder, count) > 0, check_worst, list)


def _highest(x: Value) -> Value:
    return x.reduce(prims.MAX, tuple(range(x.ndim))).reshape(())
