"""Gives a model's symbolic dimensions their ranges: the user's, or defaults narrowed to what the model allows."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, zip_longest
from numbers import Integral
from typing import Any, TypeAlias

import onnx

from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Shape, Size, Symbol, fixed, substitute, symbols, typical
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.ir.typecheck.messages import describe, unknown
from zyxc.onnx._model_file import dtype_of

SizeChoices: TypeAlias = Mapping[str, int | Sequence[int]]
"""For each name a number, or the least, typical and greatest values."""

BATCH = (1, 1, 1024)
IMAGE_SIDE = (1, 224, 4096)
LENGTH = (1, 128, 8192)
PAST_LENGTH = (0, 128, 8192)
LARGEST_SIZE = 2**62


class Narrowing(Exception):
    """The model does not hold over all of a default range. Translation starts again with these."""

    def __init__(self, narrower: Mapping[Symbol, Size], is_branch: bool = False) -> None:
        self.narrower, self.is_branch = narrower, is_branch


@dataclass(frozen=True)
class Ranges:
    sizes: Mapping[str, Size]
    chosen: frozenset[str] = frozenset()
    """The names whose ranges the user gave, and which therefore stay."""
    branching: frozenset[str] = frozenset()
    """The names whose ranges keep just one side of a branch, and so leave out valid calls."""

    @classmethod
    def of(cls, inputs: Sequence[onnx.ValueInfoProto], choices: SizeChoices) -> Ranges:
        if not isinstance(choices, Mapping):
            raise BadTypeError(f"sizes must be a mapping from names, not {type(choices).__name__}")
        sizes: dict[str, Size] = {}
        for value in inputs:
            for axis, addends in enumerate(dimensions(value)):
                for name in addends:
                    if isinstance(name, str) and name not in sizes:
                        sizes[name] = _size(name, *_default(name, axis))
        for name, choice in choices.items():
            if name not in sizes:
                raise BadValueError(unknown("size", name, sizes) if sizes else "the model has no named sizes")
            sizes[name] = _size(name, *_read_choice(name, choice))
        return cls(sizes, frozenset(choices))

    def type_of(self, value: onnx.ValueInfoProto) -> TensorType:
        if not value.type.tensor_type.HasField("shape"):
            raise BadValueError(f"input {describe(value.name)} has no declared rank")
        shape = (sum(self.sizes[x] if isinstance(x, str) else x for x in dim) for dim in dimensions(value))
        return TensorType(dtype_of(value.type.tensor_type.elem_type), tuple(shape))

    def narrowed(self, narrowing: Narrowing) -> Ranges:
        sizes = {name: substitute(size, narrowing.narrower) for name, size in self.sizes.items()}
        branching = {symbol.name for symbol in narrowing.narrower if narrowing.is_branch}
        return replace(self, sizes=sizes, branching=self.branching | branching)

    def match(self, *shapes: Shape) -> None:
        """Where shapes must broadcast, takes a name of default range for another name of the size that it meets."""
        for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
            for kept, other in permutations(dict.fromkeys(size for size in sizes if size != 1), 2):
                for symbol in symbols(other) - symbols(kept):
                    if other == symbol.expr and symbol.name not in self.chosen:
                        raise Narrowing({symbol: kept})

    def equate(self, a: Size, b: Size) -> None:
        """Fixes a size of default range at the only value for which `a == b`, as when an exporter baked it in."""
        for symbol in sorted(symbols(gap := a - b), key=str):
            start = substitute(gap, {symbol: 0})
            slope = substitute(gap, {symbol: 1}) - start
            if symbol.name not in self.chosen and gap == start + slope * symbol.expr and typical(slope):
                root = -typical(start) // typical(slope)
                if root > 0 and substitute(gap, {symbol: root}) == 0:
                    raise Narrowing({symbol: root})

    def at_least(self, size: Size, least: Size, narrow: bool = True) -> bool | None:
        """Whether `size >= least`, or None if that varies and no default range can be narrowed to settle it."""
        if always_at_least(size, least):
            return True
        if always_at_least(least - 1, size):
            return False
        if narrow:
            self._narrow(size - least if typical(size - least) >= 0 else least - 1 - size, is_branch=True)
        return None

    def prefer(self, size: Size, least: Size) -> None:
        """Narrows default ranges until `size >= least` always, if they can be."""
        if not always_at_least(size, least):
            self._narrow(size - least)

    def _narrow(self, excess: Size, is_branch: bool = False) -> None:
        """Finds the highest common ceiling, or else the lowest floor, that keeps `excess` from being negative."""
        free = [symbol for symbol in symbols(excess) if symbol.name not in self.chosen]
        top = max((fixed(symbol.high) for symbol in free), default=-1)

        def holds(low: int, high: int) -> bool:
            return always_at_least(substitute(excess, {s: _within(s, low, high) for s in free}), 0)

        for choices in ([(0, high) for high in range(top, -1, -1)], [(low, top) for low in range(top + 1)]):
            if choices and holds(*choices[-1]):
                low, high = choices[bisect_left(choices, True, key=lambda ends: holds(*ends))]
                raise Narrowing({symbol: _within(symbol, low, high) for symbol in free}, is_branch)


def dimensions(value: onnx.ValueInfoProto) -> list[list[int | str]]:
    """Each axis of an input as a sum of numbers and names, as exporters write `past_length + 1`."""
    result: list[list[int | str]] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            result.append([dim.dim_value])
        elif re.fullmatch(r"\w{1,64}( ?\+ ?\w{1,64}){1,3}", name := str(dim.dim_param), re.ASCII):
            result.append([int(word) if word.isdigit() else word for word in re.findall(r"\w+", name)])
        else:
            result.append([f"{value.name}_{axis}" if name in ("", "?") else name])
    return result


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    return tuple(dim[0] if len(dim) == 1 else " + ".join(map(str, dim)) for dim in dimensions(value))


def _default(name: str, axis: int) -> tuple[int, int, int]:
    name = name.lower()
    if "past" in name:
        return PAST_LENGTH
    if "height" in name or "width" in name:
        return IMAGE_SIDE
    is_length = "seq" in name or "len" in name
    return BATCH if "batch" in name or (axis == 0 and not is_length) else LENGTH


def _read_choice(name: str, choice: object) -> tuple[int, int, int]:
    numbers: list[Any] = list(choice) if isinstance(choice, list | tuple) else [choice] * 3
    if len(numbers) != 3 or not all(isinstance(n, Integral) and not isinstance(n, bool) for n in numbers):
        raise BadTypeError(f"size {describe(name)} takes an integer, or three: (min, typical, max)")
    low, usual, high = map(int, numbers)
    if not 0 <= low <= usual <= high <= LARGEST_SIZE:
        raise BadValueError(
            f"size {describe(name)} needs 0 <= min <= typical <= max <= 2**62, not {low}:{usual}:{high}"
        )
    return low, usual, high


def _size(name: str, low: int, usual: int, high: int) -> Size:
    return low if low == high else Symbol(name, low, high, min(max(usual, low), high)).expr


def _within(symbol: Symbol, low: int, high: int) -> Size:
    low, high = (min(max(end, symbol.low), fixed(symbol.high)) for end in (low, high))
    return _size(symbol.name, low, typical(symbol.expr), high)
