"""Describes a model and its inputs and outputs in the words of ONNX Runtime."""

from dataclasses import dataclass

import onnx

from zyxc.onnx._value_types import infer_types, is_known
from zyxc.onnx._values import type_name

NO_VERSION = 2**63 - 1
"""What ONNX Runtime reports for a model that states none."""


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a session."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]

    @classmethod
    def _of(cls, value: onnx.ValueInfoProto) -> "NodeArg":
        return cls(value.name, _spell(value.type), _shape(value.type))


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says of itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else NO_VERSION,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def outputs_of(model: onnx.ModelProto) -> list[NodeArg]:
    """With what inference adds to their declarations, but for the names that it makes up."""
    if all(is_known(x.type) and _shape(x.type) and None not in _shape(x.type) for x in model.graph.output):
        return [NodeArg._of(x) for x in model.graph.output]
    types, graph = infer_types(model), model.graph
    names = {size for x in (*graph.input, *graph.value_info, *graph.output) for size in _shape(x.type)}
    outputs = []
    for x in graph.output:
        type = types.get(x.name, x.type)
        shape = [size if isinstance(size, int) or size in names else None for size in _shape(type)]
        outputs.append(NodeArg(x.name, _spell(type), shape))
    return outputs


def _shape(type: onnx.TypeProto) -> list[int | str | None]:
    dims = type.tensor_type.shape.dim
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in dims
    ]


def _spell(type: onnx.TypeProto) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spell(type.sequence_type.elem_type)})"
        case "map_type":
            return f"map({type_name(type.map_type.key_type)},{_spell(type.map_type.value_type)})"
        case "optional_type":
            return f"optional({_spell(type.optional_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({type_name(type.sparse_tensor_type.elem_type)})"
    return f"tensor({type_name(type.tensor_type.elem_type)})"
