"""Extraction by measured cost: select on the model, time what was selected, and select again.

Timings are noisy, so what is chosen only gives way to a rival that beats it by more than the noise, timed in
turns with it, twice over.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.kernel.description import Kind, Load
from zyxc.compiler.search.catalog import Catalog, Entry, Rivals, Timer
from zyxc.compiler.search.cover import Cover, Launch, make_cover, wanted_outputs
from zyxc.compiler.search.cuts import Candidate
from zyxc.compiler.search.egraph import EGraph
from zyxc.compiler.search.first_choice import first_choices
from zyxc.compiler.search.select import Selection, select
from zyxc.compiler.timing import Stopwatch, TimingStore

NOISE = 0.04
"""A gain must be this share of a time, or the spread of its samples if that is more."""
FUSION_MARGIN = 2
"""Other fusions must gain this many times the noise, since the model already weighed them and said no."""
LEAST_SHARE = 0.02
"""Nor are they worth trying for less than this share of an average launch."""
EXPLORING_ROUNDS = 3
EXPLORING_SHARE = 0.4
"""Of the budget, at most this goes to other fusions. Other schedules gain more, and get the rest."""
CACHE_BYTES = 24 << 20
_UNTRUSTED = 100.0


@dataclass(frozen=True)
class Meter:
    stopwatch: Stopwatch
    store: TimingStore | None
    budget: float


@dataclass(frozen=True)
class Tuning:
    rounds: int = 0
    timed: int = 0
    """How many times a kernel went on the stopwatch."""


def extract(
    egraph: EGraph,
    candidates: list[list[Candidate]],
    catalog: Catalog,
    meter: Meter | None,
    progress: Callable[[str], None],
) -> tuple[Cover, Tuning]:
    """The cheapest cover found. The catalog is left with the best variant of each kernel, and its timing."""
    selection, *rivals = first_choices(egraph, candidates, catalog.backend.roofline)
    if meter is None:
        return make_cover(egraph, selection, catalog.backend.roofline), Tuning()
    return _Tuner(egraph, candidates, catalog, meter, progress, selection).run(rivals)


class _Tuner:
    def __init__(
        self,
        egraph: EGraph,
        candidates: Sequence[Sequence[Candidate]],
        catalog: Catalog,
        meter: Meter,
        progress: Callable[[str], None],
        selection: Selection,
    ) -> None:
        self._egraph, self._candidates, self._catalog, self._progress = egraph, candidates, catalog, progress
        self._start, self._budget = time.monotonic(), meter.budget
        self._by_signature: dict[int, Rivals] = {}
        self._estimates: dict[Rivals, float] = {}
        self._selection = selection
        self._cover, self._launches = self._lay_out(selection)
        self._timer = Timer(catalog, meter.stopwatch, meter.store, cold=self._weight_bytes() > CACHE_BYTES)

    def run(self, rivals: Sequence[Selection]) -> tuple[Cover, Tuning]:
        for done, kernel in enumerate(by_share := self._by_share()):
            self._progress(f"timing kernel {done + 1} of {len(by_share)}")
            if not self._timer.recall([kernel.best]) and self._has_time(1.0, [kernel]):
                self._timer.race([kernel.best])
        for rival in rivals:
            self._try(rival, margin=1)
        rounds = 0
        while rounds < EXPLORING_ROUNDS and self._has_time(EXPLORING_SHARE):
            rounds += 1
            self._progress(f"trying other fusions, round {rounds}")
            if not self._challenge(self._optimism()):
                break
        else:
            if rounds:
                self._challenge(_UNTRUSTED)
        for done, kernel in enumerate(by_share := self._by_share()):
            self._progress(f"trying schedules for kernel {done + 1} of {len(by_share)}")
            self._choose_schedule(kernel)
        return self._cover, Tuning(rounds, self._timer.timed)

    def _lay_out(self, selection: Selection) -> tuple[Cover, Counter[Rivals]]:
        """A selection's cover, and how often a call launches each kernel."""
        cover = make_cover(self._egraph, selection, self._catalog.backend.roofline)
        launches: Counter[Rivals] = Counter()
        for launch in cover.call:
            kernel = self._catalog.lowered(launch.group)[1]
            launches[kernel] += 1
            weights = self._unfrozen_weights(launch)
            for entry in kernel.entries:
                operands = entry.variant.main.operands
                entry.weights = frozenset(n for n, operand in enumerate(operands) if operand in weights)
            self._estimates[kernel] = launch.estimate
            if launch.signature is not None:
                self._by_signature[launch.signature] = kernel
        return cover, launches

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
        return {n: id for n, id in read.items() if self._egraph.classes[id].nodes[0].op == "input"}

    def _weight_bytes(self) -> int:
        classes = self._egraph.classes
        read = {id for launch in self._cover.call for id in launch.inputs if classes[id].frozen}
        read.update(id for launch in self._cover.call for id in self._unfrozen_weights(launch).values())
        return sum(typical(classes[id].type.nbytes) for id in read)

    def _microseconds(self, kernel: Rivals) -> float:
        return kernel.best.timing.microseconds if kernel.best.timing else self._estimates[kernel]

    def _by_share(self) -> list[Rivals]:
        return sorted(self._launches, key=lambda kernel: -self._launches[kernel] * self._microseconds(kernel))

    def _has_time(self, share: float, kernels: Sequence[Rivals] = ()) -> bool:
        """Whether running these a few times would end within that share of the budget."""
        expected = 3e-6 * sum(map(self._microseconds, kernels))
        return time.monotonic() + expected < self._start + share * self._budget

    def _optimism(self) -> float:
        """The factor that keeps the model's estimates below this machine's timings."""
        timed = [kernel for kernel in self._estimates if kernel.best.timing and self._estimates[kernel] > 10]
        return min([1.0, *(self._microseconds(kernel) / self._estimates[kernel] for kernel in timed)])

    def _challenge(self, untimed_factor: float) -> bool:
        """Selects again, and keeps the result if it wins. Says whether there was anything new to try."""

        times = [self._microseconds(kernel) for kernel in self._launches.elements()]
        least_gain = LEAST_SHARE * sum(times) / max(len(times), 1)

        def cost(candidate: Candidate) -> float:
            kernel = self._by_signature.get(candidate.signature)
            if candidate.weight != 1:
                return candidate.estimate * candidate.weight
            if kernel and kernel in self._launches:
                return self._microseconds(kernel) * (1 - NOISE)
            if kernel and kernel.best.timing:
                return kernel.best.timing.microseconds + least_gain
            return candidate.estimate * untimed_factor + least_gain

        selection = select(self._candidates, wanted_outputs(self._egraph), cost, self._selection)
        is_new = selection != self._selection
        if is_new:
            self._try(selection, FUSION_MARGIN)
        return is_new

    def _try(self, selection: Selection, margin: float) -> None:
        cover, launches = self._lay_out(selection)
        gained, lost = launches - self._launches, self._launches - launches
        new, old = ({kernel.best: count for kernel, count in side.items()} for side in (gained, lost))
        if self._has_time(1.0, [*gained, *lost]) and self._wins(new, old, margin):
            self._selection, self._cover, self._launches = selection, cover, launches

    def _choose_schedule(self, kernel: Rivals) -> None:
        is_known = self._timer.recall(kernel.entries)
        if not is_known:
            if not self._has_time(1.0, [kernel] * len(kernel.entries)):
                return
            self._timer.race(kernel.entries)
        fastest = min(
            kernel.entries, key=lambda entry: entry.timing.microseconds if entry.timing else float("inf")
        )
        if fastest is not kernel.best and _is_faster({fastest: 1}, {kernel.best: 1}):
            if not is_known:
                self._timer.race([fastest, kernel.best])
            if _is_faster({fastest: 1}, {kernel.best: 1}):
                kernel.best = fastest

    def _wins(self, new: Mapping[Entry, int], old: Mapping[Entry, int], margin: float) -> bool:
        entries = [*new, *old]
        if self._timer.recall(entries) and not _is_faster(new, old, margin):
            return False
        for _ in range(2):
            self._timer.race(entries)
            if not _is_faster(new, old, margin):
                return False
        return True


def _is_faster(new: Mapping[Entry, int], old: Mapping[Entry, int], margin: float = 1) -> bool:
    """Whether the launches in `new` take less time than those in `old`, by more than the noise."""
    gain = noise = 0.0
    for sign, launches in ((-1, new), (1, old)):
        for entry, count in launches.items():
            if entry.timing is None:
                return False
            gain += sign * count * entry.timing.microseconds
            noise += count * entry.timing.microseconds * max(NOISE, entry.timing.spread) / 2
    return gain > margin * noise
