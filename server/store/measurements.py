"""Kernel timings, and the kernels that passed their checks, as any database holds them and a search sees them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from zyxc.compiler.profiler import Timing
from zyxc.compiler.target import Target


class Measurements(Protocol):
    """All of it can be found again, so a fault loses it and fails nothing."""

    def add_timing(self, compiler: str, hardware: str, kernel: str, timing: Timing) -> None: ...

    def timing(self, compiler: str, hardware: str, kernel: str) -> Timing | None: ...

    def add_pass(self, compiler: str, target: str, kernel: str) -> None: ...

    def has_passed(self, compiler: str, target: str, kernel: str) -> bool: ...


class SqlMeasurements:
    """`execute` gives no rows in place of an error."""

    def __init__(self, execute: Callable[[str, Sequence[Any]], list[Any]]) -> None:
        self._try = execute

    def add_timing(self, compiler: str, hardware: str, kernel: str, timing: Timing) -> None:
        self._try(
            "INSERT INTO timings VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (compiler, hardware, kernel) DO UPDATE"
            " SET microseconds = excluded.microseconds, spread = excluded.spread, samples = excluded.samples",
            (compiler, hardware, kernel, *timing),
        )

    def timing(self, compiler: str, hardware: str, kernel: str) -> Timing | None:
        rows = self._try(
            "SELECT microseconds, spread, samples FROM timings WHERE (compiler, hardware, kernel) = (?, ?, ?)",
            (compiler, hardware, kernel),
        )
        return Timing(*rows[0]) if rows else None

    def add_pass(self, compiler: str, target: str, kernel: str) -> None:
        self._try("INSERT INTO passes VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (compiler, target, kernel))

    def has_passed(self, compiler: str, target: str, kernel: str) -> bool:
        statement = "SELECT 1 FROM passes WHERE (compiler, target, kernel) = (?, ?, ?)"
        return bool(self._try(statement, (compiler, target, kernel)))


class StoredTimings:
    """The `TimingStore` of one search. It remembers what it was given even if the database cannot."""

    def __init__(self, database: Measurements, compiler: str) -> None:
        self._database = database
        self._compiler = compiler
        self._known: dict[tuple[str, str], Timing | None] = {}

    def get(self, hardware: str, kernel: str) -> Timing | None:
        if (hardware, kernel) not in self._known:
            self._known[hardware, kernel] = self._database.timing(self._compiler, hardware, kernel)
        return self._known[hardware, kernel]

    def put(self, hardware: str, kernel: str, timing: Timing) -> None:
        self._known[hardware, kernel] = timing
        self._database.add_timing(self._compiler, hardware, kernel, timing)

    def latest(self, hardware: str, digest: str) -> Timing | None:
        """A kernel's timing as this search took it, in cache or out of it, or else as it was stored."""
        taken = (timing for (_, key), timing in self._known.items() if timing and key.startswith(digest))
        return next(taken, None) or self.get(hardware, digest)


class StoredPasses:
    """The `Passes` of one target."""

    def __init__(self, database: Measurements, compiler: str, target: Target) -> None:
        self._database = database
        self._key = compiler, repr(target)

    def __contains__(self, kernel: str) -> bool:
        return self._database.has_passed(*self._key, kernel)

    def add(self, kernel: str) -> None:
        self._database.add_pass(*self._key, kernel)
