"""The two sides of a user's rule, as they were stated and as they are matched."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.control import Copier
from zyxc.compiler.ir.graph import Graph, Input, Node, TensorType, UserRule
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, stride, substitute, symbols
from zyxc.compiler.ir.unmarking import without_dead_nodes

LEFT, RIGHT = 0, 1


def side_of(sides: Graph, side: int) -> Graph:
    return without_dead_nodes(Graph(sides.inputs, sides.nodes, (sides.outputs[side],)), ())[0]


@lru_cache(maxsize=256)
def pattern_of(rule: UserRule) -> tuple[Graph, Graph]:
    """The left side without the reshapes at its edges, which merge with those around a match, and the right to suit."""
    sides, builder = rule.sides, Builder()
    types = _input_types(sides)
    args = [
        builder.input(Input(type)).reshape(spec.type.shape)
        for type, spec in zip(types, sides.inputs, strict=True)
    ]
    values = _Reshaper(builder).copy(sides, args)
    left, right = (values[output] for output in sides.outputs)
    left = left if left.unreshaped().node.op is prims.INPUT else left.unreshaped()
    both = builder.finish([left, right.unreshaped().reshape(left.shape)])
    return side_of(both, LEFT), side_of(both, RIGHT)


def solve_axes(axes: Sequence[tuple[Size, Size]]) -> dict[Symbol, Size] | None:
    """Values for the symbols of the first size of each pair, under which it equals the second."""
    sizes: dict[Symbol, Size] = {}
    for _ in axes:
        for pattern, size in axes:
            if len(unknown := symbols(pattern) - sizes.keys()) == 1:
                [symbol] = unknown
                if bounds(step := substitute(stride(pattern, symbol) or 0, sizes))[0] > 0:
                    sizes[symbol] = (size - substitute(pattern, {**sizes, symbol: 0})) // step
    holds = all(
        symbols(pattern) <= sizes.keys() and substitute(pattern, sizes) == size for pattern, size in axes
    )
    return sizes if holds else None


class _Reshaper(Copier):
    def node(self, node: Node, args: Sequence[Value]) -> Value:
        return (
            args[0].unreshaped().reshape(node.type.shape)
            if node.op is prims.RESHAPE
            else super().node(node, args)
        )


def _input_types(sides: Graph) -> list[TensorType]:
    """An input that the left side only reshapes takes that shape, if the sizes still follow from the inputs."""
    left, readers = side_of(sides, LEFT), defaultdict[int, list[Node]](list)
    for node in left.nodes:
        for arg in (left.nodes[id] for id in node.args if left.nodes[id].op is prims.INPUT):
            readers[arg.position].append(node)
    types = [spec.type for spec in sides.inputs]
    for position, [reader, *others] in readers.items():
        changed = [*types[:position], reader.type, *types[position + 1 :]]
        solved = solve_axes([(size, size) for type in changed for size in type.shape])
        if (
            reader.op is prims.RESHAPE
            and not others
            and solved is not None
            and solved.keys() == {*named_sizes(sides)}
        ):
            types = changed
    return types
