"""A graph as lines for people to read, in which loops stay loops and a block that repeats is shown once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.report.formula import Description

LEAST_FOLDED = 3
"""A block is folded only if that saves this many lines."""
MOST_PERIODS = 16
MOST_REPEATS = 256


class LineKind(StrEnum):
    OP = "op"
    KERNEL = "kernel"
    INLINED = "inlined"
    """Work that a loop's driver does itself, or a value that only changes its name."""
    CALL = "call"
    TRANSFER = "transfer"
    REPEAT = "repeat"
    LOOP = "loop"
    THEN = "then"
    OTHERWISE = "otherwise"
    GUARD = "guard"
    BIND = "bind"
    """Holds the work that is done once for each set of weights."""


@dataclass
class Line:
    """Its figures are for one run. One with a `body` has none of its own."""

    kind: LineKind
    results: Sequence[str] = ()
    formula: str = ""
    """A format string, with a field for each of `args`."""
    args: Sequence[str] = ()
    ops: Sequence[str] = ()
    types: Sequence[str] = ()
    precision: str = ""
    flops: int = 0
    bytes: int = 0
    place: str = ""
    """Where its user wrote it."""
    note: str = ""
    is_eliminated: bool = False
    """Whether it was written, and no kernel computes it."""
    kernel: str | None = None
    count: int | None = 1
    """How often its body runs. None if the data decides."""
    body: Sequence[Line] = field(default_factory=list)

    @classmethod
    def of(
        cls, kind: LineKind, description: Description, args: Sequence[str], results: Sequence[str]
    ) -> Line:
        return cls(kind, results, args=args, **description._asdict())

    @property
    def is_aside(self) -> bool:
        """Whether its body is no part of the graph's own work in a call, and so is shown only on request."""
        return self.kind in (LineKind.GUARD, LineKind.BIND)

    @property
    def steps(self) -> int:
        """The primitives that it was written with, or else its launches."""
        if self.kind is LineKind.OP:
            return len(self.ops)
        return int(self.kind in (LineKind.KERNEL, LineKind.CALL))

    @property
    def signature(self) -> Hashable:
        """All of it but its names."""
        work = self.kind, self.formula, tuple(self.types), self.precision, self.flops, self.bytes, self.kernel
        return *work, self.note, self.is_eliminated, self.count, tuple(line.signature for line in self.body)


class Totals(NamedTuple):
    """Of one call."""

    steps: int
    """Primitives, or launches and calls."""
    flops: int
    bytes: int


def executed(lines: Sequence[Line], runs: int = 1) -> Iterator[tuple[Line, int]]:
    """The lines that do a call's work, each with its runs. An open-ended loop and each branch count once."""
    for line in lines:
        if line.body and line.kind is not LineKind.BIND:
            yield from executed(line.body, runs * (1 if line.count is None else line.count))
        elif line.formula:
            yield line, runs


def totals(lines: Sequence[Line]) -> Totals:
    work = list(executed(lines))
    return Totals(
        sum(runs * line.steps for line, runs in work),
        sum(runs * line.flops for line, runs in work),
        sum(runs * line.bytes for line, runs in work),
    )


def depends_on_data(lines: Sequence[Line]) -> bool:
    """Whether the data decides how much work they do."""
    return any(line.count is None or line.kind in (LineKind.THEN, LineKind.OTHERWISE) for line in walk(lines))


def walk(lines: Sequence[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        yield from walk(line.body)


def sources(lines: Sequence[Line]) -> list[list[int]]:
    """For each line, the earlier ones whose results it reads. A line with a body reads and writes what that does."""
    writers: dict[str, int] = {}
    found = []
    for number, line in enumerate(lines):
        inner = list(walk([line]))
        found.append(sorted({writers[arg] for each in inner for arg in each.args if arg in writers}))
        writers |= {result: number for each in inner for result in each.results}
    return found


def hoisted(lines: Sequence[Line]) -> list[Line]:
    """With what all layers share, such as a mask, moved out of the first layer, which is then as the others."""
    reads = sources(lines)
    readers = Counter(source for each in reads for source in each)
    last = {source: number for number, each in enumerate(reads) for source in each}
    shared = [n for n in sorted(last) if readers[n] > 2 and last[n] - n > len(lines) / 2]
    first = set(postorder(shared, reads.__getitem__))
    return [lines[n] for n in sorted(range(len(lines)), key=lambda n: n not in first)]


def folded(lines: Sequence[Line]) -> list[Line]:
    """Each run of equal blocks becomes its first block, with a count. Blocks are equal if only their names differ."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(line.signature, len(numbers)) for line in lines])
    repeats: dict[int, tuple[int, int]] = {}
    spans = [(0, len(lines))]
    while spans and len(repeats) < MOST_REPEATS:
        start, stop = spans.pop(0)
        offset, period, count = _best_repeat(tokens[start:stop])
        if period * (count - 1) >= LEAST_FOLDED:
            repeats[start + offset] = period, count
            spans += [(start, start + offset), (start + offset + period * count, stop)]
    result, at = [], 0
    while at < len(lines):
        period, count = repeats.get(at, (1, 1))
        if count == 1:
            result.append(lines[at])
        else:
            body = lines[at : at + period]
            # What follows reads the results of the last block.
            last = lines[at + period * (count - 1) : at + period * count]
            results = [name for line in walk(last) for name in line.results]
            result.append(
                Line(
                    LineKind.REPEAT,
                    _read_later(results, lines[at + period * count :]),
                    count=count,
                    body=folded(body),
                )
            )
        at += period * count
    return result


def _read_later(names: Sequence[str], lines: Sequence[Line]) -> list[str]:
    read = {arg for line in walk(lines) for arg in line.args}
    return [name for name in names if name in read]


def _best_repeat(tokens: np.ndarray) -> tuple[int, int, int]:
    """The start, period and count of the repetition that saves most lines.

    A line that occurs once in a block recurs at its period, so only the distances between equal lines are tried.
    """
    last: dict[int, int] = {}
    spanned: Counter[int] = Counter()
    for at, token in enumerate(tokens.tolist()):
        if token in last:
            spanned[at - last[token]] += at - last[token]
        last[token] = at
    best = (0, 0, 1)
    for period in sorted(period for period, _ in spanned.most_common(MOST_PERIODS)):
        breaks = np.flatnonzero(np.r_[True, tokens[period:] != tokens[:-period], True])
        longest = int(np.argmax(np.diff(breaks)))
        count = 1 + int(breaks[longest + 1] - breaks[longest] - 1) // period
        if period * (count - 1) > best[1] * (best[2] - 1):
            best = int(breaks[longest]), period, count
    return best
