"""Gives another plan to a call that lies beyond a default range, or finds a size for which its plan has no room.

So the usual plan may count on there being elements, and need not be checked for the largest sizes.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from zyxc._api.program import Program
from zyxc._shapes.ranges import LARGEST_SIZE
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Symbol, symbols, typical
from zyxc.compiler.ir.sizes_from_inputs import solve_sizes
from zyxc.compiler.plan import FAULT
from zyxc.onnx._outline import ModelFile, extents_of

if TYPE_CHECKING:
    from zyxc.onnx._dimensions import SizeChoices
    from zyxc.onnx._specialisations import Compile, Specialisations


def allow_calls_beyond(
    program: Program, file: ModelFile, constants: Mapping[str, Array], sizes: SizeChoices, compile: Compile
) -> None:
    """`constants` are the weights as the file gave them, which `program` has bound."""
    has_defaults = any(name not in sizes for name in program.sizes)
    may_lack_room = any(check in FAULT for check in program._plan.checks)
    if has_defaults or may_lack_room:
        weights, extents = _weights(program), extents_of(constants, file.held)
        bound = {extent for name, extent in extents.items() if name in weights}
        held = {extent: copy for extent, copy in file.held.items() if extent not in bound}
        checksums = {name: _checksum(array) for name, array in weights.items() if name not in extents}
        file = replace(file, path=file.path and file.path.absolute(), held=held)
        others = OtherPlans(file, dict(sizes), compile, checksums)
        program._out_of_range = others if has_defaults else None
        program._out_of_room = others.with_room


@dataclass
class OtherPlans:
    file: ModelFile
    """Without the data of the initialisers that the Program holds already."""
    sizes: SizeChoices
    compile: Compile
    checksums: Mapping[str, int]
    """Of the weights that lie in the outline. One within a node cannot be replaced there."""
    _latest: tuple[Mapping[str, Array], Specialisations] | None = field(default=None, init=False)

    def __call__(self, program: Program, inputs: Mapping[str, Array]) -> dict[str, Array] | None:
        """The outputs, if the call misses `program` only by sizes whose ranges are defaults."""
        if not self._opened_ranges_hold(program, inputs):
            return None
        others = self._other_plans(program)
        return others.run(inputs) if others else None

    def with_room(
        self, program: Program, inputs: Mapping[str, Array], length: int
    ) -> dict[str, Array] | None:
        """The outputs of a call in which a size that depends on data is beyond the range that `program` has for it."""
        if (others := self._other_plans(program)) is None:
            return None
        others.make_room(length)
        return others.run(inputs)

    def _other_plans(self, program: Program) -> Specialisations | None:
        from zyxc.onnx._model_file import Model  # Here, since a warm start does without the onnx package.
        from zyxc.onnx._specialisations import Specialisations

        latest, weights = self._latest, program._attachment.weights
        if latest is None or latest[0] is not weights:
            outline = Model.parse(self.file)
            replaced = {tensor.name for tensor in outline.proto.graph.initializer} & _weights(program).keys()
            if any(
                _checksum(weights[name]) != self.checksums[name] for name in self.checksums.keys() - replaced
            ):
                return None
            model = outline.with_initialisers({name: weights[name] for name in replaced})
            others = Specialisations(model, self.sizes, self.compile, draws=program._draws)
            latest = self._latest = weights, others
        return latest[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    @cached_property
    def _default_ends(self) -> dict[str, object]:
        """Where each range ended before the translation narrowed it."""
        from zyxc.onnx._dimensions import shape_env_of
        from zyxc.onnx._model_file import Model
        from zyxc.onnx._translate import required_inputs

        env = shape_env_of(required_inputs(Model.parse(self.file).proto.graph), self.sizes)
        return {symbol.name: symbol.high for size in env.sizes.values() for symbol in symbols(size)}

    def _opened_ranges_hold(self, program: Program, inputs: Mapping[str, Array]) -> bool:
        """An end that the model has narrowed, as by its number of positions, stays where it is."""
        is_empty = not all(array.size for array in inputs.values())
        opened = {
            size: Symbol(
                size.name,
                0 if is_empty else size.low,
                LARGEST_SIZE if self._default_ends.get(size.name) == size.high else size.high,
                typical(size.expr),
            ).expr
            for size in program._attachment.sizes
            if size.name not in self.sizes
        }
        given = [x for x in program._attachment.inputs if x.name in inputs]
        declared = {f"input {x.name!r}": x.type.substitute(opened).shape for x in given}
        try:
            solve_sizes(declared, [inputs[x.name].shape for x in given], {})
        except BadValueError:
            if is_empty:  # The Program's own error might blame the empty axis.
                raise
            return False
        return True


def _weights(program: Program) -> dict[str, Array]:
    return {name: array for name, array in program._attachment.weights.items() if name in program._inputs}


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view("u1").data)
