"""Tells the shape environment of a call's sizes: those that were declared, and the histories of the others."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from zyxc._jit.declared import Declarations, Size
from zyxc._jit.guards.kinds import is_array
from zyxc._jit.guards.slots import Slot
from zyxc._shapes.automatic import JIT, Generaliser, ObservedAxis, with_position
from zyxc._shapes.env import ShapeEnv
from zyxc._shapes.ranges import AXIS, POSITION, SizeRequest
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Shape, Symbol, fixed


class Place(NamedTuple):
    """An axis of the array in a slot or, with no axis, the int in it."""

    slot: int
    axis: int | None


def shape_in(env: ShapeEnv[Place], slot: int, present: tuple[int, ...]) -> Shape:
    return tuple(env.sizes.get(Place(slot, axis), size) for axis, size in enumerate(present))


def with_int(env: ShapeEnv[Place], slot: int, label: str, value: int) -> ShapeEnv[Place]:
    """For an int that the function has used as a size."""
    axes = [place for place in env.sizes if place.axis is not None]
    return with_position(env, Place(slot, None), label, value, axes)


class _Seen(NamedTuple):
    place: Place
    label: str
    value: int
    shape: tuple[int, ...]

    @property
    def stride(self) -> int:
        return math.prod(self.shape) // max(self.value, 1)

    def __str__(self) -> str:
        return f"in {self.label}" + ("" if self.place.axis is None else f" of shape {self.shape}")


class Namer:
    """Remembers the sizes of the calls that fitted no specialisation."""

    def __init__(self, declarations: Declarations) -> None:
        self.declarations = declarations
        self._history: defaultdict[Hashable, list[int]] = defaultdict(list)

    def name(
        self, slots: Sequence[Slot], values: Sequence[Any], leaves: Sequence[int], learn: bool
    ) -> ShapeEnv[Place]:
        """Without `learn`, only the declared sizes are named, and the call is not remembered."""
        declared: defaultdict[Size, list[_Seen]] = defaultdict(list)
        observed, latent = [], set()
        for seen in _sizes_in(slots, values, leaves):
            slot, axis = seen.place
            if (axes := self.declarations.of(slots, slot, values[slot])) is not None:
                if (size := axes[axis or 0]) is not None:
                    declared[size].append(seen)
            elif not learn or not self.declarations.generalises:
                continue
            elif axis is None:
                latent.add(seen.place)
            else:
                history = self._history[seen.label, len(seen.shape), axis]
                history.append(seen.value)
                name = f"{seen.label}.shape[{axis}]"
                observed.append(ObservedAxis(seen.place, tuple(history), seen.stride, name))

        generaliser: Generaliser[Place] = Generaliser(JIT)
        generaliser.env.latent = frozenset(latent)
        requests = {_request(size, group): [seen.place for seen in group] for size, group in declared.items()}
        for size, symbol in zip(declared, generaliser.name_axes(observed, requests), strict=True):
            _check_declared(size, symbol, declared[size])
        return generaliser.env


def _sizes_in(slots: Sequence[Slot], values: Sequence[Any], leaves: Sequence[int]) -> Iterator[_Seen]:
    for slot in leaves:
        value, label = values[slot], slots[slot].label
        if type(value) is int:
            yield _Seen(Place(slot, None), label, value, ())
        elif is_array(value):
            shape = tuple(value.shape)
            yield from (_Seen(Place(slot, axis), label, size, shape) for axis, size in enumerate(shape))


def _request(size: Size, group: Sequence[_Seen]) -> SizeRequest:
    policy = AXIS if any(seen.place.axis is not None for seen in group) else POSITION
    stride = max(seen.stride for seen in group)
    return SizeRequest(size.name, policy, size.min, size.typical or None, size.max, (group[0].value,), stride)


def _check_declared(size: Size, symbol: Symbol, group: Sequence[_Seen]) -> None:
    """An empty axis that the declaration neither includes nor rules out is no error, and stays fixed."""
    first = group[0]
    story = f"size {size.name!r} (from {symbol.low} to {symbol.high}) is {first.value} {first}"
    if (other := next((seen for seen in group if seen.value != first.value), None)) is not None:
        raise BadValueError(f"{story}, but {other.value} {other}")
    if not symbol.low <= first.value <= fixed(symbol.high) and (first.value or size.min is not None):
        raise BadValueError(f"{story}, which is out of range")
