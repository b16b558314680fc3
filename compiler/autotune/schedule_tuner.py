"""Times the kernels of some launches on one device, and picks the schedule of each, within a budget."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from zyxc.compiler.autotune.catalog import Catalog, Loss, ScheduleCandidate, ScheduleCandidates
from zyxc.compiler.autotune.measure import Timer
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.extraction import Launch
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.kernel.description import Kind, Load
from zyxc.compiler.profiler import Checker, Profiler, TimingStore

CACHE_BYTES = 24 << 20
"""Weights that together take more are timed cold."""
LEAST_GAIN_SECONDS = 0.03
"""Over the budget, the share of a call that timing must be expected to gain: a quarter of the noise by default."""
FUSION_MARGIN = 2
"""Other fusions must gain this many times the noise, since the model already weighed them and said no."""
PRIOR_YIELD, _PRIOR_WEIGHT = 0.3, 0.25
"""Schedules are taken to gain the first of their reach, as if the second of it had been tried already."""
_LEAST_REACH = 0.1
"""Of a kernel's time, since its estimate may be too high."""
_LEAST_TELLING = 10
"""Microseconds. A shorter kernel says more about the cost of a launch than about the model."""
_BUILT_AHEAD = 16
_RUNS_TO_TIME = 3
"""About how often the profiler runs a slow kernel."""


@dataclass(frozen=True)
class Meter:
    profiler: Profiler
    store: TimingStore | None
    budget: float
    checker: Checker | None = None


class ScheduleTuner:
    def __init__(
        self,
        egraph: EGraph,
        catalog: Catalog,
        meter: Meter,
        progress: Callable[[str], None],
        launches: Sequence[Launch],
    ) -> None:
        self._egraph, self._catalog, self._progress = egraph, catalog, progress
        self._start, self._budget = time.monotonic(), meter.budget
        self._by_signature: dict[int, ScheduleCandidates] = {}
        self._estimates: dict[ScheduleCandidates, float] = {}
        self.attend_to(launches)
        is_cold = self._weight_bytes(launches) > CACHE_BYTES
        self.timer = Timer(catalog, meter.profiler, meter.store, cold=is_cold)

    def attend_to(self, launches: Sequence[Launch]) -> None:
        self._launches = self._count(launches)

    def time_kernels(self) -> None:
        by_share = self._by_share()
        for done, kernel in enumerate(by_share):
            self._progress(f"timing kernel {done + 1} of {len(by_share)}")
            if not self.timer.recall([kernel.best]) and self._has_time(1.0, [kernel]):
                if kernel.best.code is None:
                    self._catalog.build_together(each.best for each in by_share[done : done + _BUILT_AHEAD])
                self.timer.race([self._catalog.best(kernel)])

    def choose_schedules(self) -> None:
        """Goes on while the kernels that are left may gain enough, to judge by what the others have gained."""
        optimism = self._optimism()
        reaches = {kernel: self._reach(kernel, optimism) for kernel in self._launches}
        left = sum(reaches.values())
        tried, gained = _PRIOR_WEIGHT * left, _PRIOR_WEIGHT * left * PRIOR_YIELD
        for done, kernel in enumerate(sorted(reaches, key=lambda kernel: -reaches[kernel])):
            self._progress(f"trying schedules for kernel {done + 1} of {len(reaches)}")
            if self.timer.recall(kernel.entries) or (
                left > 0 and self._is_worth_timing(left * gained / tried)
            ):
                gained += self._launches[kernel] * self._choose_schedule(kernel)
                tried += reaches[kernel]
            left -= reaches[kernel]

    def _reach(self, kernel: ScheduleCandidates, optimism: float) -> float:
        """The most microseconds that another schedule could save in a call."""
        own = self._microseconds(kernel)
        reach = max(own - optimism * self._estimates[kernel], _LEAST_REACH * own)
        return reach * self._launches[kernel] * (len(kernel.entries) > 1)

    def _is_worth_timing(self, gain: float) -> bool:
        """Whether a call that is so many microseconds shorter would be told from the noise. More budget tells finer."""
        call = sum(count * self._microseconds(kernel) for kernel, count in self._launches.items())
        return gain * self._budget >= LEAST_GAIN_SECONDS * call

    def _optimism(self) -> float:
        """The factor that keeps the model's estimates below this machine's timings."""
        timed = [k for k, estimate in self._estimates.items() if k.best.timing and estimate > _LEAST_TELLING]
        return min([1.0, *(self._microseconds(kernel) / self._estimates[kernel] for kernel in timed)])

    def _count(self, launches: Sequence[Launch]) -> Counter[ScheduleCandidates]:
        """How often each kernel is launched. A scatter in place is left out: a trial would time its copy."""
        counts: Counter[ScheduleCandidates] = Counter()
        for launch in (launch for launch in launches if launch.outputs[0] not in self._egraph.overwrites):
            kernel = self._catalog.lowered(launch.group)[1]
            counts[kernel] += 1
            weights = self._unfrozen_weights(launch)
            for entry in kernel.entries:
                operands = entry.variant.main.operands
                entry.weights = frozenset(n for n, operand in enumerate(operands) if operand in weights)
            self._estimates[kernel] = launch.estimate
            if launch.signature is not None:
                self._by_signature[launch.signature] = kernel
        return counts

    def _unfrozen_weights(self, launch: Launch) -> dict[int, int]:
        """The graph's own inputs that a matmul reads as its right operand: their e-classes, by kernel input."""
        lowered = self._catalog.lowered(launch.group)[0]
        kernel = lowered.kernel
        if kernel.kind is not Kind.CONTRACTION:
            return {}
        loads = (kernel.values[id] for id in kernel.cone([kernel.contraction.right]))
        read = {
            v.operand: launch.inputs[lowered.sources[v.operand].position]
            for v in loads
            if isinstance(v, Load)
        }
        classes = self._egraph.classes
        return {
            n: id for n, id in read.items() if id < len(classes) and classes[id].nodes[0].op is prims.INPUT
        }

    def _weight_bytes(self, launches: Sequence[Launch]) -> int:
        classes = self._egraph.classes
        read = {id for launch in launches for id in launch.inputs if id < len(classes) and classes[id].frozen}
        read.update(id for launch in launches for id in self._unfrozen_weights(launch).values())
        return sum(typical(classes[id].type.nbytes) for id in read)

    def _microseconds(self, kernel: ScheduleCandidates) -> float:
        return kernel.best.timing.microseconds if kernel.best.timing else self._estimates[kernel]

    def _by_share(self) -> list[ScheduleCandidates]:
        return sorted(self._launches, key=lambda kernel: -self._launches[kernel] * self._microseconds(kernel))

    def _has_time(self, share: float, kernels: Sequence[ScheduleCandidates] = ()) -> bool:
        """Whether running these a few times would end within that share of the budget."""
        expected = _RUNS_TO_TIME * sum(map(self._microseconds, kernels)) / 1e6
        return time.monotonic() + expected < self._start + share * self._budget

    def _wins(
        self,
        new: Mapping[ScheduleCandidates, int],
        old: Mapping[ScheduleCandidates, int],
        margin: float,
        lead: float = 0,
    ) -> bool:
        """Whether some launches beat others twice over, each under the best schedule that is known."""
        self._catalog.build_together(kernel.best for kernel in (*new, *old))
        ours, theirs = ({self._catalog.best(kernel): n for kernel, n in side.items()} for side in (new, old))
        entries = [*ours, *theirs]
        wins = not self.timer.recall(entries) or is_faster(ours, theirs, margin, lead)
        for _ in range(2):
            if wins:
                self.timer.race(entries)
                wins = is_faster(ours, theirs, margin, lead)
        for kernel in old if wins else new:
            kernel.loss = Loss.RACE
        return wins

    def _choose_schedule(self, kernel: ScheduleCandidates) -> float:
        """Gives the microseconds that a launch has gained."""
        is_known = self.timer.recall(kernel.entries)
        if not is_known:
            if not self._has_time(1.0, [kernel] * len(kernel.entries)):
                return 0
            self.timer.race(kernel.entries)
        fastest = kernel.fastest()
        if fastest is not kernel.best and is_faster({fastest: 1}, {kernel.best: 1}):
            if not is_known:
                self.timer.race([fastest, kernel.best])
            if is_faster({fastest: 1}, {kernel.best: 1}):
                before, kernel.best = self._microseconds(kernel), fastest
                return before - self._microseconds(kernel)
        return 0


def is_faster(
    new: Mapping[ScheduleCandidate, int],
    old: Mapping[ScheduleCandidate, int],
    margin: float = 1,
    lead: float = 0,
) -> bool:
    """Whether the launches in `new` take less time than those in `old`, by more than the noise.

    `lead` is the microseconds that `new` saves beside what was timed.
    """
    gain, noise = lead, 0.0
    for sign, launches in ((-1, new), (1, old)):
        for entry, count in launches.items():
            if entry.timing is None:
                return False
            gain += sign * count * entry.timing.microseconds
            noise += count * entry.timing.noise / 2
    return gain > margin * noise
