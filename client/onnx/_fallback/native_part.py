"""A part that zyxc compiles. What ONNX Runtime gives it may have any shape, so the types follow from each call."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.typecheck.messages import describe
from zyxc.onnx._dimensions import SizeChoices, shape_env_of
from zyxc.onnx._fallback.partition import ModelPart
from zyxc.onnx._model_file import Model
from zyxc.onnx._specialisations import Compile, Specialisations
from zyxc.onnx._structure import _reads, place_of
from zyxc.onnx._translate import required_inputs, translate_once
from zyxc.onnx._unsupported import UnsupportedModelError, UnsupportedTypeError

_InputType: TypeAlias = tuple[int, tuple[int | str | None, ...]]
"""An element type and a shape."""


class NativePart:
    def __init__(
        self,
        part: ModelPart,
        model: Model,
        types: Mapping[str, onnx.TypeProto],
        sizes: SizeChoices,
        compile: Compile,
    ) -> None:
        self.part, self._model, self._sizes, self._compile = part, model, sizes, compile
        self._inferred = {name: types[name].tensor_type for name in part.inputs if name in types}
        self._kinds: dict[tuple[_InputType, ...], Specialisations] = {}

    def check(self) -> None:
        """Raises now if zyxc lacks the form of a node, as far as that shows without a call."""
        if len(self._inferred) == len(self.part.inputs):
            model = self._extract(
                onnx.ValueInfoProto(name=name, type=onnx.TypeProto(tensor_type=type))
                for name, type in self._inferred.items()
            )
            try:
                translate_once(model, self._sizes_of(model))
            except UnsupportedModelError:
                raise
            except BadInputError:
                return  # It may hold only for these sizes. Otherwise a call reports it.

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        kind = tuple(self._type_of(name, inputs[name]) for name in self.part.inputs)
        if kind not in self._kinds:
            declared = zip(self.part.inputs, kind, strict=True)
            model = self._extract(helper.make_tensor_value_info(name, *type) for name, type in declared)
            self._kinds.setdefault(kind, Specialisations(model, self._sizes_of(model), self._compile))
        return self._kinds[kind].run(inputs)

    def _extract(self, inputs: Iterable[onnx.ValueInfoProto]) -> Model:
        return replace(self._model, proto=self.part.extract(self._model.proto, inputs))

    def _sizes_of(self, model: Model) -> SizeChoices:
        names = shape_env_of(required_inputs(model.proto.graph), {}).sizes
        return {name: size for name, size in self._sizes.items() if name in names}

    def _type_of(self, name: str, value: object) -> _InputType:
        """Inference says which axes are fixed and which are alike, and is believed only where the value agrees."""
        if not isinstance(value, np.ndarray) or value.dtype.kind in "OSUc":
            reader = next(node for node in self.part.nodes if name in _reads(node))
            raise UnsupportedTypeError(f"{place_of(reader)}: the type of {describe(name)} is not supported")
        inferred = self._inferred.get(name)
        code = inferred.elem_type if inferred else helper.np_dtype_to_tensor_dtype(value.dtype)
        if inferred is None or len(inferred.shape.dim) != value.ndim:
            return code, (None,) * value.ndim
        dims = zip(inferred.shape.dim, value.shape, strict=True)
        return code, tuple(
            n if dim.HasField("dim_value") and dim.dim_value == n else dim.dim_param or None
            for dim, n in dims
        )
