"""Makes a call, and times each launch of whichever plans it runs."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from zyxc.compiler.ir.dtypes import Array
from zyxc.runtime.executable import Executable, Prepared, interceptors
from zyxc.runtime.timeline.events import Timings
from zyxc.runtime.timeline.timed_executable import TimedExecutable

MOST_REHEARSALS = 10
REHEARSAL_NANOSECONDS = 200_000_000
"""No rehearsal begins after this long, but the first."""


class PlanTimeline(NamedTuple):
    hash: str
    places: Mapping[int, str]
    is_as_written: bool
    """Whether it ran because another plan's accuracy guard tripped."""
    runs: Sequence[tuple[int, int]]
    """The start and the end of each, on the calling thread."""
    timings: Timings


@dataclass(frozen=True)
class Timeline:
    result: Any
    thread: int
    start: int
    end: int
    plans: Sequence[PlanTimeline]

    @property
    def dropped_spans(self) -> int:
        return sum(plan.timings.dropped_spans for plan in self.plans)


def record_call(
    call: Callable[[], Any], rehearse: Callable[[], object] | None, expected: Iterable[Executable] = ()
) -> Timeline:
    """`rehearse` runs the same plans to no effect, which warms the caches and wakes the threads.

    Without it, the timers of a plan that is not `expected` are set up within the call.
    """
    recording = _Recording(expected)
    if rehearse:
        deadline = time.monotonic_ns() + REHEARSAL_NANOSECONDS
        rehearse()  # It may compile, and the compiler's own timings must not go through probes.
        with _intercepted(recording.run):
            for _ in range(MOST_REHEARSALS):
                rehearse()
                if time.monotonic_ns() > deadline:
                    break
    return recording.of(call)


class _Recording:
    def __init__(self, expected: Iterable[Executable]) -> None:
        self._twins = {executable: TimedExecutable(executable) for executable in expected}
        self._runs: list[tuple[Executable, int, int]] = []

    def of(self, call: Callable[[], Any]) -> Timeline:
        self._runs.clear()
        for twin in self._twins.values():
            twin.reset()
        with _intercepted(self.run):
            start = time.monotonic_ns()
            result = call()
            for twin in self._twins.values():
                twin.wait()
            end = time.monotonic_ns()
        ran = dict.fromkeys(executable for executable, _, _ in self._runs)
        return Timeline(result, threading.get_ident(), start, end, list(map(self._timeline, ran)))

    def run(
        self,
        executable: Executable,
        prepared: Prepared,
        inputs: Sequence[Array],
        donated: Collection[int],
        sizes: Sequence[int] | None,
    ) -> list[Array]:
        if executable not in self._twins:
            self._twins[executable] = TimedExecutable(executable)
        with _intercepted(None):  # Any plan that a user's function runs is part of that function's time.
            start = time.monotonic_ns()
            try:
                return self._twins[executable].run_once(prepared, inputs, donated, sizes)
            finally:
                self._runs.append((executable, start, time.monotonic_ns()))

    def _timeline(self, executable: Executable) -> PlanTimeline:
        twin = self._twins[executable]
        is_as_written = any(other.falls_back_on(executable) for other in self._twins.values())
        runs = [(start, end) for each, start, end in self._runs if each is executable]
        return PlanTimeline(executable.plan.hash, twin.places, is_as_written, runs, twin.timings())


@contextmanager
def _intercepted(interceptor: Callable[..., list[Array]] | None) -> Iterator[None]:
    thread = threading.get_ident()
    outer = interceptors.pop(thread, None)
    try:
        if interceptor:
            interceptors[thread] = interceptor
        yield
    finally:
        interceptors.pop(thread, None)
        if outer:
            interceptors[thread] = outer
