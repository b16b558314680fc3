"""Runs the parts of a model in turn, and moves to ONNX Runtime each node that zyxc turns out to lack."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from onnx import numpy_helper

from zyxc.compiler.ir.errors import BadInputError, Error
from zyxc.onnx._dimensions import SizeChoices
from zyxc.onnx._fallback.native_part import NativePart
from zyxc.onnx._fallback.partition import Partitioner
from zyxc.onnx._fallback.runtime_part import RuntimePart
from zyxc.onnx._folding import UnknownError
from zyxc.onnx._model_file import Model
from zyxc.onnx._specialisations import Compile
from zyxc.onnx._structure import place_of
from zyxc.onnx._unsupported import UnsupportedModelError
from zyxc.onnx._value_types import infer_types
from zyxc.server.system.forks import fork_safe_lock

LIMITATIONS = (UnsupportedModelError, UnknownError)
"""What a call raises for a node that zyxc cannot translate, even with the call's shapes and values."""


class PartRunner:
    def __init__(self, model: Model, sizes: SizeChoices, compile: Compile, cause: Error) -> None:
        """`cause` is why the model does not compile as a whole. It is raised again if parts are of no help."""
        self.model, self._sizes, self._compile, self._cause = model, sizes, compile, cause
        self.types = infer_types(model.proto)
        self._partitioner = Partitioner(model.proto, self.types)
        self._foreign: set[int] = set()
        self._parts: Sequence[NativePart | RuntimePart] = ()
        self._lock = fork_safe_lock()
        self._divide(self._partitioner.lacking() | self._blamed(cause), cause)

    def __reduce__(self) -> tuple[Any, ...]:
        return PartRunner, (self.model, self._sizes, self._compile, self._cause)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`inputs` have the declared types."""
        while True:
            parts = self._parts
            try:
                return self._run(parts, inputs)
            except LIMITATIONS as error:
                with self._lock:
                    if parts is self._parts:
                        if (blamed := self._blamed(error)) <= self._foreign:
                            raise
                        self._divide(self._foreign | blamed, error)

    def _run(self, parts: Sequence[NativePart | RuntimePart], inputs: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(inputs)
        last_reader = {name: each for each in parts for name in each.part.inputs}
        outputs = dict.fromkeys(x.name for x in self.model.proto.graph.output)
        for each in parts:
            names = (*each.part.inputs, *(each.part.initialisers & inputs.keys()))
            values |= each.run({name: values[name] for name in names if name in values})
            for name in each.part.inputs:
                if last_reader[name] is each and name not in outputs:
                    values.pop(name, None)
        # An output owns its memory, even if it is an input.
        values |= {name: copy.deepcopy(inputs[name]) for name in outputs.keys() & inputs.keys()}
        return {name: values[name] if name in values else self._initialiser(name) for name in outputs}

    def _initialiser(self, name: str) -> Any:
        """None for an optional input that the call left out."""
        for tensor in self.model.proto.graph.initializer:
            if tensor.name == name:
                self.model.inline(whole := copy.deepcopy(tensor))
                return numpy_helper.to_array(whole).copy()
        return None

    def _blamed(self, error: Error) -> set[int]:
        """The node whose place is in the message."""
        return {n for n, node in enumerate(self._partitioner.nodes) if f"{place_of(node)}: " in str(error)}

    def _divide(self, foreign: set[int], cause: Error) -> None:
        while True:
            parts = [
                NativePart(part, self.model, self.types, self._sizes, self._compile)
                if part.is_compiled
                else RuntimePart(part, self.model, self.types)
                for part in self._partitioner.parts(foreign)
            ]
            if not (more := self._refused(parts) - foreign):
                break
            foreign = foreign | more
        if foreign and find_spec("onnxruntime") is None:
            raise type(cause)(f"{cause}; with the package onnxruntime, what zyxc lacks would run there")
        try:
            for each in parts:
                if isinstance(each, RuntimePart):
                    each.check()
        except BadInputError as error:
            raise type(cause)(f"{cause}; and {error}") from error.__cause__
        if ops := self._partitioner.ops_of(foreign - self._foreign):
            warnings.warn(
                f"zyxc lacks these ops, so they run in ONNX Runtime: {', '.join(ops)}", stacklevel=1
            )
        self._foreign, self._parts = foreign, parts

    def _refused(self, parts: Sequence[NativePart | RuntimePart]) -> set[int]:
        """The first node of each compiled part whose form zyxc lacks."""
        refused = set()
        for each in parts:
            if isinstance(each, NativePart):
                try:
                    each.check()
                except UnsupportedModelError as error:
                    refused |= self._blamed(error)
        return refused
