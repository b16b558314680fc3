"""Lays out intermediate arrays in one arena, so that those which are never needed at once share memory."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from zyxc.compiler.plan import ALIGNMENT


class Lifetime(NamedTuple):
    first: int
    last: int
    """The steps that write it and that last read it."""
    nbytes: int


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lay_out_arena(lifetimes: Mapping[int, Lifetime]) -> tuple[dict[int, int], int]:
    """Each array's offset, and the size of the arena. An array takes the smallest gap that holds it."""
    events: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for array, lifetime in lifetimes.items():
        events[lifetime.first, False].append(array)
        events[lifetime.last, True].append(array)
    offsets: dict[int, int] = {}
    gaps: list[tuple[int, int]] = []
    end = 0
    for (_, is_release), arrays in sorted(events.items()):
        for array in arrays:
            size = aligned(lifetimes[array].nbytes)
            if is_release:
                _release(gaps, offsets[array], offsets[array] + size)
            else:
                offsets[array] = _take(gaps, size, end)
                end = max(end, offsets[array] + size)
    return offsets, end


def _take(gaps: list[tuple[int, int]], size: int, end: int) -> int:
    fits = [(stop - start, position) for position, (start, stop) in enumerate(gaps) if stop - start >= size]
    if not fits:
        return gaps.pop()[0] if gaps and gaps[-1][1] == end else end
    room, position = min(fits)
    start, stop = gaps[position]
    gaps[position : position + 1] = [(start + size, stop)] if room > size else []
    return start


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    position = bisect.bisect(gaps, (start, stop))
    if position < len(gaps) and gaps[position][0] == stop:
        stop = gaps.pop(position)[1]
    if position > 0 and gaps[position - 1][1] == start:
        position -= 1
        start = gaps.pop(position)[0]
    gaps.insert(position, (start, stop))
