"""The range of a size that is named because it changed, and how to narrow it until an op holds over all of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

from zyxc._tensor.signature import Operand, lower_alone, symbols_in, with_sizes
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, substitute, typical

WIDEST = (1 << 24, 1 << 16, 1 << 12)
"""For one name, two, and more: wide, yet a batch of squares of lengths stays far within a graph's limits."""
HEADROOM = 16
"""A range reaches at least this many times the largest value seen."""
LEAST_TYPICAL, SMALL_ARRAY = 32, 1 << 20
"""The first sizes seen are often tiny. A plan is tuned for more, while its inputs stay within so many elements."""
MOST_REVISIONS = 24
"""How often the names of one trace may change before its sizes stay fixed."""
MOST_DIVISOR = 64
MOST_FIXED_TOGETHER = 3

Changes: TypeAlias = Mapping[Symbol, Size]


class Revision(NamedTuple):
    """What to put in the place of some symbols, and the present values of the symbols in that."""

    changes: Changes
    values: Mapping[Symbol, int]


def usual_symbol(name: str, low: int, largest: int, count: int, stride: int = 1) -> Symbol:
    """One of `count` names, for a size of which each step adds `stride` elements to an input."""
    high = max(WIDEST[min(count, len(WIDEST)) - 1], HEADROOM << largest.bit_length())
    return Symbol(name, low, high, max(largest, min(LEAST_TYPICAL, SMALL_ARRAY // max(stride, 1))))


def revise_for(
    op: str, operands: Sequence[Operand], attrs: Mapping[str, Any], present: Mapping[Symbol, int]
) -> Revision:
    """The mildest change of names and ranges under which the op can be typed, as it now cannot.

    Every change includes the `present` values. The last resort fixes all that the op uses.
    """

    def holds(changes: Changes) -> bool:
        try:
            lower_alone(op, *with_sizes((operands, attrs), changes))
        except Exception:  # Code that needs a number may fail in any way on an expression.
            return False
        return True

    used = symbols_in((operands, attrs))
    values = {symbol: value for symbol, value in present.items() if symbol in used}
    if (narrowed := _narrow(values, holds)) is not None:
        return narrowed
    for revision in _identities(values):
        if _holds_nearby(revision, values, holds):
            return revision
    return Revision(values, {})


def within(symbol: Symbol, low: int, high: int) -> Symbol:
    usual = typical(symbol.expr)
    if low > symbol.low and low >= usual:
        # At the new lowest value, the slice that asked for it is likely to be empty.
        usual = 2 * low
    return replace(symbol, low=low, high=high, typical=min(max(usual, low), high))


def _narrow(values: Mapping[Symbol, int], holds: Callable[[Changes], bool]) -> Revision | None:
    """Starts from the present point, and pushes each end of each range as far out as it goes."""
    ranges = {symbol: [value, value] for symbol, value in values.items()}

    def changes() -> dict[Symbol, Size]:
        return {symbol: within(symbol, *ends).expr for symbol, ends in ranges.items()}

    if not holds(changes()):
        return None
    for symbol, ends in ranges.items():
        for side, limit in enumerate((symbol.low, fixed(symbol.high))):
            good, bad = ends[side], limit + (1 if side else -1)
            ends[side] = limit
            while abs(bad - good) > 1:
                good, bad = (ends[side], bad) if holds(changes()) else (good, ends[side])
                ends[side] = (good + bad) // 2
            ends[side] = good
    points = {symbol: low for symbol, (low, high) in ranges.items() if low == high}
    return Revision(
        changes() | points, {within(symbol, *ends): values[symbol] for symbol, ends in ranges.items()}
    )


def _identities(values: Mapping[Symbol, int]) -> Iterator[Revision]:
    """Equations that the present values satisfy, those likeliest to go on holding first."""
    pairs = sorted(combinations(values, 2), key=lambda pair: abs(values[pair[0]] - values[pair[1]]))
    ones = {symbol: 1 for symbol, value in values.items() if value == 1}
    for pair in pairs:
        if values[pair[0]] == values[pair[1]]:
            yield _related(values, *pair, 1, 0)
    yield from (Revision({symbol: 1}, {}) for symbol in ones)
    for pair in pairs:
        small, large = sorted(pair, key=values.__getitem__)
        if values[small] < values[large]:
            yield _related(values, small, large, 1, values[large] - values[small])
            if values[small] and values[large] % values[small] == 0:
                yield _related(values, small, large, values[large] // values[small], 0)
    for symbol, value in values.items():
        for divisor in range(2, min(value, MOST_DIVISOR) + 1):
            if value % divisor == 0:
                low, high = -(-symbol.low // divisor), fixed(symbol.high) // divisor
                part = Symbol(f"{symbol.name} // {divisor}", low, high, typical(symbol.expr) // divisor)
                part = within(part, low, high)
                yield Revision({symbol: part.expr * divisor}, {part: value // divisor})
    for count in range(1, min(len(values) - 1, MOST_FIXED_TOGETHER) + 1):
        yield from (Revision({s: values[s] for s in some}, {}) for some in combinations(values, count))


def _related(values: Mapping[Symbol, int], kept: Symbol, other: Symbol, scale: int, offset: int) -> Revision:
    """`other` as `scale * kept + offset`, over what both ranges allow."""
    low = max(kept.low, -((offset - other.low) // scale))
    shared = within(kept, low, min(fixed(kept.high), (fixed(other.high) - offset) // scale))
    return Revision({kept: shared.expr, other: shared.expr * scale + offset}, {shared: values[kept]})


def _holds_nearby(revision: Revision, values: Mapping[Symbol, int], holds: Callable[[Changes], bool]) -> bool:
    """Whether it holds at the present point at least, from which a later revision can widen it."""
    points = {s: within(s, value, value).expr for s, value in {**values, **revision.values}.items()}
    changes = {symbol: substitute(revision.changes.get(symbol, symbol.expr), points) for symbol in values}
    return holds(revision.changes) or holds(changes)
