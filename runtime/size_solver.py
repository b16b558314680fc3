"""Finds the values of named sizes from the shapes of a call's inputs, or says why there are none."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import (
    Expr,
    Shape,
    Size,
    Symbol,
    could_be,
    fixed,
    stride,
    substitute,
    terms,
    value_of,
)
from zyxc.runtime.formulas import Formulas

Shapes = Sequence[tuple[int, ...] | None]
"""The shape of each input, or None for one that a call leaves out."""


class _Entry(NamedTuple):
    """An entry of a declared shape that holds named sizes."""

    input: int
    axis: int
    size: Expr


class _Shortcut(NamedTuple):
    """An entry that is `scale` times one size, plus `offset`, plus multiples of sizes found before it."""

    symbol: int
    input: int
    axis: int
    scale: int
    offset: int
    others: tuple[tuple[int, int], ...]


class SizeSolver:
    """Solves for `symbols` from inputs with the declared `shapes`, whose keys name them in messages.

    Of `symbols`, only the first `needed` must be found. The others are checked if an input has them.
    """

    def __init__(self, symbols: Sequence[Symbol], shapes: Mapping[str, Shape], needed: int) -> None:
        self._symbols, self._needed = tuple(symbols), needed
        self._names, self._shapes = list(shapes), list(shapes.values())
        entries = (
            _Entry(input, axis, size)
            for input, shape in enumerate(self._shapes)
            for axis, size in enumerate(shape)
            if isinstance(size, Expr)
        )
        self._entries = sorted(entries, key=lambda entry: len(entry.size.terms))
        self._shortcuts = list(self._find_shortcuts())
        self._ranges = [range(symbol.low, fixed(symbol.high) + 1) for symbol in symbols]
        distinct = list(dict.fromkeys(self._shapes))
        self._formulas = Formulas([size for shape in distinct for size in shape], symbols)
        self._spans = spans([len(shape) for shape in distinct])
        self._kinds = [distinct.index(shape) for shape in self._shapes]

    def solve(self, shapes: Shapes, given: Mapping[Symbol, int] | None = None) -> Sequence[int]:
        """The values of the needed sizes, which are in range and make the declared shapes these."""
        if len(self._shortcuts) + len(given or ()) >= len(self._symbols):
            values = self._guess(shapes, given)
            if values is not None and self._fits(values, shapes):
                return values[: self._needed]
        found = self._deduce(shapes, given or {})
        for symbol in self._symbols[: self._needed]:
            if symbol not in found:
                raise self._undetermined(symbol, shapes)
        return [found[symbol] for symbol in self._symbols[: self._needed]]

    def check(self, shapes: Shapes) -> None:
        """Raises if no call could have these shapes, whatever those that are left out."""
        self._deduce(shapes, {})

    def _find_shortcuts(self) -> Iterator[_Shortcut]:
        numbers = {symbol: number for number, symbol in enumerate(self._symbols)}
        linear = [entry for entry in self._entries if _is_linear(entry.size)]
        unknown = set(self._symbols)
        while entry := next((e for e in linear if len(unknown & e.size.symbols) == 1), None):
            [symbol] = unknown & entry.size.symbols
            unknown.remove(symbol)
            factors = dict(entry.size.terms)
            others = tuple((numbers[other], factors[other,]) for other in entry.size.symbols - {symbol})
            yield _Shortcut(numbers[symbol], *entry[:2], factors[symbol,], factors.get((), 0), others)

    def _guess(self, shapes: Shapes, given: Mapping[Symbol, int] | None) -> list[int] | None:
        """Values that are right if any are. This is the quick way, which most calls take."""
        values = [-1] * len(self._symbols)
        for symbol, input, axis, scale, offset, others in self._shortcuts:
            shape = shapes[input]
            if shape is None or axis >= len(shape):
                return None
            for other, factor in others:
                offset += factor * values[other]
            values[symbol] = (shape[axis] - offset) // scale
        if given:
            return [given.get(symbol, value) for symbol, value in zip(self._symbols, values, strict=True)]
        return values

    def _fits(self, values: list[int], shapes: Shapes) -> bool:
        if not all(map(range.__contains__, self._ranges, values)):
            return False
        words = self._formulas.evaluate(values)
        expected = [tuple(words[span]) for span in self._spans]
        return shapes == [expected[kind] for kind in self._kinds]

    def _deduce(self, shapes: Shapes, given: Mapping[Symbol, int]) -> dict[Symbol, int]:
        """The thorough way, which remembers where each value came from."""
        for name, declared, shape in zip(self._names, self._shapes, shapes, strict=True):
            if shape is not None and not could_be(shape, declared):
                raise BadValueError(f"{name}: expected shape {spell_shape(declared)}, not {shape}")
        found = _Findings()
        for symbol, value in given.items():
            found.add(symbol, value, "as given")
        waiting = [(entry, shape) for entry in self._entries if (shape := shapes[entry.input]) is not None]
        while len(rest := [(e, shape) for e, shape in waiting if not self._use(e, shape, found)]) < len(
            waiting
        ):
            waiting = rest
        return found.values

    def _undetermined(self, symbol: Symbol, shapes: Shapes) -> BadValueError:
        absent = (e.input for e in self._entries if symbol in e.size.symbols and shapes[e.input] is None)
        other_way = next((f"{self._names[input]}, or " for input in absent), "")
        return BadValueError(
            f"{_describe(symbol)} does not follow from the inputs' shapes: "
            f"give {other_way}its value in sizes= (--size on the command line)"
        )

    def _use(self, entry: _Entry, shape: tuple[int, ...], found: "_Findings") -> bool:
        """Checks an entry, or solves it for its one unknown. False if it must wait for other sizes."""
        name, length = self._names[entry.input], shape[entry.axis]
        origin = f"in {name} of shape {shape}"
        size = entry.size if len(entry.size.symbols) == 1 else substitute(entry.size, found.values)
        if isinstance(size, Expr) and len(size.symbols) == 1:
            [symbol] = size.symbols
            if isinstance(scale := stride(size, symbol), int):
                value, rest = divmod(length - value_of(size, {symbol: 0}), scale)
                if rest == 0:
                    found.add(symbol, value, origin)
                    return True
                raise BadValueError(
                    f"{name}: axis {entry.axis} has size {length}, "
                    f"which {entry.size} is for no value of {_describe(symbol)}"
                )
        if isinstance(size, Expr) and not size.symbols <= found.values.keys():
            return False
        if (expected := value_of(size, found.values)) != length:
            causes = ", and ".join(map(found.tell, sorted(entry.size.symbols, key=str)))
            raise BadValueError(
                f"{name}: axis {entry.axis} has size {length}, but {entry.size} is {expected}, since {causes}"
            )
        return True


class _Findings:
    def __init__(self) -> None:
        self.values: dict[Symbol, int] = {}
        self._origins: dict[Symbol, str] = {}

    def add(self, symbol: Symbol, value: int, origin: str) -> None:
        if self.values.setdefault(symbol, value) != value:
            raise BadValueError(f"{self.tell(symbol)}, but {value} {origin}")
        self._origins.setdefault(symbol, origin)
        if not symbol.low <= value <= fixed(symbol.high):
            raise BadValueError(f"{self.tell(symbol)}, which is out of range")

    def tell(self, symbol: Symbol) -> str:
        return f"{_describe(symbol)} is {self.values[symbol]} {self._origins[symbol]}"


def spell_shape(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def spans(lengths: Sequence[int]) -> list[slice]:
    """Where runs of these lengths lie, if they are put end to end."""
    return [slice(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]


def _is_linear(size: Size) -> bool:
    return all(not atoms or (len(atoms) == 1 and isinstance(atoms[0], Symbol)) for atoms, _ in terms(size))


def _describe(symbol: Symbol) -> str:
    return f"size {symbol.name!r} (from {symbol.low} to {symbol.high})"
