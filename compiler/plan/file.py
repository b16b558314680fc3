"""Writes a plan as one checksummed file, and reads it back.

Format version 1. Numbers are unsigned and little-endian.

    offset  bytes
         0      8  the magic: 89 7A 79 78 63 0D 0A 1A
         8      8  the version
        16     32  the SHA-256 of all that follows it
        48      8  the length of the file
        56      8  the length of the header
        64         the header, a JSON object in UTF-8
                   the blobs, from the next multiple of 64, each padded with zeros to a multiple of 64

The header holds `plan`, with the fields of `Plan`, and `attachment`, with those of `Attachment` or null.
A data class is an object of its fields, and a reader ignores keys that it does not know. Besides:

    a blob      [offset from the first blob, length]. The graph, the constants, each kernel's source, PTX and
                binary, and each weight are blobs. Text is UTF-8, and arrays are little-endian in C order.
    a size      an integer, a named size {"name", "min", "max", "typical"}, or ["+" | "*" | "//" | "%", a, b]
    a type      {"dtype", "shape"}
    a weight    {"shape", "data"}
    an address  [space, position, offset], and then "cuda" if it is the GPU's
    a step      [kernel, [address, ...]], or for a transfer {"source", "target", "nbytes"}

`plan` also holds `convention`, the `CONVENTION` that it was made for, which is 1 if absent. The layout above,
`attachment`, and `convention`, `hash`, `graph`, `target` and `options` of `plan` are the lasting part: a file of
another convention is read for these alone, as a `Recipe`, whatever has become of the rest.

The checksum finds damage, not forgery. A plan holds machine code, so trust one as you would a program.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from io import BufferedIOBase
from mmap import mmap
from typing import IO, Any, cast

import numpy as np

from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Graph, Input, TensorType
from zyxc.compiler.ir.sizes import Symbol, could_be, symbols
from zyxc.compiler.options import Options
from zyxc.compiler.plan import CONVENTION, Plan
from zyxc.compiler.plan.serialization import from_json, read_text, to_json, typed
from zyxc.compiler.plan.validation import validate_plan
from zyxc.compiler.target import Target

MAGIC = b"\x89zyxc\r\n\x1a"
VERSION = 1

_ENVELOPE = struct.Struct("<8sQ32s")
_LENGTHS = struct.Struct("<QQ")
HEADER_START = _ENVELOPE.size + _LENGTHS.size
_BLOB_ALIGNMENT = 64


@dataclass(frozen=True)
class NamedInput:
    name: str
    type: TensorType
    frozen: bool
    position: int | None
    """Which input of the plan it is. None if no output needs it."""
    private: bool = False
    """Whether it stands for a private constant. It is then bound for good, and its user never sees it."""
    bounds: tuple[int, int] | None = None
    """The least and greatest element for which the plan holds, as for 4-bit codes that each have a byte."""


_INPUT_DEFAULTS = {"private": False, "bounds": None}
"""The file leaves out a field of an input that has this value."""
_PLAN_DEFAULTS = {"callees": [], "debug": {"steps": [], "driven": []}}
"""For the fields that older files lack."""


@dataclass(frozen=True)
class Attachment:
    """What one user knows of a plan that many graphs may share."""

    inputs: tuple[NamedInput, ...]
    output_names: tuple[str, ...]
    places: Mapping[int, str]
    """Where nodes of the canonical graph were written. In the file, a list of [node, place]."""
    report: dict[str, Any]
    weights: Mapping[str, Array]
    """The values of bound inputs, by name."""
    sizes: tuple[Symbol, ...] = ()
    """The user's symbols for `Plan.sizes`, and after them those that only inputs without a position have."""
    built_in: Mapping[str, str] = field(default_factory=dict)
    """The digests of a model's small weights, by name. They are constants, so `bind` refuses other values for them."""
    calibrated: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints of the weights that its precisions were chosen for, by name. It takes no others."""
    lines: Mapping[str, str] = field(default_factory=dict)
    """As `NamedGraph.lines`."""

    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The user's own functions that it calls, by name. No file holds them."""

    @property
    def private_weights(self) -> dict[str, Array]:
        return {x.name: self.weights[x.name] for x in self.inputs if x.private}


@dataclass(frozen=True)
class Recipe:
    """What it takes to compile a plan again. Inputs, outputs and sizes have the plan's positions."""

    hash: str
    graph: Graph
    target: Target
    options: Options

    @classmethod
    def parse(cls, hash: str, graph: str, target: Target, options: Options) -> "Recipe":
        from zyxc.compiler.ir.graph_json import parse_graph  # Here, since a plan that runs needs no ops.

        return cls(hash, parse_graph(graph.encode()).graph, target, options)

    @classmethod
    def of(cls, plan: Plan) -> "Recipe":
        recipe = cls.parse(plan.hash, plan.graph, plan.target, plan.options)
        if (recipe.inputs, recipe.outputs, recipe.sizes) != (plan.inputs, plan.outputs, plan.sizes):
            raise BadValueError("the plan file is malformed: its graph has other inputs, outputs or sizes")
        return recipe

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[TensorType, ...]:
        return self.graph.output_types

    @property
    def sizes(self) -> tuple[Symbol, ...]:
        return tuple(sorted(named_sizes(self.graph), key=lambda symbol: (len(symbol.name), symbol.name)))


def encode_plan(plan: Plan, attachment: Attachment | None = None) -> bytes:
    return b"".join(encode_in_parts(plan, attachment))


def encode_in_parts(plan: Plan, attachment: Attachment | None) -> list[bytes | memoryview]:
    """The parts that hold weights are views, so writing them in turn takes no copy."""
    writer = _FileWriter()
    content = {
        "plan": {"convention": CONVENTION, **to_json(plan, writer.blob)},
        "attachment": attachment and writer.attachment(attachment),
    }
    header = json.dumps(content, separators=(",", ":")).encode()
    body = [header, _padding(len(header)), *writer.parts]
    body.insert(0, _LENGTHS.pack(HEADER_START + sum(map(len, body)), len(header)))
    digest = hashlib.sha256()
    for part in body:
        digest.update(part)
    return [_ENVELOPE.pack(MAGIC, VERSION, digest.digest()), *body]


def decode_plan(data: bytes) -> tuple[Plan, Attachment | None]:
    """The content of a plan file whose kernels this release can call."""
    plan, attachment = decode_saved(data)
    if isinstance(plan, Recipe):
        raise BadValueError("the plan's kernels were made for another release of zyxc")
    return plan, attachment


@without_cycle_collection()
def decode_saved(
    data: bytes | mmap, checksum: bytes | None = None
) -> tuple[Plan | Recipe, Attachment | None]:
    """The content of a plan file of any convention. The weights are read-only views of `data`.

    With the `file_checksum` of a mapped file, their pages are not touched.
    """
    header_end = HEADER_START + _verify(data, checksum)
    reader = _FileReader(memoryview(data)[header_end + len(_padding(header_end)) :])
    try:
        content = json.loads(data[HEADER_START:header_end])
        plan = reader.plan(typed(content["plan"], dict))
        return plan, None if content["attachment"] is None else reader.attachment(content["attachment"], plan)
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BadValueError(f"the plan file is malformed: {cause}") from None


def file_checksum(file: IO[bytes]) -> bytes:
    """The checksum that a plan file of this content must hold."""
    file.seek(_ENVELOPE.size)
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").digest()


def declared_length(start: bytes) -> int:
    """The length of the plan file that starts so. Checks all that its first `HEADER_START` bytes can show."""
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise BadValueError("this is not a zyxc plan file")
    if len(start) < HEADER_START:
        raise BadValueError("the plan file is cut short")
    _, version, _ = _ENVELOPE.unpack_from(start)
    if version > VERSION:
        raise BadValueError(
            f"the plan file has version {version}, and this zyxc reads {VERSION}: upgrade zyxc"
        )
    return int(_LENGTHS.unpack_from(start, _ENVELOPE.size)[0])


def check_length(length: int, declared: int) -> None:
    if length < declared:
        raise BadValueError(f"the plan file is cut short: it has {length} of {declared} bytes")
    if length > declared:
        raise BadValueError(f"the plan file is damaged: it goes on past its length of {declared} bytes")


def _verify(data: bytes | mmap, checksum: bytes | None) -> int:
    """Checks that `data` is a whole plan file of this version, and gives the length of its header."""
    check_length(len(data), declared_length(data[:HEADER_START]))
    _, version, digest = _ENVELOPE.unpack_from(data)
    checksum = checksum or hashlib.sha256(memoryview(data)[_ENVELOPE.size :]).digest()
    if version != VERSION or checksum != digest:
        raise BadValueError("the plan file is damaged: its checksum does not match")
    return int(_LENGTHS.unpack_from(data, _ENVELOPE.size)[1])


def _padding(length: int) -> bytes:
    return bytes(-length % _BLOB_ALIGNMENT)


def _texts(value: object) -> dict[str, str]:
    return {key: typed(text, str) for key, text in typed(value, dict).items()}


class _FileWriter:
    """Gathers the blobs that the header points to, and turns an attachment into JSON."""

    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self._length = 0

    def attachment(self, attachment: Attachment) -> dict[str, Any]:
        inputs = [
            {key: value for key, value in x.items() if (key, value) not in _INPUT_DEFAULTS.items()}
            for x in to_json(attachment.inputs, self.blob)
        ]
        return {
            "inputs": inputs,
            "output_names": attachment.output_names,
            "places": list(attachment.places.items()),
            "report": attachment.report,
            "weights": {
                name: {"shape": array.shape, "data": self.blob(array.ravel().view(np.uint8).data)}
                for name, array in attachment.weights.items()
            },
            "sizes": to_json(attachment.sizes, self.blob),
            **({"built_in": dict(attachment.built_in)} if attachment.built_in else {}),
            **({"calibrated": dict(attachment.calibrated)} if attachment.calibrated else {}),
            **({"lines": dict(attachment.lines)} if attachment.lines else {}),
        }

    def blob(self, data: bytes | memoryview) -> list[int]:
        offset, padding = self._length, _padding(len(data))
        self.parts += data, padding
        self._length += len(data) + len(padding)
        return [offset, len(data)]


class _FileReader:
    """Finds blobs, and reads the header. A misfit raises a built-in error, which `decode_saved` words."""

    def __init__(self, blobs: memoryview) -> None:
        self._blobs = blobs

    def plan(self, value: Any) -> Plan | Recipe:
        if typed(value.get("convention", 1), int) == CONVENTION:
            plan = from_json(Plan, _PLAN_DEFAULTS | value, self.blob)
            validate_plan(plan)
            return plan
        return Recipe.parse(
            typed(value["hash"], str),
            read_text(value["graph"], self.blob),
            from_json(Target, value["target"], self.blob),
            from_json(Options, value["options"], self.blob),
        )

    def attachment(self, value: Any, plan: Plan | Recipe) -> Attachment:
        inputs = tuple(
            from_json(NamedInput, _INPUT_DEFAULTS | typed(x, dict), self.blob) for x in value["inputs"]
        )
        output_names = tuple(typed(name, str) for name in value["output_names"])
        sizes = tuple(from_json(Symbol, symbol, self.blob) for symbol in value["sizes"])
        names = {ours: theirs.expr for ours, theirs in zip(plan.sizes, sizes, strict=False)}
        needed = {x.position: (x.type, x.frozen) for x in inputs if x.position is not None}
        expected = {position: (x.type.substitute(names), x.frozen) for position, x in enumerate(plan.inputs)}
        is_each_once = len({x.name for x in inputs}) == len(inputs)
        is_each_once &= len(needed) == sum(x.position is not None for x in inputs)
        if needed != expected or not is_each_once or len(output_names) != len(plan.outputs):
            raise ValueError("its names do not match its inputs and outputs")
        used = (symbol for x in inputs for size in x.type.shape for symbol in symbols(size))
        if len(sizes) < len(plan.sizes) or not set(sizes).issuperset(used):
            raise ValueError("its names do not match its sizes")
        if any(x.private and x.name not in value["weights"] for x in inputs):
            raise ValueError("a private constant has no value")
        types = {x.name: x.type for x in inputs if x.frozen}
        return Attachment(
            inputs,
            output_names,
            places={typed(node, int): typed(place, str) for node, place in value["places"]},
            report=typed(value["report"], dict),
            weights={
                name: self._array(at, types[name]) for name, at in typed(value["weights"], dict).items()
            },
            sizes=sizes,
            built_in=_texts(value.get("built_in", {})),
            calibrated=_texts(value.get("calibrated", {})),
            lines=_texts(value.get("lines", {})),
        )

    def _array(self, value: Any, type: TensorType) -> Array:
        array = np.frombuffer(self.blob(value["data"]), type.dtype.numpy).reshape(value["shape"])
        if not could_be(array.shape, type.shape):
            raise ValueError("a weight does not have its input's shape")
        return array

    def blob(self, value: Any) -> memoryview:
        offset, length = value
        if not 0 <= offset <= offset + length <= len(self._blobs):
            raise ValueError("a blob lies outside the file")
        return self._blobs[offset : offset + length]
