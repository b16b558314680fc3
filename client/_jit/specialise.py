"""Makes a specialisation for one call: a key, a prologue, and a replay or the reason why there is none."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zyxc._api.graph import UserGraph
from zyxc._jit.control.loops import MOST_SHORT_TRIPS
from zyxc._jit.fallback import RestartTrace, TraceRace, Unmonitorable, Untraceable
from zyxc._jit.frames import LoopDecisions
from zyxc._jit.guards.cached_calls import again_after_a_miss
from zyxc._jit.guards.key import Key, Matcher, Registers, make_matcher, same
from zyxc._jit.guards.kinds import is_array
from zyxc._jit.guards.slots import ARGS, KWARGS
from zyxc._jit.guards.state_walk import StateWalk
from zyxc._jit.naming import Namer, Place
from zyxc._jit.recorder import Check, Recorder, Source
from zyxc._jit.replay import Replay, finished_graph
from zyxc._jit.trace import FunctionTrace, start_recording, trace_call
from zyxc._plans.background import BackgroundCompile
from zyxc._shapes.env import Retrace, ShapeEnv, UnsettledError
from zyxc._tensor.node import SearchSettings
from zyxc.compiler.ir.sizes import symbols
from zyxc.server.system.forks import fork_safe_lock
from zyxc.server.system.log import log

if TYPE_CHECKING:
    from zyxc._jit.precision import Calibrator

tracing_lock = fork_safe_lock()
"""Two traces may capture the same state, and neither must meet the other's tracers."""


class KeyChange(NamedTuple):
    """Why a call does not fit a specialisation."""

    part: str
    details: str
    depth: int
    """How far the call got among the checks. The specialisation that it nearly fits tells the most."""
    is_of_size: bool = False


@dataclass(eq=False)
class Specialisation:
    key: Key
    match: Matcher
    prologue: Sequence[Check]
    replay: Replay | None
    fallback: Untraceable | None = None
    pending: BackgroundCompile[Replay] | None = None
    """What will be `replay`, if calls do not wait for it."""

    def fit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Registers | KeyChange:
        found = self.match(args, kwargs)
        if isinstance(found, tuple):
            key = self.key
            return KeyChange(key.part(found), key.explain(found), key.depth(found), key.is_of_size(found))
        for depth, step in enumerate(self.prologue, len(self.key.slots)):
            if part := step(found):
                return KeyChange(part, f"{part} changed", depth)
        return found


@dataclass
class _Attempt:
    state: StateWalk
    env: ShapeEnv[Place] = field(default_factory=ShapeEnv)
    recorder: Recorder | None = None
    trace: FunctionTrace | None = None
    fallback: Untraceable | None = None


@dataclass
class Specialiser:
    """`static` and `donated` hold positions and names of parameters."""

    function: Callable[..., Any]
    search: SearchSettings
    static: Collection[object]
    donated: Collection[object]
    namer: Namer
    calibrator: "Calibrator | None" = None
    _numbers: dict[str, Any] = field(default_factory=dict)
    """The first value of each number that a walk has met, by label."""
    _decisions: LoopDecisions = field(default_factory=LoopDecisions)
    _has_seen_samples: bool = False
    _is_exported: bool = False
    may_name_sizes: bool = True
    capacity: int = 0
    """As for `LoopDecisions`. It grows whenever a call has needed more."""
    why_fixed: str | None = None
    """Why the sizes of a trace could not have names, the last time that they could not."""

    def specialise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialisation:
        with tracing_lock:
            if self.calibrator and not self._has_seen_samples:
                self._has_seen_samples = True
                for call in self.calibrator.calls.values():
                    self._learn_sizes(*call)
            self._decisions = LoopDecisions(
                prefers_unrolling=self.calibrator is not None, capacity=self.capacity
            )
            attempt = self._with_open_counts(
                self._attempt(args, kwargs, self._is_changing, learn=True), args, kwargs
            )
            if attempt.env.values:
                try:
                    return self._finish(attempt)
                except Exception as error:
                    # If the names were not the cause, the fixed graph raises it again.
                    self.note_fixed(str(error))
                    attempt = self._trace(attempt.state, ShapeEnv())
            state = attempt.state
            has_numbers = not all(is_array(state.values[slot]) for slot in state.leaves)
            if attempt.fallback is not None and has_numbers:
                # The tracer for a number may be what failed. If not, its key spares later calls a trace.
                plain = self._attempt(args, kwargs, lambda label, value: False, learn=False)
                attempt = plain if plain.fallback is None else attempt
        return self._finish(attempt)

    def graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> UserGraph:
        with tracing_lock:
            self._decisions = LoopDecisions()
            attempt = replace(self, _is_exported=True)._attempt(args, kwargs, self._is_declared, learn=False)
        if attempt.trace is None:
            assert attempt.fallback is not None
            raise attempt.fallback
        if attempt.trace.streams:
            raise Untraceable(
                "it draws from NumPy's generators, whose state no graph holds: write zyxc.random"
            )
        # A quantised array never changes, and its parts would be awkward to pass by name, so the graph keeps them.
        parts = {part: np.asarray(attempt.state.values[part]) for part in attempt.trace.sealed}
        sources = [
            Source(x.name, None, parts[x.register]) if x.register in parts else x
            for x in attempt.trace.sources
        ]
        named, constants = finished_graph(replace(attempt.trace, sources=sources))
        return UserGraph(named.with_rules(self.search.rules), constants)

    def note_fixed(self, reason: str) -> None:
        self.why_fixed = reason
        log.info("jit: sizes stay fixed, since %s", reason)

    def _finish(self, attempt: _Attempt) -> Specialisation:
        key = attempt.state.key(attempt.trace.guards if attempt.trace else (), attempt.env)
        prologue = attempt.recorder.prologue if attempt.recorder else ()
        match = again_after_a_miss(make_matcher(key), attempt.state)
        if attempt.trace is None or attempt.recorder is None:
            return Specialisation(key, match, prologue, None, attempt.fallback)
        labels = [slot.label for slot in key.slots]
        guards = Specialisation(key, match, prologue, None)

        def fit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Registers | str:
            found = guards.fit(args, kwargs)
            return found.details if isinstance(found, KeyChange) else found

        compile = partial(Replay, attempt.trace, attempt.recorder, labels, self.search)
        if self.calibrator and (
            calibrated := self.calibrator.calibrated(attempt.trace, attempt.recorder, fit)
        ):
            compile = partial(
                Replay, calibrated.trace, attempt.recorder, labels, self.search, calibrated.compile
            )
            prologue = [*prologue, calibrated.check]
        if self.search.wait:
            return Specialisation(key, match, prologue, compile())
        return Specialisation(key, match, prologue, None, pending=BackgroundCompile(compile))

    def _with_open_counts(self, attempt: _Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Attempt:
        """An argument that says how long a loop runs is an input from the first call on, unless it tells an axis."""
        if not (attempt.trace and attempt.recorder and attempt.recorder.loops):
            return attempt
        state = attempt.state
        axes = {
            n + more
            for x in state.leaves
            for n in getattr(state.values[x], "shape", ())
            for more in (-2, -1, 0)
        }
        labels = {
            slot.label
            for n, (slot, value) in enumerate(zip(state.slots, state.values, strict=True))
            if slot.parent in (ARGS, KWARGS) and type(value) is int and n not in state.leaves
            if value > MOST_SHORT_TRIPS and value not in axes and slot.label not in self.static
        }

        def is_changing(label: str, value: Any) -> bool:
            return self._is_changing(label, value) or label in labels

        while labels:
            other = self._attempt(args, kwargs, is_changing, learn=True)
            if not (other.trace and other.recorder):
                break
            named = {
                place.slot
                for place, size in other.env.sizes.items()
                if symbols(size) & other.recorder.counted
            }
            counts = {other.state.slots[slot].label for slot in other.recorder.counts | named}
            if labels <= counts:
                return other
            labels &= counts
        return attempt

    def _learn_sizes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As if the call had been made, so that what differs between samples is no constant of the first trace."""
        state = StateWalk(self.function, positional_parameters(self.function), self._is_changing)
        with suppress(Untraceable):
            state.walk_call(args, dict(kwargs))
            self.namer.name(state.slots, state.values, state.leaves, learn=True)

    def _attempt(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_changing: Callable[[str, Any], bool],
        learn: bool,
    ) -> _Attempt:
        """Traces with names for as long as each trace asks for others, and in the end with fixed sizes."""
        state = StateWalk(self.function, positional_parameters(self.function), is_changing)
        try:
            state.walk_call(args, dict(kwargs))
        except Untraceable as fallback:
            return _Attempt(state, fallback=fallback)

        def trace_in(env: ShapeEnv[Place]) -> _Attempt:
            attempt = self._trace(state, env)
            if attempt.recorder is not None and attempt.recorder.revised is not None:
                raise Retrace(attempt.recorder.revised)
            return attempt

        if not self.may_name_sizes:
            return self._trace(state, ShapeEnv())
        with suppress(UnsettledError):
            attempt = self.namer.name(state.slots, state.values, state.leaves, learn).settle(trace_in)
            if attempt.fallback is None or not (attempt.env.values or attempt.env.latent):
                return attempt
            self.note_fixed(attempt.fallback.reason)
        return self._trace(state, ShapeEnv())

    def _trace(self, state: StateWalk, env: ShapeEnv[Place]) -> _Attempt:
        """Starts again for as long as the function runs code, or makes a cached call, that was not walked.

        It also does for as long as a loop can be traced another way.
        """
        while True:
            recorder = start_recording(state, env, self._decisions)
            recorder.is_exported = self._is_exported
            attempt = _Attempt(state, env, recorder)
            try:
                attempt.trace = trace_call(state, recorder, self.donated)
            except (TraceRace, Unmonitorable):
                raise
            except Untraceable as fallback:
                attempt.fallback = fallback
            if not isinstance(attempt.fallback, RestartTrace):
                if (
                    attempt.fallback
                    and not recorder.revised
                    and self._decisions.revise(attempt.fallback, recorder.suspects())
                ):
                    continue
                return attempt
            try:
                attempt.fallback.add_to(state)
            except Untraceable as fallback:
                return _Attempt(state, fallback=fallback)

    def _is_declared(self, label: str, value: Any) -> bool:
        return type(value) is int and self.namer.declarations.is_size(label)

    def _is_changing(self, label: str, value: Any) -> bool:
        if label in self.static:
            return False
        if self._is_declared(label, value):
            return True
        first = self._numbers.setdefault(label, value)
        if type(first) is type(value) and not same(first, value):
            self._numbers[label] = first = None
        return first is None


def parameter_names(function: Callable[..., Any]) -> list[str] | None:
    """None if it takes any keyword, or does not tell."""
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            return list(parameters)
    return None


def positional_parameters(function: Callable[..., Any]) -> list[str]:
    with suppress(TypeError, ValueError):  # Some callables that are written in C have no signature.
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    return []
