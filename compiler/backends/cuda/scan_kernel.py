"""Running reductions: a team scans a stretch of its row at a time, and carries the total to the next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.access import bytes_along, in_memory_order, whole_lanes
from zyxc.compiler.backends.cuda.emit.accumulators import (
    Accumulator,
    TeamPartials,
    combine,
    combiner,
    identity,
    merge_team,
)
from zyxc.compiler.backends.cuda.emit.look_back import look_back, ordered_blocks
from zyxc.compiler.backends.cuda.emit.point import Vector, unit_indices, units
from zyxc.compiler.backends.cuda.emit.split import BlockShare, GridSplit
from zyxc.compiler.backends.cuda.emit.teams import (
    BUSY_THREADS,
    SMALL_BLOCK,
    Teams,
    TeamThread,
    filling_split,
    is_worth_splitting,
)
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.sizes import Size, bounds, ceil_div
from zyxc.compiler.kernel.description import Kernel, Loops, Reduce
from zyxc.compiler.kernel.shares import power_of_two
from zyxc.compiler.kernel.work import points

_LEAST_STEPS = 4
_BLOCKS_EACH = 4
"""For a multiprocessor. A scan's threads have few loads in flight, so it takes many."""


def scan_schedules(kernel: Kernel) -> list[ScanSchedule]:
    outer, [each] = in_memory_order(kernel, kernel.outer), kernel.passes
    serial = ScanSchedule(outer, Teams.of_rows(1), 1)
    if not each.loops or kernel.is_serial:
        return [serial]
    lanes = min(whole_lanes(kernel, each.loops[0]), 4)
    sizes = [WARP, 1024] if points(outer) * WARP >= BUSY_THREADS else [1024, WARP]
    vectors = points(each.loops) // lanes
    shared = [
        ScanSchedule(outer, Teams.of_rows(power_of_two(vectors, size)), lanes) for size in (*sizes, 256)
    ]
    across = bytes_along(kernel, outer[-1]) if points(outer) >= SMALL_BLOCK else 0
    is_columns = across > bytes_along(kernel, each.loops[0])
    if is_columns:
        return [*_split(kernel, serial), serial, *shared]
    return [*_split(kernel, shared[-1]), *shared, serial]


def _split(kernel: Kernel, basis: ScanSchedule) -> list[ScanSchedule]:
    """`basis` with its rows shared among blocks, if it has too few. That reads the terms twice."""
    blocks = basis.teams.blocks(basis.outer)
    if not (isinstance(blocks, int) and is_worth_splitting(kernel, blocks)):
        return []
    steps = points(kernel.passes[0].loops) // (basis.lanes * basis.teams.size)
    parts = filling_split(blocks, steps // _LEAST_STEPS, _BLOCKS_EACH).typical_parts
    return [replace(basis, parts=parts)] if parts > 1 else []


@dataclass(frozen=True)
class ScanSchedule:
    outer: Loops
    teams: Teams
    lanes: int
    """Divides the row."""
    parts: int = 1
    """How many blocks share a row."""

    def __str__(self) -> str:
        return f"{self.teams}, vectors of {self.lanes}{self._grid}"

    @property
    def threads(self) -> int:
        return self.teams.threads

    @property
    def _grid(self) -> GridSplit:
        return GridSplit(self.teams.blocks(self.outer), self.parts)

    def generate(self, w: Writer) -> None:
        [each], reductions = w.kernel.passes, w.kernel.reductions
        grid, steps = self._grid, self._step_count(w.kernel)
        with ordered_blocks(grid, w) if self.parts > 1 else grid.blocks(w, steps) as share:
            thread = self.teams.assign(w, self.outer, share.unit)
            starts = [identity(r.op, r.dtype) for r in reductions.values()]
            if self.parts > 1:
                starts = self._earlier_totals(share, thread)
            carries = {
                id: w.variable(expressions.register_type(r.dtype), start, "carry")
                for (id, r), start in zip(reductions.items(), starts, strict=True)
            }
            for vector, is_inside in self._steps(share, thread):
                for id, reduction in reductions.items():
                    running = self._scan(w, reduction, vector.value(reduction.arg), carries[id])
                    vector = vector.given({id: running})
                with w.only_if(is_inside, thread.is_needed):
                    vector.store(*each.stores)

    def _step_count(self, kernel: Kernel) -> Size:
        return ceil_div(units(kernel.passes[0].loops, self.lanes), self.teams.size)

    def _steps(self, share: BlockShare, thread: TeamThread) -> Iterator[tuple[Vector, str]]:
        """Members past the end repeat the last vector. Only later ones, and the last carry, see that."""
        w, loops = share.w, share.w.kernel.passes[0].loops
        count, (first, end) = w.size(units(loops, self.lanes)), share.steps(self._step_count(w.kernel))
        with w.loop(end, first) as step:
            unit = w.integer(f"{step} * {self.teams.size} + {thread.member}")
            is_inside = w.let("bool", f"{unit} < {count}", "inside")
            unit = w.integer(f"{is_inside} ? {unit} : {count} - 1")
            point = thread.vector.points[0].at(unit_indices(w, loops, unit, self.lanes))
            yield point.vector_in(loops, self.lanes), is_inside

    def _earlier_totals(self, share: BlockShare, thread: TeamThread) -> list[str]:
        """For each reduction, its result over the stretches of the blocks before this one."""
        w, reductions = share.w, share.w.kernel.reductions.values()
        most_steps = ceil_div(bounds(self._step_count(w.kernel))[1], self.parts)
        totals = [Accumulator(w, reduction, most_steps) for reduction in reductions]
        for vector, is_inside in self._steps(share, thread):
            with w.only_if(is_inside):
                for total, reduction in zip(totals, reductions, strict=True):
                    total.take(vector.value(reduction.arg), ())
        merge_team(w, totals, self.teams, thread)
        partials = TeamPartials(w, totals, self.teams, thread)
        partials.merge(share.part, look_back(share, partials.type, partials.elements, partials.store))
        return [total.result() for total in totals]

    def _scan(self, w: Writer, reduction: Reduce, terms: list[str], carry: str) -> list[str]:
        """The running results at a thread's terms. Moves `carry` on past the whole team's."""
        op, dtype, size = reduction.op, reduction.dtype, self.teams.size
        type = expressions.register_type(dtype)
        running = terms[:1]
        for term in terms[1:]:
            running.append(w.let(type, combine(op, dtype, running[-1], term)))
        board = w.shared(type, dtype.itemsize, self.teams.warps) if size > WARP else f"({type}*)0"
        call = f"scan_team<{size}>({running[-1]}, {carry}, {board}, {combiner(op, dtype)})"
        before = w.variable(f"const {type}", call, "before")
        return [w.let(type, combine(op, dtype, before, each)) for each in running]
