"""Tracers for `sys` and `sys.modules`, through which a trace finds the modules that a function looks up by name."""

import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from zyxc._jit.fallback import RestartTrace, fallback_here, noted, users_line
from zyxc._jit.guards.state_walk import StateWalk
from zyxc._tensor.node import is_tracing


class NewModule(RestartTrace):
    def __init__(self, name: str, imports: bool) -> None:
        super().__init__("it looks up too many modules", users_line())
        self._name, self._imports = name, imports

    def add_to(self, state: StateWalk) -> None:
        if self._imports:
            with suppress(Exception):  # The function will meet the error itself.
                import_module(self._name)
        if not state.walk_module(self._name):
            raise self.as_final()


def require_module(state: StateWalk, name: str, imports: bool = False) -> None:
    if is_tracing() and name not in state.module_names:
        raise noted(NewModule(name, imports))


class ModuleTable:
    def __init__(self, state: StateWalk, prologue: list[Any]) -> None:
        self._state, self._prologue = state, prologue

    def __contains__(self, name: str) -> bool:
        was_there, part = name in sys.modules, f"whether {name} is imported"
        if is_tracing():
            self._prologue.append(lambda _: None if (name in sys.modules) is was_there else part)
        return was_there

    def __getitem__(self, name: str) -> ModuleType:
        require_module(self._state, name)
        return sys.modules[name]

    def get(self, name: str, default: Any = None) -> Any:
        require_module(self._state, name)
        return sys.modules.get(name, default)

    def __getattr__(self, name: str) -> Any:
        if is_tracing():
            raise fallback_here(f"it uses sys.modules.{name}, which hides what it reads")
        return getattr(sys.modules, name)

    def __iter__(self) -> Any:
        return iter(self.keys())

    def __setitem__(self, name: str, module: ModuleType) -> None:
        self.update({name: module})


def tracers_for_modules(state: StateWalk, prologue: list[Any]) -> dict[int, object]:
    """By the id of what each stands for."""
    table = ModuleTable(state, prologue)

    class Sys(ModuleType):
        def __getattr__(self, name: str) -> Any:
            return table if name == "modules" else getattr(sys, name)

        def __setattr__(self, name: str, value: object) -> None:
            setattr(sys, name, value)

    return {id(sys): Sys("sys"), id(sys.modules): table}
