"""`Program`, a compiled graph under its user's names."""

from __future__ import annotations

import copy
import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from zyxc._api.arrays import conform, digest_of, fingerprint, quantized_input_advice, sharing_memory, within
from zyxc._api.named_sizes import SizeFinder
from zyxc._api.paths import as_path, naming_errors
from zyxc._api.reserved_names import RANDOM_KEY, found_axes, new_random_key, trimmed
from zyxc._api.weight_store import let_go, put_away, snapshot
from zyxc.compiler.ir.canonical import Canonical
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.compiler.ir.graph import MOST_INLINE_ELEMENTS, NamedGraph, TensorType
from zyxc.compiler.ir.locations import places_in
from zyxc.compiler.ir.primitives.control import CapacityError
from zyxc.compiler.ir.sizes import Symbol, symbols
from zyxc.compiler.ir.sizes_from_inputs import spell_shape
from zyxc.compiler.ir.typecheck.messages import format_names
from zyxc.compiler.plan import Plan, SizeRange, Space, size_ranges
from zyxc.compiler.plan.file import Attachment, NamedInput, decode_plan, encode_in_parts
from zyxc.runtime.callees import Functions
from zyxc.runtime.executable import Executable, Prepared
from zyxc.runtime.memory import fixed_shape
from zyxc.server.system.atomic_file import write_atomically

if TYPE_CHECKING:
    from zyxc._profile.profile import Profile


@dataclass(frozen=True)
class ArraySpec:
    """An input or an output of a Program."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """A named size is its name, and an expression its text, such as "past + 1"."""
    frozen: bool = False


class _Form(NamedTuple):
    """What a call needs to know of an input."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None
    """None if it holds a named size."""
    position: int | None
    is_prepared: bool
    """Whether the prepare stage may read it."""

    @classmethod
    def of(cls, x: NamedInput) -> _Form:
        shape = fixed_shape(x.type) if x.type.is_fixed else None
        return cls(x.type.dtype.numpy, shape, x.position, x.frozen and x.type.is_fixed)


class Program:
    """A compiled graph. `zyxc.compile` and `zyxc.load` make one.

    A Program never changes, and any number of threads may call it at once. A pickle holds its bound weights,
    but only `save` and `zyxc.load` can take it to another CPU or release.

    Inputs may have any strides, alignment or byte order, and one that no output needs may be left out. The memory
    for intermediates grows to a quarter more than the largest call has needed.
    """

    _out_of_range: Callable[[Program, Mapping[str, Array]], dict[str, Array] | None] | None = None
    """May answer a call whose sizes the plan does not take. An ONNX model does so beyond a default range."""
    _out_of_room: Callable[[Program, Mapping[str, Array], int], dict[str, Array] | None] | None = None
    """May answer a call that finds a size of this length, for which the plan has no room."""

    def __init__(self, plan: Plan, attachment: Attachment) -> None:
        self._plan = plan
        self._attachment = attachment
        self._conform = conform
        public = [x for x in attachment.inputs if not x.private and x.name != RANDOM_KEY]
        self._inputs = {x.name: array_spec(x.name, x.type, x.frozen) for x in public}
        self._forms = {x.name: _Form.of(x) for x in public}
        self._bounds = {x.name: x.bounds for x in attachment.inputs if x.bounds}
        self._positions = {x.name: x.position for x in attachment.inputs if x.position is not None}
        self._key_position = self._positions.get(RANDOM_KEY)
        self._draws: Iterator[int] = count()
        """Numbers the calls that draw."""
        self._found_axes = found_axes(attachment.output_names)
        self._donors = [position for position, spec in enumerate(plan.inputs) if spec.donate is not None]
        # Loading waits for the first use, so that a plan for another machine can be inspected and saved.
        self._executable: Executable | None = None
        self._prepared: Prepared | None = None
        self._size_finder: SizeFinder | None = None
        self._set_weights(self._snapshots(attachment.weights))

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        """The `name`, `dtype`, `shape` and `frozen` flag of each input, in the graph's order."""
        return tuple(self._inputs.values())

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        """The `name`, `dtype` and `shape` of each output, in the graph's order."""
        symbols = zip(self._plan.sizes, self._attachment.sizes, strict=False)
        names = {ours: theirs.expr for ours, theirs in symbols}
        types = (type.substitute(names) for type in self._plan.outputs)
        specs = {spec.name: spec for spec in map(array_spec, self._attachment.output_names, types)}
        for found in self._found_axes:
            del specs[found.length_name]
            name, axis = found
            shape = (*specs[name].shape[:axis], f"{name}_{axis}", *specs[name].shape[axis + 1 :])
            specs[name] = replace(specs[name], shape=shape)
        return tuple(specs.values())

    @property
    def sizes(self) -> dict[str, SizeRange]:
        """The `min`, `max` and `typical` of each named size, by name."""
        return size_ranges(self._attachment.sizes)

    @property
    def report(self) -> dict[str, Any]:
        """How the plan came to be: what `zyxc compile --json` prints."""
        return self._attachment.report

    def bind(self, weights: Mapping[str, Any]) -> Program:
        """A new Program that holds a snapshot of these frozen inputs, beside those bound before.

        Entries that name no input are ignored, since a checkpoint often holds more than a graph uses. They are
        an error if they look meant for inputs that would keep their old values.
        """
        self._load()
        self._refuse_left_over(require_mapping(weights, "weights"))
        arrays = {}
        for name, spec in self._inputs.items():
            if name in weights:
                if not spec.frozen:
                    raise BadValueError(f"input {name!r} is not frozen: give it in each call, not to bind")
                arrays[name] = conform(name, weights[name], spec.dtype, self._forms[name].shape)
                if name in self._bounds:
                    within(name, arrays[name], self._bounds[name])
                self._require_calibrated(name, arrays[name])
        if self._attachment.sizes:
            self._sizes().check(arrays, self._attachment.weights)
        # An input that no output needs is kept only for the named sizes that its shape gives.
        kept = [name for name in arrays if name in self._positions or self._forms[name].shape is None]
        snapshots = self._snapshots({name: arrays[name] for name in kept})
        bound = copy.copy(self)
        bound._set_weights({**self._attachment.weights, **snapshots})
        if not any(self._inputs[name].frozen for name in bound._unbound):
            bound._prepared = bound._prepare(bound._bound)
        return bound

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, *, sizes: Mapping[str, int] | None = None
    ) -> dict[str, Array]:
        """The outputs by name, in the graph's order. If an input is CuPy's or PyTorch's on a GPU, so are they.

        A frozen input may be given here too. It holds for this call alone, which repeats the work of `bind`.
        Named sizes follow from the inputs' shapes, and `sizes` gives the values of any that do not.
        """
        executable = self._executable or self._load()
        if type(inputs) is not dict:
            inputs = {} if inputs is None else require_mapping(inputs, "inputs")
        arrays = self._bound.copy()
        carriers = {}
        brings_weights = False
        for name, value in inputs.items():
            if (form := self._forms.get(name)) is None:
                raise self._unknown(name)
            dtype, shape, position, is_prepared = form
            array = self._conform(name, value, dtype, shape)
            if name in self._bounds and type(array) is np.ndarray:
                within(name, array, self._bounds[name])
            if shape is None:
                carriers[name] = array
            if position is not None:
                arrays[position] = array
                if is_prepared:
                    self._require_calibrated(name, array)
                    brings_weights = True
        if not inputs.keys() >= self._unbound:
            raise self._missing(self._unbound - inputs.keys())
        values = None
        if self._attachment.sizes or sizes is not None:
            try:
                values = self._sizes().find(carriers, self._attachment.weights, sizes)
            except BadValueError:
                if self._out_of_range is None or sizes:
                    raise
                if (answer := self._out_of_range(self, self._conformed(inputs))) is None:
                    raise
                return answer

        if self._key_position is not None:
            arrays[self._key_position] = new_random_key(next(self._draws))
        if brings_weights:
            prepared = self._prepare(arrays)
        else:
            prepared = self._prepared = self._prepared or self._prepare(arrays)
        donated = self._donors and self._to_give(arrays)
        try:
            outputs = executable.run(prepared, arrays, donated, values)
        except CapacityError as error:
            if self._out_of_room is None:
                raise
            if (answer := self._out_of_room(self, self._conformed(inputs), error.length)) is None:
                raise
            return answer
        results = dict(zip(self._attachment.output_names, outputs, strict=True))
        return self._trimmed(results) if self._found_axes else results

    def profile(
        self, inputs: Mapping[str, Any] | None = None, /, *, sizes: Mapping[str, int] | None = None
    ) -> Profile:
        """Makes a call, and times each kernel within it. Untimed calls, which change nothing, warm it up first."""
        from zyxc._profile.programs import profile_program  # Here, since a warm start needs none of it.

        return profile_program(self, inputs, sizes)

    def save(self, path: str | os.PathLike[str], weights: bool = False) -> None:
        """Writes a file for `zyxc.load`. With `weights`, it holds the bound inputs too."""
        attachment = self._attachment
        attachment = attachment if weights else replace(attachment, weights=attachment.private_weights)
        file = as_path(path)
        parts = encode_in_parts(self._plan, attachment)
        with naming_errors(file):
            write_atomically(file, *parts)
        for array in attachment.weights.values():
            let_go(array)

    def __reduce__(self) -> tuple[Any, ...]:
        """What `save` would write, with the weights."""
        data = b"".join(encode_in_parts(self._plan, self._attachment))
        for array in self._attachment.weights.values():
            let_go(array)
        hooks = {"_out_of_range": self._out_of_range, "_out_of_room": self._out_of_room}
        return _unpickle, (data, self._attachment.functions), hooks

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        """Nothing in a Program changes, so a copy shares its kernels and weights."""
        return copy.copy(self)

    def __repr__(self) -> str:
        inputs = format_names([name for name in self._inputs if name in self._unbound])
        outputs = format_names([spec.name for spec in self.outputs])
        return f"<zyxc.Program ({inputs}) -> ({outputs}) on {self._plan.target}>"

    def _for_inputs(self, arrays: Mapping[str, Array]) -> Program:
        """The program whose plan takes these inputs. An ONNX model may have several."""
        return self

    def _conformed(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        return {name: conform(name, x, self._forms[name].dtype, None) for name, x in inputs.items()}

    def _trimmed(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return trimmed(outputs, self._found_axes)

    def _to_give(self, arrays: Sequence[Any]) -> list[int]:
        """The positions of the donors whose memory the call may take."""
        on_cpu = {position: array for position, array in enumerate(arrays) if type(array) is np.ndarray}
        writable = [n for n in self._donors if n in on_cpu and on_cpu[n].flags.behaved]
        shared = sharing_memory(writable, on_cpu)
        return [position for position in writable if position not in shared]

    def _snapshots(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        if not weights:
            return {}
        args = (at for step in self._plan.call.steps for at in step.args)
        in_calls = {at.position for at in args if at.space is Space.INPUT and at.device == "cpu"}
        idle = put_away({name: x for name, x in weights.items() if self._positions.get(name) not in in_calls})
        return {name: idle[name] if name in idle else snapshot(x) for name, x in weights.items()}

    def _set_weights(self, weights: Mapping[str, Array]) -> None:
        self._attachment = replace(self._attachment, weights=weights)
        self._unbound = self._positions.keys() - weights.keys() - {RANDOM_KEY}
        names = sorted(self._positions, key=self._positions.__getitem__)
        self._bound: list[Any] = [weights.get(name) for name in names]
        self._prepared = None

    def _load(self) -> Executable:
        if self._executable is None:
            self._executable = Executable(
                self._plan, self._attachment.places, _plan_as_written, self._attachment.functions
            )
        return self._executable

    def _sizes(self) -> SizeFinder:
        if self._size_finder is None:
            self._size_finder = SizeFinder(self._plan, self._attachment)
        return self._size_finder

    def _prepare(self, arrays: list[Array]) -> Prepared:
        frozen = {n: arrays[n] for n, spec in enumerate(self._plan.inputs) if spec.frozen}
        return self._load().prepare(frozen, let_go)

    def _require_calibrated(self, name: str, array: Any) -> None:
        known = self._attachment.calibrated.get(name)
        if known and known != fingerprint(array if isinstance(array, np.ndarray) else array.download()):
            raise other_weights(name)

    def _refuse_left_over(self, weights: Mapping[str, Any]) -> None:
        """An input that was never bound is missed in the call. One that was would silently stay as it is."""
        for name, digest in self._attachment.built_in.items():
            if name in weights and digest_of(weights[name]) != digest:
                raise BadValueError(
                    f"{name!r} has at most {MOST_INLINE_ELEMENTS} elements, so it is a constant of the program and"
                    " cannot be bound to other values: compile the model that has them"
                )
        kept = [name for name in self._attachment.weights if name in self._inputs and name not in weights]
        unknown = [name for name in weights if name not in self._inputs] if kept else []
        stems = {_stem(name) for name in kept}
        for name in unknown:
            if f"{name}.words" in kept:
                raise self._unknown(name)
            is_alike = _stem(name) not in stems and difflib.get_close_matches(_stem(name), stems, cutoff=0.8)
            if is_alike or len(unknown) == len(weights) or str(name).lower() in map(str.lower, kept):
                raise self._unknown(name)

    def _unknown(self, name: object) -> Error:
        if f"{name}.words" in self._inputs:
            return BadValueError(quantized_input_advice(str(name)))
        nearest = difflib.get_close_matches(str(name), self._inputs, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the inputs are {format_names(self._inputs)}"
        return BadValueError(f"the graph has no input {name!r}: {hint if self._inputs else 'it takes none'}")

    def _missing(self, missing: set[str]) -> Error:
        specs = [spec for spec in self._inputs.values() if spec.name in missing]
        if len(specs) > 1:
            return BadValueError(f"inputs {format_names([spec.name for spec in specs])} are missing")
        [spec] = specs
        return BadValueError(
            f"input {spec.name!r} is missing: expected {spec.dtype} of shape {spell_shape(spec.shape)}"
        )


class _GpuProgram(Program):
    """One whose plan is for a GPU. Its results lie on the GPU if any input of the call does."""

    def __init__(self, plan: Plan, attachment: Attachment) -> None:
        from zyxc._api import gpu_program  # Here, so that a plan for the CPU loads nothing of the GPU's.

        super().__init__(plan, attachment)
        self._gpu, self._conform = gpu_program, gpu_program.conform_anywhere
        changing = (x for x in attachment.inputs if not x.frozen and x.position is not None)
        self._on_cpu = {x.name for x in changing if x.position not in plan.gpu_inputs}

    def bind(self, weights: Mapping[str, Any]) -> Program:
        self._refuse_left_over(require_mapping(weights, "weights"))
        names = (name for name in self._inputs if name in weights)
        return super().bind({name: self._gpu.weight_on_cpu(name, weights[name]) for name in names})

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, *, sizes: Mapping[str, int] | None = None
    ) -> dict[str, Any]:
        self._load()
        given = {} if inputs is None else require_mapping(inputs, "inputs")
        outputs = self._gpu.call(partial(super().__call__, sizes=sizes), given, self._on_cpu)
        return trimmed(outputs, found_axes(outputs)) if self._found_axes else outputs

    def _trimmed(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """That waits until they are arrays of the caller's library."""
        return outputs

    def _to_give(self, arrays: Sequence[Any]) -> list[int]:
        on_gpu = (position for position in self._donors if type(arrays[position]) is not np.ndarray)
        return super()._to_give(arrays) + [n for n in on_gpu if self._gpu.can_give(n, arrays)]


def program_of(plan: Plan, attachment: Attachment) -> Program:
    return (_GpuProgram if "cuda" in plan.target.devices else Program)(plan, attachment)


def _unpickle(data: bytes, functions: Functions | None = None) -> Program:
    plan, attachment = decode_plan(data)
    assert attachment
    return program_of(plan, replace(attachment, functions=functions or {}))


def make_program(
    plan: Plan,
    named: NamedGraph,
    canonical: Canonical,
    report: dict[str, Any],
    private: Mapping[int, Array] | None = None,
    functions: Functions | None = None,
) -> Program:
    """Gives a plan, which knows only canonical positions, the names of the graph that asked for it.

    `private` holds, by position, the values of the inputs that stand for private constants.
    """
    private = private or {}
    positions = {origin: position for position, origin in enumerate(canonical.input_origins)}
    inputs = tuple(
        NamedInput(name, spec.type, spec.frozen, positions.get(origin))
        for origin, (name, spec) in enumerate(zip(named.input_names, named.graph.inputs, strict=True))
    )
    taken = set(named.input_names)
    unused = (name for n in count() if (name := f"private {n}") not in taken)
    names = dict(zip(private, unused, strict=False))
    inputs += tuple(NamedInput(name, plan.inputs[n].type, True, n, private=True) for n, name in names.items())
    weights = {name: private[n] for n, name in names.items()}
    origins = enumerate(canonical.node_origins)
    places = {node: named.places[origin] for node, origin in origins if origin in named.places}
    if canonical.graph.has_control_flow:
        places |= places_in(canonical.graph)
    sizes = sizes_of(named, canonical)
    attachment = Attachment(inputs, named.output_names, places, report, weights, sizes, lines=named.lines)
    return program_of(plan, replace(attachment, functions=functions or {}))


def sizes_of(named: NamedGraph, canonical: Canonical) -> tuple[Symbol, ...]:
    """As `Attachment.sizes`."""
    carried = {symbol for x in named.graph.inputs for size in x.type.shape for symbol in symbols(size)}
    return (*canonical.size_origins, *sorted(carried.difference(canonical.size_origins), key=str))


def _plan_as_written(plan: Plan) -> Plan:
    # Here, so that a saved plan starts without the cache and the reader.
    from zyxc._plans.greedy import plan_as_written

    return plan_as_written(plan)


def _stem(name: object) -> str:
    """Without its numbers, since another layer's weight is no misspelling."""
    return re.sub(r"\d+", "", str(name))


def array_spec(name: str, type: TensorType, frozen: bool = False) -> ArraySpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in type.shape)
    return ArraySpec(name, type.dtype.numpy, shape, frozen)


def other_weights(name: str) -> Error:
    return BadValueError(
        f"the program's precisions are calibrated for other values of {name!r}. Other weights need new samples:"
        " compile again with a tolerance, and put the weights in the model or in a sample"
    )


def require_mapping(value: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise BadTypeError(f"{what} must be a mapping from names to arrays, not {type(value).__name__}")
    return value
