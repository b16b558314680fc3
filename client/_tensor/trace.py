"""Flattens lazy nodes into a trace, whose key is cheap, and lowers a trace to a graph of primitives.

Beside the library's ops, six are recorded. `array` is a small constant. `watch` is an identity that a gradient is
taken with respect to. `gradients` stands for all the gradients of its first argument with respect to the others,
and `gradient` picks one of them. Likewise `control` is a loop, a branch or a check, and `result` picks
one of its results.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from zyxc._tensor.node import LazyNode
from zyxc._tensor.signature import NumberType, Signature
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.coarse import is_coarse_number
from zyxc.compiler.ir.control import Results
from zyxc.compiler.ir.dtypes import Number, from_bytes
from zyxc.compiler.ir.graph import Graph, Input, TensorType
from zyxc.compiler.ir.ops import ALL_OPS, apply_op, find_op
from zyxc.compiler.ir.primitives.attributes import Tag
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.ir.typecheck.promotion import as_array
from zyxc.compiler.transforms.gradient import gradients, without_markers

ControlOp: TypeAlias = Callable[[Builder, Sequence[Value]], Results]
"""It is equal to another that builds the same nodes."""


@dataclass(slots=True)
class Trace:
    """The nodes that some roots need, each after its arguments."""

    positions: dict[LazyNode, int] = field(default_factory=dict)
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    """For a leaf, its type. Otherwise the signature, and then the positions of the arguments."""
    leaves: list[LazyNode] = field(default_factory=list)
    numbers: list[Number] = field(default_factory=list)

    def key(self, outputs: Sequence[LazyNode]) -> Hashable:
        """Equal for traces that differ only in their data and their numbers."""
        return tuple(self.steps), tuple(map(self.positions.__getitem__, outputs))

    def has_named_sizes(self) -> bool:
        return any(isinstance(step[0], Signature) and step[0].has_named_sizes for step in self.steps)

    def has_control_flow(self) -> bool:
        return any(isinstance(step[0], Signature) and step[0].op == "control" for step in self.steps)

    def places_of_numbers(self) -> list[tuple[Signature, int]]:
        """For each of `numbers`, its op and its position among the operands."""
        signatures = (step[0] for step in self.steps if isinstance(step[0], Signature))
        return [
            (signature, position)
            for signature in signatures
            for position, operand in enumerate(signature.operands)
            if isinstance(operand, NumberType)
        ]


def walk(roots: Sequence[LazyNode], is_leaf: Callable[[LazyNode], bool] | None = None) -> Trace:
    """Leaves are data, placeholders, and what `is_leaf` picks."""
    trace = Trace()
    positions, steps = trace.positions, trace.steps
    stack = list(reversed(roots))
    while stack:
        node = stack[-1]
        if node in positions:
            stack.pop()
            continue
        args = node.args  # Before the data: another thread may be realising this node.
        if node.data is not None or node.signature is None or (is_leaf is not None and is_leaf(node)):
            trace.leaves.append(node)
            steps.append(node.type)
        else:
            step: list[object] = [node.signature]
            for arg in args:
                if (position := positions.get(arg)) is None:
                    stack += args[::-1]
                    break
                step.append(position)
            if len(step) <= len(args):
                continue
            steps.append(tuple(step))
            trace.numbers += node.numbers
        positions[stack.pop()] = len(positions)
    return trace


def lower(
    trace: Trace,
    outputs: Sequence[LazyNode],
    lifted: Collection[int] = (),
    first: Sequence[LazyNode] = (),
    *,
    hides: bool,
) -> tuple[Graph, list[LazyNode], dict[int, str]]:
    """The graph, the nodes that are its first inputs, and the places of its nodes.

    The inputs are `first`, the other leaves, and then the numbers whose positions are in `lifted`. If the graph
    may reach a server, it `hides` every other number that is not known to be a literal.
    """
    marked, leaves = lower_marked(trace, outputs, lifted, first, hides=hides)
    graph = without_markers(marked)
    return graph, leaves, {id: str(x.location) for id, x in enumerate(graph.nodes) if x.location}


def lower_marked(
    trace: Trace,
    outputs: Sequence[LazyNode],
    lifted: Collection[int] = (),
    first: Sequence[LazyNode] = (),
    *,
    hides: bool,
    is_body: bool = False,
) -> tuple[Graph, list[LazyNode]]:
    """As `lower`, but with the markers that a later gradient needs. The places are the nodes' locations."""
    builder = Builder()
    builder.has_control_flow = is_body or trace.has_control_flow()
    leaves = list(dict.fromkeys([*first, *trace.leaves]))
    types = {
        node: step
        for node, step in zip(trace.positions, trace.steps, strict=True)
        if type(step) is TensorType
    }
    homes = {leaf: "cuda" for leaf in leaves if leaf.device == "cuda"}
    inputs = {x: builder.input(Input(types.get(x, x.type), device=homes.get(x))) for x in leaves}
    numbers = enumerate(trace.numbers)

    def operand(place: object, arrays: Any) -> object:
        if isinstance(place, NumberType):
            position, number = next(numbers)
            return builder.input(Input(TensorType(place.dtype, ()))) if position in lifted else number
        return next(arrays) if isinstance(place, TensorType) else place

    values: list[Any] = []
    for node, step in zip(trace.positions, trace.steps, strict=True):
        if isinstance(step, TensorType):
            values.append(inputs[node])
            continue
        signature, builder.location = step[0], node.place
        arrays = (_operand(values[position], signature) for position in step[1:])
        args = [operand(place, arrays) for place in signature.operands]
        is_hidden = hides and node.origin is not None and _has_numbers(signature, args)
        with builder.hiding(is_hidden, node.origin):
            values.append(_expand(builder, signature, args, len(values)))
    ends = (values[trace.positions[output]] for output in outputs)
    return builder.finish([x.token if isinstance(x, Results) else x for x in ends]), leaves


def _operand(value: Any, user: Signature) -> Any:
    return value.token if isinstance(value, Results) and user.op != prims.RESULT.name else value


def numbers_of(op: str, operands: Sequence[object], attrs: Mapping[str, object]) -> list[object]:
    """The numbers that an op is given to compute with, but for the coarse ones."""
    return [x for x in find_op(op).numbers(operands, attrs) if not is_coarse_number(x)]


def _has_numbers(signature: Signature, args: Sequence[object]) -> bool:
    op = signature.op
    return op in ("array", "size") or (op in ALL_OPS and bool(numbers_of(op, args, signature.attrs)))


def _expand(builder: Builder, signature: Signature, args: list[Any], position: int) -> Any:
    match signature.op:
        case "array":
            dtype, shape = signature.type
            return builder.constant(
                from_bytes(signature.attrs["data"], dtype).reshape(tuple(map(fixed, shape)))
            )
        case "watch":
            return args[0].apply(prims.WATCH, attrs=Tag(position))
        case "gradients":
            output: Value = args[0]
            ones = as_array(builder, 1, output.dtype).broadcast_to(output.shape)
            return [x.conjugated() for x in gradients([output], [ones], args[1:])]
        case "control":
            build = signature.attrs["build"]
            return build(builder, args)
        case "result":
            return args[0].values[signature.attrs["index"]]
        case "gradient":
            return args[0][signature.attrs["index"]]
    return apply_op(builder, signature.op, args, signature.attrs)
