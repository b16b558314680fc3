"""Times a plan's launches and transfers on the GPU, by marks that are queued on either side of each."""

import time
from collections.abc import Callable, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from zyxc.compiler.plan import Address, Space, Step, Transfer
from zyxc.runtime.cuda.device import Gpu
from zyxc.runtime.cuda.steps import GpuSteps
from zyxc.runtime.native.steps import KernelCall, StepTable
from zyxc.runtime.timeline.events import GPU_STREAM, MOST_SPANS, LaunchSite, TimedSpan, Timings
from zyxc.runtime.timeline.probes import CpuProbes
from zyxc.runtime.timeline.sites import PlanSites

MOST_UNREAD = 4096
"""Launches whose marks have yet to be read. Each mark holds an event of CUDA's, and to read one is to wait."""

P = ParamSpec("P")
R = TypeVar("R")


class GpuTimer:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.reset()

    def reset(self) -> None:
        """The device is idle at its first mark, which so relates its clock to the CPU's."""
        self.gpu.wait()
        self._first_mark, self._began = self.gpu.mark(), time.monotonic_ns()
        self._unread: list[tuple[LaunchSite, Any, Any]] = []
        self._spans: list[TimedSpan] = []
        self._dropped = 0

    def timed(self, site: LaunchSite, work: Callable[P, R]) -> Callable[P, R]:
        def between_marks(*args: P.args, **kwargs: P.kwargs) -> R:
            start = self.gpu.mark()
            result = work(*args, **kwargs)
            self._unread.append((site, start, self.gpu.mark()))
            if len(self._unread) == MOST_UNREAD:
                self._read()
            return result

        return between_marks

    def collect(self, timings: Timings) -> None:
        self._read()
        timings.spans += self._spans
        timings.dropped_spans += self._dropped

    def _read(self) -> None:
        for site, *marks in self._unread:
            start, end = (self._began + round(1000 * self.gpu.between(self._first_mark, x)) for x in marks)
            site.launches += 1
            site.elapsed += end - start
            if len(self._spans) < MOST_SPANS or site.kind == "driver":
                self._spans.append(TimedSpan(site, GPU_STREAM, start, end))
            else:
                self._dropped += 1
        self._unread.clear()


class TimedGpuSteps(GpuSteps):
    """It launches kernels one by one. Within a CUDA graph there would be no room for marks between them."""

    def __init__(self, sites: PlanSites, probes: CpuProbes, timer: GpuTimer, *args: Any) -> None:
        self._sites, self._probes, self._timer = sites, probes, timer
        super().__init__(timer.gpu, *args)

    def _add_parts(self, steps: Sequence[Step | Transfer]) -> None:
        for make_part, group in groupby(steps, self._maker_of):
            if make_part == self._cpu_steps:
                super()._add_parts(list(group))
            else:
                self._parts += [(self._timer.timed(self._sites.of(x), make_part([x])), False) for x in group]

    def _table(self, steps: Sequence[Step], launches: Sequence[KernelCall]) -> StepTable:
        return super()._table(steps, launches).with_launches(self._probes.around(steps, launches))

    def _loaded(self, at: Address) -> Any:
        real, site = super()._loaded(at), self._sites.driven[at]
        if at.space is Space.KERNEL:
            return SimpleNamespace(queue=self._timer.timed(site, real.queue))
        return SimpleNamespace(run=self._timer.timed(site, real.run))
