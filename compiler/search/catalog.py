"""Everything made for the kernels of one compile: descriptions, variants, code and timings, each made once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from zyxc.compiler.backend import Backend, UnfitError, Variant
from zyxc.compiler.ir.errors import ServiceError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import symbols, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.lower import Lowered, lower
from zyxc.compiler.plan import KernelCode
from zyxc.compiler.timing import Stopwatch, Timing, TimingStore, Trial, TrialBuffer

KEPT_KERNELS = 1024
"""Built kernels outlive their compile, for later ones in the same process."""


@dataclass(eq=False)
class Entry:
    """One variant of a kernel."""

    variant: Variant
    digest: str
    code: KernelCode | None = None
    timing: Timing | None = None
    weights: frozenset[int] = frozenset()
    """The inputs that are weights although they are not frozen."""
    unfit: UnfitError | None = None


@dataclass(eq=False)
class Rivals:
    """The variants of one kernel, and the one that a plan would use."""

    entries: list[Entry]
    best: Entry


class Catalog:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._lowered: dict[Graph, tuple[Lowered, Rivals]] = {}
        self._rivals: dict[Kernel, Rivals] = {}
        self._entries: dict[str, Entry] = {}

    def lowered(self, group: Graph) -> tuple[Lowered, Rivals]:
        if (known := self._lowered.get(group)) is None:
            lowered = lower(group)
            known = self._lowered[group] = lowered, self.rivals(lowered.kernel)
        return known

    def rivals(self, kernel: Kernel) -> Rivals:
        if kernel not in self._rivals:
            entries = [self._entry(variant) for variant in self.backend.variants(kernel)]
            self._rivals[kernel] = Rivals(entries, entries[0])
        return self._rivals[kernel]

    def timing(self, group: Graph) -> Timing | None:
        """That of the group's best variant. Asking lowers nothing."""
        return known[1].best.timing if (known := self._lowered.get(group)) else None

    def code(self, entry: Entry) -> KernelCode:
        if not self.fits(entry):
            raise ServiceError(f"no {entry.variant.main.kernel.kind} kernel fits the device: {entry.unfit}")
        assert entry.code
        return entry.code

    def fits(self, entry: Entry) -> bool:
        """Only building it tells."""
        if entry.code is None and entry.unfit is None:
            built = _build(self.backend, entry.variant, entry.digest)
            entry.code, entry.unfit = (None, built) if isinstance(built, UnfitError) else (built, None)
        return entry.code is not None

    def best(self, rivals: Rivals) -> Entry:
        """Their best, which gives way to the next if it does not fit. If none does, one that runs will do."""
        if not self.fits(rivals.best):
            last_resorts = (entry for entry in reversed(rivals.entries) if entry.unfit and entry.unfit.code)
            rivals.best = next(chain(filter(self.fits, rivals.entries), last_resorts), rivals.best)
            if rivals.best.unfit:
                rivals.best.code = rivals.best.unfit.code
        return rivals.best

    def _entry(self, variant: Variant) -> Entry:
        digest = hashlib.sha256(repr((variant.main.kernel, variant.schedule)).encode()).hexdigest()
        same = self._entries.setdefault(digest, Entry(variant, digest))
        return same if same.variant == variant else Entry(variant, digest, same.code, same.timing)


@lru_cache(maxsize=KEPT_KERNELS)
def _build(backend: Backend, variant: Variant, digest: str) -> KernelCode | UnfitError:
    try:
        return backend.build(variant, f"{variant.main.kernel.kind}_{digest[:10]}")
    except UnfitError as unfit:
        return unfit.with_traceback(None)


class Timer:
    """Gives entries their timings, from the store or from the stopwatch."""

    def __init__(
        self, catalog: Catalog, stopwatch: Stopwatch, store: TimingStore | None, *, cold: bool
    ) -> None:
        """`cold` says whether the plan's weights are too large to stay in cache from call to call."""
        self._catalog, self._stopwatch, self._store, self._cold = catalog, stopwatch, store, cold
        self.timed = 0

    def recall(self, entries: Sequence[Entry]) -> bool:
        """Whether all have timings, once the store has been asked for those that lack one."""
        for entry in entries:
            if entry.timing is None and self._store is not None:
                entry.timing = self._store.get(self._stopwatch.hardware, self._key(entry))
        return all(entry.timing for entry in entries)

    def race(self, entries: Sequence[Entry]) -> None:
        """Times all that fit, afresh and in turns, so that their timings can be compared."""
        entries = list(filter(self._catalog.fits, entries))
        timings = self._stopwatch.time([self._trial(entry) for entry in entries])
        for entry, timing in zip(entries, timings, strict=True):
            entry.timing = timing
            self.timed += 1
            if timing and self._store is not None:
                self._store.put(self._stopwatch.hardware, self._key(entry), timing)

    def _key(self, entry: Entry) -> str:
        return f"{entry.digest}{'-cold' * any(self._coldness(entry))}"

    def _coldness(self, entry: Entry) -> list[bool]:
        inputs = entry.variant.main.kernel.inputs
        return [self._cold and (operand.frozen or n in entry.weights) for n, operand in enumerate(inputs)]

    def _trial(self, entry: Entry) -> Trial:
        kernel = entry.variant.main.kernel
        inputs = tuple(
            TrialBuffer(operand.dtype, typical(operand.elements), is_cold)
            for operand, is_cold in zip(kernel.inputs, self._coldness(entry), strict=True)
        )
        outputs = tuple(TrialBuffer(operand.dtype, typical(operand.elements)) for operand in kernel.outputs)
        code = self._catalog.code(entry)
        named = {*kernel.sizes, *symbols(code.tasks), *symbols(code.scratch_bytes)}
        values = {size: typical(size.expr) for size in named}
        return Trial(code.at(values), inputs, outputs, tuple(values[size] for size in kernel.sizes))
