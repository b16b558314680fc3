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

    a blob      [offset from the first blob, length]. The graph, the constants, each kernel's source and
                binary, and each weight are blobs. Text is UTF-8, and arrays are little-endian in C order.
    a size      an integer, a named size {"name", "min", "max", "typical"}, or ["+" | "*" | "//" | "%", a, b]
    a type      {"dtype", "shape"}
    a weight    {"shape", "data"}
    a step      [kernel, [address, ...]], where an address is [space, position, offset]

The checksum finds damage, not forgery. A plan holds machine code, so trust one as you would a program.
"""

import hashlib
import json
import operator
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from io import BufferedIOBase
from mmap import mmap
from pathlib import Path
from typing import IO, Any, TypeVar, cast, get_args

import numpy as np

from zyxc.compiler.ir.collector import without_cycle_collection
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.sizes import Atom, Quotient, Size, Symbol, could_be, symbols
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Address, Check, KernelCode, Nonempty, Plan, Space, Stage, Step
from zyxc.compiler.target import Device, Target

MAGIC = b"\x89zyxc\r\n\x1a"
VERSION = 1

_ENVELOPE = struct.Struct("<8sQ32s")
_LENGTHS = struct.Struct("<QQ")
_HEADER_START = _ENVELOPE.size + _LENGTHS.size
_BLOB_ALIGNMENT = 64
_OPERATORS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}

T = TypeVar("T")


@dataclass(frozen=True)
class NamedInput:
    name: str
    type: TensorType
    frozen: bool
    position: int | None
    """Which input of the plan it is. None if no output needs it."""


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


def encode_plan(plan: Plan, attachment: Attachment | None = None) -> bytes:
    writer = _Writer()
    content = {"plan": writer.plan(plan), "attachment": attachment and writer.attachment(attachment)}
    header = json.dumps(content, separators=(",", ":")).encode()
    body = [header, _padding(len(header)), *writer.parts]
    body.insert(0, _LENGTHS.pack(_HEADER_START + sum(map(len, body)), len(header)))
    digest = hashlib.sha256()
    for part in body:
        digest.update(part)
    return b"".join((_ENVELOPE.pack(MAGIC, VERSION, digest.digest()), *body))


@without_cycle_collection()
def decode_plan(data: bytes | mmap, checksum: bytes | None = None) -> tuple[Plan, Attachment | None]:
    """The content of a plan file. The weights are read-only views of `data`.

    With the `file_checksum` of a mapped file, their pages are not touched.
    """
    header_end = _HEADER_START + _verify(data, checksum)
    reader = _Reader(memoryview(data)[header_end + len(_padding(header_end)) :])
    try:
        content = json.loads(data[_HEADER_START:header_end])
        plan = reader.plan(content["plan"])
        return plan, None if content["attachment"] is None else reader.attachment(content["attachment"], plan)
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BadValueError(f"the plan file is malformed: {cause}") from None


def file_checksum(file: IO[bytes]) -> bytes:
    """The checksum that a plan file of this content must hold."""
    file.seek(_ENVELOPE.size)
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").digest()


def write_atomically(path: Path, data: bytes) -> None:
    """Readers of `path` find the old content or the new, never a part, however many write at once."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # A rename would replace a device or a pipe, and not write to it.
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _verify(data: bytes | mmap, checksum: bytes | None) -> int:
    """Checks that `data` is a whole plan file of this version, and gives the length of its header."""
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise BadValueError("this is not a zyxc plan file")
    if len(data) < _HEADER_START:
        raise BadValueError("the plan file is cut short")
    _, version, digest = _ENVELOPE.unpack_from(data)
    if version > VERSION:
        raise BadValueError(
            f"the plan file has version {version}, and this zyxc reads {VERSION}: upgrade zyxc"
        )
    file_length, header_length = _LENGTHS.unpack_from(data, _ENVELOPE.size)
    if len(data) < file_length:
        raise BadValueError(f"the plan file is cut short: it has {len(data)} of {file_length} bytes")
    checksum = checksum or hashlib.sha256(memoryview(data)[_ENVELOPE.size :]).digest()
    if version != VERSION or checksum != digest:
        raise BadValueError("the plan file is damaged: its checksum does not match")
    return int(header_length)


def _padding(length: int) -> bytes:
    return bytes(-length % _BLOB_ALIGNMENT)


class _Writer:
    """Turns a plan into JSON, and gathers the blobs that the JSON points to."""

    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self._length = 0

    def plan(self, plan: Plan) -> dict[str, Any]:
        return {
            "hash": plan.hash,
            "graph": self._blob(plan.graph.encode()),
            "target": asdict(plan.target),
            "options": asdict(plan.options),
            "inputs": [
                {"type": _write_type(x.type), "frozen": x.frozen, "device": x.device, "donate": x.donate}
                for x in plan.inputs
            ],
            "outputs": [_write_type(type) for type in plan.outputs],
            "checks": [
                {
                    "kind": c.kind,
                    "node": c.node,
                    "length": _write_size(c.length),
                    "count": _write_size(c.count),
                }
                for c in plan.checks
            ],
            "constants": self._blob(plan.constants),
            "kernels": [self._kernel(code) for code in plan.kernels],
            "prepare": _write_stage(plan.prepare),
            "prepared_bytes": _write_size(plan.prepared_bytes),
            "call": _write_stage(plan.call),
            "report": plan.report,
            "sizes": [_write_atom(symbol) for symbol in plan.sizes],
            "nonempty": [[node, op, _write_size(length)] for node, op, length in plan.nonempty],
        }

    def attachment(self, attachment: Attachment) -> dict[str, Any]:
        return {
            "inputs": [
                {"name": x.name, "type": _write_type(x.type), "frozen": x.frozen, "position": x.position}
                for x in attachment.inputs
            ],
            "output_names": attachment.output_names,
            "places": list(attachment.places.items()),
            "report": attachment.report,
            "weights": {
                name: {"shape": array.shape, "data": self._blob(array.ravel().view(np.uint8).data)}
                for name, array in attachment.weights.items()
            },
            "sizes": [_write_atom(symbol) for symbol in attachment.sizes],
        }

    def _kernel(self, code: KernelCode) -> dict[str, Any]:
        return {
            "name": code.name,
            "device": code.device,
            "source": self._blob(code.source.encode()),
            "binary": self._blob(code.binary),
            "tasks": _write_size(code.tasks),
            "scratch_bytes": _write_size(code.scratch_bytes),
            "block_threads": code.block_threads,
            "most_tasks": code.most_tasks,
        }

    def _blob(self, data: bytes | memoryview) -> list[int]:
        offset, padding = self._length, _padding(len(data))
        self.parts += data, padding
        self._length += len(data) + len(padding)
        return [offset, len(data)]


def _write_stage(stage: Stage) -> dict[str, Any]:
    steps = [
        [kernel, [[space, position, _write_size(offset)] for space, position, offset in args]]
        for kernel, args in stage.steps
    ]
    return {"steps": steps, "arena_bytes": _write_size(stage.arena_bytes)}


def _write_type(type: TensorType) -> dict[str, Any]:
    return {"dtype": type.dtype, "shape": [_write_size(size) for size in type.shape]}


def _write_size(size: Size) -> Any:
    if isinstance(size, int):
        return size
    products = [_chain("*", [factor, *map(_write_atom, monomial)]) for monomial, factor in size.terms]
    return _chain("+", products)


def _chain(name: str, operands: list[Any]) -> Any:
    return reduce(lambda left, right: [name, left, right], operands)


def _write_atom(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return {"name": atom.name, "min": atom.low, "max": _write_size(atom.high), "typical": atom.typical}
    return [
        "//" if isinstance(atom, Quotient) else "%",
        _write_size(atom.dividend),
        _write_size(atom.divisor),
    ]


class _Reader:
    """Turns JSON back into a plan. What does not fit raises a built-in error, which `decode_plan` words."""

    def __init__(self, blobs: memoryview) -> None:
        self._blobs = blobs

    def plan(self, value: Any) -> Plan:
        plan = Plan(
            hash=_typed(value["hash"], str),
            graph=str(self._blob(value["graph"]), "utf-8"),
            target=_read_target(value["target"]),
            options=Options(value["options"]["numerics"], value["options"]["budget"]),
            inputs=tuple(
                Input(_read_type(x["type"]), _typed(x["frozen"], bool), x["device"], x["donate"])
                for x in value["inputs"]
            ),
            outputs=tuple(map(_read_type, value["outputs"])),
            checks=tuple(map(_read_check, value["checks"])),
            constants=bytes(self._blob(value["constants"])),
            kernels=tuple(map(self._kernel, value["kernels"])),
            prepare=_read_stage(value["prepare"]),
            prepared_bytes=_read_size(value["prepared_bytes"]),
            call=_read_stage(value["call"]),
            report=_typed(value["report"], dict),
            sizes=tuple(map(_read_symbol, value["sizes"])),
            nonempty=tuple(
                Nonempty(_typed(node, int), _typed(op, str), _read_size(length))
                for node, op, length in value["nonempty"]
            ),
        )
        if not set(plan.sizes).issuperset(s for size in _sizes_in(plan) for s in symbols(size)):
            raise ValueError("it uses a named size that it does not list")
        counts = {Space.INPUT: len(plan.inputs), Space.OUTPUT: len(plan.outputs) + len(plan.checks)}
        for kernel, args in plan.prepare.steps + plan.call.steps:
            if not 0 <= kernel < len(plan.kernels) or any(
                not 0 <= address.position < counts.get(address.space, 1) for address in args
            ):
                raise ValueError("a step names a kernel, input or output that is not there")
        return plan

    def attachment(self, value: Any, plan: Plan) -> Attachment:
        inputs = tuple(
            NamedInput(
                _typed(x["name"], str), _read_type(x["type"]), _typed(x["frozen"], bool), x["position"]
            )
            for x in value["inputs"]
        )
        output_names = tuple(_typed(name, str) for name in value["output_names"])
        sizes = tuple(map(_read_symbol, value["sizes"]))
        names = {ours: theirs.expr for ours, theirs in zip(plan.sizes, sizes, strict=False)}
        needed = {_typed(x.position, int): (x.type, x.frozen) for x in inputs if x.position is not None}
        expected = {position: (x.type.substitute(names), x.frozen) for position, x in enumerate(plan.inputs)}
        if needed != expected or len(output_names) != len(plan.outputs):
            raise ValueError("its names do not match its inputs and outputs")
        used = (symbol for x in inputs for size in x.type.shape for symbol in symbols(size))
        if len(sizes) < len(plan.sizes) or not set(sizes).issuperset(used):
            raise ValueError("its names do not match its sizes")
        types = {x.name: x.type for x in inputs if x.frozen}
        return Attachment(
            inputs,
            output_names,
            places={_typed(node, int): _typed(place, str) for node, place in value["places"]},
            report=_typed(value["report"], dict),
            weights={
                name: self._array(at, types[name]) for name, at in _typed(value["weights"], dict).items()
            },
            sizes=sizes,
        )

    def _kernel(self, value: Any) -> KernelCode:
        return KernelCode(
            name=_typed(value["name"], str),
            device=_one_of(value["device"], get_args(Device)),
            source=str(self._blob(value["source"]), "utf-8"),
            binary=bytes(self._blob(value["binary"])),
            tasks=_read_size(value["tasks"]),
            scratch_bytes=_read_size(value["scratch_bytes"]),
            block_threads=_typed(value["block_threads"], int),
            most_tasks=_typed(value["most_tasks"], int),
        )

    def _array(self, value: Any, type: TensorType) -> Array:
        array = np.frombuffer(self._blob(value["data"]), type.dtype.numpy).reshape(value["shape"])
        if not could_be(array.shape, type.shape):
            raise ValueError("a weight does not have its input's shape")
        return array

    def _blob(self, value: Any) -> memoryview:
        offset, length = value
        if not 0 <= offset <= offset + length <= len(self._blobs):
            raise ValueError("a blob lies outside the file")
        return self._blobs[offset : offset + length]


def _read_target(value: Any) -> Target:
    return Target(
        device=_one_of(value["device"], get_args(Device)),
        architecture=_typed(value["architecture"], str),
        system=_typed(value["system"], str),
        features=tuple(_typed(feature, str) for feature in value["features"]),
        model=_typed(value["model"], str),
        threads=_typed(value["threads"], int),
    )


def _sizes_in(plan: Plan) -> Iterator[Size]:
    for type in (*(x.type for x in plan.inputs), *plan.outputs):
        yield from type.shape
    yield from (size for check in plan.checks for size in (check.length, check.count))
    yield from (axis.length for axis in plan.nonempty)
    yield from (size for code in plan.kernels for size in (code.tasks, code.scratch_bytes))
    yield from (address.offset for step in plan.call.steps for address in step.args)
    yield plan.call.arena_bytes


def _read_check(value: Any) -> Check:
    kind, node = _one_of(value["kind"], ("index", "exponent")), _typed(value["node"], int)
    return Check(kind, node, _read_size(value["length"]), _read_size(value["count"]))


def _read_stage(value: Any) -> Stage:
    steps = (Step(_typed(kernel, int), tuple(map(_read_address, args))) for kernel, args in value["steps"])
    return Stage(tuple(steps), _read_size(value["arena_bytes"]))


def _read_address(value: Any) -> Address:
    space, position, offset = value
    return Address(Space(space), _typed(position, int), _read_size(offset))


def _read_type(value: Any) -> TensorType:
    return TensorType(DType(value["dtype"]), tuple(map(_read_size, value["shape"])))


def _read_size(value: Any) -> Size:
    if isinstance(value, list):
        name, left, right = value
        size: Size = _OPERATORS[_one_of(name, tuple(_OPERATORS))](_read_size(left), _read_size(right))
        return size
    return _read_symbol(value).expr if isinstance(value, dict) else _typed(value, int)


def _read_symbol(value: Any) -> Symbol:
    return Symbol(_typed(value["name"], str), *(_typed(value[key], int) for key in ("min", "max", "typical")))


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _one_of(value: Any, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}")
    return value
