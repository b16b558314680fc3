"""The Program that `zyxc.compile` gives for a model of which ONNX Runtime runs some nodes."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from zyxc._api.arrays import conform
from zyxc._api.program import ArraySpec, Program, require_mapping
from zyxc.compiler.ir.errors import BadValueError, Error
from zyxc.compiler.ir.typecheck.messages import describe, unknown
from zyxc.compiler.plan import SizeRange
from zyxc.onnx._dimensions import SizeChoices, check_shape, declared_shape, shape_env_of
from zyxc.onnx._fallback.runner import PartRunner
from zyxc.onnx._model_file import Model
from zyxc.onnx._outline import ModelFile
from zyxc.onnx._specialisations import Compile
from zyxc.onnx._value_types import is_array
from zyxc.onnx._values import dtype_of


def program_in_parts(file: ModelFile, sizes: SizeChoices, compile: Compile, cause: Error) -> Program:
    try:
        model = Model.parse(file).holding_external()
        shape_env_of(model.proto.graph.input, sizes)
        runner = PartRunner(model, sizes, compile, cause)
    except Error as error:
        if str(error).startswith(f"{file.place}: "):  # It repeats `cause`.
            raise
        raise error.at(file.place) from None
    return ProgramInParts(runner, file.place)


class ProgramInParts(Program):
    """It has no plan of its own. Strings, sequences and maps are passed as ONNX Runtime passes them."""

    def __init__(self, runner: PartRunner, place: str) -> None:
        self.runner, self._place = runner, place
        graph = runner.model.proto.graph
        initialised = {x.name for x in graph.initializer}
        self._declared = {x.name: x for x in graph.input}
        self._required = {x.name: x for x in graph.input if x.name not in initialised}
        self._narrow_floats = {x.name: x.dtype for x in self.outputs if x.dtype.name.startswith("float8")}
        """ONNX Runtime gives their bits."""

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        return tuple(map(_spec, self._required.values()))

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        """As the model declares them. What is no array of numbers has the dtype `object`."""
        return tuple(map(_spec, self.runner.model.proto.graph.output))

    @property
    def sizes(self) -> dict[str, SizeRange]:
        """Empty, because no size is out of range."""
        return {}

    @property
    def report(self) -> dict[str, Any]:
        raise self._refusal("there is no one plan to report on")

    def bind(self, weights: Mapping[str, Any]) -> Program:
        raise self._refusal("its weights cannot be replaced")

    def save(self, path: str | os.PathLike[str], weights: bool = False) -> None:
        raise self._refusal("there is no one plan to save")

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, *, sizes: Mapping[str, int] | None = None
    ) -> dict[str, Any]:
        if sizes:
            raise BadValueError("the sizes of this model follow from the shapes of its inputs alone")
        given = {} if inputs is None else require_mapping(inputs, "inputs")
        values = {name: self._read(name, x) for name, x in given.items()}
        for name, declared in self._required.items():
            if name not in values and not declared.type.HasField("optional_type"):
                raise BadValueError(f"input {describe(name)} is missing")
        outputs = self.runner.run(values)
        for name, dtype in self._narrow_floats.items():
            outputs[name] = outputs[name].view(dtype)
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramInParts, (self.runner, self._place)

    def __repr__(self) -> str:
        return f"<zyxc.Program of {self._place}, with parts in ONNX Runtime>"

    def _read(self, name: str, value: Any) -> Any:
        if (declared := self._declared.get(name)) is None:
            raise BadValueError(unknown("input", name, self._required))
        if is_array(declared.type):
            value = conform(name, value, dtype_of(declared.type.tensor_type.elem_type).numpy, None)
        if declared.type.HasField("tensor_type"):
            check_shape(declared, np.shape(value))
        return value

    def _refusal(self, problem: str) -> Error:
        return BadValueError(f"{self._place}: {problem}, since parts of the model run in ONNX Runtime")


def _spec(value: onnx.ValueInfoProto) -> ArraySpec:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    return ArraySpec(value.name, dtype, declared_shape(value) if tensor.HasField("shape") else ("...",))
