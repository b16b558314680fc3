"""Adds outputs from which a call can tell that an index or an exponent was out of range.

Kernels then need no way to fail, and no rewrite can lose an error by skipping the element that had it.
"""

from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.dtypes import DType, from_bytes
from zyxc.compiler.ir.empty_axes import WITHOUT_IDENTITY, maxima_with_an_initial
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import Size, bounds, never_negative
from zyxc.compiler.plan import Check, Nonempty


def add_checks(graph: Graph) -> tuple[Graph, tuple[Check, ...]]:
    """The graph's own nodes keep their numbers."""
    builder = Builder(graph.inputs, graph.nodes)
    checks: dict[tuple[int, object], tuple[Check, Value]] = {}
    for id, node in enumerate(graph.nodes):
        args = [builder.value(arg) for arg in node.args]
        if node.op in ("take", "scatter_add", "scatter") and 0 not in args[1].shape:
            if (reach := _reach(args[1])) and _lies_within(reach, args[0].shape[node.attrs[0]]):
                continue
            check = Check("index", id, args[0].shape[node.attrs[0]], args[1].type.elements)
            evidence = _zigzag(args[1])
        elif node.op == "pow" and node.type.dtype.kind == "i" and 0 not in node.type.shape:
            check, evidence = Check("exponent", id, count=node.type.elements), args[1] < 0
        else:
            continue
        worst = evidence.astype(DType.UINT64).apply("max", attrs=(tuple(range(evidence.ndim)),))
        checks.setdefault((worst.id, check.length), (check, worst.reshape(())))
    outputs = [*map(builder.value, graph.outputs), *(worst for _, worst in checks.values())]
    return builder.finish(outputs), tuple(check for check, _ in checks.values())


def _zigzag(indices: Value) -> Value:
    """0, -1, 1, -2, ... as 0, 1, 2, 3, ..., so that one maximum watches both ends of an axis."""
    return indices.apply("bitwise_left_shift", 1).apply(
        "bitwise_xor", indices.apply("bitwise_right_shift", 63)
    )


def _reach(indices: Value, depth: int = 8) -> tuple[Size, Size] | None:
    """The lowest and the highest of some int64 values, if they are made of counts, sizes and positions."""
    node = indices.node
    match node.op:
        case "iota":
            return 0, node.attrs[0] - 1
        case "size":
            return node.attrs[0], node.attrs[0]
        case "constant":
            values = from_bytes(node.attrs[1], indices.dtype)
            return int(values.min()), int(values.max())
        case "argsort" | "argmax" | "argmin" if bounds(length := _searched_length(indices))[0] > 0:
            return 0, length - 1
        case "take" | "slice" if depth:
            return _reach(indices.builder.value(node.args[0]), depth - 1)
        case "multiply" if depth:
            first, second = (_reach(indices.builder.value(arg), depth - 1) for arg in node.args)
            if first and second and never_negative(first[0]) and never_negative(second[0]):
                return first[0] * second[0], first[1] * second[1]
        case "reshape" | "broadcast_to" | "add" if depth:
            parts = [_reach(indices.builder.value(arg), depth - 1) for arg in node.args]
            if all(parts):
                lows, highs = zip(*filter(None, parts), strict=True)
                return sum(lows), sum(highs)
    return None


def _searched_length(positions: Value) -> Size:
    [axis] = positions.node.attrs if positions.node.op == "argsort" else positions.node.attrs[0]
    length: Size = positions.builder.value(positions.node.args[0]).shape[axis]
    return length


def _lies_within(reach: tuple[Size, Size], length: Size) -> bool:
    return never_negative(reach[0] + length) and never_negative(length - 1 - reach[1])


def nonempty_axes(graph: Graph) -> tuple[Nonempty, ...]:
    """The reductions without an identity whose axes some call could leave empty, the first for each length."""
    axes: dict[object, Nonempty] = {}
    exempt = maxima_with_an_initial(graph)
    for id, node in enumerate(graph.nodes):
        if node.op in WITHOUT_IDENTITY and id not in exempt:
            for length in (graph.nodes[node.args[0]].type.shape[axis] for axis in node.attrs[0]):
                if bounds(length)[0] <= 0:
                    axes.setdefault(length, Nonempty(id, node.op, length))
    return tuple(axes.values())
