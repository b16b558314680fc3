"""Compiles a model: at once if one plan serves it, and else as each kind of call comes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from zyxc._api.program import ArraySpec, Program, other_weights, require_mapping
from zyxc._precision.tolerance import ErrorBudget
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError, Error
from zyxc.compiler.ir.graph import MOST_INLINE_ELEMENTS
from zyxc.compiler.ir.typecheck.messages import describe
from zyxc.compiler.plan import SizeRange
from zyxc.onnx._beyond_plan import allow_calls_beyond
from zyxc.onnx._dimensions import SizeChoices, declared_shape, shape_env_of
from zyxc.onnx._folding import UnknownError, VaryingError
from zyxc.onnx._model_file import Model
from zyxc.onnx._outline import ModelFile
from zyxc.onnx._specialisations import Compile, Specialisations
from zyxc.onnx._translate import required_inputs, translate_once
from zyxc.onnx._translation_cache import TranslationCache
from zyxc.onnx._values import dtype_of


def compile_model(
    model: Model,
    place: str,
    sizes: SizeChoices,
    compile: Compile,
    error_budget: ErrorBudget | None,
    one_plan: bool = False,
    cache: TranslationCache | None = None,
) -> Program:
    has_range = isinstance(sizes, Mapping) and any(isinstance(x, list | tuple) for x in sizes.values())
    try:
        translation = translate_once(model, sizes)
    except Error as error:
        if one_plan or not isinstance(error, UnknownError) or (isinstance(error, VaryingError) and has_range):
            raise error.at(place) from None
        reason = str(error)
    else:
        if one_plan or has_range or not translation.branching:
            program, constants = (
                compile(translation.graph, error_budget=error_budget),
                translation.graph._constants,
            )
            if cache and model.is_traceable:
                cache.remember(program, constants, model.held, translation.read)
            allow_calls_beyond(program, _without_bound(model, program), constants, sizes, compile)
            return program
        names = " and ".join(map(describe, sorted(translation.branching)))
        reason = f"the model branches on {names}: choose one value, or a range on one side, with sizes="
    return DeferredProgram(Specialisations(model, sizes, compile, error_budget), place, reason)


def _without_bound(model: Model, program: Program) -> ModelFile:
    """`model` is of no use afterwards: to copy it would double the memory that its weights take."""
    for tensor in model.proto.graph.initializer:
        if tensor.name in program._inputs and tensor.name in program._attachment.weights:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type))
    return ModelFile(model.path, model.proto.SerializeToString(), model.held)


class DeferredProgram(Program):
    """Stands for all the programs of a model that no one plan serves, and so has no plan of its own."""

    def __init__(self, specialisations: Specialisations, place: str, reason: str) -> None:
        self._specialisations, self._place, self._reason = specialisations, place, reason

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        weights = (
            ArraySpec(name, dtype_of(tensor.data_type).numpy, tuple(tensor.dims), frozen=True)
            for name, tensor in self._specialisations.initialisers.items()
            if math.prod(tensor.dims) > MOST_INLINE_ELEMENTS
        )
        return (*map(_spec, self._specialisations.required.values()), *weights)

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        """As the model declares them."""
        return tuple(map(_spec, self._specialisations.model.proto.graph.output))

    @property
    def sizes(self) -> dict[str, SizeRange]:
        """Empty, because no size is out of range."""
        return {}

    @property
    def report(self) -> dict[str, Any]:
        """That of the latest call's plan."""
        if (latest := self._specialisations.latest) is None:
            raise BadValueError(f"{self._place}: there is no plan before the first call: {self._reason}")
        return latest.report

    def bind(self, weights: Mapping[str, Any]) -> Program:
        """Any input may be bound, so that one which gives a shape can be settled."""
        own = self._specialisations
        names = (*own.required, *own.initialisers)
        require_mapping(weights, "weights")
        arrays = {name: own.conform(name, weights[name]) for name in names if name in weights}
        if (error_budget := own.error_budget) is not None:
            if changed := sorted(arrays.keys() & own.initialisers):
                raise other_weights(changed[0])
            samples = error_budget.samples.items()
            unbound = {label: {name: x[name] for name in x if name not in arrays} for label, x in samples}
            error_budget = replace(error_budget, samples=unbound)
        model = own.model.with_initialisers(arrays)
        left = shape_env_of(required_inputs(model.proto.graph), {}).sizes
        sizes = {name: size for name, size in own.sizes.items() if name in left}
        return compile_model(model, self._place, sizes, own.compile, error_budget)

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, *, sizes: Mapping[str, int] | None = None
    ) -> dict[str, Array]:
        if sizes:
            raise BadValueError("the sizes of this model follow from the shapes of its inputs alone")
        return self._specialisations.run({} if inputs is None else require_mapping(inputs, "inputs"))

    def save(self, path: str | os.PathLike[str], weights: bool = False) -> None:
        raise BadValueError(f"{self._place}: there is no one plan to save: {self._reason}")

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredProgram, (self._specialisations, self._place, self._reason)

    def __repr__(self) -> str:
        return f"<zyxc.Program of {self._place}, compiled for each kind of call>"

    def _for_inputs(self, arrays: Mapping[str, Array]) -> Program:
        try:
            return self._specialisations.program_for_some(arrays)
        except Error as error:
            raise error.at(self._place) from None


def _spec(value: onnx.ValueInfoProto) -> ArraySpec:
    shape = declared_shape(value) if value.type.tensor_type.HasField("shape") else ("...",)
    return ArraySpec(value.name, dtype_of(value.type.tensor_type.elem_type).numpy, shape)
