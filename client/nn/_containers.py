"""Modules that hold a row of others, named by position."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

from zyxc.compiler.ir.errors import BadIndexError, BadTypeError
from zyxc.nn._module import Module


class _Row(Module):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._length = 0
        self.extend(modules)

    def append(self, module: Module) -> Self:
        if not isinstance(module, Module):
            raise BadTypeError(f"{type(self).__name__}: item {len(self)} must be a Module, not {module!r}")
        setattr(self, str(self._length), module)
        self._length += 1
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, str(position)) for position in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Module:
        if isinstance(index, slice):
            return type(self)().extend(list(self)[index])
        module: Module = getattr(self, self._name(index))
        return module

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, self._name(index), module)

    def _name(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise BadIndexError(f"{type(self).__name__}: there is no item {index} among {len(self)}")
        return str(index % len(self))


class ModuleList(_Row):
    """A list of modules."""


class Sequential(_Row):
    """Calls each module on the result of the one before."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
