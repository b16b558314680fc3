"""Puts tracers where the function will look for values, and afterwards finds and undoes all it changed."""

import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from zyxc._jit.guards.captured_state import CapturedState
from zyxc._jit.guards.key import same
from zyxc._jit.guards.slots import MISSING, Holder, SlotAccess, contents, refill, writer


@dataclass(frozen=True)
class Change:
    """What the function left in a holder."""

    holder: Holder
    items: dict[Any, Any]
    is_refill: bool = False
    """Whether `items` is all that the container now holds. If not, it is only what changed."""


class Swap:
    """A context in which each slot of `tracers` holds its tracer."""

    def __init__(self, state: CapturedState, tracers: Mapping[int, object]) -> None:
        self._state = state
        self.values = _with_tracers(state, tracers)
        """What the function finds in each slot."""
        self.changes: list[Change] = []
        self.has_raced = False
        """Whether another thread set a variable meanwhile, so that the function may have seen it unguarded."""
        self._originals = [self._contents(holder) for holder in state.holders]
        self._given: list[dict[Any, Any]] = []
        self._written: list[tuple[Holder, Any, int]] = []
        self._began_alone = threading.active_count() == 1

    def __enter__(self) -> "Swap":
        _open[self] = threading.get_ident()
        try:
            for holder in self._state.holders:
                for key, slot in holder.children.items():
                    if self.values[slot] is not self._state.values[slot]:
                        self._written.append((holder, key, slot))
                        self._write(holder, key, self.values[slot])
        except BaseException:  # A subclass of dict or list may refuse to be written.
            self._written.pop()
            self.__exit__()
            raise
        self._given = [self._contents(holder) for holder in self._state.holders]
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if not self._given:  # The function has not run.
                for holder, key, slot in self._written:
                    self._write(holder, key, self._state.values[slot])
                return
            # Two holders may be one namespace, as a module and a function's globals are. So look first, then undo.
            left = [self._contents(holder) for holder in self._state.holders]
            for each in zip(self._state.holders, self._originals, self._given, left, strict=True):
                self._undo(*each)
        finally:
            del _open[self]

    def written_so_far(self) -> list[tuple[Any, Any]]:
        """Within the context: each container or namespace that has changed, with the key."""
        return [
            (self._state.values[holder.slot], key)
            for holder, given in zip(self._state.holders, self._given, strict=True)
            for key in _difference(given, self._contents(holder))
        ]

    def _undo(
        self, holder: Holder, original: dict[Any, Any], given: dict[Any, Any], now: dict[Any, Any]
    ) -> None:
        owner = self._state.values[holder.slot]
        if holder.access is SlotAccess.ITEM and not _same_keys(now, given, owner):
            self.changes.append(Change(holder, now, is_refill=True))
            refill(owner, original)
            return
        changed = _difference(given, now)
        foreign = {key for key in changed if not self._may_be_own(holder, key)}
        self.has_raced |= not foreign.isdisjoint(holder.children)
        if own := {key: value for key, value in changed.items() if key not in foreign}:
            self.changes.append(Change(holder, own))
        for key, value in _difference(now, original).items():
            if key not in foreign:
                self._write(holder, key, value)

    def _may_be_own(self, holder: Holder, key: Any) -> bool:
        """Whether the function may have made this write. Others are another thread's or an import's, and stay."""
        state, owner = self._state, self._state.values[holder.slot]
        if isinstance(owner, CellType):
            key = state.slots[holder.children[key]].label
        elif holder.is_whole or (state.code.is_reflective and holder.access is not SlotAccess.GLOBAL):
            return True
        is_alone = self._began_alone and threading.active_count() == 1
        return key in state.code.assigned or (is_alone and not isinstance(owner, ModuleType))

    def _contents(self, holder: Holder) -> dict[Any, Any]:
        return contents(self._state.values[holder.slot], holder.access, holder.children)

    def _write(self, holder: Holder, key: object, value: object) -> None:
        owner = self._state.values[holder.slot]
        # A forked child closes other threads' swaps, whose thread-local state is not its own.
        if _open[self] == threading.get_ident() or not isinstance(owner, threading.local):
            writer(owner, holder.access)(owner, key, value)


_open: dict[Swap, int] = {}
"""Each swap that is in force, and its thread."""


def _close_in_child() -> None:
    """Another thread's trace would never end there, and the state would keep its tracers."""
    for swap, thread in list(_open.items()):
        if thread != threading.get_ident():
            swap.__exit__()


os.register_at_fork(after_in_child=_close_in_child)


def _with_tracers(state: CapturedState, tracers: Mapping[int, object]) -> list[Any]:
    """A holder that cannot change, such as a tuple, is built anew around its tracers."""
    values = list(state.values)
    for slot, tracer in tracers.items():
        values[slot] = tracer
    for slot, first in state.aliases.items():
        values[slot] = values[first]
    replaced: dict[int, dict[Any, Any]] = {}
    for position in reversed(range(len(values))):
        if parts := replaced.get(position):
            values[position] = _rebuild(values[position], parts)
        if values[position] is not state.values[position]:
            slot_of_part = state.slots[position]
            replaced.setdefault(slot_of_part.parent, {})[slot_of_part.key] = values[position]
    return values


def _rebuild(value: Any, parts: dict[Any, Any]) -> Any:
    match value:
        case tuple():
            return tuple.__new__(type(value), (parts.get(n, item) for n, item in enumerate(value)))
        case MethodType():
            return MethodType(parts.get("__func__", value.__func__), parts.get("__self__", value.__self__))
        case BuiltinMethodType() | MethodWrapperType():
            return lambda *args, **kwargs: getattr(parts["__self__"], value.__name__)(*args, **kwargs)
        case property():
            return property(*(parts.get(name, getattr(value, name)) for name in ("fget", "fset", "fdel")))
        case staticmethod() | classmethod():
            return type(value)(parts["__func__"])
        case functools.partial():
            return lambda *args, **kwargs: parts.get("func", value.func)(
                *parts.get("args", value.args), *args, **(value.keywords | kwargs)
            )
    return value


def _same_keys(now: dict[Any, Any], given: dict[Any, Any], container: object) -> bool:
    return same([*now], [*given]) and not (isinstance(container, set) and _difference(given, now))


def _difference(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """The writes that make `old` into `new`."""
    writes = {key: value for key, value in new.items() if old.get(key, MISSING) is not value}
    return writes | dict.fromkeys(old.keys() - new.keys(), MISSING)
