"""Permutes an array in shared memory, so that two ways of going through it both meet in few banks."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache

ROW_BYTES = 128
"""One word of each bank. Elements change places only within such a row."""


@dataclass(frozen=True)
class Swizzle:
    """Each pair is a bit of an element's number, and the low bits that are flipped if it is set."""

    flips: tuple[tuple[int, int], ...] = ()

    def __call__(self, number: int) -> int:
        for bit, mask in self.flips:
            number ^= mask * (number >> bit & 1)
        return number

    def expression(self, number: str) -> str:
        """Flips that move bits by the same distance share a term."""
        masks: defaultdict[int, int] = defaultdict(int)
        for bit, mask in self.flips:
            for low in (low for low in range(bit) if mask >> low & 1):
                masks[bit - low] |= 1 << low
        return " ^ ".join([number, *(f"({number} >> {shift} & {mask})" for shift, mask in masks.items())])


@lru_cache(maxsize=256)
def swizzle_for(itemsize: int, *requests: tuple[int, ...]) -> Swizzle:
    """Each request has the number of an element for each lane of a warp. Flips are chosen greedily."""
    row = ROW_BYTES // itemsize
    phases = [set(lanes[first : first + row]) for lanes in requests for first in range(0, len(lanes), row)]
    masks = sorted(range(row), key=int.bit_count)

    def collisions(swizzle: Swizzle) -> int:
        return sum(n * n for phase in phases for n in Counter(swizzle(x) % row for x in phase).values())

    best = Swizzle()
    for bit in range(row.bit_length() - 1, max(map(max, requests)).bit_length()):
        best = min([best, *(Swizzle((*best.flips, (bit, mask))) for mask in masks[1:])], key=collisions)
    return best
