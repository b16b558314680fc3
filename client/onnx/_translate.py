"""Translates an ONNX model to a graph, with its large tensors as frozen inputs and the others as private constants."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import onnx
from onnx import AttributeProto

from zyxc._api.arrays import digest_of
from zyxc._api.graph import UserGraph
from zyxc._api.reserved_names import RANDOM_KEY
from zyxc._shapes.env import ShapeEnv
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.coarse import is_coarse
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadValueError, Error, TooLargeError
from zyxc.compiler.ir.graph import MOST_INLINE_ELEMENTS, Input, NamedGraph, TensorType
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.ir.typecheck.extents import check_limits
from zyxc.compiler.ir.typecheck.messages import counted, describe
from zyxc.onnx._dimensions import SizeChoices, input_type, shape_env_of
from zyxc.onnx._expansion import DEEPEST_NESTING, Expansion
from zyxc.onnx._folding import Folder, UnknownError, VaryingError
from zyxc.onnx._found_sizes import SPARE_ROOM, DataShapeEnv, FoundSizes, with_lengths
from zyxc.onnx._model_file import Model
from zyxc.onnx._ops.context import Lowering, NodeContext, unsupported
from zyxc.onnx._outline import ModelFile
from zyxc.onnx._schemas import check_node, function_body, refuse_sub_byte, with_element_types
from zyxc.onnx._structure import (
    Opsets,
    check_model,
    find_function,
    find_lowering,
    find_schema,
    functions_of,
    in_order,
    opsets_of,
    place_of,
)
from zyxc.onnx._unsupported import UnsupportedModelError, UnsupportedNodeError
from zyxc.onnx._value_types import passes_inference
from zyxc.onnx._values import SUB_BYTE_TYPES, dtype_of, named, sub_byte_tensors, typed

_signature = cache(inspect.signature)


class ModelTranslation(NamedTuple):
    graph: UserGraph
    """With the model's weights as its constants."""
    relied_on: frozenset[str]
    """The inputs for whose given values alone the graph holds."""
    branching: frozenset[str]
    """The sizes on which the model branches, where the graph holds for one side."""
    read: frozenset[str]
    """The inputs and weights whose values it looked at."""
    finds_sizes: bool
    """Whether it has sizes that depend on data."""


def open_model(file: ModelFile) -> Model:
    """The model in an .onnx file, if all its ops are supported."""
    try:
        model = Model.parse(file)
        check_model(model.proto)
        return model.holding_external()
    except Error as error:
        raise error.at(file.place) from None


def read_model(path: Path, sizes: SizeChoices) -> UserGraph:
    """For a command that needs the one graph of an .onnx file."""
    model = open_model(ModelFile.read(path))
    try:
        return translate_once(model, sizes).graph
    except Error as error:
        raise error.at(str(path)) from None


def translate_once(model: Model, sizes: SizeChoices) -> ModelTranslation:
    """Without a call's inputs. The error is an `UnknownError` if to know them would help."""
    inputs = required_inputs(model.proto.graph)
    named_sizes = shape_env_of(inputs, sizes).sizes
    for x in inputs:
        if not x.type.tensor_type.HasField("shape"):
            raise UnknownError(f"input {describe(x.name)} has no declared rank")
    try:
        return translate(model, sizes)
    except BadValueError as error:
        # Shapes may agree for some sizes only, as where a U-Net halves a side and doubles it again.
        usual = {name: typical(size) for name, size in named_sizes.items()}
        if isinstance(error, UnknownError) or usual == named_sizes or not _may_translate(model, usual, error):
            raise
        raise VaryingError(f"{error}: choose one value for each size with --size or sizes=") from None


def _may_translate(model: Model, usual: SizeChoices, problem: Error) -> bool:
    """Whether some sizes may be free of the `problem` that named ones have."""
    try:
        translate(model, usual)
    except UnknownError:
        return True
    except Error as error:
        # The typical sizes need not fit each other, as where two inputs of a product have unnamed axes.
        has_sizes = str(error) != str(problem) and not isinstance(problem, UnsupportedModelError)
        return has_sizes and passes_inference(model.proto)
    return True


def translate(
    model: Model,
    sizes: Mapping[str, object],
    arrays: Mapping[str, Array] | None = None,
    spare_room: int | None = SPARE_ROOM,
) -> ModelTranslation:
    """For every call whose symbolic dimensions lie within their ranges. It may rely on `arrays`' values."""
    inputs, arrays = required_inputs(model.proto.graph), arrays or {}

    return _settled(model, shape_env_of(inputs, sizes), inputs, arrays, spare_room)


def specialise(
    model: Model, arrays: Mapping[str, Array], spare_room: int | None = SPARE_ROOM
) -> ModelTranslation:
    """For inputs of just these shapes."""
    return _settled(model, ShapeEnv(), (), arrays, spare_room)


def _settled(
    model: Model,
    start: ShapeEnv[str],
    declared: Sequence[onnx.ValueInfoProto],
    arrays: Mapping[str, Array],
    spare_room: int | None,
) -> ModelTranslation:
    """If the ops cannot take the sizes that a call finds, the graph relies on the values that those come from."""
    latest = DataShapeEnv(**vars(start))

    def translate_in(env: ShapeEnv[str]) -> ModelTranslation:
        nonlocal latest
        latest = cast(DataShapeEnv, env)
        types = {name: _type_of(x) for name, x in arrays.items()}
        types |= {x.name: input_type(x, env) for x in declared}
        return _Translator(model, latest, types, arrays, spare_room).translate()

    try:
        # Each layer of a deep network may narrow a range, and there is no call whose sizes could be fixed instead.
        return latest.settle(translate_in, limit=None)
    except BadValueError:
        if not latest.found:
            raise
    return _settled(model, start, declared, arrays, None)


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs without an initialiser."""
    initialised = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initialised]
    for value in inputs:
        try:
            if not value.type.HasField("tensor_type"):
                raise UnsupportedNodeError(
                    "only dense tensors are supported, and no sequences, maps or optionals"
                )
            dtype_of(value.type.tensor_type.elem_type)
        except Error as error:
            raise error.at(f"input {describe(value.name)}") from None
    return inputs


@dataclass(frozen=True)
class _GraphScope:
    values: ChainMap[str, Value]
    opsets: Opsets
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Those of the call, within a function."""
    absent: frozenset[str] = frozenset()
    """The function's inputs that the call leaves out."""
    depth: int = 0
    is_standard: bool = False
    """Whether it is the body of one of ONNX's own ops, whose constants come from the standard or from attributes."""

    def find(self, name: str) -> Value:
        if name not in self.values:
            raise BadValueError(f"nothing defines {describe(name)}")
        return self.values[name]


class _Translator:
    def __init__(
        self,
        model: Model,
        env: DataShapeEnv,
        types: Mapping[str, TensorType],
        arrays: Mapping[str, Array],
        spare_room: int | None,
    ) -> None:
        self._model, self._env, self._types = model, env, types
        self._functions = functions_of(model.proto)
        self._builder = Builder()
        self._names: list[str] = []
        self._weights: dict[str, Array] = {}
        self._bounds: dict[str, tuple[int, int]] = {}
        self._built_in: dict[str, str] = {}
        self._places: dict[int, str] = {}
        self._expansion = Expansion(partial(find_function, functions=self._functions))
        self._softmaxes: dict[int, Value] = {}
        self._private: dict[int, tuple[onnx.TensorProto, Value]] = {}
        """By the identity of the tensor, so that all the steps of a loop share it."""
        self._folder = Folder(self._builder, env, self._names, ChainMap(self._weights, dict(arrays)))
        self._found = FoundSizes(self._folder, env, types.values(), spare_room)
        self._key: Value | None = None
        self._streams = 0

    def translate(self) -> ModelTranslation:
        graph, types = self._model.proto.graph, self._types
        output_names = [str(output.name) for output in graph.output]
        sub_byte = sub_byte_tensors(graph)
        values: dict[str, Value] = {
            name: named(self._input(name, Input(type), sub_byte.get(name)), name)
            for name, type in types.items()
        }
        scope = _GraphScope(ChainMap(values), opsets_of(self._model.proto.opset_import))
        outputs = with_lengths(dict(zip(output_names, self._graph(graph, scope), strict=True)))
        finished = self._builder.finish(list(outputs.values()))
        graph_with_names = NamedGraph(finished, tuple(self._names), tuple(outputs), self._places)
        relied_on = frozenset(self._folder.relied_on & types.keys())
        bounds = self._bounds | dict.fromkeys(self._folder.pinned_zeros, (0, 0))
        translated = UserGraph(graph_with_names, self._weights, bounds, self._built_in)
        read = frozenset(self._folder.read)
        return ModelTranslation(translated, relied_on, self._env.branching, read, bool(self._env.found))

    def _input(self, name: str, spec: Input, code: int | None) -> Value:
        check_limits(spec.type)
        self._names.append(str(name))
        if code not in SUB_BYTE_TYPES:
            return self._builder.input(spec)
        self._bounds[name] = SUB_BYTE_TYPES[code].bounds
        return typed(self._builder.input(spec), code)

    def _new_key(self, seed: float | None) -> Value:
        self._streams += 1
        self._key = self._key or self._input(RANDOM_KEY, Input(TensorType(DType.UINT64, (2,))), None)
        if seed is None:
            return self._key + self._builder.constant(np.array([0, self._streams], np.uint64))
        # As floats, the numbers of two streams lie too far apart for any number of calls to bridge.
        start = self._builder.private(np.array([seed, self._streams], np.float64).view(np.uint64))
        return start + self._key * self._builder.constant(np.array([0, 1], np.uint64))

    def _tensor(self, name: str, tensor: onnx.TensorProto, is_initialiser: bool, scope: _GraphScope) -> Value:
        array = self._model.read(tensor)
        if array.size <= MOST_INLINE_ELEMENTS:
            if is_initialiser:
                self._built_in.setdefault(str(name), digest_of(array))
            # A bias starts at 0 and a zero point may be 1 by chance. Such a model must share its successor's plan.
            may_be_trained = (is_initialiser and array.ndim > 0) or array.dtype in (np.int8, np.uint8)
            if scope.is_standard or (is_coarse(array) and not may_be_trained):
                return typed(self._builder.constant(array), tensor.data_type)
            private = self._private.setdefault(id(tensor), (tensor, self._builder.private(array)))[1]
            return typed(private, tensor.data_type)
        name = str(name)
        while name in self._names:  # Subgraphs and functions have names of their own.
            name = f"{name}#{len(self._names)}"
        self._weights[name] = array
        return self._input(name, Input(_type_of(array), frozen=True), tensor.data_type)

    def _graph(self, graph: onnx.GraphProto, scope: _GraphScope) -> list[Value]:
        if graph.sparse_initializer:
            raise unsupported("a sparse initialiser")
        for tensor in graph.initializer:
            if tensor.name not in scope.values.maps[0]:
                scope.values[tensor.name] = named(self._tensor(tensor.name, tensor, True, scope), tensor.name)
        self._nodes(graph.node, scope)
        return [scope.find(output.name) for output in graph.output]

    def _subgraph(self, outer: _GraphScope, graph: onnx.GraphProto, args: Sequence[Value]) -> list[Value]:
        if len(args) != len(graph.input):
            raise BadValueError(f"its subgraph takes {counted(len(graph.input), 'input')}, not {len(args)}")
        values = outer.values.new_child({x.name: arg for x, arg in zip(graph.input, args, strict=True)})
        results = self._graph(graph, replace(outer, values=values, depth=outer.depth + 1))
        for x in results:
            refuse_sub_byte(x)
        return results

    def _nodes(self, nodes: Sequence[onnx.NodeProto], scope: _GraphScope) -> None:
        self._expansion.add(max(len(nodes), 1))
        if scope.depth > DEEPEST_NESTING:
            raise _NestingError
        for node in in_order(nodes):
            first, place = len(self._builder.nodes), place_of(node)
            try:
                with self._builder.at(place if scope.depth and not scope.is_standard else None):
                    scope.values.update(self._outputs(node, scope))
            except _NestingError:
                if scope.depth:
                    raise
                problem = f"a function calls itself, or they nest more than {DEEPEST_NESTING} deep"
                raise TooLargeError(f"{place}: {problem}") from None
            except Error as error:
                raise error.at(place) from error.__cause__
            if not scope.depth:
                self._places.update(dict.fromkeys(range(first, len(self._builder.nodes)), place))

    def _outputs(self, node: onnx.NodeProto, scope: _GraphScope) -> dict[str, Value]:
        wanted = max((position + 1 for position, name in enumerate(node.output) if name), default=0)
        results = self._apply(node, wanted, scope)
        outputs: dict[str, Value] = {
            name: named(x, name)
            for name, x in zip(node.output, results, strict=False)
            if name and x is not None
        }
        for name in filter(None, node.output):
            if name not in outputs:
                raise unsupported(f"its output {describe(name)}")
            check_limits(outputs[name].type)
        return outputs

    def _apply(self, node: onnx.NodeProto, wanted: int, scope: _GraphScope) -> Sequence[Value | None]:
        inputs = [scope.find(name) if name and name not in scope.absent else None for name in node.input]
        attributes = _resolve(node.attribute, scope.attributes)
        if (function := find_function(node, self._functions)) is not None:
            self._expansion.foresee(self._expansion.least_of(function))
            return self._call(function, inputs, attributes, scope)
        if (schema := find_schema(node, scope.opsets)) is None:
            raise unsupported("the op")
        check_node(schema, inputs, attributes)
        if schema.name == "Constant" and "value" in attributes and wanted:
            return [self._tensor(node.output[0], attributes["value"].t, False, scope)]
        if lowering := find_lowering(schema):
            run = partial(self._subgraph, scope)
            site = NodeContext(
                self._builder,
                self._folder,
                self._env,
                self._softmaxes,
                schema.since_version,
                wanted,
                run,
                self._expansion,
                self._found,
                self._new_key,
            )
            with self._builder.hiding(schema.name == "Constant" and not scope.is_standard):
                if (results := self._lower(lowering, site, inputs, attributes)) is not None:
                    return with_element_types(schema, inputs, results)
        body = function_body(schema, scope.opsets[schema.domain], node, inputs, attributes)
        return self._call(body, inputs, attributes, replace(scope, is_standard=True))

    def _lower(
        self,
        lowering: Lowering,
        site: NodeContext,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
    ) -> Sequence[Value] | None:
        keywords = {key: self._attribute(attribute) for key, attribute in attributes.items()}
        try:
            _signature(lowering).bind(site, *inputs, **keywords)
        except TypeError:
            raise unsupported(
                f"its form in opset {site.version}, with attributes {sorted(keywords)},"
            ) from None
        try:
            results = lowering(site, *inputs, **keywords)
        except Error:
            raise
        except (ArithmeticError, LookupError, ValueError) as error:
            # Schemas do not say how the lengths and ranks of a node's settings must agree.
            types = ", ".join(str(x.type) for x in inputs if x is not None)
            raise BadValueError(f"its attributes and its inputs ({types}) do not fit together") from error
        return [results] if isinstance(results, Value) else results

    def _attribute(self, attribute: AttributeProto) -> object:
        if attribute.type == AttributeProto.TENSOR:
            if attribute.t.data_type in SUB_BYTE_TYPES:
                raise unsupported("an attribute of integers of under 8 bits")
            return self._model.read(attribute.t)
        if attribute.type == AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)

    def _call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        outer: _GraphScope,
    ) -> list[Value | None]:
        values = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        scope = _GraphScope(
            ChainMap(values),
            {**outer.opsets, **opsets_of(function.opset_import)},
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            frozenset(function.input).difference(values),
            outer.depth + 1,
            outer.is_standard,
        )
        self._nodes(function.node, scope)
        return [scope.values.get(name) for name in function.output]


class _NestingError(Exception):
    """Passes the nested nodes by, whose places would fill the message."""


def _resolve(
    attributes: Sequence[AttributeProto], of_call: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    """A node's attributes, with those of its function's call in the place of references."""
    resolved = {}
    for attribute in attributes:
        if not attribute.ref_attr_name:
            resolved[attribute.name] = attribute
        elif attribute.ref_attr_name in of_call:
            renamed = resolved[attribute.name] = AttributeProto()
            renamed.CopyFrom(of_call[attribute.ref_attr_name])
            renamed.name = attribute.name
    return resolved


def _type_of(array: Array) -> TensorType:
    return TensorType(DType.of(array.dtype), array.shape)
