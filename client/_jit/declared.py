"""`Size`, and the reading of jit's keyword `sizes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from zyxc._jit.guards.slots import ARGS, KWARGS, Slot
from zyxc._shapes.ranges import is_ordered
from zyxc.compiler.ir.errors import BadTypeError, BadValueError


@dataclass(frozen=True)
class Size:
    """A named size for `jit(sizes=...)`, from `min` to `max`, both included. Its plan is tuned for `typical`.

    What is left out, jit chooses. A call outside the range raises.
    """

    name: str
    _: KW_ONLY
    min: int | None = None
    max: int | None = None
    typical: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise BadTypeError(f"a size's name must be a string that is not empty, not {self.name!r}")
        given = [number for number in (self.min, self.typical, self.max) if number is not None]
        if not all(type(number) is int for number in given):
            raise BadTypeError(f"size {self.name!r}: min, max and typical must be integers")
        if not is_ordered(*given):
            raise BadValueError(f"size {self.name!r}: it needs 0 <= min <= typical <= max <= 2**62")


Axis: TypeAlias = Size | str | None
Declaration: TypeAlias = Sequence[Axis] | Axis
Sizes: TypeAlias = bool | Mapping[str, Declaration] | Sequence[Declaration]


@dataclass(frozen=True)
class Declarations:
    generalises: bool = True
    """Whether a size that was not declared is named once it changes."""
    by_label: Mapping[str, tuple[Size | None, ...] | Size] = field(default_factory=dict)
    """The axes of arrays, or the size that an int is."""

    @classmethod
    def read(cls, sizes: Sizes, positional: Sequence[str], keywords: Sequence[str] | None) -> Declarations:
        """`keywords` are all the names that the function's parameters have, or None if it takes any."""
        if isinstance(sizes, bool):
            return cls(sizes)
        if isinstance(sizes, list | tuple):
            sizes = {positional[n] if n < len(positional) else f"args[{n}]": x for n, x in enumerate(sizes)}
        elif not isinstance(sizes, Mapping):
            raise BadTypeError(f"jit: sizes must be a dict, a tuple or False, not {sizes!r}")
        given = {label: entry for label, entry in sizes.items() if entry is not None}
        for label in given:
            if not isinstance(label, str) or (label.isidentifier() and label not in (keywords or [label])):
                raise BadValueError(f"jit: sizes names {label!r}, which is no parameter of the function")
        named = _by_name([axis for entry in given.values() for axis in _axes(entry) if axis is not None])
        axes = {label: tuple(x and named[_name(x)] for x in _axes(entry)) for label, entry in given.items()}
        return cls(
            True,
            {
                label: named[_name(x)] if isinstance(x, Size | str) else axes[label]
                for label, x in given.items()
            },
        )

    def is_size(self, label: str) -> bool:
        return isinstance(self.by_label.get(label), Size)

    def of(self, slots: Sequence[Slot], slot: int, value: Any) -> tuple[Size | None, ...] | None:
        """What was declared for the array or int in a slot. That for a container holds for all its arrays."""
        label = slots[slot].label
        if type(value) is int:
            entry = self.by_label.get(label)
            return (entry,) if isinstance(entry, Size) else None
        while slot > max(ARGS, KWARGS) and slots[slot].label not in self.by_label:
            slot = slots[slot].parent
        if slot <= max(ARGS, KWARGS):
            return None
        axes = self.by_label[slots[slot].label]
        if isinstance(axes, Size):
            raise BadTypeError(f"jit: {label} is an array, so sizes must give a tuple with each of its axes")
        if len(axes) != value.ndim:
            given = "1 axis" if len(axes) == 1 else f"{len(axes)} axes"
            raise BadValueError(f"jit: sizes gives {label} {given}, but its shape is {value.shape}")
        return axes


def _axes(entry: Any) -> Sequence[Any]:
    return entry if isinstance(entry, list | tuple) else [entry]


def _name(axis: Size | str) -> str:
    return axis if isinstance(axis, str) else axis.name


def _by_name(axes: Sequence[object]) -> dict[str, Size]:
    """A bare name stands for the `Size` of that name, wherever that is given."""
    sizes: dict[str, Size] = {}
    for axis in axes:
        if not isinstance(axis, Size | str):
            raise BadTypeError(f"jit: an axis in sizes must be a name, a zyxc.Size or None, not {axis!r}")
        if isinstance(axis, Size) and sizes.setdefault(axis.name, axis) != axis:
            raise BadValueError(f"jit: size {axis.name!r} is declared twice, with different ranges")
    return {axis: Size(axis) for axis in axes if isinstance(axis, str)} | sizes
