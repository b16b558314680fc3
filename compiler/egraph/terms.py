"""Translates between a graph's nodes and the terms of `rules/language.egg`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from zyxc.compiler.ir.dtypes import DType, from_bytes
from zyxc.compiler.ir.graph import Attrs, Node, TensorType
from zyxc.compiler.ir.primitives import PRIMITIVES, Role
from zyxc.compiler.ir.sizes import Size


class Field(Enum):
    """What a constructor's argument holds."""

    TERM = "term"
    TEXT = "text"
    INT = "int"
    SIZE = "size"
    SIZES = "sizes"
    OPAQUE = "opaque"


class Constructor(NamedTuple):
    op: str | None
    """The primitive, or None if the fields say which."""
    fields: tuple[Field, ...]


def _constructor(op: str | None, fields: str) -> Constructor:
    return Constructor(op, tuple(map(Field, fields.split())))


CONSTRUCTORS = {
    "Source": _constructor(None, "opaque"),
    "Fill": _constructor("fill", "text text sizes"),
    "Unary": _constructor(None, "text term"),
    "Binary": _constructor(None, "text term term"),
    "Where": _constructor("where", "term term term"),
    "Cast": _constructor("astype", "term text"),
    "Reshape": _constructor("reshape", "term sizes"),
    "Permute": _constructor("permute_dims", "term sizes"),
    "Broadcast": _constructor("broadcast_to", "term sizes"),
    "Slice": _constructor("slice", "term int size int size"),
    "Pad": _constructor("pad", "term opaque opaque"),
    "Concat": _constructor("concat", "term term int"),
    "Take": _constructor("take", "term term int"),
    "Windows": _constructor("windows", "term int size int int"),
    "Scatter": _constructor(None, "text term term term int"),
    "Along": _constructor(None, "text term int"),
    "Reduce": _constructor(None, "text term sizes"),
    "Matmul": _constructor("matmul", "term term"),
    "Attend": _constructor("attend", "term term int"),
    "Part": _constructor("part", "term int sizes sizes sizes"),
    "AttendBack": _constructor("attend_back", "term term term term term"),
}
_BY_OP = {constructor.op: name for name, constructor in CONSTRUCTORS.items()}
_BY_ROLE = {Role.REDUCTION: "Reduce", Role.SCATTER: "Scatter", Role.SCAN: "Along", Role.SORT: "Along"}


def to_term(node: Node) -> tuple[str, tuple[Any, ...]]:
    """A constructor's name, and a value for each of its fields."""
    if node.op == "fill":
        return "Fill", (str(node.type.dtype), spell(node.type.dtype, node.attrs[1]), node.type.shape)
    if node.op in _BY_OP:
        return _BY_OP[node.op], (*node.args, *node.attrs)
    role = PRIMITIVES[node.op].role
    if role is Role.SOURCE:
        return "Source", ((node.op, node.attrs),)
    name = _BY_ROLE.get(role) or ("Unary", "Binary")[len(node.args) - 1]
    return name, (node.op, *node.args, *node.attrs)


def from_term(name: str, values: Sequence[Any]) -> tuple[str, tuple[int, ...], Attrs]:
    """The primitive, arguments and attributes of a term."""
    op, fields = CONSTRUCTORS[name]
    args = tuple(value for field, value in zip(fields, values, strict=True) if field is Field.TERM)
    attrs = tuple(value for field, value in zip(fields, values, strict=True) if field is not Field.TERM)
    match name:
        case "Source":
            return attrs[0][0], (), attrs[0][1]
        case "Fill":
            dtype = DType(attrs[0])
            return "fill", (), (TensorType(dtype, attrs[2]), _unspell(dtype, attrs[1]))
        case "Cast":
            return "astype", args, (DType(attrs[0]),)
    return (op, args, attrs) if op else (attrs[0], args, attrs[1:])


class SideTable:
    """Numbers the values that rules need not look into."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, value: Hashable) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def size_code(self, size: Size) -> int:
        return size if isinstance(size, int) else -1 - self.number(size)

    def size(self, code: int) -> Size:
        return code if code >= 0 else self.values[-1 - code]


_LARGEST_WHOLE = 2**24


def spell(dtype: DType, data: bytes) -> str:
    """Text, because egglog takes 0.0 and -0.0 for one float. Rules can write a whole number themselves."""
    value = float(from_bytes(data, dtype)[0])
    if value.is_integer() and abs(value) <= _LARGEST_WHOLE and _unspell(dtype, f"{value:.0f}") == data:
        return f"{value:.0f}"
    return f"x{data.hex()}"


def _unspell(dtype: DType, text: str) -> bytes:
    if text.startswith("x"):
        return bytes.fromhex(text[1:])
    return np.array(-0.0 if text == "-0" else int(text)).astype(dtype.numpy).tobytes()
