"""Takes a graph's private constants out of it, before it is hashed or sent. They become frozen inputs.

What follows from constants alone is computed here, as the compiler would have folded it. Otherwise the product
of two private scalars would be an array as large as whatever it scales. The result's structure depends on no
private value: an array counts as a repeated scalar only if it is a view of one, and equal values stay apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.canonical import Canonical, canonicalize
from zyxc.compiler.ir.dtypes import BYTES, Array
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import MOST_FOLDED_ELEMENTS, Graph, Input, Node, Role, TensorType
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.reference import evaluate_node
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.ir.unmarking import unmark


class Concealed(NamedTuple):
    canonical: Canonical
    """The origins of the new inputs follow those of the written ones."""
    values: Mapping[int, Array]
    """Those of the new inputs, by position in the canonical graph."""


@dataclass(frozen=True, eq=False)
class _Known:
    array: Array
    """Without axes, if the node repeats one value."""
    is_private: bool

    @classmethod
    def of(cls, array: Array, is_private: bool) -> "_Known":
        return cls(array.reshape(()) if array.size == 1 else array, is_private)


@without_cycle_collection()
def conceal(graph: Graph) -> Concealed:
    """The canonical graph that may leave this process, and the values that stay behind."""
    if not any(node.op is prims.PRIVATE for node in graph.nodes):
        return Concealed(canonicalize(graph), {})
    rules, (graph, written) = graph.rules, unmark(graph)
    known = _fold(graph.nodes)
    builder = Builder(graph.inputs)
    inputs: dict[_Known, Value] = {}
    copies: dict[int, Value] = {}
    origins: list[int] = []

    def value(id: int) -> Value:
        if id in copies:
            return copies[id]
        own, type = known[id], graph.nodes[id].type
        if own not in inputs:
            inputs[own] = builder.input(Input(TensorType(type.dtype, own.array.shape), frozen=True))
        return inputs[own].broadcast_to(type.shape)

    for id, node in enumerate(graph.nodes):
        if id not in known or not known[id].is_private:
            copies[id] = builder.add(node._replace(args=tuple(value(arg).id for arg in node.args)))
            origins += [written[id]] * (len(builder.nodes) - len(origins))
    outputs = []
    for id in graph.outputs:
        outputs.append(value(id))
        origins += [written[id]] * (len(builder.nodes) - len(origins))

    canonical = canonicalize(replace(builder.finish(outputs), rules=rules))
    arrays = dict(enumerate((own.array for own in inputs), len(graph.inputs)))
    values = {n: arrays[origin] for n, origin in enumerate(canonical.input_origins) if origin in arrays}
    return Concealed(
        replace(canonical, node_origins=tuple(origins[n] for n in canonical.node_origins)), values
    )


def _fold(nodes: Sequence[Node]) -> dict[int, _Known]:
    """The values of the nodes that are small or repeat one value, and follow from constants alone."""
    known: dict[int, _Known] = {}
    for id, node in enumerate(nodes):
        if node.op in (prims.CONSTANT, prims.PRIVATE):
            known[id] = _Known.of(evaluate_node(node, ()), node.op is prims.PRIVATE)
        elif node.args and node.op.role is not Role.CONTROL and all(arg in known for arg in node.args):
            types = [nodes[arg].type for arg in node.args]
            if (result := _evaluate(node, types, [known[arg] for arg in node.args])) is not None:
                known[id] = result
    return known


def _evaluate(node: Node, types: Sequence[TensorType], args: Sequence[_Known]) -> _Known | None:
    repeats = all(arg.array.ndim == 0 for arg in args)
    if node.op is prims.ASTYPE and types[0].dtype in BYTES and args[0].is_private:
        return None  # Its dtype is how the rules know that a zero point lies among the codes.
    if any(isinstance(symbol, LocalSize) for symbol in node.symbols):
        return None
    if repeats and node.op.is_free_view:
        return args[0]
    if repeats and node.op.role is Role.ELEMENTWISE:
        arrays = [arg.array.reshape(1) for arg in args]
    elif (
        node.op is not prims.BROADCAST_TO
        and not node.has_named_size
        and all(map(_is_small, (node.type, *types)))
    ):
        shapes = (tuple(map(fixed, type.shape)) for type in types)
        arrays = [np.broadcast_to(arg.array, shape) for arg, shape in zip(args, shapes, strict=True)]
    else:
        return None
    try:
        return _Known.of(
            np.array(evaluate_node(node, arrays), order="C"), any(arg.is_private for arg in args)
        )
    except BadInputError:
        return None  # An index or exponent is out of range. The plan's checks report it.


def _is_small(type: TensorType) -> bool:
    return isinstance(type.elements, int) and 0 < type.elements <= MOST_FOLDED_ELEMENTS
