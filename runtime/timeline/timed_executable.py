"""An executable's twin, which has its kernels, threads and memory, and a timer around each launch."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.plan import Stage, Step
from zyxc.runtime.check_results import up_to_checks
from zyxc.runtime.executable import Executable, Prepared
from zyxc.runtime.native.steps import StepTable
from zyxc.runtime.timeline.events import Timings
from zyxc.runtime.timeline.probes import CpuProbes
from zyxc.runtime.timeline.sites import PlanSites

if TYPE_CHECKING:
    from zyxc.runtime.cuda.steps import GpuSteps
    from zyxc.runtime.timeline.gpu import GpuTimer


class TimedExecutable(Executable):
    """It serves one thread."""

    def __init__(self, original: Executable) -> None:
        vars(self).update(vars(original))
        self._original, self._sites = original, PlanSites(self.plan)
        self._probes = CpuProbes(self._sites, self._threads)
        self._timer: GpuTimer | None = None
        if self._gpu:
            from zyxc.runtime.timeline import (
                gpu,  # Here, so that a plan for the CPU loads nothing of the GPU's.
            )

            self._gpu, self._timer = copy.copy(self._gpu), gpu.GpuTimer(self._gpu.device)
            self._gpu.steps = partial(gpu.TimedGpuSteps, self._sites, self._probes, self._timer)
        self._entry, self._call = None, self._timed(self._call, self.plan.call)
        self._checking = self._checking and self._timed(self._checking, up_to_checks(self.plan))

    @property
    def places(self) -> Mapping[int, str]:
        return self._places

    def falls_back_on(self, other: Executable) -> bool:
        """Whether `other` runs the calls of this one whose accuracy guard trips."""
        return other is self._original._unguarded

    def run_once(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        donated: Collection[int],
        sizes: Sequence[int] | None,
    ) -> list[Array]:
        """As `run`, but it raises if the guard trips."""
        return self._run_call(prepared, inputs, donated, sizes)

    def wait(self) -> None:
        if self._timer:
            self._timer.gpu.wait()

    def reset(self) -> None:
        for site in self._sites.all:
            site.launches = site.elapsed = site.busy = 0
        self._probes.reset()
        if self._timer:
            self._timer.reset()

    def timings(self) -> Timings:
        """Of all runs since `reset`. It may be asked once."""
        timings = Timings()
        self._probes.collect(timings)
        if self._timer:
            self._timer.collect(timings)
        timings.sites = [site for site in self._sites.all if site.launches]
        for driver in (site for site in timings.sites if site.kind == "driver"):
            driver.elapsed -= sum(site.elapsed for site in self._sites.driven.values())
        return timings

    def _timed(self, steps: "StepTable | GpuSteps", stage: Stage) -> "StepTable | GpuSteps":
        if isinstance(steps, StepTable):
            own = [step for step in stage.steps if isinstance(step, Step)]
            return steps.with_launches(self._probes.around(own, steps.launches))
        timed = self._steps(stage)
        timed._workspaces = steps._workspaces
        return timed
