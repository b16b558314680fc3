"""Keeps a program for each kind of call of a model: each value of the inputs that give shapes or axes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import Any, NamedTuple, TypeAlias

from zyxc._api.arrays import conform, within
from zyxc._api.graph import UserGraph
from zyxc._api.program import Program, require_mapping
from zyxc._precision.tolerance import FEWEST_SAMPLES, TOO_FEW_ALIKE, ErrorBudget, warn_of_full_precision
from zyxc._shapes.guards import ShapeGuard
from zyxc._shapes.recompiles import PlanCount
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadInputError, BadValueError
from zyxc.compiler.ir.primitives.control import CapacityError
from zyxc.compiler.ir.sizes import Shape, typical
from zyxc.compiler.ir.sizes_from_inputs import solve_sizes
from zyxc.compiler.ir.typecheck.messages import describe, unknown
from zyxc.onnx._dimensions import SizeChoices, check_shape, input_type, shape_env_of
from zyxc.onnx._found_sizes import SPARE_ROOM
from zyxc.onnx._model_file import Model
from zyxc.onnx._translate import ModelTranslation, required_inputs, specialise, translate
from zyxc.onnx._values import SUB_BYTE_TYPES, dtype_of, sub_byte_tensors
from zyxc.onnx._widening import Widening
from zyxc.server.system.forks import fork_safe_lock

ROOM_GROWTH = 2
MOST_PROGRAMS = 64
MOST_WEIGHT_BYTES = 2**30
"""Each program has its own copy of the weights, so fewer are kept of a large model."""

Compile: TypeAlias = Callable[..., Program]
"""Takes a `UserGraph`, and by keyword its `error_budget` if it has one."""


class _Specialisation(NamedTuple):
    names: Sequence[str]
    guard: ShapeGuard
    values: Mapping[str, bytes]
    finds_sizes: bool

    @classmethod
    def of(cls, translation: ModelTranslation, arrays: Mapping[str, Array]) -> "_Specialisation":
        named = translation.graph._named
        specs = zip(named.input_names, named.graph.inputs, strict=True)
        shapes = {name: spec.type.shape for name, spec in specs if name in arrays}
        guard = ShapeGuard(joined_shapes(shapes.values()))
        values = {name: arrays[name].tobytes() for name in translation.relied_on}
        return cls(list(shapes), guard, values, translation.finds_sizes)

    def serves(self, arrays: Mapping[str, Array]) -> bool:
        return (
            arrays.keys() == set(self.names)
            and all(arrays[name].tobytes() == value for name, value in self.values.items())
            and self.guard.passes(joined_shapes(arrays[name].shape for name in self.names))
        )


_Compiled: TypeAlias = tuple[_Specialisation, Program]


class Specialisations:
    """A program holds over ranges of sizes if the model allows it, and else for one call's shapes."""

    def __init__(
        self,
        model: Model,
        sizes: SizeChoices,
        compile: Compile,
        error_budget: ErrorBudget | None = None,
        draws: Iterator[int] | None = None,
    ) -> None:
        """`draws` is that of a Program beside these, so that no plan repeats the random numbers of another."""
        self.model, self.sizes, self.compile, self.error_budget = model, sizes, compile, error_budget
        self.required = {x.name: x for x in required_inputs(model.proto.graph)}
        self.initialisers = {tensor.name: tensor for tensor in model.proto.graph.initializer}
        self._sub_byte = sub_byte_tensors(model.proto.graph)
        self._env = shape_env_of(list(self.required.values()), sizes)
        self._kept: list[_Compiled] = []
        self._spare_room = SPARE_ROOM
        self._widening, self._draws = Widening(model, sizes), draws or count()
        self._lock, self._compiling = fork_safe_lock(), fork_safe_lock()
        self._plans = PlanCount(str(model.path or "an ONNX model"))
        samples = error_budget.samples if error_budget else {}
        self._samples = {label: self._read_sample(label, sample) for label, sample in samples.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        """The programs of earlier calls stay behind. The cache has their plans."""
        return Specialisations, (self.model, self.sizes, self.compile, self.error_budget)

    @property
    def latest(self) -> Program | None:
        return self._kept[0][1] if self._kept else None

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        arrays, finds_sizes = self._read_call(inputs), True
        while True:
            found = self._find(arrays, finds_sizes)
            try:
                return found[1](arrays)
            except CapacityError as error:
                finds_sizes = error.length >= 0
                if finds_sizes:
                    self.make_room(error.length)
                    with self._lock:
                        self._kept = [kept for kept in self._kept if kept is not found]

    def make_room(self, length: int) -> None:
        """Later plans take a size that depends on data up to well beyond `length`."""
        self._spare_room = max(self._spare_room, ROOM_GROWTH << length.bit_length())

    def _find(self, arrays: Mapping[str, Array], finds_sizes: bool) -> _Compiled:
        """Unless it `finds_sizes`, the program is one for the very values that its sizes come from."""
        if (found := self._kept_for(arrays, finds_sizes)) is not None:
            return self._keep(found)
        with self._compiling:  # Calls that have a plan go on meanwhile.
            if (found := self._kept_for(arrays, finds_sizes)) is None:
                found = self._add(arrays, self._spare_room if finds_sizes else None)
                shapes = ", ".join(dict.fromkeys(str(array.shape) for array in arrays.values()))
                cause = f"no earlier plan serves the shapes {shapes}"
                if found[0].values:
                    cause += f" and these values of {' and '.join(map(describe, found[0].values))}"
                self._plans.add(cause)
            return self._keep(found)

    def _kept_for(self, arrays: Mapping[str, Array], finds_sizes: bool) -> _Compiled | None:
        usable = (kept for kept in self._kept if finds_sizes or not kept[0].finds_sizes)
        return next((kept for kept in usable if kept[0].serves(arrays)), None)

    def _keep(self, found: _Compiled) -> _Compiled:
        """As the latest. Those that have been idle for longest make way for it."""
        with self._lock:
            weight_bytes = sum(x.nbytes for x in found[1]._attachment.weights.values())
            room = min(MOST_PROGRAMS, MOST_WEIGHT_BYTES // max(weight_bytes, 1))
            self._kept = [found, *(kept for kept in self._kept if kept is not found)][: max(room, 2)]
        return found

    def program_for_some(self, inputs: Mapping[str, object]) -> Program:
        """A program that takes these inputs, and the others at their typical sizes."""
        arrays = {name: self.conform(name, x) for name, x in inputs.items()}
        if self._env.sizes:
            # What is wrong with the model itself, translating for fixed sizes finds again.
            with suppress(BadInputError):
                translation = translate(self.model, self.sizes, arrays, self._spare_room)
                if (specialisation := _Specialisation.of(translation, arrays)).serves(arrays):
                    return self._compile(specialisation, translation.graph)
        given = [name for name in self.required if name in arrays]
        declared = {
            f"input {describe(name)}": input_type(self.required[name], self._env).shape for name in given
        }
        solved = solve_sizes(declared, [arrays[name].shape for name in given], {})
        sizes = {name: typical(size) for name, size in self._env.sizes.items()}
        sizes |= {symbol.name: size for symbol, size in solved.items()}
        return self.compile(translate(self.model, sizes, arrays).graph)

    def conform(self, name: str, value: object) -> Array:
        """`value` as an input or an initialiser is declared."""
        array = self._with_declared_type(name, value)
        return (
            within(name, array, SUB_BYTE_TYPES[self._sub_byte[name]].bounds)
            if name in self._sub_byte
            else array
        )

    def _read_call(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        arrays = {name: self.conform(name, x) for name, x in inputs.items()}
        for name in self.required:
            if name not in arrays:
                raise BadValueError(f"input {describe(name)} is missing")
        return arrays

    def _read_sample(self, label: str, sample: Any) -> dict[str, Array]:
        try:
            return {
                name: x.copy() for name, x in self._read_call(require_mapping(sample, "a sample")).items()
            }
        except BadInputError as error:
            raise error.at(label) from None

    def _with_declared_type(self, name: str, value: object) -> Array:
        if name in self.initialisers:
            tensor = self.initialisers[name]
            declared = next((x for x in self.model.proto.graph.input if x.name == name), None)
            if declared is None:
                return conform(name, value, dtype_of(tensor.data_type).numpy, tuple(tensor.dims))
        elif (declared := self.required.get(name)) is None:
            raise BadValueError(unknown("input", name, self.required))
        array = conform(name, value, dtype_of(declared.type.tensor_type.elem_type).numpy, None)
        check_shape(declared, array.shape)
        return array

    def _add(self, arrays: Mapping[str, Array], spare_room: int | None) -> _Compiled:
        def serves(translation: ModelTranslation) -> bool:
            return _Specialisation.of(translation, arrays).serves(arrays)

        general = self._widening.translate(arrays, spare_room, serves)
        translation = general or specialise(self.model, arrays, spare_room)
        specialisation = _Specialisation.of(translation, arrays)
        program = self._compile(specialisation, translation.graph)
        program._draws = self._draws
        return specialisation, program

    def _compile(self, specialisation: _Specialisation, graph: UserGraph) -> Program:
        """Each kind of call is calibrated on the samples of its own kind."""
        if self.error_budget:
            served = {
                label: {name: arrays[name] for name in arrays.keys() & graph._named.input_names}
                for label, arrays in self._samples.items()
                if specialisation.serves(arrays)
            }
            if len(served) >= FEWEST_SAMPLES:
                return self.compile(graph, error_budget=replace(self.error_budget, samples=served))
            warn_of_full_precision(TOO_FEW_ALIKE)
        return self.compile(graph)


def joined_shapes(shapes: Iterable[Shape]) -> tuple[Any, ...]:
    """Each shape follows its rank, which a model need not declare."""
    return tuple(chain.from_iterable((len(shape), *shape) for shape in shapes))
