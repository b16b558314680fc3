"""The rewrites that are always a gain, and so need no search: constant folding, CSE, dead-code removal, and
cancelling transposes.

They also leave the later stages fewer cases. No node but an output is empty, no reduced axis has size 1, and
a constant that repeats one value is a `fill`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.dtypes import DType, from_bytes
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph import MOST_FOLDED_ELEMENTS, Graph, Node, Role, TensorType
from zyxc.compiler.ir.primitives.attributes import Elements, Pad, Windows
from zyxc.compiler.ir.reference import evaluate_node
from zyxc.compiler.ir.sizes import bounds
from zyxc.compiler.passes.transposes import cancel_transposes


def simplify(graph: Graph) -> tuple[Graph, list[int | None]]:
    """The simpler graph, and the node in it that has the elements of each node of `graph`, if any."""
    return rewritten(cancel_transposes, *fold(graph))


def rewritten(
    rewrite: Callable[[Graph], tuple[Graph, Sequence[int]]], graph: Graph, numbers: list[int | None]
) -> tuple[Graph, list[int | None]]:
    """`graph` after a pass that may leave dead nodes, without those, and what became of the nodes at `numbers`."""
    changed, places = rewrite(graph)
    if changed is graph:
        return graph, numbers
    live, kept = _remove_dead(changed)
    return live, [None if number is None else kept.get(places[number]) for number in numbers]


def fold(graph: Graph) -> tuple[Graph, list[int | None]]:
    """As `simplify`, with just the rewrites that look at one node."""
    builder = Builder(graph.inputs)
    values: list[Value] = []
    for node in graph.nodes:
        args = [values[arg] for arg in node.args]
        node = Node(node.op, tuple(arg.id for arg in args), node.attrs, node.type)
        values.append(simpler_node(builder, node, args) or builder.add(node))
    live, numbers = _remove_dead(builder.finish([values[output] for output in graph.outputs]))
    return live, [numbers.get(value.id) for value in values]


def simpler_node(builder: Builder, node: Node, args: Sequence[Value]) -> Value | None:
    simpler = _drop_trivial_axes(builder, node, args) or _fold(builder, node, args) or _widen(node, args)
    return simpler or _drop_floor(node, args) or _shorten_steps(node, args)


def _remove_dead(graph: Graph) -> tuple[Graph, dict[int, int]]:
    """`graph` without the nodes that no output needs, and the others' new numbers. Inputs keep their positions.

    A dead node that only rearranges another gets that one's number.
    """
    live = set(graph.outputs)
    for id in reversed(range(len(graph.nodes))):
        if id in live:
            live.update(graph.nodes[id].args)
    numbers = {id: number for number, id in enumerate(sorted(live))}
    if len(live) == len(graph.nodes):
        return graph, numbers
    nodes = [graph.nodes[id] for id in numbers]
    nodes = [
        Node(op, tuple([numbers[arg] for arg in args]), attrs, type, device)
        for op, args, attrs, type, device in nodes
    ]
    for id, node in enumerate(graph.nodes):
        if id not in live and node.op in (prims.RESHAPE, prims.PERMUTE_DIMS) and node.args[0] in numbers:
            numbers[id] = numbers[node.args[0]]
    return Graph(graph.inputs, tuple(nodes), tuple(numbers[output] for output in graph.outputs)), numbers


def _drop_trivial_axes(builder: Builder, node: Node, args: Sequence[Value]) -> Value | None:
    """What `node` comes to because of axes of size 0 or 1, if anything."""
    if 0 in node.type.shape:
        return builder.fill(node.type, 0)
    is_reduction = node.op.role is Role.REDUCTION
    if any(0 in arg.shape for arg in args):
        if isinstance(node.attrs, Pad):
            return builder.fill(node.type, node.attrs.fill)
        if node.op is prims.CONCAT or node.op.role is Role.SCATTER:
            return next(arg for arg in args if 0 not in arg.shape)
        return builder.fill(node.type, node.op.identity(node.type.dtype) if is_reduction else 0)
    if node.op.role in (Role.SCAN, Role.SORT) and node.type.shape[node.axis] == 1:
        return builder.fill(node.type, 0) if node.op.finds_position else args[0]
    if is_reduction:
        axes = tuple(axis for axis in node.axes if args[0].shape[axis] != 1)
        if not axes:
            if node.op is prims.SUM and node.type.dtype.is_float:
                return args[0] + builder.fill(node.type, 0)  # A sum of -0.0 is 0.0.
            return builder.fill(node.type, 0) if node.op.finds_position else args[0]
        if axes != node.axes:
            return args[0].reduce(node.op, axes)
    return None


def _drop_floor(node: Node, args: Sequence[Value]) -> Value | None:
    """maximum(x, -inf) = x. Kernels start a `max` from there, so a softmax that may be empty is as any other."""
    if node.op is prims.MAXIMUM and args[1].node.op is prims.FILL:
        return args[0] if from_bytes(args[1].node.data, node.type.dtype)[0] == -np.inf else None
    return None


def _shorten_steps(node: Node, args: Sequence[Value]) -> Value | None:
    """A step past the end of its axis is never taken, and might not fit the 64 bits that later stages have."""
    if not isinstance(node.attrs, Windows):
        return None
    axis, size, step, dilation = node.attrs
    longest = bounds(args[0].shape[axis])[1]
    return args[0].apply(node.op, attrs=Windows(axis, size, min(step, longest), min(dilation, longest)))


def _widen(node: Node, args: Sequence[Value]) -> Value | None:
    """A scatter sums in the memory of its result, which must not round to half precision at every step."""
    dtype = node.type.dtype
    if node.op is not prims.SCATTER_ADD or not dtype.is_half:
        return None
    x, indices, updates = args
    wide = x.astype(dtype.widened).apply(node.op, indices, updates.astype(dtype.widened), attrs=node.attrs)
    return wide.astype(dtype)


def _fold(builder: Builder, node: Node, args: Sequence[Value]) -> Value | None:
    """`node` as a constant, if its arguments are constants."""
    if node.op.keeps_fill and args[0].node.op is prims.FILL:
        return builder.fill(node.type, args[0].node.data)
    is_known = all(arg.node.op in (prims.CONSTANT, prims.FILL) for arg in args)
    if not is_known or node.op in (prims.INPUT, prims.IOTA, prims.FILL):
        return None
    if node.op.role is Role.ELEMENTWISE and all(arg.node.op is prims.FILL for arg in args):
        arrays = [from_bytes(arg.node.data, arg.dtype) for arg in args]
    elif _is_small(node.type, *(arg.type for arg in args)) and not node.has_named_size:
        arrays = [evaluate_node(arg.node, ()) for arg in args]
    else:
        return None
    try:
        result = evaluate_node(node, arrays)
    except BadInputError:
        return None  # An index or exponent is out of range. The plan's checks report it.
    data = result.tobytes()
    first = data[: DType.of(result.dtype).itemsize]
    if data == first * result.size:
        return builder.fill(node.type, first)
    return builder.apply(prims.CONSTANT, (), Elements(node.type, data))


def _is_small(*types: TensorType) -> bool:
    return all(isinstance(type.elements, int) and type.elements <= MOST_FOLDED_ELEMENTS for type in types)
