"""The places in which a loop or a branch may leave something: its function's variables, and what those lead to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from zyxc._jit.control.forms import Partial
from zyxc._jit.fallback import fallback_here
from zyxc._jit.guards.code import is_library_module
from zyxc._jit.guards.kinds import (
    CONTAINERS,
    STATIC,
    fixed_parts,
    has_dict,
    is_native_method,
    is_trusted,
    slot_names,
)
from zyxc._jit.guards.purity import native_base
from zyxc._jit.guards.slots import MISSING, SlotAccess, contents, writer
from zyxc._jit.recorder import Recorder
from zyxc._jit.tracers.tracer import Tracer
from zyxc._quantized.array import QuantizedArray
from zyxc._tensor.tensor import Tensor

_CONTENTS = "cell_contents"
_INERT = (*STATIC, Tracer, Tensor, QuantizedArray, Partial, ModuleType)


class Site(NamedTuple):
    """A loop or a branch in the user's source."""

    file: str
    line: int
    column: int
    live: tuple[str, ...]
    """The variables that it assigns and that may be read later."""
    dead: tuple[str, ...]

    @classmethod
    def of(cls, fields: tuple[Any, ...], names: Callable[[], Any]) -> Site:
        return cls(names.__code__.co_filename, *fields[:4])


class Variable:
    """A variable, an attribute or an item."""

    def __init__(self, owner: Any, access: SlotAccess, key: Any, name: str | None = None) -> None:
        self.owner, self._access, self._key = owner, access, key
        self.name = name
        """None unless it is one of the function's own variables."""

    def __hash__(self) -> int:
        return hash((id(self.owner), self._key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.owner is other.owner and self._key == other._key

    def __str__(self) -> str:
        return self.name or f"{self._key!r} of a {type(self.owner).__name__}"

    def get(self) -> Any:
        return contents(self.owner, self._access, [self._key]).get(self._key, MISSING)

    def set(self, value: Any) -> None:
        if value is not self.get():
            writer(self.owner, self._access)(self.owner, self._key, value)


def variable(cell: CellType, name: str) -> Variable:
    return Variable(cell, SlotAccess.MEMBER, _CONTENTS, name)


class Variables:
    def __init__(self, site: Site, names: Callable[[], Any], stop: str | None = None) -> None:
        self.site, self._stop, self.names = site, stop, names
        self._cells = dict(zip(names.__code__.co_freevars, names.__closure__ or (), strict=True))

    @property
    def stop(self) -> Any:
        """Whether its loop is to take no further step."""
        return self._stop is not None and self._cells[self._stop].cell_contents

    @stop.setter
    def stop(self, value: Any) -> None:
        if self._stop is not None:
            self._cells[self._stop].cell_contents = value

    @property
    def can_stop(self) -> bool:
        return self._stop is not None

    def live(self, *, with_stop: bool = True) -> list[Variable]:
        return [self._place(name) for name in self.site.live if with_stop or name != self._stop]

    def dead(self) -> list[Variable]:
        return list(map(self._place, self.site.dead))

    def forget_dead(self) -> None:
        for place in self.dead():
            place.set(MISSING)

    def own_cells(self) -> list[CellType]:
        return [self._place(name).owner for name in (*self.site.live, *self.site.dead)]

    def _place(self, name: str) -> Variable:
        """Within a class, Python puts its name before one that starts with two underscores."""
        mangled = (cell for known, cell in self._cells.items() if known.endswith(name))
        return variable(self._cells.get(name) or next(mangled), name)


class Snapshot:
    """What a body can change beside its variables and traced arrays: captured state, and what `roots` lead to."""

    def __init__(self, recorder: Recorder, roots: Iterable[Any], own: Iterable[CellType] = ()) -> None:
        self._holders: list[tuple[Any, SlotAccess, dict[Any, Any]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self.objects: dict[int, Any] = {id(x): x for x in (*recorder.given, *recorder.stand_ins)}
        """All that was there before the body ran."""
        self._own = set(map(id, own))
        waiting = list(roots)
        for owner, access, keys in recorder.holders:
            waiting += self._hold(owner, access, keys)
        for value in waiting:
            if id(value) not in self.objects:
                self.objects[id(value)] = value
                waiting += self._parts(value)

    def changes(self) -> dict[Variable, Any]:
        """The places that hold something else by now, each with what it held."""
        if any(array.tobytes() != data for array, data in self._arrays):
            raise fallback_here("its body writes to an array that untraced code made")
        changed: dict[Variable, Any] = {}
        for owner, access, old in self._holders:
            new = contents(owner, access, old)
            keys = [
                key for key in new.keys() | old.keys() if new.get(key, MISSING) is not old.get(key, MISSING)
            ]
            if keys and (isinstance(owner, set) or list(new) != list(old)):
                raise fallback_here(f"its body adds to or takes from a {type(owner).__name__}")
            changed |= {Variable(owner, access, key): old[key] for key in old if key in keys}
        return changed

    def _hold(self, owner: Any, access: SlotAccess, keys: Iterable[Any] = ()) -> list[Any]:
        items = contents(owner, access, keys)
        if id(owner) not in self._own:
            self._holders.append((owner, access, items))
        return list(items.values())

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is tuple or kind is frozenset:
            return value  # type: ignore[no-any-return]
        if issubclass(kind, _INERT) or value is MISSING or is_trusted(value):
            return ()
        if kind is CellType:
            return self._hold(value, SlotAccess.MEMBER, [_CONTENTS])
        if kind is FunctionType:
            defaults = (value.__defaults__, value.__kwdefaults__)
            return [*(value.__closure__ or ()), *defaults, *self._hold(value, SlotAccess.FIELD)]
        if kind is np.ndarray and value.dtype.kind != "O":
            self._arrays.append((value, value.tobytes()))
            return ()
        if kind is BuiltinFunctionType or is_native_method(value):
            return [value.__self__]
        if parts := fixed_parts(kind):
            return [getattr(value, name) for name in parts]
        if issubclass(kind, type):
            return () if is_library_module(value.__module__) else self._hold(value, SlotAccess.FIELD)
        if kind.__module__.startswith("zyxc._jit."):
            return ()
        if not (issubclass(kind, (*CONTAINERS, tuple)) or native_base(kind) in (object, SimpleNamespace)):
            raise fallback_here(f"its body can reach a {kind.__name__}, whose state cannot be followed")
        items = self._hold(value, SlotAccess.ITEM) if issubclass(kind, (*CONTAINERS, tuple)) else []
        fields = self._hold(value, SlotAccess.FIELD) if has_dict(value) else []
        return [kind, *items, *fields, *self._hold(value, SlotAccess.MEMBER, slot_names(kind))]
