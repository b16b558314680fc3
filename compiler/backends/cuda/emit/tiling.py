"""Cuts a kernel's outer loops into tiles, one for each block, and gives a tile's points to the block's threads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices, units
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.sizes import Symbol, ceil_div, index_symbol, round_up
from zyxc.compiler.kernel.description import Loops
from zyxc.compiler.kernel.shares import is_ragged

_MOST_THREADS = 256


@dataclass(frozen=True)
class Tiling:
    loops: Loops
    sides: tuple[int, ...]

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.sides))} tiles"

    @property
    def side(self) -> dict[Symbol, int]:
        return dict(zip(self.loops, self.sides, strict=True))

    @property
    def elements(self) -> int:
        return prod(self.sides)

    @property
    def threads(self) -> int:
        return min(round_up(self.elements, WARP), _MOST_THREADS)

    @contextmanager
    def blocks(self, w: Writer) -> Iterator[Point]:
        """In the place of `w.blocks`. Gives the first point of the block's tile."""
        tiles = {x: index_symbol(x.name, ceil_div(x.extent, side)) for x, side in self.side.items()}
        others = tuple(loop for loop in w.kernel.outer if loop not in tiles)
        grid = (*others, *tiles.values())
        with w.blocks(units(grid)) as block:
            indices = unit_indices(w, grid, block)
            corner = {loop: f"({indices[tile]}) * {self.side[loop]}" for loop, tile in tiles.items()}
            yield Point(w).at({loop: indices[loop] for loop in others} | corner)

    @contextmanager
    def points(self, corner: Point, order: Loops) -> Iterator[tuple[Point, Mapping[Symbol, str]]]:
        """A thread's points, and their offsets from the corner. Neighbouring threads lie along the last of `order`."""
        w, side = corner.w, self.side
        within = {loop: index_symbol(loop.name, side[loop]) for loop in order}
        with w.loop(self.elements, step=self.threads, unroll=ceil_div(self.elements, self.threads)) as start:
            number = w.integer(f"{start} + threadIdx.x")
            indices = unit_indices(w, tuple(within.values()), number)
            offsets = {loop: w.integer(indices[own]) for loop, own in within.items()}
            point = corner.at({loop: f"{corner.names[loop]} + {offset}" for loop, offset in offsets.items()})
            limits = [f"{point.names[x]} < {w.size(x.extent)}" for x in order if is_ragged(x, side[x])]
            with w.only_if(*limits, f"{number} < {self.elements}" if self.elements % self.threads else None):
                yield point, offsets
