"""Makes what a `functools.cache` or `lru_cache` function returns a part of a call's captured state.

The walk cannot see into a cache. So a trace ends at each call of one that is new to it, and starts again once the
walk has gone on into the result. From then on the call is a slot, and the key repeats it. That is before the jitted
function has changed anything, so a cached function that may read such a change causes a fallback.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zyxc._jit.fallback import RestartTrace, Untraceable, fallback_for, fallback_here, noted, users_line
from zyxc._jit.guards.key import Matcher, Miss, Registers
from zyxc._jit.guards.kinds import STATIC
from zyxc._jit.guards.slots import MISSING, Slot, SlotAccess
from zyxc._jit.guards.state_walk import StateWalk
from zyxc._jit.recorder import Recorder, current_recorder
from zyxc._jit.tracers.number import read_numbers
from zyxc._jit.tracers.swap import Swap
from zyxc._jit.tracers.tracer import concretize, found_within

MOST_CACHED_CALLS = 64
"""Each costs a trace up to its place."""


class _Call(NamedTuple):
    function: Any
    owner: int | None
    """The slot of a first argument such as `self`, which may be another object in the next call."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "a cached function")

    def key(self) -> tuple[Any, ...]:
        """A cache may tell 1 from 1.0, which as keys would be equal."""
        return self.function, self.owner, repr((self.args, self.kwargs)), self.args, *self.kwargs.values()

    def make(self, *owner: object) -> Any:
        return self.function(*owner, *self.args, **self.kwargs)


class NewCall(RestartTrace):
    """Ends a trace, so that the cached function runs on real state and no tracer gets into its cache."""

    def __init__(self, call: _Call, state: StateWalk, swap: Swap) -> None:
        super().__init__(f"it makes more than {MOST_CACHED_CALLS} different cached calls", users_line())
        self._call = call
        # Found now, since a `finally` may undo a change as the trace ends.
        self._entries = swap.written_so_far()
        self._arrays = [state.values[n] for n in _array_slots(state) if swap.values[n].memory.writes]

    def add_to(self, state: StateWalk) -> None:
        if len(state.cached_calls) == MOST_CACHED_CALLS:
            raise self.as_final()
        call, repeat = self._call, partial(_result_or_missing, self._call.make)
        label = f"{call.name}({', '.join(map(repr, (*call.args, *call.kwargs.values())))})"
        if call.owner is None:
            slot, owner = Slot(-1, SlotAccess.CACHED, repeat, label), []
        else:
            slot = Slot(call.owner, SlotAccess.CACHED_FOR, repeat, f"{state.slots[call.owner].label}.{label}")
            owner = [state.values[call.owner]]
        if (self._entries or self._arrays) and self._is_read_by(_captured_by(call, owner, state)):
            reason = f"it changes what the cached function {call.name} may read, and then calls that"
            raise Untraceable(reason, self.place)
        try:
            result = call.make(*owner)
        except Exception as error:
            raise fallback_for(error) from error
        state.walk_result(call.key(), slot, result)

    def _is_read_by(self, inner: StateWalk) -> bool:
        arrays = [inner.values[slot] for slot in _array_slots(inner)]
        is_array_read = any(np.may_share_memory(a, b) for a in self._arrays for b in arrays)
        return is_array_read or any(inner.reads(*entry) for entry in self._entries)


def _captured_by(call: _Call, owner: Sequence[Any], outer: StateWalk) -> StateWalk:
    """What the call captures if no cache has an entry, and in the entries that `outer` knows of."""
    inner = StateWalk(call.function.__wrapped__, (), lambda label, value: False)
    inner.walk_call((*owner, *call.args), call.kwargs)
    for slot in inner.cached_functions:  # The list grows as the walk goes on.
        nested = inner.values[slot]
        results = (outer.values[n] for (function, *_), n in outer.cached_calls.items() if function is nested)
        for root in (nested.__wrapped__, *results):
            inner.walk_result(
                (nested, id(root)), Slot(-1, SlotAccess.ROOT, root, inner.slots[slot].label), root
            )
    return inner


def _array_slots(state: StateWalk) -> list[int]:
    return [slot for slot in state.leaves if type(state.values[slot]) is np.ndarray]


def again_after_a_miss(match: Matcher, state: StateWalk) -> Matcher:
    """A cached function that runs within the key may set state that the key has read by then."""
    infos = list({function.cache_info for function, *_ in state.cached_calls})

    def rematch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Registers | Miss:
        before = [info().misses for info in infos]
        found = match(args, kwargs)
        return found if before == [info().misses for info in infos] else match(args, kwargs)

    return rematch if infos else match


def _result_or_missing(call: Callable[..., Any], *owner: object) -> Any:
    """An error only fails the key, since the function itself may not get as far as this call."""
    try:
        return call(*owner)
    except Exception:
        return MISSING


def cached_tracer(
    function: Any, state: StateWalk, recorder: Recorder, find_swap: Callable[[], Swap]
) -> Callable[..., Any]:
    """The swap is made after its tracers."""

    def tracer(*args: Any, **kwargs: Any) -> Any:
        if current_recorder() is not recorder:
            return function(*concretize(args), **concretize(kwargs))
        swap = find_swap()
        args, kwargs = read_numbers((args, kwargs))
        owner = _owner(args, swap.values)
        call = _Call(function, owner, args if owner is None else args[1:], kwargs)
        if not all(map(_is_constant, found_within((call.args, kwargs)))):
            raise fallback_here(f"it gives the cached function {call.name} an argument that may change")
        if (slot := state.cached_calls.get(call.key())) is None:
            raise noted(NewCall(call, state, swap))
        return swap.values[slot]

    return tracer


def _owner(args: Sequence[Any], shown: Sequence[Any]) -> int | None:
    if not args or all(map(_is_constant, found_within(args[0]))):
        return None
    return next((slot for slot, value in enumerate(shown) if value is args[0]), None)


def _is_constant(value: object) -> bool:
    return issubclass(type(value), (*STATIC, type))
