"""Chooses what runs each call of a session: its first plan, a wider one, or parts that share it with ONNX Runtime."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from zyxc._api.compiler import Compiler
from zyxc._plans.progress import showing_progress
from zyxc._shapes.guards import ShapeGuard
from zyxc.onnx._compile_file import compile_file
from zyxc.onnx._deferred import DeferredProgram
from zyxc.onnx._dimensions import SizeChoices
from zyxc.onnx._fallback.program import ProgramInParts
from zyxc.onnx._fallback.runner import LIMITATIONS, PartRunner
from zyxc.onnx._model_file import Model
from zyxc.onnx._outline import ModelFile
from zyxc.onnx._specialisations import Specialisations, joined_shapes
from zyxc.server.system.forks import fork_safe_lock


class SessionPlans:
    def __init__(
        self, file: ModelFile, model: Model, sizes: SizeChoices, compiler: Compiler, fallback: bool
    ) -> None:
        """`model` is that of `file`, with its external data held."""
        self._model, self._sizes, self._compiler, self._fallback = model, sizes, compiler, fallback
        self._lock = fork_safe_lock()
        with showing_progress():
            self._first = first = compile_file(
                replace(file, held=model.held), sizes, compiler, fallback=fallback
            )
        self._parts = first.runner if isinstance(first, ProgramInParts) else None
        self._names: list[str] = []
        self._guard: ShapeGuard | None = None
        self._others: Callable[[Mapping[str, Any]], dict[str, Any]] = first
        if not isinstance(first, ProgramInParts | DeferredProgram):
            self._others = Specialisations(model, sizes, compiler, draws=first._draws).run
            self._names = [x.name for x in first.inputs if not x.frozen]
            shapes = {x.name: x.type.shape for x in first._attachment.inputs}
            self._guard = ShapeGuard(joined_shapes(shapes[name] for name in self._names))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self._first_serves(inputs):
            return self._first(inputs)
        if self._parts is None:
            try:
                return self._others(inputs)
            except LIMITATIONS as error:
                if not self._fallback:
                    raise
                with self._lock:
                    self._parts = self._parts or PartRunner(self._model, self._sizes, self._compiler, error)
        return self._parts.run(inputs)

    def _first_serves(self, inputs: Mapping[str, Any]) -> bool:
        return (
            self._guard is not None
            and len(inputs) == len(self._names)
            and self._guard.passes(joined_shapes(inputs[name].shape for name in self._names))
        )
