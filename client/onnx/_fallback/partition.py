"""Decides which nodes of a model ONNX Runtime must run, and cuts the model into as few parts as that allows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.typecheck.messages import describe
from zyxc.onnx._structure import (
    Opsets,
    _reads,
    _subgraphs,
    find_function,
    find_schema,
    functions_of,
    in_order,
    op_name,
    opsets_of,
)
from zyxc.onnx._value_types import is_array

SHAPE_OPS = frozenset({"Shape", "Size"})
SHAPE_ARITHMETIC = frozenset(
    """Add Cast Ceil Concat Constant ConstantOfShape DequantizeLinear Div Equal Expand Floor Gather Greater Identity
    Less Max Min Mod Mul Neg Not Range ReduceProd Reshape Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)
"""On shapes and constants, these are repeated in each part that needs them. As an input, a shape would be data."""


@dataclass(frozen=True)
class ModelPart:
    is_compiled: bool
    nodes: Sequence[onnx.NodeProto]
    inputs: Sequence[str]
    initialisers: frozenset[str]
    outputs: Sequence[str]

    def extract(self, whole: onnx.ModelProto, inputs: Iterable[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """As a model of its own, with no types for its outputs. A call may replace the same initialisers."""
        graph = helper.make_graph(
            self.nodes,
            "part",
            [*inputs, *(x for x in whole.graph.input if x.name in self.initialisers)],
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [x for x in whole.graph.initializer if x.name in self.initialisers],
            sparse_initializer=[
                x for x in whole.graph.sparse_initializer if x.values.name in self.initialisers
            ],
        )
        return onnx.ModelProto(
            ir_version=whole.ir_version,
            opset_import=whole.opset_import,
            graph=graph,
            functions=whole.functions,
        )


class Partitioner:
    def __init__(self, model: onnx.ModelProto, types: Mapping[str, onnx.TypeProto]) -> None:
        graph = model.graph
        self._types, self._functions, self._opsets = types, functions_of(model), opsets_of(model.opset_import)
        self._outputs = {x.name for x in graph.output}
        self._sparse = {x.values.name for x in graph.sparse_initializer}
        self._initialisers = {x.name for x in graph.initializer} | self._sparse
        self.nodes = _needed(in_order(graph.node), self._outputs)
        """Those that an output needs, in order. Elsewhere, a node is its position here."""
        defined = {*self._initialisers, *(x.name for x in graph.input), *_made(self.nodes)}
        if undefined := {*self._outputs, *_read(self.nodes)} - defined:
            raise BadValueError(f"nothing defines {describe(min(undefined))}")

    def lacking(self) -> set[int]:
        """The nodes whose ops or types zyxc lacks. Some forms of other ops show only when they are translated."""
        return {
            number
            for number, node in enumerate(self.nodes)
            if self._missing_ops(node) or any(map(self._is_foreign, (*_reads(node), *node.output)))
        }

    def ops_of(self, numbers: Iterable[int]) -> list[str]:
        """For a message. Of a loop or a function, it names the ops within that are to blame."""
        nodes = (self.nodes[number] for number in numbers)
        return sorted({name for node in nodes for name in self._missing_ops(node) or [op_name(node)]})

    def parts(self, foreign: Collection[int]) -> list[ModelPart]:
        """Each node goes to the earliest part of its kind, and the kinds alternate."""
        repeated: list[onnx.NodeProto] = []
        settled = set(self._initialisers)
        stage_of: dict[str, int] = {}
        stages: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        for number, node in enumerate(self.nodes):
            stage = max((stage_of.get(name, 0) for name in _read([node])), default=0)
            if number not in foreign and self._may_repeat(node, settled):
                repeated.append(node)
                settled.update(node.output)
            else:
                stage += stage % 2 != (number in foreign)
                stages[stage].append(node)
            stage_of |= dict.fromkeys(node.output, stage)
        parts, wanted = [], set(self._outputs)
        for stage, own in sorted(stages.items(), reverse=True):
            nodes = [*_needed(repeated, _read(own)), *own]
            outside = set(_read(nodes)).difference(_made(nodes))
            inputs, outputs = sorted(outside - self._initialisers), [x for x in _made(own) if x in wanted]
            parts.append(
                ModelPart(
                    stage % 2 == 0, in_order(nodes), inputs, frozenset(outside & self._initialisers), outputs
                )
            )
            wanted.update(inputs)
        return parts[::-1]

    def _may_repeat(self, node: onnx.NodeProto, settled: set[str]) -> bool:
        name = op_name(node)
        follows = name in SHAPE_OPS or (name in SHAPE_ARITHMETIC and settled.issuperset(_read([node])))
        return follows and self._outputs.isdisjoint(node.output)

    def _is_foreign(self, name: str) -> bool:
        return name in self._sparse or (name in self._types and not is_array(self._types[name]))

    def _missing_ops(self, node: onnx.NodeProto) -> set[str]:
        missing, called = set(), set()
        pending: list[tuple[onnx.NodeProto, Opsets]] = [(node, self._opsets)]
        while pending:
            node, opsets = pending.pop()
            pending += [(inner, opsets) for graph in _subgraphs(node) for inner in graph.node]
            if (function := find_function(node, self._functions)) is None:
                if find_schema(node, opsets) is None:
                    missing.add(op_name(node))
            elif id(function) not in called:
                called.add(id(function))
                pending += [
                    (inner, {**opsets, **opsets_of(function.opset_import)}) for inner in function.node
                ]
        return missing


def _read(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in _reads(node) if name]


def _made(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def _needed(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of the ordered nodes from which the named values follow."""
    wanted, needed = set(names), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            needed.append(node)
            wanted.update(_read([node]))
    return needed[::-1]
