"""What the tracers for arrays and for numbers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zyxc._jit.recorder import Recorder, current_recorder

_NESTING = frozenset({list, tuple, dict, slice})


class Tracer:
    """Takes a value's place in one trace.

    Another thread may come upon it in a global or an attribute. There it acts as its concrete value.
    """

    __slots__ = ("recorder",)

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @property
    def is_live(self) -> bool:
        return self.recorder is current_recorder()

    def concrete(self) -> Any:
        raise NotImplementedError


def replace_within(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Maps what lies in the lists, tuples, dicts and slices of a NumPy function's arguments."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([replace_within(x, replace) if type(x) in _NESTING else replace(x) for x in value])
    if kind is dict:
        return {key: replace_within(item, replace) for key, item in value.items()}
    if kind is slice:
        return slice(*replace_within((value.start, value.stop, value.step), replace))
    return replace(value)


def found_within(value: Any) -> list[Any]:
    """The shallowest come first. It makes few calls, since the side-effect monitor is told of each."""
    found: list[Any] = []
    waiting = [value]
    for x in waiting:
        kind = type(x)
        if kind not in _NESTING:
            found += (x,)
        else:
            waiting += x.values() if kind is dict else (x.start, x.stop, x.step) if kind is slice else x
    return found


def concretize(value: Any) -> Any:
    """`value` without the tracers of other traces."""
    return replace_within(value, lambda x: x.concrete() if isinstance(x, Tracer) and not x.is_live else x)
