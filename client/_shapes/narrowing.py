"""Narrows the ranges of symbols until a condition holds over the whole of them, and no further."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from zyxc._shapes.ranges import within
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, substitute, symbols

Changes: TypeAlias = Mapping[Symbol, Size]
Condition: TypeAlias = Callable[[Changes], bool]
"""Whether something is certain once other sizes stand in the place of its symbols."""

_Box: TypeAlias = Mapping[Symbol, tuple[int, int]]
"""The lowest and the highest value of each symbol."""


class Revision(NamedTuple):
    """What to put in the place of some symbols, and the present values of the symbols in that."""

    changes: Changes
    values: Mapping[Symbol, int] = {}


def narrow(free: Sequence[Symbol], holds: Condition, values: Mapping[Symbol, int]) -> Revision | None:
    """Starts from a point at which the condition holds, and pushes each end of each range as far out as it goes.

    The point is the present call's `values`, and the symbols take the room in turn. Without a call, it is their
    lowest values or else their highest. Nothing then tells which symbol needs the room, so their ends move together.
    """
    if values:
        starts, groups = [values], [[symbol] for symbol in free]
    else:
        starts, groups = [{s: s.low for s in free}, {s: fixed(s.high) for s in free}], [list(free)]

    def narrowed(box: _Box) -> dict[Symbol, Symbol]:
        # A model's floor is where its windows first fit, which is often the very size that it was made for.
        return {symbol: within(symbol, *ends, avoids_low=bool(values)) for symbol, ends in box.items()}

    def holds_over(box: _Box) -> bool:
        return holds({old: new.expr for old, new in narrowed(box).items()})

    for start in starts:
        box: _Box = {symbol: (start[symbol], start[symbol]) for symbol in free}
        if free and holds_over(box):
            for group in groups:
                box = _push(box, group, holds_over, upwards=False)
                box = _push(box, group, holds_over, upwards=True)
            found = narrowed(box)
            changes = {old: without_points(new.expr) for old, new in found.items()}
            return Revision(changes, {new: values[old] for old, new in found.items() if values})
    return None


def without_points(size: Size) -> Size:
    """`size`, with a number for each symbol whose range has only one."""
    return substitute(size, {symbol: symbol.low for symbol in symbols(size) if symbol.low == symbol.high})


def _push(box: _Box, group: Sequence[Symbol], holds: Callable[[_Box], bool], *, upwards: bool) -> _Box:
    """Moves one end of the ranges of `group` outwards, to the furthest common value that bisection finds."""

    def moved_to(end: int) -> _Box:
        moved = dict(box)
        for symbol in group:
            (low, high), own = box[symbol], min(max(end, symbol.low), fixed(symbol.high))
            moved[symbol] = (low, max(high, own)) if upwards else (min(low, own), high)
        return moved

    if upwards:
        good, trial = min(box[symbol][1] for symbol in group), max(fixed(symbol.high) for symbol in group)
    else:
        good, trial = max(box[symbol][0] for symbol in group), min(symbol.low for symbol in group)
    bad = trial + (1 if upwards else -1)
    while abs(bad - good) > 1:
        good, bad = (trial, bad) if holds(moved_to(trial)) else (good, trial)
        trial = (good + bad) // 2
    return moved_to(good)
