"""Running reductions: a team scans a stretch of its row at a time, and carries the total to the next."""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.access import bytes_along, in_memory_order, whole_lanes
from zyxc.compiler.backends.cuda.emit.accumulators import combine, identity
from zyxc.compiler.backends.cuda.emit.point import unit_indices, units
from zyxc.compiler.backends.cuda.emit.teams import BUSY_THREADS, SMALL_BLOCK, Teams
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.kernel.description import Kernel, Loops, Reduce
from zyxc.compiler.kernel.shares import power_of_two
from zyxc.compiler.kernel.work import points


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
    return [serial, *shared] if is_columns else [*shared, serial]


@dataclass(frozen=True)
class ScanSchedule:
    outer: Loops
    teams: Teams
    lanes: int
    """Divides the row."""

    def __str__(self) -> str:
        return f"{self.teams}, vectors of {self.lanes}"

    @property
    def threads(self) -> int:
        return self.teams.threads

    def generate(self, w: Writer) -> None:
        [each], reductions = w.kernel.passes, w.kernel.reductions
        count = w.size(units(each.loops, self.lanes))
        with self.teams.assign(w, self.outer) as thread:
            carries = {
                id: w.variable(expressions.register_type(r.dtype), identity(r.op, r.dtype), "carry")
                for id, r in reductions.items()
            }
            with w.loop(count, step=self.teams.size) as start:
                # Members past the end repeat the last vector. Only later ones, and the last carry, see that.
                is_inside = w.let("bool", f"{start} + {thread.member} < {count}", "inside")
                unit = w.integer(f"{is_inside} ? {start} + {thread.member} : {count} - 1")
                point = thread.vector.points[0].at(unit_indices(w, each.loops, unit, self.lanes))
                vector = point.vector_in(each.loops, self.lanes)
                for id, reduction in reductions.items():
                    running = self._scan(w, reduction, vector.value(reduction.arg), carries[id])
                    vector = vector.given({id: running})
                with w.only_if(is_inside, thread.is_needed):
                    vector.store(*each.stores)

    def _scan(self, w: Writer, reduction: Reduce, terms: list[str], carry: str) -> list[str]:
        """The running results at a thread's terms. Moves `carry` on past the whole team's."""
        op, dtype, size = reduction.op, reduction.dtype, self.teams.size
        type = expressions.register_type(dtype)
        running = terms[:1]
        for term in terms[1:]:
            running.append(w.let(type, combine(op, dtype, running[-1], term)))
        board = w.shared(type, dtype.itemsize, self.teams.warps) if size > WARP else f"({type}*)0"
        both = f"[]({type} x, {type} y) -> {type} {{ return {combine(op, dtype, 'x', 'y')}; }}"
        call = f"scan_team<{size}>({running[-1]}, {carry}, {board}, {both})"
        before = w.variable(f"const {type}", call, "before")
        return [w.let(type, combine(op, dtype, before, each)) for each in running]
