"""Reads a graph.json document into a graph of primitives, and names the place and cause of any fault."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.control import Copier
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadInputError, BadValueError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Graph, Input, NamedGraph, TensorType, UserRule
from zyxc.compiler.ir.graph_json.control_ops import CONTROL_OPS, ControlReader
from zyxc.compiler.ir.graph_json.spellings import DEVICE_WORDS, DTYPE_WORDS, OP_WORDS
from zyxc.compiler.ir.local_sizes import locals_in
from zyxc.compiler.ir.ops import apply_op, find_op
from zyxc.compiler.ir.sizes import Expr, Shape, Symbol
from zyxc.compiler.ir.typecheck.attributes import (
    SIZE_OPERATORS,
    NamedSizes,
    check_sizes,
    to_dtype,
    to_flag,
    to_float,
    to_integer,
    to_list,
    to_size,
    to_text,
    wrong_type,
)
from zyxc.compiler.ir.typecheck.extents import MAX_BYTES, check_limits, check_rule_count
from zyxc.compiler.ir.typecheck.messages import LONGEST_QUOTE, describe, suggestion, unknown

VERSION = 2
"""The first has no control flow, calls, complex numbers or rules, and is still written for a graph that has none."""
CYCLE_MEMBERS_SHOWN = 12
JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
"""Python calls them unprintable, but Persian, Sinhala and emoji are spelt with them."""

T = TypeVar("T")
CountCheck: TypeAlias = Callable[[int, int], None]


class _Fields:
    """A JSON object of known keys. Null stands for an absent value."""

    def __init__(self, value: object, keys: tuple[str, ...]) -> None:
        self.members = _to_object(value)
        for key in self.members:
            if key not in keys:
                raise BadValueError(unknown("key", key, keys))

    def optional(self, key: str, convert: Callable[[Any], T]) -> T | None:
        value = self.members.get(key)
        try:
            return None if value is None else convert(value)
        except BadInputError as error:
            raise error.at(repr(key)) from None

    def required(self, key: str, convert: Callable[[Any], T]) -> T:
        if (value := self.optional(key, convert)) is None:
            raise BadValueError(f"{key!r} is missing")
        return value


class _WrittenNode(NamedTuple):
    """A node as the document has it."""

    op: str
    args: Sequence[object]
    attrs: Mapping[str, object]
    device: str | None
    place: str


def _any_count(written: int, count: int) -> None:
    pass


@without_cycle_collection()
def read_graph(
    document: object, check_count: CountCheck = _any_count, lines: Mapping[int, str] | None = None
) -> NamedGraph:
    """The graph that `document` describes, with its dead nodes and in no canonical order.

    One op may become thousands of primitives, so `check_count` is told their number as it grows, after
    the number of nodes and arguments in the document. `lines` are those of its entries, by their identities.
    """
    try:
        version = _read_version(_to_object(document))
        top = _Fields(
            document, ("version", "sizes", "inputs", "nodes", "outputs", "rules", "meta", "$schema")
        )
        outputs = top.required("outputs", _to_outputs)
        sizes = top.optional("sizes", _to_object) or {}
        inputs, nodes, rules = (top.optional(key, to_list) or () for key in ("inputs", "nodes", "rules"))
        if rules and version < 2:
            raise BadValueError("'rules' need version 2")
    except BadInputError as error:
        raise error.at("the graph") from None
    named = {name: _read_size(name, entry) for name, entry in sizes.items()}
    reader = _GraphReader(Builder(), named, outputs, check_count, version, lines or {})
    _read_each("input", inputs, reader.declare_input)
    _read_each("node", nodes, reader.declare_node)
    return reader.build().with_rules(_read_rules(rules, check_count))


def read_rule_file(document: object) -> tuple[UserRule, ...]:
    _read_version(_to_object(document))
    return _read_rules(_Fields(document, ("version", "rules", "meta")).required("rules", to_list), _any_count)


def _read_rules(entries: Sequence[object], check_count: CountCheck) -> tuple[UserRule, ...]:
    rules: list[UserRule] = []

    def side(document: object) -> Graph:
        if _to_object(document).get("rules"):
            raise BadValueError("a side has no rules of its own")
        return read_graph(document, check_count).graph

    def read(entry: object, place: str) -> None:
        fields = _Fields(entry, ("name", "left", "right", "widest", "timings"))
        name, widest = fields.required("name", _to_name), fields.optional("widest", to_integer) or MAX_BYTES
        timings = {key: to_float(x) for key, x in (fields.optional("timings", _to_object) or {}).items()}
        sides = _joined(fields.required("left", side), fields.required("right", side))
        rules.append(UserRule(name, canonicalize(sides).graph, widest, timings))

    check_rule_count(len(entries))
    _read_each("rule", entries, read)
    return tuple(rules)


def _joined(left: Graph, right: Graph) -> Graph:
    if left.inputs != right.inputs or len(left.outputs) != 1 or len(right.outputs) != 1:
        raise BadValueError("its two sides must have the same inputs, and one output each")
    builder = Builder()
    inputs = [builder.input(spec) for spec in left.inputs]
    return builder.finish([Copier(builder).copy(each, inputs)[each.outputs[0]] for each in (left, right)])


class _GraphReader:
    def __init__(
        self,
        builder: Builder,
        sizes: NamedSizes,
        outputs: Mapping[str, int],
        check_count: CountCheck,
        version: int,
        entry_lines: Mapping[int, str],
    ) -> None:
        self.builder, self.sizes, self.outputs = builder, dict(sizes), outputs
        self.check_count, self.version = check_count, version
        self.control = ControlReader(builder, self.sizes, self._read_body)
        self.written = 0
        """The nodes and arguments in the document, as far as it has been read."""
        self.input_names: list[str] = []
        self.steps: dict[str, _WrittenNode] = {}
        self.values: dict[str, Value] = {}
        self.places: dict[int, str] = {}
        self.entry_lines, self.lines = entry_lines, dict[str, str]()
        self.is_body = False

    def declare_input(self, entry: object, place: str) -> None:
        fields = _Fields(entry, ("name", "dtype", "shape", "frozen", "device", "donate"))
        name = self._new_name(fields)
        spec = Input(
            TensorType(fields.required("dtype", _to_dtype), fields.required("shape", self._to_shape)),
            frozen=fields.optional("frozen", to_flag) or False,
            device=fields.optional("device", DEVICE_WORDS.read),
            donate=fields.optional("donate", self._output_position),
        )
        check_limits(spec.type)
        self.input_names.append(name)
        value = self.values[name] = self.builder.input(spec)
        self.places[value.id] = place

    def declare_node(self, entry: object, place: str) -> None:
        fields = _Fields(entry, ("name", "op", "args", "attrs", "device", "source"))
        name = self._new_name(fields)
        op = fields.required("op", to_text)
        if (is_control := op in CONTROL_OPS) and self.version == 1:
            raise BadValueError(f"op {op!r} needs version 2")
        op = op if is_control else OP_WORDS.read(op)
        attrs = _with_plain_dtype(fields.optional("attrs", _to_object) or {})
        if not is_control and "index" in find_op(op).attributes and attrs.get("index") is None:
            raise BadValueError("it has several results, so attribute 'index' must choose one")
        fields.optional("source", to_text)
        args = fields.optional("args", to_list) or ()
        if (line := self.entry_lines.get(id(entry))) and self.lines.setdefault(place, line) != line:
            place = f"{place} at {line}"  # Each body has names of its own.
        self.steps[name] = _WrittenNode(op, args, attrs, fields.optional("device", DEVICE_WORDS.read), place)

    def build(self) -> NamedGraph:
        outputs = self._evaluate(list(self.outputs), "the graph")
        for name, output in zip(self.outputs, outputs, strict=True):
            if any(map(locals_in, output.shape)):
                raise BadValueError(f"the shape of output {describe(name)} depends on data")
        self._check_donations(outputs)
        graph = self.builder.finish(outputs)
        return NamedGraph(graph, tuple(self.input_names), tuple(self.outputs), self.places, self.lines)

    def _evaluate(self, outputs: Sequence[str], owner: str) -> list[Value]:
        self.written += len(self.input_names) + sum(1 + len(step.args) for step in self.steps.values())
        for name in self._in_order():
            if self.is_body:
                self.builder.location = self.steps[name].place
            self.values[name] = self._apply(self.steps[name])
            self.check_count(self.written, len(self.builder.nodes))
        for name in outputs:
            if name not in self.values:
                raise self._undefined(name).at(f"{owner}: 'outputs'")
        return [self.values[name] for name in outputs]

    def _read_body(self, document: object, args: Sequence[Value], sizes: NamedSizes) -> list[Value]:
        """A body sees the sizes around it, but no array beside its inputs."""
        fields = _Fields(document, ("inputs", "nodes", "outputs"))
        inputs, nodes, outputs = (
            fields.optional(key, to_list) or () for key in ("inputs", "nodes", "outputs")
        )
        if len(inputs) != len(args) or len(set(map(_to_name, inputs))) < len(inputs):
            raise BadValueError(f"a body needs a name of its own for each of its {len(args)} inputs")
        inner = _GraphReader(self.builder, sizes, {}, self.check_count, self.version, self.entry_lines)
        inner.lines, inner.is_body = self.lines, True
        inner.values, inner.input_names = dict(zip(inputs, args, strict=True)), list(inputs)
        inner.written = self.written
        _read_each("node", nodes, inner.declare_node)
        with self.builder.at(None):
            results = inner._evaluate(list(map(_to_name, outputs)), "the body")
        self.written = inner.written
        return results

    def _new_name(self, fields: _Fields) -> str:
        name = fields.required("name", _to_name)
        if name in self.values or name in self.steps:
            raise BadValueError(
                f"the name is repeated: {'a node' if name in self.steps else 'an input'} has it"
            )
        return name

    def _to_shape(self, value: object) -> Shape:
        return check_sizes(tuple(to_size(size, self.sizes) for size in to_list(value)))

    def _output_position(self, value: object) -> int:
        name = _to_name(value)
        if name not in self.outputs:
            raise BadValueError(unknown("output", name, self.outputs))
        return self.outputs[name]

    def _undefined(self, name: str) -> BadValueError:
        known, composed = [*self.input_names, *self.steps], unicodedata.normalize("NFC", name)
        if any(unicodedata.normalize("NFC", other) == composed for other in known):
            hint = "; a name that looks the same is, but its accents are other Unicode characters"
        else:
            hint = suggestion(name, known)
        return BadValueError(f"{describe(name)} is not defined{hint}")

    def _in_order(self) -> Iterator[str]:
        """Each node's name, once those before it have their values."""
        for root, step in self.steps.items():
            path = [] if root in self.values else [(root, iter(step.args))]
            on_path = {root}
            while path:
                name, args = path[-1]
                arg = next((arg for arg in args if isinstance(arg, str) and arg not in self.values), None)
                if arg is None:
                    path.pop()
                    yield name
                elif arg not in self.steps:
                    raise self._undefined(arg).at(self.steps[name].place)
                elif arg in on_path:
                    names = [name for name, _ in path]
                    raise _cycle(names[names.index(arg) :]).at(self.steps[arg].place)
                else:
                    on_path.add(arg)
                    path.append((arg, iter(self.steps[arg].args)))

    def _apply(self, step: _WrittenNode) -> Value:
        args = [self.values[arg] if isinstance(arg, str) else arg for arg in step.args]
        first = len(self.builder.nodes)
        self.builder.device = step.device
        try:
            if step.op in CONTROL_OPS:
                value: object = self.control.apply(step.op, args, step.attrs)
            else:
                value = apply_op(self.builder, step.op, args, step.attrs, self.sizes)
        except BadInputError as error:
            raise error.at(step.place) from None
        for id in range(first, len(self.builder.nodes)):
            self.places[id] = step.place
        assert isinstance(value, Value)
        return value

    def _check_donations(self, outputs: Sequence[Value]) -> None:
        names, donors = list(self.outputs), set()
        for name, spec in zip(self.input_names, self.builder.inputs, strict=True):
            if spec.donate is None:
                continue
            place = f"input {describe(name)} cannot be donated to {describe(names[spec.donate])}"
            if spec.frozen:
                raise BadValueError(f"{place}: it is frozen")
            if spec.type != outputs[spec.donate].type:
                raise BadValueError(f"{place}: the types differ: {spec.type} and {outputs[spec.donate].type}")
            if spec.donate in donors:
                raise BadValueError(f"{place}: another input already is")
            donors.add(spec.donate)


def _read_version(document: Mapping[str, object]) -> int:
    """Comes before all else, since a newer version may have keys that this one lacks."""
    version = _Fields({"version": document.get("version")}, ("version",)).required("version", to_integer)
    if version > VERSION:
        raise BadValueError(f"version {version} is newer than this zyxc, which reads {VERSION}; upgrade zyxc")
    if version < 1:
        raise BadValueError(f"there is no version {version}; the first is 1")
    return version


def _read_size(name: object, entry: object) -> Expr:
    try:
        # Messages print shapes, and with them the names of their sizes.
        if not _is_printable(name := _to_name(name)) or name in SIZE_OPERATORS:
            raise BadValueError("its name must be printable, and not an operator")
        fields = _Fields(entry, ("min", "max", "typical"))
        low, high, typical = (fields.required(key, to_integer) for key in ("min", "max", "typical"))
        if not 0 <= low <= typical <= high <= MAX_BYTES:
            raise BadValueError(f"it needs 0 <= min <= typical <= max <= 2**62, not {low}, {typical}, {high}")
    except BadInputError as error:
        raise error.at(f"size {describe(name)}") from None
    return Symbol(name, low, high, typical).expr


def _is_printable(name: str) -> bool:
    return all(char.isprintable() or char in JOINERS or unicodedata.category(char) == "Zs" for char in name)


def _read_each(kind: str, entries: Sequence[object], read: Callable[[object, str], None]) -> None:
    for position, entry in enumerate(entries):
        place = _place(kind, position, entry if isinstance(entry, Mapping) else {})
        try:
            read(entry, place)
        except BadInputError as error:
            raise error.at(place) from None


def _place(kind: str, position: int, entry: Mapping[str, object]) -> str:
    """Where an entry is, from as much of it as is sound."""
    name, op, source = entry.get("name"), entry.get("op"), entry.get("source")
    place = f"{kind} {describe(name)}" if isinstance(name, str) and name else f"{kind}s[{position}]"
    if isinstance(op, str) and (word := OP_WORDS.find(op)):
        place += f" ({word})"
    if isinstance(source, str) and source:
        place += (
            f" at {source if source.isprintable() and len(source) <= LONGEST_QUOTE else describe(source)}"
        )
    return place


def _cycle(members: Sequence[str]) -> BadValueError:
    shown = [describe(name) for name in members[:CYCLE_MEMBERS_SHOWN]]
    if len(members) > len(shown):
        shown.append(f"{len(members) - len(shown)} more")
    return BadValueError(f"it depends on itself, in the cycle {' -> '.join([*shown, shown[0]])}")


def _to_outputs(value: object) -> dict[str, int]:
    positions: dict[str, int] = {}
    for name in map(_to_name, to_list(value)):
        if name in positions:
            raise BadValueError(f"the name {describe(name)} is repeated")
        positions[name] = len(positions)
    if not positions:
        raise BadValueError("there must be at least one")
    return positions


def _to_object(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise wrong_type("an object", value)
    return value


def _to_name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise wrong_type("a name, which is a non-empty string", value)
    return value


def _to_dtype(value: object) -> DType:
    return to_dtype(DTYPE_WORDS.read(value) if isinstance(value, str) else value)


def _with_plain_dtype(attrs: Mapping[str, object]) -> Mapping[str, object]:
    """Ops take a dtype by its own name only."""
    if not isinstance(dtype := attrs.get("dtype"), str):
        return attrs
    try:
        return {**attrs, "dtype": DTYPE_WORDS.read(dtype)}
    except BadInputError as error:
        raise error.at("attribute 'dtype'") from None
