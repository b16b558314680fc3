"""Finds the types of a model's values by ONNX's own inference, which also knows the ops that zyxc lacks."""

import copy
from contextlib import suppress

import onnx
from onnx import helper

from zyxc.onnx._values import ELEMENT_TYPES, SUB_BYTE_TYPES

_HELD_TYPES = {*ELEMENT_TYPES.values(), *SUB_BYTE_TYPES}
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def infer_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """By name, for the main graph. A value is left out if not even its element type is known."""
    graph = (bare := _without_large_tensors(model)).graph
    with suppress(*_REFUSALS):
        graph = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    types = {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in graph.initializer}
    values = (*graph.value_info, *graph.output, *graph.input)
    return types | {x.name: x.type for x in values if is_known(x.type)}


def passes_inference(model: onnx.ModelProto) -> bool:
    """Whether ONNX finds no shapes that disagree for all sizes."""
    try:
        onnx.shape_inference.infer_shapes(_without_large_tensors(model), strict_mode=True)
    except _REFUSALS:
        return False
    return True


def _without_large_tensors(model: onnx.ModelProto) -> onnx.ModelProto:
    bare = copy.deepcopy(model)
    graph, inputs = bare.graph, {x.name for x in model.graph.input}
    del graph.initializer[:]
    for tensor in model.graph.initializer:
        if tensor.name in inputs:
            continue
        if tensor.external_data:  # An outline lacks its data.
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        else:
            graph.initializer.append(tensor)
    return bare


def is_known(type: onnx.TypeProto) -> bool:
    kind = type.WhichOneof("value")
    return bool(type.tensor_type.elem_type) if kind == "tensor_type" else kind is not None


def is_array(type: onnx.TypeProto) -> bool:
    """Whether zyxc can hold such a value."""
    return type.tensor_type.elem_type in _HELD_TYPES
