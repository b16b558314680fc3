"""Integer expressions, for sizes and for indices alike.

A `Size` is an int or a polynomial over symbols, quotients and remainders. The operators keep it in a normal
form and use the symbols' ranges to drop divisions, so `==` asks whether two sizes are the same expression.
Division rounds down, and divisors are positive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias, TypeVar, Union

Size: TypeAlias = Union[int, "Expr"]
Shape: TypeAlias = tuple[Size, ...]
Atom: TypeAlias = Union["Symbol", "Quotient", "Remainder"]
Monomial: TypeAlias = tuple[Atom, ...]
_AnySize = TypeVar("_AnySize", int, Size)


@dataclass(frozen=True)
class Symbol:
    """An integer from `low` to `high`, both included: a named size if it has a `typical`, else an index."""

    name: str
    low: int
    high: Size
    typical: int | None = None

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.low, self.high, self.typical)

    @cached_property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))

    @cached_property
    def extent(self) -> Size:
        return self.high - self.low + 1


@dataclass(frozen=True)
class Quotient:
    dividend: Size
    divisor: Size

    def __str__(self) -> str:
        return f"({_operand(self.dividend)} // {_operand(self.divisor)})"


@dataclass(frozen=True)
class Remainder:
    dividend: Size
    divisor: Size

    def __str__(self) -> str:
        return f"({_operand(self.dividend)} % {_operand(self.divisor)})"


class Expr:
    """A sum of monomials with non-zero coefficients that is not just a number."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.symbols: frozenset[Symbol] = frozenset().union(
            *(_atom_symbols(atom) for monomial, _ in terms for atom in monomial)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __repr__(self) -> str:
        products = (
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]


def index_symbol(name: str, extent: Size) -> Symbol:
    """A symbol that runs from 0 up to, and not including, `extent`."""
    return Symbol(name, 0, extent - 1)


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), size),) if size else ()


def symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def divisions(size: Size) -> list[Quotient | Remainder]:
    """The quotients and remainders that are factors of `size`'s terms."""
    return [atom for monomial, _ in terms(size) for atom in monomial if not isinstance(atom, Symbol)]


def constant_term(size: Size) -> int:
    return next((factor for monomial, factor in terms(size) if not monomial), 0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def with_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def could_be(shape: tuple[int, ...], declared: Shape) -> bool:
    """Whether `shape` has the rank and the fixed sizes of `declared`."""
    return len(shape) == len(declared) and all(
        isinstance(size, Expr) or size == length for length, size in zip(shape, declared, strict=True)
    )


def ceil_div(size: _AnySize, divisor: _AnySize) -> _AnySize:
    return (size + divisor - 1) // divisor


def round_up(size: _AnySize, multiple: int) -> _AnySize:
    return ceil_div(size, multiple) * multiple


def room_for(sizes: Collection[Size]) -> Size:
    """A size that is never below any of `sizes`, none of which is negative."""
    largest = max((size for size in sizes if isinstance(size, int)), default=0)
    return sum((size for size in sizes if not isinstance(size, int)), largest)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.expr)
        dividend, divisor = substitute(atom.dividend, values), substitute(atom.divisor, values)
        divisor = divisor or 1  # As in `value_of`.
        return dividend // divisor if isinstance(atom, Quotient) else dividend % divisor

    return _rebuild(size, replace)


def value_of(size: Size, values: Mapping[Symbol, int]) -> int:
    """`size`, given a value for each of its symbols. A divisor of 0, which only an empty array has, counts as 1."""

    def atom_value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom]
        both = divmod(value_of(atom.dividend, values), max(value_of(atom.divisor, values), 1))
        return both[isinstance(atom, Remainder)]

    return sum(factor * math.prod(map(atom_value, monomial)) for monomial, factor in terms(size))


def size_source(size: Size, variables: Mapping[Symbol, str]) -> str:
    """A Python expression for `size`, given one for each of its symbols."""

    def factor(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return variables[atom]
        sign = "//" if isinstance(atom, Quotient) else "%"
        return f"(({size_source(atom.dividend, variables)}) {sign} {divisor_source(atom.divisor, variables)})"

    products = ([*([] if n == 1 and atoms else [str(n)]), *map(factor, atoms)] for atoms, n in terms(size))
    return " + ".join(map("*".join, products)) or "0"


def divisor_source(divisor: Size, variables: Mapping[Symbol, str]) -> str:
    """As in `value_of`, a divisor of 0, which only an empty array has, counts as 1."""
    return str(divisor) if isinstance(divisor, int) else f"({size_source(divisor, variables)} or 1)"


def typical(size: Size) -> int:
    """The value of `size` when every named size is at its typical value."""
    return size if isinstance(size, int) else _typical(size)


@lru_cache(maxsize=1 << 12)
def _typical(size: Expr) -> int:
    return fixed(substitute(size, {s: s.typical for s in size.symbols if s.typical is not None}))


def fixed(size: Size) -> int:
    """`size`, which the caller knows to be a number."""
    assert isinstance(size, int), f"{size} is not a fixed size"
    return size


def stride(index: Size, symbol: Symbol) -> Size | None:
    """How far `index` moves for each step of `symbol`, or None if that is not the same for all steps."""
    moving = []
    for monomial, factor in terms(index):
        rest = tuple(atom for atom in monomial if atom != symbol)
        if len(monomial) - len(rest) > 1 or any(symbol in _atom_symbols(atom) for atom in rest):
            return None
        if len(rest) < len(monomial):
            moving.append((rest, factor))
    return _collect(moving)


def bounds(size: Size) -> tuple[int, int]:
    """Numbers that `size` is never below and never above."""
    if isinstance(size, int):
        return size, size
    return _interval(extreme(size, highest=False))[0], _interval(extreme(size, highest=True))[1]


def never_negative(size: Size) -> bool:
    return _interval(extreme(size, highest=False))[0] >= 0


@lru_cache(maxsize=1 << 14)
def extreme(size: Size, *, highest: bool) -> Size:
    """A bound of `size` over all its indices, in terms of named sizes alone."""
    total: Size = 0
    for monomial, factor in terms(size):
        if _is_monotonic(monomial):
            total += factor * product(_atom_extreme(atom, highest == (factor > 0)) for atom in monomial)
        else:
            total += _interval(Expr(((monomial, factor),)))[highest]
    return total


def recombine(index: Size) -> Size:
    """`index` with each `d * (x // d) + x % d` put back together as `x`."""
    remainders = [atom for atom in divisions(index) if isinstance(atom, Remainder)]
    # Three or more digits of one number may only come together all at once.
    for chosen in [*([atom] for atom in remainders), *[remainders] * (len(remainders) > 1)]:
        joined = reduce(_expand, chosen, index)
        if len(divisions(joined)) < len(divisions(index)) - (len(chosen) > 1):
            return recombine(joined)
    return index


def flatten(index: Shape, shape: Shape) -> Size:
    """The position of `index` in a row-major array of `shape`."""
    position: Size = 0
    for coordinate, extent in zip(index, shape, strict=True):
        position = position * extent + coordinate
    return recombine(position)


def unflatten(position: Size, shape: Shape) -> Shape:
    """The index at `position` in a row-major array of `shape`."""
    index: list[Size] = []
    for extent in reversed(shape[1:]):
        index.append(position % extent)
        position = position // extent
    return (0 if shape[0] == 1 else position, *reversed(index)) if shape else ()


def _operand(size: Size) -> str:
    match terms(size):
        case [((), _)] | [((_,), 1)]:
            return str(size)
    return f"({size})"


def _atom_symbols(atom: Atom) -> frozenset[Symbol]:
    if isinstance(atom, Symbol):
        return frozenset((atom,))
    return symbols(atom.dividend) | symbols(atom.divisor)


def _lone(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _collect(addends: Iterable[tuple[Monomial, int]]) -> Size:
    factors: dict[Monomial, int] = {}
    for monomial, factor in addends:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return factors.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))))


@lru_cache(maxsize=1 << 14, typed=True)
def _add(a: Expr, b: Size) -> Size:
    return _collect((*a.terms, *terms(b)))


@lru_cache(maxsize=1 << 14, typed=True)
def _multiply(a: Expr, b: Size) -> Size:
    return _collect(
        (tuple(sorted(m + n, key=str)) if m and n else m or n, x * y) for m, x in a.terms for n, y in terms(b)
    )


def _rebuild(size: Size, replace: Callable[[Atom], Size]) -> Size:
    products = (factor * product(map(replace, monomial)) for monomial, factor in terms(size))
    return _collect(term for addend in products for term in terms(addend))


def _expand(size: Size, remainder: Remainder) -> Size:
    expanded = remainder.dividend - remainder.divisor * (remainder.dividend // remainder.divisor)
    return _rebuild(size, lambda atom: expanded if atom == remainder else _lone(atom))


def _is_named(atom: Atom) -> bool:
    return all(symbol.typical is not None for symbol in _atom_symbols(atom))


def _is_monotonic(monomial: Monomial) -> bool:
    """Whether a product is at its extreme where each factor is, which a negative factor can spoil."""
    if len(monomial) < 2 or all(map(_is_named, monomial)):
        return True
    return all(_atom_interval(atom)[0] >= 0 for atom in monomial)


def _atom_extreme(atom: Atom, highest: bool) -> Size:
    if _is_named(atom):
        return _lone(atom)
    if isinstance(atom, Symbol):
        return atom.high if highest else atom.low
    if isinstance(atom, Quotient):
        return extreme(atom.dividend, highest=highest) // atom.divisor
    return atom.divisor - 1 if highest else 0


def _interval(size: Size) -> tuple[int, int]:
    low = high = 0
    for monomial, factor in terms(size):
        ends = [factor]
        for atom in monomial:
            ends = [end * bound for bound in _atom_interval(atom) for end in (min(ends), max(ends))]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _atom_interval(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, _interval(atom.high)[1]
    divisors = [max(divisor, 1) for divisor in _interval(atom.divisor)]
    if isinstance(atom, Remainder):
        return 0, divisors[1] - 1
    ends = [dividend // divisor for dividend in _interval(atom.dividend) for divisor in divisors]
    return min(ends), max(ends)


def _multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Splits `size` into `divisor * whole + rest`, where `whole` takes the terms that plainly divide."""
    leading, scale = terms(divisor)[0]
    whole = []
    for monomial, factor in terms(size):
        if not monomial and not leading:
            whole.append((monomial, factor // scale))
        elif factor % scale == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading):
            others = list(monomial)
            for atom in leading:
                others.remove(atom)
            whole.append((tuple(others), factor // scale))
    quotient = _collect(whole)
    return quotient, size - quotient * divisor


def _is_below(size: Size, limit: Size) -> bool:
    return never_negative(size) and never_negative(limit - 1 - size)


def _common_factors(size: Size, divisor: Size) -> list[Size]:
    """What `divisor` shares with each term of `size`, the largest first."""
    if len(terms(divisor)) > 1:
        return []
    atoms, scale = terms(divisor)[0]
    shared = {
        _collect([(tuple(atom for atom in atoms if atom in monomial), math.gcd(scale, factor))])
        for monomial, factor in terms(size)
        if monomial
    }
    return sorted(shared - {1, divisor}, key=lambda factor: (-bounds(factor)[1], str(factor)))


@lru_cache(maxsize=1 << 14)
def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    whole, rest = _multiples(dividend, divisor)
    for carry in (0, -1):
        if _is_below(rest - carry * divisor, divisor):
            return whole + carry, rest - carry * divisor
    if len(terms(divisor)) > 1 and all(symbol.typical is not None for symbol in symbols(dividend)):
        whole, rest = 0, dividend  # Which term of a sum leads depends on names, and a graph's hash must not.
    for factor in _common_factors(rest, divisor):
        coarse, fine = _multiples(rest, factor)
        if _is_below(fine, factor):
            smaller = _multiples(divisor, factor)[0]
            return whole + coarse // smaller, coarse % smaller * factor + fine
    quotient: Size = _lone(Quotient(rest, divisor))
    remainder: Size = _lone(Remainder(rest, divisor))
    match terms(rest):
        case [((Quotient(inner, first),), 1)]:
            quotient = inner // (first * divisor)
        case [((Quotient(inner, first),), 1), ((), shift)]:
            quotient = (inner + shift * first) // (first * divisor)
        case [((Remainder(inner, first),), 1)] if _multiples(first, divisor)[1] == 0:
            quotient, remainder = inner // divisor % (first // divisor), inner % divisor
    return whole + quotient, remainder
