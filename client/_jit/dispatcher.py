"""Finds the specialisation that fits a call, makes one, or runs the function as it is and says why."""

import copy
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc._api.graph import UserGraph
from zyxc._api.program import Program
from zyxc._jit.fallback import FallbackWarning, TraceError, TraceRace, Unmonitorable, Untraceable
from zyxc._jit.guards.key import Registers
from zyxc._jit.guards.kinds import Unwalked
from zyxc._jit.specialise import KeyChange, Specialisation, Specialiser, tracing_lock
from zyxc._shapes.recompiles import PlanCount
from zyxc.compiler.ir.errors import BadIndexError, BadInputError, Error
from zyxc.compiler.ir.primitives.control import CapacityError
from zyxc.server.system.log import configure_log, log

if TYPE_CHECKING:
    from zyxc._profile.profile import Profile

MOST_SPECIALISATIONS = 16


class Dispatcher(Unwalked):
    def __init__(self, specialiser: Specialiser, may_fall_back: bool) -> None:
        self._specialiser = specialiser
        self._function = specialiser.function
        self._may_fall_back = may_fall_back
        self.name: str = getattr(self._function, "__qualname__", type(self._function).__name__)
        self._made: list[Specialisation] = []
        self._by_last_use: tuple[Specialisation, ...] = ()
        self._has_warned = False
        self._past_limit: Untraceable | None = None
        self._plans = PlanCount(self.name)

    @property
    def programs(self) -> list[Program]:
        for each in [each for each in self._made if each.pending]:
            self._collect(each)
        return [each.replay.program for each in self._made if each.replay and each.replay.program]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        candidates = self._by_last_use
        for each in candidates:
            registers = each.match(args, kwargs)
            if type(registers) is not list:
                continue
            for step in each.prologue:
                if step(registers):
                    break
            else:
                if each is not candidates[0]:
                    self._put_first(each)
                if each.replay and (shortcut := each.replay.shortcut) and (outputs := shortcut(registers)):
                    return outputs[0]
                return self._run(each, registers, args, kwargs)
        registers = []  # Or the references in them would stop a donation.
        return self._call_anew(args, kwargs)

    def graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> UserGraph:
        try:
            return self._specialiser.graph(args, kwargs)
        except Untraceable as fallback:
            raise self._as_error(fallback) from fallback.__cause__

    def profile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Profile":
        from zyxc._profile.programs import profile_call  # Here, since a warm start needs none of it.

        found, registers = self._compiled(args, kwargs)
        assert found.replay
        twin = copy.copy(found)
        twin.replay = replay = found.replay.without_entries()
        call = partial(self._run, twin, registers, args, kwargs)
        return profile_call(replay.program, call, partial(replay.rehearse, registers))

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Specialisation, Registers]:
        """It neither falls back nor runs the function while it waits."""
        while True:
            found = self._specialisation(args, kwargs)
            if fallback := found if isinstance(found, Untraceable) else found.fallback:
                raise self._as_error(fallback) from fallback.__cause__
            assert isinstance(found, Specialisation)
            if found.pending:
                found.pending.wait()
                self._collect(found)
            elif isinstance(registers := found.fit(args, kwargs), KeyChange):
                raise self._as_error(Untraceable(f"{registers.part} changed while it was being profiled"))
            else:
                return found, registers

    def _put_first(self, first: Specialisation) -> None:
        self._by_last_use = (first, *(each for each in self._made[::-1] if each is not first))

    def _call_anew(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self._past_limit or self._specialisation(args, kwargs)
        if isinstance(found, Untraceable):
            return self._run_plain(found, args, kwargs)
        if found.fallback is not None:
            # If the function fails by itself too, the fault was the call's, and it uses up no specialisation.
            result = self._run_plain(found.fallback, args, kwargs)
            found.fallback.__cause__ = found.fallback.__context__ = found.fallback.__traceback__ = None
            self._keep(found)
            return result
        registers = found.fit(args, kwargs)
        if isinstance(registers, KeyChange):
            # Another thread changed the state, or has its own tracers in it.
            return self._function(*args, **kwargs)
        return self._run(found, registers, args, kwargs)

    def _specialisation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialisation | Untraceable:
        with tracing_lock:
            change = None
            for each in self._made:  # Another thread may have made it, or hidden the state for its own trace.
                if not isinstance(fit := each.fit(args, kwargs), KeyChange):
                    return each
                change = fit if change is None or fit.depth >= change.depth else change
            if change is not None:
                configure_log()
                log.info("jit of %s: no specialisation fits, since %s", self.name, change.details)
                if len(self._made) >= MOST_SPECIALISATIONS:
                    reason = f"it has {len(self._made)} specialisations, and {change.part} keeps changing"
                    self._past_limit = Untraceable(reason) if self._may_fall_back else None
                    return Untraceable(reason)
            try:
                made = self._specialiser.specialise(args, kwargs)
            except (TraceRace, Unmonitorable) as fallback:
                return fallback
            if made.fallback is None:
                self._keep(made)
                self._count(made, change)
            return made

    def _count(self, made: Specialisation, change: KeyChange | None) -> None:
        """A specialisation that differs in more than sizes is another graph, with a count of its own."""
        if change is None or not change.is_of_size:
            self._plans.restart()
        why_fixed = self._specialiser.why_fixed
        cause = change.details if change else ""
        self._plans.add(
            f"{cause}, and its sizes stay fixed: {why_fixed}" if why_fixed and not made.key.symbols else cause
        )

    def _collect(self, each: Specialisation) -> None:
        """Takes in the outcome of its compile, if that has ended."""
        try:
            if (pending := each.pending) and (replay := pending.poll()):
                each.replay, each.pending = replay, None
        except Exception as error:
            with tracing_lock:
                if each.key.symbols and isinstance(error, BadInputError):  # Fixed sizes may still do.
                    self._specialiser.may_name_sizes = False
                    self._specialiser.note_fixed(str(error))
                    self._drop(each)
                else:
                    each.fallback, each.pending = Untraceable(f"its compile failed: {error}"), None

    def _keep(self, made: Specialisation) -> None:
        with tracing_lock:
            if made not in self._made:
                self._made.append(made)
            self._put_first(made)

    def _run(
        self, each: Specialisation, registers: Registers, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if each.pending:
            self._collect(each)
            if each.pending:
                return self._function(*args, **kwargs)
        fallback = each.fallback
        if each.replay is not None:
            try:
                return each.replay.run(registers)
            except Untraceable as overlap:
                fallback = overlap
            except Exception as error:
                if isinstance(error, CapacityError) and error.length > self._specialiser.capacity:
                    return self._with_more_room(each, error.length, args, kwargs)
                if each.replay.has_calls or (
                    each.replay.has_control_flow and isinstance(error, BadInputError)
                ):
                    return self._run_plain_once(error, args, kwargs)
                if not isinstance(error, BadInputError):
                    raise
                if each.replay.raises_for_itself:
                    raise
                return self._fail_as_plain(error, args, kwargs)
        assert fallback is not None
        return self._run_plain(fallback, args, kwargs)

    def _with_more_room(
        self, old: Specialisation, length: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with tracing_lock:
            self._specialiser.capacity = 2 << length.bit_length()
            self._drop(old)
        return self._call_anew(args, kwargs)

    def _drop(self, old: Specialisation) -> None:
        self._made = [other for other in self._made if other is not old]
        self._by_last_use = tuple(self._made[::-1])

    def _run_plain_once(self, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only the function can tell an error of its own from a call that its program was not made for."""
        result = self._function(*args, **kwargs)
        causes = "an integer overflows, a variable is None or has no value, or the shape of a slice changes"
        if not isinstance(error, np.linalg.LinAlgError):  # To catch that one is how a program tests a matrix.
            self._warn(Untraceable(f"this call failed a check ({error}), as one does where {causes}"))
        return result

    def _fail_as_plain(self, error: Error, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function may handle the error, or write something before it meets it."""
        builtin = IndexError if isinstance(error, BadIndexError) else ValueError
        try:
            return self._function(*args, **kwargs)
        except builtin:
            raise error from None

    def _run_plain(self, fallback: Untraceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(fallback, TraceRace):
            return self._function(*args, **kwargs)
        if not self._may_fall_back:
            raise self._as_error(fallback) from fallback.__cause__
        result = self._function(*args, **kwargs)
        self._warn(fallback)
        return result

    def _warn(self, fallback: Untraceable) -> None:
        if not self._has_warned:
            self._has_warned = True
            file, line = self._place(fallback)
            message = f"{file}:{line}: {self.name} runs uncompiled, since {fallback.reason}"
            warnings.warn_explicit(message, FallbackWarning, file, line)

    def _as_error(self, fallback: Untraceable) -> BaseException:
        place, cause = ":".join(map(str, self._place(fallback))), fallback.__cause__
        if cause is None or isinstance(cause, TypeError | NotImplementedError):
            return TraceError(f"{place}: {self.name} cannot be compiled, since {fallback.reason}")
        fallback.__cause__ = cause.__cause__
        return cause.at(place) if isinstance(cause, Error) else cause

    def _place(self, fallback: Untraceable) -> tuple[str, int]:
        code = getattr(self._function, "__code__", None)
        return fallback.place or ((code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0))
