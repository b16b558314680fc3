"""Everything made for the kernels of one compile: descriptions, variants, code and timings, each made once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from zyxc.compiler.backend import Backend, Variant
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

    def code(self, entry: Entry) -> KernelCode:
        if entry.code is None:
            entry.code = _build(self.backend, entry.variant, entry.digest)
        return entry.code

    def _entry(self, variant: Variant) -> Entry:
        digest = hashlib.sha256(repr((variant.main.kernel, variant.schedule)).encode()).hexdigest()
        same = self._entries.setdefault(digest, Entry(variant, digest))
        return same if same.variant == variant else Entry(variant, digest, same.code, same.timing)


@lru_cache(maxsize=KEPT_KERNELS)
def _build(backend: Backend, variant: Variant, digest: str) -> KernelCode:
    return backend.build(variant, f"{variant.main.kernel.kind}_{digest[:10]}")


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
        """Times all afresh and in turns, so that their timings can be compared."""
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
