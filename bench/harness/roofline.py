"""The least time in which this machine could do a plan's work, from limits measured beside the plan."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from bench.harness.timing import time_calls
from bench.workloads.workload import thread_count
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.plan import Plan, Space
from zyxc.compiler.plan.file import decode_plan
from zyxc.compiler.report.traffic import traffic
from zyxc.runtime.host.targets import host_target
from zyxc.runtime.profiling.cpu import CpuProfiler
from zyxc.runtime.profiling.roofline import rate_meter
from zyxc.server.store.plan_cache import PlanCache


@dataclass(frozen=True)
class Work:
    flops: int
    """Of the kernels of one call, after rewrites."""
    bytes: int
    """Of inputs, weights and outputs, each once. Intermediates are free, as a better plan might fuse them."""
    footprint: int
    """The memory that those bytes lie in, which decides the caches that they can stay in."""


@dataclass(frozen=True)
class Roofline:
    work: Work
    flops_a_second: float
    bytes_a_second: float
    """In reading an array of the size of the work's footprint, over and over."""

    @property
    def seconds(self) -> float:
        return max(self.work.flops / self.flops_a_second, self.work.bytes / self.bytes_a_second)

    @property
    def bound(self) -> str:
        """The limit that takes longer."""
        return "arithmetic" if self.seconds > self.work.bytes / self.bytes_a_second else "bandwidth"


class Gauge:
    """Measures the machine's limits for one piece of work, and keeps the best: noise only ever lowers them."""

    def __init__(self, work: Work) -> None:
        target = replace(host_target(), threads=thread_count())
        self._measure = rate_meter(target, CpuProfiler(target), work.footprint)
        self._work = work
        self._rates: list[tuple[float, ...]] = []

    def take_turn(self, seconds: float) -> None:
        """A cache takes many passes to settle on an array that nearly fills it."""
        time_calls(self._sample, seconds, fewest=1)

    def roofline(self) -> Roofline | None:
        best = [1e6 * max(rates) for rates in zip(*self._rates, strict=True)]
        return Roofline(self._work, *best) if best else None

    def _sample(self) -> tuple[float, ...]:
        if rates := self._measure():
            self._rates.append(rates)
        return rates


def compiled_work(home: Path) -> Work | None:
    """The work of the plan that was searched for in `home`. None for several: how often each runs is unknown."""
    plans = [decode_plan(path.read_bytes())[0] for path in PlanCache(home).folder.glob("*.zyxc")]
    searched = [plan for plan in plans if "explanation" in plan.report]
    return work_of(searched[0]) if len(searched) == 1 else None


def work_of(plan: Plan) -> Work:
    launches = (launch for launch in plan.report["kernels"] if not launch["guard"])  # A guard is overhead.
    kernels = [plan.report["explanation"]["kernels"][launch["name"]] for launch in launches]
    read = {at.position for step in plan.call.steps for at in step.args if at.space is Space.INPUT}
    arrays = [*(plan.inputs[position].type for position in read), *plan.outputs]
    # Each count is too high for some plans, in this order: those that look up a few rows of a table, those
    # that fold weights together, and those with intermediates.
    moved = min(
        sum(typical(type.nbytes) for type in arrays) + typical(plan.prepared_bytes) + len(plan.constants),
        traffic(read_graph(json.loads(plan.graph)).graph).bytes,
        sum(kernel["bytes"] for kernel in kernels),
    )
    in_place = sum(typical(x.type.nbytes) for x in plan.inputs if x.donate is not None)
    return Work(sum(kernel["flops"] for kernel in kernels), moved, max(moved - in_place, moved // 2))
