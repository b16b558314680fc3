"""Writes a timeline in Chrome's trace event format, which Perfetto opens.

Each span is a complete event, with times in microseconds from the start of the call. On each track they nest, as the
format demands: the call holds its plans' runs, those hold launches, and a launch holds its own thread's tasks.
"""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from zyxc._profile.attribution import shares_of
from zyxc.runtime.timeline.events import GPU_STREAM, LaunchSite
from zyxc.runtime.timeline.recording import PlanTimeline, Timeline

Json = dict[str, Any]


def chrome_trace(timeline: Timeline, lines: Mapping[str, str]) -> Json:
    """`lines` are as `NamedGraph.lines`."""
    tracks = _Tracks(timeline)
    events = [tracks.event("call", "call", timeline.thread, timeline.start, timeline.end)]
    events += (
        event for plan in timeline.plans for event in _plan_events(plan, timeline.thread, tracks, lines)
    )
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    return {
        "traceEvents": [*tracks.names(), *events],
        "displayTimeUnit": "ns",
        "otherData": {"dropped_spans": timeline.dropped_spans},
    }


def _plan_events(
    plan: PlanTimeline, caller: int, tracks: "_Tracks", lines: Mapping[str, str]
) -> Iterator[Json]:
    @cache
    def described(site: LaunchSite) -> Json:
        sources = list(shares_of(site, plan.places, lines))
        return {"args": {"ops": " ".join(site.provenance.ops), "source": sources[0], "sources": sources}}

    name = "plan as written" if plan.is_as_written else "plan"
    for start, end in plan.runs:
        yield tracks.event(name, "plan", caller, start, end) | {"args": {"hash": plan.hash}}
    for site, thread, start, end, task in plan.timings.spans:
        if task is None:
            yield tracks.event(site.name, site.kind, thread, start, end) | described(site)
        else:
            yield tracks.event(site.name, "task", thread, start, end) | {"args": {"task": task}}


class _Tracks:
    """One for each thread, and one for the GPU's stream."""

    def __init__(self, timeline: Timeline) -> None:
        threads = {span.thread for plan in timeline.plans for span in plan.timings.spans}
        workers = sorted(threads - {timeline.thread, GPU_STREAM})
        self._names = {timeline.thread: "caller"} | {x: f"worker {n}" for n, x in enumerate(workers, 1)}
        if GPU_STREAM in threads:
            self._names[GPU_STREAM] = "GPU"
        self._ids = {thread: number for number, thread in enumerate(self._names, 1)}
        self._process, self._origin = os.getpid(), timeline.start

    def names(self) -> Iterator[Json]:
        yield {"ph": "M", "name": "process_name", "pid": self._process, "args": {"name": "zyxc"}}
        for thread, name in self._names.items():
            track = {"pid": self._process, "tid": self._ids[thread]}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}

    def event(self, name: str, category: str, thread: int, start: int, end: int) -> Json:
        times = {"ts": (start - self._origin) / 1000, "dur": (end - start) / 1000}
        return {
            "ph": "X",
            "name": name,
            "cat": category,
            "pid": self._process,
            "tid": self._ids[thread],
            **times,
        }
