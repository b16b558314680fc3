"""Sorts each row's positions with a bitonic network, in shared memory as far as a row fits there."""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.point import unit_indices
from zyxc.compiler.backends.cuda.emit.teams import Teams
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.sizes import bounds
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.shares import power_of_two
from zyxc.compiler.kernel.work import points, volume

_LONGEST_TILE = 2048
"""With 8 bytes for a key and 8 for a position, that is 32 KB."""


def sort_schedules(kernel: Kernel) -> list[SortSchedule]:
    loops = kernel.stores[0].loops
    longest = bounds(volume(loops))[1]
    tile = power_of_two(max(longest, 2), _LONGEST_TILE)
    if tile <= 2 * WARP:
        return [SortSchedule(Teams.of_rows(tile // 2), tile)]
    pairs = power_of_two(points(loops) // 2, tile // 2)
    sizes = (min(pairs, 256), pairs) if longest <= tile else (pairs, min(pairs, 256))
    # A long row is merged where it is stored, which two teams must not do at once.
    return [SortSchedule(Teams(1, max(size, 2 * WARP)), tile) for size in sizes]


@dataclass(frozen=True)
class SortSchedule:
    teams: Teams
    tile: int

    def __str__(self) -> str:
        return f"{self.teams}, bitonic in tiles of {self.tile}"

    @property
    def threads(self) -> int:
        return self.teams.threads

    def generate(self, w: Writer) -> None:
        kernel, index = w.kernel, w.index_type
        [store] = kernel.stores
        key = kernel.reductions[store.value].arg
        dtype, elements = kernel.values[key].dtype, self.teams.count * self.tile
        keys = w.shared(expressions.register_type(dtype), dtype.widened.itemsize, elements, "keys")
        places = w.shared(index, 8 if w.is_wide else 4, elements, "places")
        with w.blocks(self.teams.blocks(kernel.outer)) as block:
            thread = self.teams.assign(w, kernel.outer, block)
            [row] = thread.vector.points
            with w.scope(f"auto key = [&]({index} place)", "};"):
                w.line(f"return {row.at(unit_indices(w, store.loops, 'place')).value(key)};")
            with w.scope(f"auto at = [&]({index} place) -> long long&", "};"):
                w.line(f"return out0[{row.at(unit_indices(w, store.loops, 'place')).index(store.index)}];")
            own, length = f"{thread.team} * {self.tile}", w.integer(w.size(volume(store.loops)))
            w.line(
                f"bitonic_argsort<{self.tile}, {self.teams.size}>"
                f"(key, at, {length}, {keys} + {own}, {places} + {own}, {thread.is_needed or 'true'});"
            )
