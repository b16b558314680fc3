"""Scatters without atomics: each element has one owner, which copies it and then applies its updates in order.

A warp's threads lie across the outer loops and down the scattered axis. The warp reads 32 indices at a time, and
visits only those that one of its threads owns.
"""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.access import runs_along, whole_lanes
from zyxc.compiler.backends.cuda.emit.point import Point, Vector, unit_indices, units
from zyxc.compiler.backends.cuda.emit.teams import BUSY_THREADS, SMALL_BLOCK
from zyxc.compiler.backends.cuda.emit.writer import WARP, Schedule, Writer
from zyxc.compiler.backends.cuda.histogram_kernel import histogram_schedules
from zyxc.compiler.ir.sizes import ceil_div, typical
from zyxc.compiler.kernel.description import Kernel, Lookup, Store
from zyxc.compiler.kernel.scatter import copied_input
from zyxc.compiler.kernel.shares import power_of_two
from zyxc.compiler.kernel.work import points, volume

_LEAST_ROW = 8
"""If each update is fewer neighbouring elements than this, reading the indices is most of the work."""


def scatter_schedules(kernel: Kernel) -> list[Schedule]:
    outer, copy = kernel.outer, kernel.stores[0]
    lanes = across = 1
    if outer and runs_along(copy.index, outer[-1]):
        lanes = whole_lanes(kernel, outer[-1])
        across = power_of_two(points(outer) // lanes, WARP)
    has_short_rows = lanes * across < _LEAST_ROW
    # Every warp reads all the indices. If that is most of the work, more warps with fewer owners each do it sooner.
    if points(kernel.stores[-1].loops) > points(copy.loops):
        owners = max(points(outer) // lanes * points(copy.loops), 1)
        across = max(across, power_of_two(BUSY_THREADS // owners, WARP))
    groups = max(typical(ceil_div(units(outer, lanes), across)), 1)
    most = power_of_two(points(copy.loops) * across // WARP, BUSY_THREADS)
    wanted = (threads // WARP // groups for threads in (BUSY_THREADS, 4 * BUSY_THREADS, BUSY_THREADS // 8))
    owned = [ScatterSchedule(lanes, across, power_of_two(warps, most)) for warps in wanted]
    return [*(histogram_schedules(kernel) if has_short_rows else ()), *owned]


@dataclass(frozen=True)
class ScatterSchedule:
    lanes: int
    across: int
    """How many of a warp's threads lie along the outer loops."""
    warps: int
    """How many warps share the scattered axis."""
    threads: int = SMALL_BLOCK

    def __str__(self) -> str:
        return f"{self._owners} owners along the axis, vectors of {self.lanes}"

    @property
    def _down(self) -> int:
        return WARP // self.across

    @property
    def _owners(self) -> int:
        return self.warps * self._down

    def generate(self, w: Writer) -> None:
        *copies, scatter = w.kernel.stores
        outer, block_warps = w.kernel.outer, self.threads // WARP
        count = units(outer, self.lanes)
        all_warps = ceil_div(count, self.across) * self.warps
        with w.blocks(ceil_div(all_warps, block_warps)) as block:
            warp = w.integer(f"{block} * {block_warps} + threadIdx.x / {WARP}", "warp")
            unit = w.integer(f"{warp} / {self.warps} * {self.across} + threadIdx.x % {self.across}")
            is_needed = w.let("bool", f"{unit} < {w.size(count)}", "needed")
            down = f"threadIdx.x % {WARP} / {self.across}"
            owner = w.integer(f"{warp} % {self.warps} * {self._down} + {down}", "owner")
            point = Point(w).at(unit_indices(w, outer, unit, self.lanes))
            vector = point.vector_in(outer, self.lanes)
            axis, source = copies[0].loops, copied_input(w.kernel)
            is_apart = None if source is None else f"in{source} != out0"
            with (
                w.only_if(is_needed, is_apart),
                w.loop(w.size(volume(axis)), owner, self._owners, unroll=4) as k,
            ):
                vector.at(unit_indices(w, axis, k)).store(*copies)
            with w.scope(f"if ({warp} < {w.size(all_warps)})"):
                self._update(vector, scatter, owner, is_needed)

    def _update(self, vector: Vector, scatter: Store, owner: str, is_needed: str) -> None:
        w, owners = vector.w, self._owners
        [lookup] = w.kernel.looked_up(scatter.index)
        found = w.kernel.values[lookup]
        assert isinstance(found, Lookup)
        updates = w.size(volume(scatter.loops))
        with w.loop(updates, step=WARP, unroll=1) as start:
            own = w.integer(f"{start} + threadIdx.x % {WARP}")
            target = w.variable(w.index_type, "0", "target")
            is_real = w.let("bool", f"{own} < {updates} && {w.size(found.symbol.extent)} > 0", "real")
            with w.only_if(is_real):
                w.line(f"{target} = {Point(w).at(unit_indices(w, scatter.loops, own)).value(lookup)};")
            whose = expressions.divide(target, "%", str(owners), wide=w.is_wide)
            votes = f"__ballot_sync(~0u, {is_real} && {whose} / {self._down} == {owner} / {self._down})"
            with w.scope(f"for (unsigned votes = {votes}; votes; votes &= votes - 1)"):
                lane = w.let("int", "__ffs(votes) - 1", "lane")
                place = w.integer(f"__shfl_sync(~0u, {target}, {lane})")
                with w.only_if(is_needed, f"{place} % {owners} == {owner}"):
                    at = unit_indices(w, scatter.loops, w.integer(f"{start} + {lane}"))
                    vector.at(at).given({lookup: [place]}).store(scatter)
