"""Makes a call, and times each launch of whichever plans it runs."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.plan import Provenance
from zyxc.runtime.executable import Executable, Prepared
from zyxc.runtime.timeline.active import recordings
from zyxc.runtime.timeline.events import LaunchSite, TimedSpan, Timings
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
    recording = Recording(expected)
    if rehearse:
        deadline = time.monotonic_ns() + REHEARSAL_NANOSECONDS
        rehearse()  # It may compile, and the compiler's own timings must not go through probes.
        with _active(recording):
            for _ in range(MOST_REHEARSALS):
                rehearse()
                if time.monotonic_ns() > deadline:
                    break
    return recording.of(call)


class Recording:
    def __init__(self, expected: Iterable[Executable]) -> None:
        self._twins = {executable: TimedExecutable(executable) for executable in expected}
        self._runs: list[tuple[Executable, int, int]] = []
        self._foreign: list[PlanTimeline] = []

    def of(self, call: Callable[[], Any]) -> Timeline:
        self._runs, self._foreign = [], []
        for twin in self._twins.values():
            twin.reset()
        with _active(self):
            start = time.monotonic_ns()
            result = call()
            for twin in self._twins.values():
                twin.wait()
            end = time.monotonic_ns()
        ran = dict.fromkeys(executable for executable, _, _ in self._runs)
        return Timeline(
            result, threading.get_ident(), start, end, [*map(self._timeline, ran), *self._foreign]
        )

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
        with _active(None):  # Any plan that a user's function runs is part of that function's time.
            start = time.monotonic_ns()
            try:
                return self._twins[executable].run_once(prepared, inputs, donated, sizes)
            finally:
                self._runs.append((executable, start, time.monotonic_ns()))

    @contextmanager
    def foreign(self, name: str, ops: Iterable[str], places: Sequence[str]) -> Iterator[None]:
        """Around work that another runtime does between plans. Its places get equal shares of the time."""
        start = time.monotonic_ns()
        yield
        end, nodes = time.monotonic_ns(), tuple(range(len(places)))
        provenance = Provenance(tuple(dict.fromkeys(ops)), nodes, (1.0,) * len(nodes))
        site = LaunchSite(name, "call", "cpu", provenance, launches=1, elapsed=end - start)
        timings = Timings([site], [TimedSpan(site, threading.get_ident(), start, end)])
        self._foreign.append(PlanTimeline("", dict(enumerate(places)), False, (), timings))

    def _timeline(self, executable: Executable) -> PlanTimeline:
        twin = self._twins[executable]
        is_as_written = any(other.falls_back_on(executable) for other in self._twins.values())
        runs = [(start, end) for each, start, end in self._runs if each is executable]
        return PlanTimeline(executable.plan.hash, twin.places, is_as_written, runs, twin.timings())


@contextmanager
def _active(recording: Recording | None) -> Iterator[None]:
    thread = threading.get_ident()
    outer = recordings.pop(thread, None)
    try:
        if recording:
            recordings[thread] = recording
        yield
    finally:
        recordings.pop(thread, None)
        if outer:
            recordings[thread] = outer
