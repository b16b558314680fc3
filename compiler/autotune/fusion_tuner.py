"""Extraction by measured cost: select on the model, time what was selected, and select again.

Timings are noisy, so what is chosen only gives way to a candidate that beats it by more than the noise, timed in
turns with it, twice over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zyxc.compiler.autotune.band_tuner import BandTuner
from zyxc.compiler.autotune.catalog import Catalog, Loss
from zyxc.compiler.autotune.schedule_tuner import FUSION_MARGIN, PRIOR_YIELD, Meter
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.accuracy_guard import guarded_extraction
from zyxc.compiler.extract.candidate import Candidate, Selection, estimated
from zyxc.compiler.extract.extraction import Extraction, wanted_outputs
from zyxc.compiler.extract.initial import first_choices
from zyxc.compiler.extract.layouts import flipped, flips, set_twins_aside
from zyxc.compiler.extract.select import select, total_cost
from zyxc.compiler.profiler import NOISE
from zyxc.compiler.verify.kernels import Failure

LEAST_SHARE = 0.02
"""Nor are they worth trying for less than this share of an average launch."""
EXPLORING_ROUNDS = 3
EXPLORING_SHARE = 0.4
"""Of the budget, at most this goes to other fusions. Other schedules gain more."""
_MOST_MODEL_ERROR = 1.5
"""A plan that is further above its estimate may be so through its own fault, and not the model's."""
_UNTRUSTED = 100.0
"""The factor on an estimate that keeps a last round of selection to the kernels that were timed."""


@dataclass(frozen=True)
class Tuning:
    rounds: int = 0
    timed: int = 0
    """How many times a kernel went on the profiler."""
    failures: tuple[Failure, ...] = ()
    """The banded kernels that were faster, and wrong."""


def extract(
    egraph: EGraph,
    candidates: list[list[Candidate]],
    catalog: Catalog,
    meter: Meter | None,
    progress: Callable[[str], None],
    may_band: bool = False,
) -> tuple[Extraction, Tuning]:
    """The cheapest extraction found. The catalog is left with the best variant of each kernel, and its timing."""
    aside = set_twins_aside(egraph, candidates)
    selection, *others = first_choices(egraph, candidates, catalog.backend.roofline)
    if meter is None:
        return guarded_extraction(egraph, selection, catalog.backend.roofline), Tuning()
    return _Tuner(egraph, candidates, catalog, meter, progress, selection).run(others, aside, may_band)


class _Tuner(BandTuner):
    def __init__(
        self,
        egraph: EGraph,
        candidates: Sequence[Sequence[Candidate]],
        catalog: Catalog,
        meter: Meter,
        progress: Callable[[str], None],
        selection: Selection,
    ) -> None:
        self._candidates, self._selection = candidates, selection
        self._extraction = guarded_extraction(egraph, selection, catalog.backend.roofline)
        super().__init__(egraph, catalog, meter, progress, self._extraction.call)

    def run(
        self, others: Sequence[Selection], aside: Sequence[Sequence[Candidate]], may_band: bool
    ) -> tuple[Extraction, Tuning]:
        if may_band:
            self.banded(self._extraction)  # Bands gain the most, so their verdicts get the budget first.
        self.time_kernels()
        for other in others:
            self._try(other, margin=1)
        for flip in flips(self._egraph, self._candidates, aside, self._selection):
            self._progress("trying the other layout")
            self._try(flipped(self._egraph, self._candidates, self._selection, flip), margin=1)
        rounds = 0
        while rounds < EXPLORING_ROUNDS and self._has_time(EXPLORING_SHARE):
            rounds += 1
            self._progress(f"trying other fusions, round {rounds}")
            if not self._challenge(self._optimism()):
                break
        else:
            if rounds:
                self._challenge(_UNTRUSTED)
        if may_band:
            self._extraction = self.banded(self._extraction)
            self.attend_to(self._extraction.call)
        self.choose_schedules()
        return self._extraction, Tuning(rounds, self.timer.timed, tuple(self.failures))

    def _challenge(self, untimed_factor: float) -> bool:
        """Selects again, and keeps the result if it wins. Says whether there was anything worth trying."""
        times = [self._microseconds(kernel) for kernel in self._launches.elements()]
        least_gain = LEAST_SHARE * sum(times) / max(len(times), 1)

        def cost(candidate: Candidate) -> float:
            if candidate.weight != 1:  # The prepare stage is never timed.
                return estimated(candidate)
            return own_cost(candidate) + candidate.guarding

        def own_cost(candidate: Candidate) -> float:
            kernel = self._by_signature.get(candidate.signature)
            if kernel and kernel in self._launches:  # What is chosen has the benefit of the doubt.
                return self._microseconds(kernel) * (1 - NOISE)
            if kernel and kernel.best.timing:
                return kernel.best.timing.microseconds + least_gain
            return candidate.estimate * untimed_factor + least_gain

        selection = select(self._candidates, wanted_outputs(self._egraph), cost, self._selection)
        is_promising = selection != self._selection and self._is_worth_timing(
            PRIOR_YIELD * self._reach_of(selection)
        )
        if is_promising:
            self._try(selection, FUSION_MARGIN)
        return is_promising

    def _reach_of(self, selection: Selection) -> float:
        """The gain, if each kernel that was never timed is as far from its estimate as the whole plan is."""
        launches = list(self._launches.elements())
        factor = sum(map(self._microseconds, launches)) / (
            sum(map(self._estimates.__getitem__, launches)) or 1
        )

        factor = min(factor, _MOST_MODEL_ERROR)

        def cost(candidate: Candidate) -> float:
            kernel = self._by_signature.get(candidate.signature)
            is_timed = kernel and kernel.best.timing and candidate.weight == 1
            return self._microseconds(kernel) if kernel and is_timed else factor * estimated(candidate)

        return total_cost(self._selection, cost) - total_cost(selection, cost)

    def _try(self, selection: Selection, margin: float) -> None:
        extraction = guarded_extraction(self._egraph, selection, self._catalog.backend.roofline)
        launches = self._count(extraction.call)
        gained, lost = launches - self._launches, self._launches - launches
        if not self._has_time(1.0, [*gained, *lost]):
            for kernel in gained:
                kernel.loss = kernel.loss or Loss.BUDGET
        elif self._wins(gained, lost, margin):
            self._selection, self._extraction, self._launches = selection, extraction, launches
