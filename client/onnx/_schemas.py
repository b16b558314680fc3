"""Holds a node to its op's schema, and finds the function body that the schema gives for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.typecheck.messages import counted, unknown
from zyxc.onnx._ops.microsoft.signatures import DOMAIN
from zyxc.onnx._unsupported import UnsupportedNodeError, UnsupportedTypeError
from zyxc.onnx._values import (
    SUB_BYTE_TYPES,
    dtype_name,
    element_type,
    label,
    type_name,
    typed,
)


def check_node(
    schema: OpSchema, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]
) -> None:
    """The schemas of ONNX Runtime's domain are zyxc's own, so a node that breaks one may still be valid."""
    try:
        _check_node(schema, inputs, attributes)
    except (BadTypeError, BadValueError) as error:
        if schema.domain != DOMAIN:
            raise
        kind = UnsupportedTypeError if isinstance(error, BadTypeError) else UnsupportedNodeError
        raise kind(str(error)) from None


def _check_node(
    schema: OpSchema, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]
) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise BadValueError(f"it cannot take {counted(len(inputs), 'input')}")
    formals, declared = schema.inputs, schema.attributes
    first_of_type: dict[str, Value] = {}
    for position, x in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if x is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise BadValueError(f"its input {formal.name!r} is missing")
        elif f"tensor({type_name(code := element_type(x))})" not in formal.types:
            raise BadTypeError(f"its input {formal.name!r} cannot be {dtype_name(code)}")
        elif not formal.is_homogeneous:
            refuse_sub_byte(x)
        elif element_type(first := first_of_type.setdefault(formal.type_str, x)) != code:
            raise BadTypeError(f"its inputs differ in dtype: {label(first)} and {label(x)}")
    for name, attribute in attributes.items():
        if name not in declared:
            raise BadValueError(unknown("attribute", name, declared))
        kind: Any = declared[name].type
        if attribute.type != kind.value:
            raise BadTypeError(f"attribute {name!r} must be of type {kind.name.lower()}")
    for name, attribute_schema in declared.items():
        if attribute_schema.required and name not in attributes:
            raise BadValueError(f"attribute {name!r} is missing")


def refuse_sub_byte(x: Value) -> None:
    """No schema says which output of `If`, `Loop` or `Scan` has which input's element type."""
    if (code := element_type(x)) in SUB_BYTE_TYPES:
        raise UnsupportedTypeError(f"passing {type_name(code)} to or from a subgraph is not supported")


def with_element_types(
    schema: OpSchema, inputs: Sequence[Value | None], results: Sequence[Value]
) -> list[Value]:
    """A result has the element type of under 8 bits that an input has, if the schema gives them the same."""
    pairs = zip(schema.inputs, inputs, strict=False)
    codes = {
        formal.type_str: element_type(x) for formal, x in pairs if x and element_type(x) in SUB_BYTE_TYPES
    }
    outputs = list(results)
    for position, (formal, y) in enumerate(zip(schema.outputs, results, strict=False)):
        if formal.type_str in codes:
            outputs[position] = typed(y, codes[formal.type_str])
    return outputs


def function_body(
    schema: OpSchema,
    opset: int,
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, AttributeProto],
) -> onnx.FunctionProto:
    """The body for `opset`, or else the nearest, with the schema's defaults as its own."""
    # The package's stubs lack these members.
    versions: list[int] = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if versions:
        call = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
        call.attribute.extend(attributes.values())
        types = [_type_proto(x).SerializeToString() for x in inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            data = build(_nearest(versions, opset), call.SerializeToString(), types)
        except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise BadValueError(" ".join(str(error).split())) from None
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(_nearest(versions, opset))  # type: ignore[attr-defined]
    else:
        data = b""
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise UnsupportedNodeError("it is not supported with these inputs and attributes")
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    return body


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(element_type(x), shape)
