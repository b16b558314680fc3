"""Everything made for the kernels of one compile: descriptions, variants, code and timings, each made once."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from itertools import chain
from math import inf

from zyxc.compiler.backends.interface import CodeGenerator, UnfitError, Variant
from zyxc.compiler.ir.errors import ServiceError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import Symbol
from zyxc.compiler.kernel.banded import BandedGroup
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.lower import Lowered, lower
from zyxc.compiler.plan import KernelCode
from zyxc.compiler.profiler import KernelStore, Timing

KEPT_KERNELS = 1024
"""Built kernels outlive their compile, for later ones in the same process."""
BUILDERS = 4
"""A quarter of a build holds the interpreter, so more threads would only wait."""


class Loss(StrEnum):
    """Why a candidate that may look faster than the chosen one is not in the plan."""

    NOISE = "noise"
    """Its lead is within the noise of the timings."""
    RACE = "race"
    """It was timed in turns with what was chosen, with the kernels that come with it, and did not win twice."""
    UNCONFIRMED = "unconfirmed"
    """It was not timed in turns with what was chosen."""
    BUDGET = "budget"
    GUARD = "guard"
    """With its share of the accuracy guard, it is estimated slower."""
    SLIGHT = "slight"
    """It was not expected to gain enough of a call to be worth timing."""
    SEARCH = "search"
    """Extraction is a local search, and no move of it led there."""


@dataclass(eq=False)
class ScheduleCandidate:
    """One variant of a kernel."""

    variant: Variant
    digest: str
    code: KernelCode | None = None
    timing: Timing | None = None
    weights: frozenset[int] = frozenset()
    """The inputs that are weights although they are not frozen."""
    unfit: UnfitError | None = None


@dataclass(eq=False)
class ScheduleCandidates:
    """The variants of one kernel, and the one that a plan would use."""

    entries: list[ScheduleCandidate]
    best: ScheduleCandidate
    loss: Loss | None = None
    """Why the tuner last turned the kernel down, if it did."""

    def fastest(self) -> ScheduleCandidate:
        """By the timings so far, or else the first."""
        return min(self.entries, key=lambda entry: entry.timing.microseconds if entry.timing else inf)


class Catalog:
    def __init__(
        self, backend: CodeGenerator, store: KernelStore | None = None, sizes: Sequence[Symbol] = ()
    ) -> None:
        """`sizes` are the graph's named sizes."""
        self.backend, self._store, self._sizes = backend, store, sizes
        self._lowered: dict[Graph, tuple[Lowered, ScheduleCandidates]] = {}
        self._schedules: dict[Kernel, ScheduleCandidates] = {}
        self._entries: dict[str, ScheduleCandidate] = {}

    def lowered(self, group: Graph) -> tuple[Lowered, ScheduleCandidates]:
        if (known := self._lowered.get(group)) is None:
            lowered = group.lowered if isinstance(group, BandedGroup) else lower(group)
            known = self._lowered[group] = lowered, self.schedules(lowered.kernel)
        return known

    def schedules(self, kernel: Kernel) -> ScheduleCandidates:
        if kernel not in self._schedules:
            entries = [self._entry(variant) for variant in self.backend.variants(kernel)]
            self._schedules[kernel] = ScheduleCandidates(entries, entries[0])
        return self._schedules[kernel]

    def timing(self, group: Graph) -> Timing | None:
        """That of the group's best variant. Asking lowers nothing."""
        return known[1].best.timing if (known := self._lowered.get(group)) else None

    def code(self, entry: ScheduleCandidate) -> KernelCode:
        if not self.fits(entry):
            raise ServiceError(f"no {entry.variant.main.kernel.kind} kernel fits the device: {entry.unfit}")
        assert entry.code
        return entry.code

    def fits(self, entry: ScheduleCandidate) -> bool:
        """Only building it tells."""
        if entry.code is None and entry.unfit is None:
            built = self._built(entry)
            entry.code, entry.unfit = (None, built) if isinstance(built, UnfitError) else (built, None)
        return entry.code is not None

    def build_together(self, entries: Iterable[ScheduleCandidate]) -> None:
        """Only saves time: most of a build is spent outside the interpreter."""
        unbuilt = {entry.digest: entry for entry in entries if entry.code is None and entry.unfit is None}
        if len(unbuilt) > 1:
            pool = ThreadPoolExecutor(BUILDERS, "zyxc builder")
            try:
                with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
                    wait([pool.submit(self.fits, entry) for entry in unbuilt.values()])
            finally:
                pool.shutdown(cancel_futures=True)

    def best(self, schedules: ScheduleCandidates) -> ScheduleCandidate:
        """Their best, which gives way to the next if it does not fit. If none does, one that runs will do."""
        if not self.fits(schedules.best):
            last_resorts = (
                entry for entry in reversed(schedules.entries) if entry.unfit and entry.unfit.code
            )
            schedules.best = next(chain(filter(self.fits, schedules.entries), last_resorts), schedules.best)
            if schedules.best.unfit:
                schedules.best.code = schedules.best.unfit.code
        return schedules.best

    def _built(self, entry: ScheduleCandidate) -> KernelCode | UnfitError:
        key = f"{self.backend!r} {entry.digest}"
        if self._store and (code := self._store.get(key)):
            return code
        built = _build(self.backend, entry.variant, entry.digest)
        if self._store and isinstance(built, KernelCode):
            self._store.put(key, built)
        return built

    def _entry(self, variant: Variant) -> ScheduleCandidate:
        """Variants that differ only in which operands they are given share their code and their timing."""
        text = repr((variant.main.kernel, variant.schedule))
        # An expression shows only the names of its sizes, and the code depends on their ranges too.
        ranges = [size for size in self._sizes if size.name in text]
        digest = hashlib.sha256(f"{text}{ranges}".encode()).hexdigest()
        same = self._entries.setdefault(digest, ScheduleCandidate(variant, digest))
        return same if same.variant == variant else ScheduleCandidate(variant, digest, same.code, same.timing)


@lru_cache(maxsize=KEPT_KERNELS)
def _build(backend: CodeGenerator, variant: Variant, digest: str) -> KernelCode | UnfitError:
    try:
        return backend.build(variant, f"{variant.main.kernel.kind}_{digest[:10]}")
    except UnfitError as unfit:
        return unfit.with_traceback(None)
