"""Makes what a `functools.cache` or `lru_cache` function returns a part of the state that a call reaches.

The walk cannot see into a cache. So a trace ends at each call of one that is new to it, and starts again once the
walk has gone on into the result. From then on the call is a slot, and the key repeats it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from zyxc._jit.kinds import STATIC
from zyxc._jit.number import read_numbers
from zyxc._jit.reach import Reach
from zyxc._jit.recorder import Recorder, current_recorder
from zyxc._jit.refusal import Untraceable, noted, refuse_for, refuse_here, users_line
from zyxc._jit.slots import MISSING, Access, Slot
from zyxc._jit.stand_in import found_within, unhide

MOST_CACHED_CALLS = 64
"""Each costs a trace up to its place."""


class NewCall(Untraceable):
    """Ends a trace, so that the cached function runs on real state and no stand-in gets into its cache."""

    def __init__(self, key: Hashable, call: Callable[..., Any], owner: int | None, label: str) -> None:
        """`call` takes the value of the slot `owner`, if there is one, and nothing else."""
        super().__init__(f"it makes more than {MOST_CACHED_CALLS} different cached calls", users_line())
        self._key, self._call, self._owner, self._label = key, call, owner, label

    def add_to(self, reach: Reach) -> None:
        if len(reach.cached_calls) == MOST_CACHED_CALLS:
            raise Untraceable(self.reason, self.place)
        repeat = partial(_result_or_missing, self._call)
        if self._owner is None:
            slot, arguments = Slot(-1, Access.CACHED, repeat, self._label), []
        else:
            label = f"{reach.slots[self._owner].label}.{self._label}"
            slot, arguments = Slot(self._owner, Access.CACHED_FOR, repeat, label), [reach.values[self._owner]]
        try:
            result = self._call(*arguments)
        except Exception as error:
            raise refuse_for(error) from error
        reach.walk_result(self._key, slot, result)


def _result_or_missing(call: Callable[..., Any], *owner: object) -> Any:
    """An error only fails the key, since the function itself may not get as far as this call."""
    try:
        return call(*owner)
    except Exception:
        return MISSING


def cached_stand_in(
    function: Any, reach: Reach, recorder: Recorder, shown: Callable[[], Sequence[Any]]
) -> Callable[..., Any]:
    """`shown` gives what the traced function finds in each slot."""
    name = getattr(function, "__name__", "a cached function")

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if current_recorder() is not recorder:
            return function(*unhide(args), **unhide(kwargs))
        args, kwargs = read_numbers((args, kwargs))
        owner = _owner(args, shown())
        fixed = args if owner is None else args[1:]
        if not all(map(_is_constant, found_within((fixed, kwargs)))):
            raise refuse_here(f"it gives the cached function {name} an argument that may change")
        # A cache may tell 1 from 1.0, which as keys would be equal.
        key = id(function), owner, repr((fixed, kwargs)), fixed, *kwargs.values()
        if key in reach.cached_calls:
            return shown()[reach.cached_calls[key]]
        label = f"{name}({', '.join(map(repr, (*fixed, *kwargs.values())))})"
        raise noted(NewCall(key, lambda *first: function(*first, *fixed, **kwargs), owner, label))

    return stand_in


def _owner(args: Sequence[Any], shown: Sequence[Any]) -> int | None:
    """The slot of a first argument such as `self`, which may be another object in the next call."""
    if not args or all(map(_is_constant, found_within(args[0]))):
        return None
    return next((slot for slot, value in enumerate(shown) if value is args[0]), None)


def _is_constant(value: object) -> bool:
    return issubclass(type(value), (*STATIC, type))
