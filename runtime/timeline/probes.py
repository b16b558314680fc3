"""Times a plan's launches on the CPU, by giving the executor the probes of `probes.ll` in their place."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.plan import Address, KernelCode, Provenance, Space, Step
from zyxc.runtime.native.loader import Library, build_object
from zyxc.runtime.native.steps import NUMBER, RUNTIME, KernelCall, task_count
from zyxc.runtime.timeline.events import MOST_SPANS, LaunchSite, TimedSpan, Timings
from zyxc.runtime.timeline.sites import PlanSites

_TOTALS = ["launches", "elapsed", "nested", "busy"]
_PROBE = np.dtype([(name, np.int64) for name in ("target", "stub", *_TOTALS)])
_SPAN = np.dtype([(name, np.int64) for name in ("probe", "task", "thread", "start", "end")])
_PARALLEL_LOOPS = 0
"""The number of their probe."""


class _Log(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("probes", "probe_count", "spans", "limit", "limit_of_steps", "count", "dropped")
    ]


@dataclass(frozen=True, eq=False)
class _TimedStep:
    code: KernelCode
    address: int


class CpuProbes:
    """They serve one run at a time."""

    def __init__(self, sites: PlanSites, threads: int) -> None:
        self._plan_sites = sites
        self._sites = [LaunchSite("parallel loop", "driver", "cpu", Provenance()), *sites.all]
        self._numbers = {site: number for number, site in enumerate(self._sites)}
        self._probes = np.zeros(len(self._sites), _PROBE)
        driven = [self._numbers[site] for site in sites.driven.values() if site.kind == "kernel"]
        stubs = {number: f"stub.{number}" for number in driven}
        self._library = Library(_object(tuple(driven)), "log", "timed_step", "timed_runtime", *stubs.values())
        for number, name in stubs.items():
            self._probes["stub"][number] = self._library.address(name)
        # A step ends after all that it has launched. It runs twice if the checks have to come before a donation.
        limit_of_steps = MOST_SPANS + 2 * len(self._sites)
        self._spans = np.empty(limit_of_steps + threads, _SPAN)
        self._spans.view(np.uint8).fill(0)  # Now, so that no page fault is timed.
        self._log = log = _Log.from_address(self._library.address("log"))
        log.probes, log.probe_count = self._probes.ctypes.data, len(self._probes)
        log.spans, log.limit, log.limit_of_steps = self._spans.ctypes.data, MOST_SPANS, limit_of_steps

    def around(self, steps: Sequence[Step], launches: Sequence[KernelCall]) -> list[KernelCall]:
        """Launches that do what those of `steps` do, and time it."""
        pairs = zip(steps, launches, strict=True)
        return [self._timed(step, launch) for step, launch in pairs if launch.kernel.code.tasks != 0]

    def reset(self) -> None:
        self._probes[_TOTALS] = 0
        self._log.count = self._log.dropped = 0

    def collect(self, timings: Timings) -> None:
        """A launch within a parallel loop gets the share of the loop's time that it had of the threads' time."""
        _, loops_elapsed, _, loops_busy = self._probes[_TOTALS][_PARALLEL_LOOPS].tolist()
        for site, (launches, elapsed, nested, busy) in zip(
            self._sites, self._probes[_TOTALS].tolist(), strict=True
        ):
            if launches:
                site.launches, site.busy = launches, busy
                site.elapsed = elapsed + (nested and nested * loops_elapsed / loops_busy)
        if driver := next(
            (x for x in self._plan_sites.all if x.kind == "driver" and x.device == "cpu"), None
        ):
            driven = self._probes[[self._numbers[site] for site in self._plan_sites.driven.values()]]
            driver.busy += loops_busy - loops_elapsed - int(driven["elapsed"].sum() + driven["nested"].sum())
            self._sites[_PARALLEL_LOOPS].provenance = driver.provenance
        timings.dropped_spans += self._log.dropped
        for number, task, thread, start, end in self._spans[: self._log.count].tolist():
            timings.spans.append(
                TimedSpan(self._sites[number], thread, start, end, None if task < 0 else task)
            )

    def _timed(self, step: Step, launch: KernelCall) -> KernelCall:
        code, number = launch.kernel.code, self._numbers[self._plan_sites.of(step)]
        self._probes["target"][number] = fixed(launch.kernel.address)
        own = [(RUNTIME, 0), (NUMBER, number), (NUMBER, task_count(code))]
        probe = _TimedStep(replace(code, tasks=1), self._library.address("timed_step"))
        args = [*own, *map(self._argument, step.args, launch.args)]
        return KernelCall(probe, args, [self, launch])  # type: ignore[arg-type]

    def _argument(self, at: Address, given: tuple[int, Size]) -> tuple[int, Size]:
        """A driver gets probes for all that it calls."""
        if at.space is Space.RUNTIME:
            return NUMBER, self._library.address("timed_runtime")
        if at not in self._plan_sites.driven:
            return given
        number = self._numbers[self._plan_sites.driven[at]]
        self._probes["target"][number] = fixed(given[1])
        return NUMBER, number if at.space is Space.CALLEE else int(self._probes["stub"][number])


@lru_cache(maxsize=8)
def _object(stubs: tuple[int, ...]) -> bytes:
    parts = [Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")]
    parts.append(f"@monotonic_clock = private constant i32 {time.CLOCK_MONOTONIC:d}\n")
    parts += (
        f"define void @stub.{number}(ptr %args, i64 %task, ptr %scratch) nounwind {{\n"
        f"  call void @timed_in_place(i64 {number}, ptr %args, i64 %task, ptr %scratch)\n"
        "  ret void\n}\n"
        for number in stubs
    )
    return build_object("".join(parts))
