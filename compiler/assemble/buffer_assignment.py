"""Lays out intermediate arrays in one arena, so that those which are never needed at once share memory."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from zyxc.compiler.ir.sizes import Size, fixed, never_negative, round_up, typical
from zyxc.compiler.plan import ALIGNMENT


class Lifetime(NamedTuple):
    first: int
    last: int
    """The steps that write it and that last read it."""
    nbytes: Size


def aligned(nbytes: Size) -> Size:
    return round_up(nbytes, ALIGNMENT)


def lay_out_arena(lifetimes: Mapping[int, Lifetime]) -> tuple[dict[int, Size], Size]:
    """Each array's offset, and the size of the arena. Those of fixed size come first."""
    offsets, end = _pack({array: life for array, life in lifetimes.items() if isinstance(life.nbytes, int)})
    named, end = _slot({array: life for array, life in lifetimes.items() if array not in offsets}, end)
    return offsets | named, end


def _events(lifetimes: Mapping[int, Lifetime]) -> list[tuple[int, bool, int]]:
    """When each array is taken and released. What a step reads is released after what it writes is taken."""
    taken = [(life.first, False, array) for array, life in lifetimes.items()]
    return sorted([*taken, *((life.last, True, array) for array, life in lifetimes.items())])


def _pack(lifetimes: Mapping[int, Lifetime]) -> tuple[dict[int, Size], Size]:
    """An array takes the smallest gap that holds it."""
    offsets: dict[int, int] = {}
    gaps: list[tuple[int, int]] = []
    end = 0
    for _, is_release, array in _events(lifetimes):
        size = fixed(aligned(lifetimes[array].nbytes))
        if is_release:
            _release(gaps, offsets[array], offsets[array] + size)
        else:
            offsets[array] = _take(gaps, size, end)
            end = max(end, offsets[array] + size)
    return dict(offsets), end


def _slot(lifetimes: Mapping[int, Lifetime], end: Size) -> tuple[dict[int, Size], Size]:
    """An array takes the smallest free slot that holds it at every size, or else a new one."""
    offsets: dict[int, Size] = {}
    rooms: dict[int, Size] = {}
    free: defaultdict[Size, list[Size]] = defaultdict(list)
    for _, is_release, array in _events(lifetimes):
        if is_release:
            free[rooms[array]].append(offsets[array])
            continue
        size = aligned(lifetimes[array].nbytes)
        if fitting := [room for room, slots in free.items() if slots and never_negative(room - size)]:
            rooms[array] = min(fitting, key=typical)
            offsets[array] = free[rooms[array]].pop()
        else:
            offsets[array], rooms[array], end = end, size, end + size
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
