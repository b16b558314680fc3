"""The tracer for what belongs to native code that is not known to be pure.

The side-effect monitor is told only of plain native functions that Python code calls itself. This also catches
constructors, Cython's functions, attributes, and a function that is handed to `map` or `partial`.
"""

import operator
from collections.abc import Callable
from typing import Any

from zyxc._jit.fallback import fallback_here
from zyxc._tensor.node import is_tracing


class Opaque:
    """A trace may pass it along and test its type. Other threads may use it as they would its value."""

    __slots__ = ("__label", "__value")

    def __init__(self, value: object, label: str) -> None:
        self.__value, self.__label = value, label

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__value)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__value)  # type: ignore[arg-type]

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self.__value)  # type: ignore[arg-type]

    def __or__(self, other: Any) -> Any:
        return (self.__value if isinstance(self.__value, type) else self._used()) | other

    def __ror__(self, other: Any) -> Any:
        return other | (self.__value if isinstance(self.__value, type) else self._used())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._used(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_Opaque__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._used(), name, value)

    def _used(self) -> Any:
        if is_tracing():
            verb = "calls" if callable(self.__value) else "uses"
            raise fallback_here(f"it {verb} {self.__label}, whose native code is not known to be pure")
        return self.__value


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: function(self._used(), *args, **kwargs)


_BUILTINS = (bool, float, format, hash, int, iter, len, repr, str)
_OPERATORS = "add call contains eq ge getitem gt index le lt matmul mul ne setitem sub truediv"
for _function in (*_BUILTINS, *map(vars(operator).get, _OPERATORS.split())):
    setattr(Opaque, f"__{_function.__name__}__", _forwarded(_function))  # type: ignore[arg-type, union-attr]
