"""Which sizes a trace names, and over what ranges: those that were declared, and those that have changed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zyxc._jit.declared import Declarations, Size
from zyxc._jit.guards.kinds import is_array
from zyxc._jit.guards.slots import Slot
from zyxc._shapes.ranges import usual_symbol
from zyxc.compiler.ir import sizes as ir
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Expr, Symbol, fixed, substitute, value_of


class Place(NamedTuple):
    """An axis of the array in a slot or, with no axis, the int in it."""

    slot: int
    axis: int | None


@dataclass(frozen=True)
class Naming:
    """Each size is a multiple of one symbol plus a constant, so a call's values follow from its places."""

    sizes: Mapping[Place, Expr] = field(default_factory=dict)
    values: Mapping[Symbol, int] = field(default_factory=dict)
    """Those of the traced call."""
    unnamed: frozenset[int] = frozenset()
    """The slots of changing ints that get a name as soon as they are used as sizes."""
    pinned: frozenset[int] = frozenset()
    """The slots of changing ints that are sizes, but fixed ones."""
    provisional: frozenset[Place] = frozenset()
    """Axes of size 1 that were named only because nothing else was."""

    def shape(self, slot: int, present: tuple[int, ...]) -> ir.Shape:
        return tuple(self.sizes.get(Place(slot, axis), size) for axis, size in enumerate(present))

    def revised(self, changes: Mapping[Symbol, ir.Size], values: Mapping[Symbol, int]) -> Naming:
        """With other sizes in the place of some symbols. `values` are those of any new symbols."""
        changed = {place: substitute(size, changes) for place, size in self.sizes.items()}
        sizes = {place: size for place, size in changed.items() if isinstance(size, Expr)}
        known = {**self.values, **values}
        return replace(
            self,
            sizes=sizes,
            values={symbol: known[symbol] for size in sizes.values() for symbol in size.symbols},
            pinned=self.pinned
            | {place.slot for place in changed.keys() - sizes.keys() if place.axis is None},
        )

    def fixing(self, symbols: Collection[Symbol]) -> Naming:
        return self.revised({symbol: self.values[symbol] for symbol in symbols}, {})

    def with_int(self, slot: int, label: str, value: int) -> Naming:
        """Names a position, unless it is 0 beside a named length: a prompt, say, which goes at the start."""
        ones = {s for place in self.provisional & self.sizes.keys() for s in self.sizes[place].symbols}
        others = replace(self.fixing(ones), unnamed=self.unnamed - {slot})
        if value < 0:
            return replace(self, unnamed=others.unnamed)
        if value == 0 and any(place.axis is not None for place in others.sizes):
            return replace(others, pinned=self.pinned | {slot})
        symbol = usual_symbol(_fresh(label, others.values), 0, value, len(others.values) + 1)
        return replace(
            others,
            sizes={**others.sizes, Place(slot, None): symbol.expr},
            values={**others.values, symbol: value},
        )


class _Seen(NamedTuple):
    place: Place
    label: str
    value: int
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"in {self.label}" + ("" if self.place.axis is None else f" of shape {self.shape}")


class Namer:
    """Remembers the sizes of the calls that fitted no specialisation."""

    def __init__(self, declarations: Declarations) -> None:
        self.declarations = declarations
        self._history: defaultdict[Hashable, list[int]] = defaultdict(list)

    def name(
        self, slots: Sequence[Slot], values: Sequence[Any], leaves: Sequence[int], learn: bool
    ) -> Naming:
        """Without `learn`, only the declared sizes are named, and the call is not remembered."""
        declared: defaultdict[Size, list[_Seen]] = defaultdict(list)
        changed: defaultdict[tuple[int, ...], list[_Seen]] = defaultdict(list)
        unnamed = set()
        for seen in _sizes_in(slots, values, leaves):
            slot, axis = seen.place
            if (axes := self.declarations.of(slots, slot, values[slot])) is not None:
                if (size := axes[axis or 0]) is not None:
                    declared[size].append(seen)
            elif not learn or not self.declarations.generalises:
                continue
            elif axis is None:
                unnamed.add(slot)
            else:
                history = self._history[seen.label, len(seen.shape), axis]
                history.append(seen.value)
                if seen.value and len(set(history)) > 1:
                    changed[tuple(history)].append(seen)

        # A size of 1 beside others that change is likely to stay 1, and to gain from a plan of its own.
        groups = {sizes: group for sizes, group in changed.items() if sizes[-1] > 1}
        provisional = {} if groups or declared else changed
        count = len(declared) + len(groups or provisional)
        found: dict[Symbol, list[_Seen]] = {}
        for size, group in declared.items():
            if (symbol := _declared_symbol(size, group, count)) is not None:
                found[symbol] = group
        for sizes, group in (groups or provisional).items():
            name = _fresh(f"{group[0].label}.shape[{group[0].place.axis}]", found)
            found[usual_symbol(name, 1, max(sizes), count, _stride(group))] = group
        return Naming(
            {seen.place: symbol.expr for symbol, group in found.items() for seen in group},
            {symbol: group[0].value for symbol, group in found.items()},
            frozenset(unnamed),
            provisional=frozenset(seen.place for group in provisional.values() for seen in group),
        )


def present(size: ir.Size, values: Mapping[Symbol, int]) -> int:
    return size if isinstance(size, int) else value_of(size, values)


def _sizes_in(slots: Sequence[Slot], values: Sequence[Any], leaves: Sequence[int]) -> Iterator[_Seen]:
    for slot in leaves:
        value, label = values[slot], slots[slot].label
        if type(value) is int:
            yield _Seen(Place(slot, None), label, value, ())
        elif is_array(value):
            shape = tuple(value.shape)
            yield from (_Seen(Place(slot, axis), label, size, shape) for axis, size in enumerate(shape))


def _stride(group: Sequence[_Seen]) -> int:
    """The most elements that one more of this size adds to an array."""
    return max(math.prod(seen.shape) // max(seen.value, 1) for seen in group)


def _declared_symbol(size: Size, group: Sequence[_Seen], count: int) -> Symbol | None:
    """None for an empty axis that the declaration neither includes nor rules out."""
    first = group[0]
    least = int(any(seen.place.axis is not None for seen in group)) if size.min is None else size.min
    least = min(least, least if size.max is None else size.max)
    usual = usual_symbol(size.name, least, max(first.value, least, size.typical or 0), count, _stride(group))
    most = fixed(usual.high) if size.max is None else size.max
    story = f"size {size.name!r} (from {least} to {most}) is {first.value} {first}"
    if (other := next((seen for seen in group if seen.value != first.value), None)) is not None:
        raise BadValueError(f"{story}, but {other.value} {other}")
    if first.value == 0 < least and size.min is None:
        return None
    if not least <= first.value <= most:
        raise BadValueError(f"{story}, which is out of range")
    return Symbol(size.name, least, most, min(max(size.typical or ir.typical(usual.expr), least), most))


def _fresh(name: str, taken: Collection[Symbol]) -> str:
    names = {symbol.name for symbol in taken}
    while name in names:
        name += "'"
    return name
