"""Finds the named sizes of a call quickly, by a recipe that is worked out once from the declared shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zyxc.compiler.ir.sizes import Expr, Shape, Symbol, fixed
from zyxc.compiler.ir.sizes_from_inputs import Shapes, solve_sizes
from zyxc.runtime.shapes.formulas import Formulas, spans


class _Shortcut(NamedTuple):
    """An axis whose size is `scale` times one symbol, plus `offset`, plus multiples of symbols found before."""

    symbol: int
    input: int
    axis: int
    scale: int
    offset: int
    others: tuple[tuple[int, int], ...]


class SizeSolver:
    """Solves as `solve_sizes` does, to which it leaves the unusual cases and the wording of errors.

    Of `symbols`, only the first `needed` must be found. The others are checked if an input has them.
    """

    def __init__(self, symbols: Sequence[Symbol], declared: Mapping[str, Shape], needed: int) -> None:
        self._symbols, self._declared, self._needed = symbols, declared, needed
        self._ranges = [range(symbol.low, fixed(symbol.high) + 1) for symbol in symbols]
        shapes = list(declared.values())
        self._shortcuts = list(_shortcuts(symbols, shapes))
        distinct = list(dict.fromkeys(shapes))
        self._formulas = Formulas([size for shape in distinct for size in shape], symbols)
        self._spans = spans([len(shape) for shape in distinct])
        self._kinds = [distinct.index(shape) for shape in shapes]

    def solve(self, shapes: Shapes, given: Mapping[Symbol, int] | None = None) -> Sequence[int]:
        """The values of the needed sizes, which are in range and make the declared shapes these."""
        values = self._guess(shapes, given)
        if values is not None and self.in_range(values):
            words = self._formulas.evaluate(values)
            expected = [tuple(words[span]) for span in self._spans]
            if shapes == [expected[kind] for kind in self._kinds]:
                return values[: self._needed]
        needed = self._symbols[: self._needed]
        found = solve_sizes(self._declared, shapes, given or {}, needed)
        return [found[symbol] for symbol in needed]

    def in_range(self, values: Sequence[int]) -> bool:
        return all(map(range.__contains__, self._ranges, map(int, values)))

    def _guess(self, shapes: Shapes, given: Mapping[Symbol, int] | None) -> list[int] | None:
        """Values that are right if any are. One that the shortcuts miss is out of range."""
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


def _shortcuts(symbols: Sequence[Symbol], shapes: Sequence[Shape]) -> Iterator[_Shortcut]:
    numbers = {symbol: number for number, symbol in enumerate(symbols)}
    linear = [
        (input, axis, size)
        for input, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, Expr) and _is_linear(size)
    ]
    unknown = set(symbols)
    while entry := next((entry for entry in linear if len(unknown & entry[2].symbols) == 1), None):
        input, axis, size = entry
        [symbol] = unknown & size.symbols
        unknown.remove(symbol)
        factors = dict(size.terms)
        others = tuple((numbers[other], factors[other,]) for other in size.symbols - {symbol})
        yield _Shortcut(numbers[symbol], input, axis, factors[symbol,], factors.get((), 0), others)


def _is_linear(size: Expr) -> bool:
    return all(len(atoms) < 2 and all(isinstance(atom, Symbol) for atom in atoms) for atoms, _ in size.terms)
