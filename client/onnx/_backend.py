"""ONNX's backend interface, which sees each call's inputs and so can specialise on them."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from zyxc import _compile
from zyxc._arrays import conform
from zyxc._graph import Graph
from zyxc._program import Program
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadInputError, BadTypeError, BadValueError, Error
from zyxc.compiler.ir.ops.messages import counted, describe, unknown
from zyxc.onnx._model_file import ELEMENT_TYPES, Model, dtype_of
from zyxc.onnx._ranges import Ranges, SizeChoices, dimensions
from zyxc.onnx._structure import check_model
from zyxc.onnx._translate import required_inputs, specialise, translate

MOST_SPECIALISATIONS = 64


class Backend(base.Backend):
    """Runs ONNX models through zyxc."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether the model's ops and inputs are supported. A form of an op may still be refused by `run`."""
        try:
            cls.prepare(model, device, **options)
        except BadInputError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | str | os.PathLike[str], device: str = "CPU", **options: Any
    ) -> "PreparedModel":
        """Checks a model, or the file of one. `options` are the keywords of `zyxc.compile`."""
        if not cls.supports_device(device):
            raise BadValueError(f"the device must be 'CPU', not {describe(device)}")
        # ONNX's test runner passes its own settings, such as tolerances, along with these.
        keywords = {
            name: options[name] for name in ("target", "server", "numerics", "budget") if name in options
        }
        return PreparedModel(
            _as_model(model), options.get("sizes") or {}, partial(_compile.compile, **keywords)
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the newest opset or at `opset_version`."""
        names = [name for name in node.input if name]
        arrays = {name: np.asarray(x) for name, x in _by_name(inputs, names).items()}
        declared = [
            helper.make_tensor_value_info(name, ELEMENT_TYPES[DType.of(x.dtype)], x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)


class _Specialisation(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, bytes]
    program: Program

    def serves(self, arrays: Mapping[str, Array]) -> bool:
        return self.shapes == _shapes(arrays) and all(
            arrays[n].tobytes() == x for n, x in self.values.items()
        )


class PreparedModel(base.BackendRep):
    """One program over named sizes if the model allows it, and else one for each kind of call."""

    def __init__(self, model: Model, sizes: SizeChoices, compile: Callable[[Graph], Program]) -> None:
        check_model(model.proto)
        graph = model.proto.graph
        inputs = required_inputs(graph)
        self._model, self._sizes, self._compile = model, sizes, compile
        self._required = [x.name for x in inputs]
        self._declared = {x.name: x for x in graph.input}
        self._output_names = [x.name for x in graph.output]
        self._outputs = base.namedtupledict("Outputs", self._output_names)
        self._may_be_general = bool(Ranges.of(inputs, sizes).sizes)
        self._general: Program | None = None
        self._specialisations: list[_Specialisation] = []
        self._lock = threading.Lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for inputs in a list or a mapping."""
        arrays = {name: self._conform(name, x) for name, x in _by_name(inputs, self._required).items()}
        for name in self._required:
            if name not in arrays:
                raise BadValueError(f"input {describe(name)} is missing")
        with self._lock:
            program = self._general_for(arrays) or self._specialised_for(arrays)
        results = program(arrays)
        return self._outputs(*(results[name] for name in self._output_names))

    def _conform(self, name: str, value: object) -> Array:
        if name not in self._declared:
            raise BadValueError(unknown("input", name, self._declared))
        declared = self._declared[name]
        array = conform(name, value, dtype_of(declared.type.tensor_type.elem_type).numpy, None)
        dims = dimensions(declared)
        fits = len(dims) == array.ndim and all(
            dim == [size] or any(isinstance(x, str) for x in dim)
            for dim, size in zip(dims, array.shape, strict=True)
        )
        if declared.type.tensor_type.HasField("shape") and not fits:
            expected = describe(", ".join(" + ".join(map(str, dim)) for dim in dims))[1:-1]
            raise BadValueError(f"input {describe(name)}: expected shape ({expected}), not {array.shape}")
        return array

    def _general_for(self, arrays: Mapping[str, Array]) -> Program | None:
        if self._may_be_general:
            self._may_be_general = False
            # What is wrong with the model itself, specialising finds again.
            with suppress(BadInputError):
                self._general = self._compile(translate(self._model, self._sizes))
        if self._general is None or len(arrays) > len(self._required):
            return None
        return self._general if _takes(self._general, arrays) else None

    def _specialised_for(self, arrays: Mapping[str, Array]) -> Program:
        for specialisation in self._specialisations:
            if specialisation.serves(arrays):
                return specialisation.program
        graph, relied_on = specialise(self._model, arrays)
        values = {name: array.tobytes() for name, array in relied_on.items()}
        newest = _Specialisation(_shapes(arrays), values, self._compile(graph))
        self._specialisations = [newest, *self._specialisations[: MOST_SPECIALISATIONS - 1]]
        return newest.program


def _takes(program: Program, arrays: Mapping[str, Array]) -> bool:
    if any(program._forms[name].shape not in (None, array.shape) for name, array in arrays.items()):
        return False
    try:
        program._sizes().check(arrays, {})
    except BadInputError:
        return False
    return True


def _shapes(arrays: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _by_name(inputs: object, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, np.ndarray) else [inputs]
    if len(values) != len(names):
        raise BadValueError(f"the model takes {counted(len(names), 'input')}, not {len(values)}")
    return dict(zip(names, values, strict=True))


def _as_model(model: object) -> Model:
    if isinstance(model, onnx.ModelProto):
        # Translation waits for a call, and must not see changes that are made until then.
        return Model(copy.deepcopy(model))
    if not isinstance(model, str | os.PathLike):
        raise BadTypeError(f"a model must be a ModelProto or a path, not {type(model).__name__}")
    data = _compile.read_file(Path(model))
    try:
        return Model.parse(data, Path(model).absolute())
    except Error as error:
        raise error.at(os.fspath(model)) from None
