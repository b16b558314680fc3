"""Maps, gathers among them: a vector for each thread, or tiles that are transposed in shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cuda.emit.access import in_memory_order, runs_along, widest_lanes
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices, unit_vectors, units
from zyxc.compiler.backends.cuda.emit.teams import BUSY_THREADS
from zyxc.compiler.backends.cuda.emit.tiling import Tiling
from zyxc.compiler.backends.cuda.emit.writer import WARP, Schedule, Writer
from zyxc.compiler.ir.sizes import Symbol, ceil_div, round_up, typical
from zyxc.compiler.kernel.description import Kernel, Loops
from zyxc.compiler.kernel.shares import power_of_two
from zyxc.compiler.kernel.work import points

_LEAST_TILE_ELEMENTS = 2 * WARP
_MOST_TRANSPOSED = 4
_SCALAR_STEPS = 4


def map_schedules(kernel: Kernel) -> list[Schedule]:
    loops = in_memory_order(kernel, kernel.outer)
    lanes = widest_lanes(kernel, loops[-1]) if loops else 1
    # Without vectors, a thread needs several elements to keep as many bytes in flight.
    steps = _SCALAR_STEPS if lanes == 1 and points(loops) >= _SCALAR_STEPS * BUSY_THREADS else 1
    return [
        *_transpose_schedules(kernel),
        MapSchedule(loops, lanes, 256, steps),
        MapSchedule(loops, lanes, 128, steps),
        MapSchedule(loops, 1, 256),
    ]


@dataclass(frozen=True)
class MapSchedule:
    loops: Loops
    lanes: int
    threads: int
    steps: int = 1
    """How many elements a thread has, a block's width apart, if it has no vectors."""

    def __str__(self) -> str:
        share = f"vectors of {self.lanes}" if self.steps == 1 else f"{self.steps} elements each"
        return f"{self.threads} threads, {share}"

    def generate(self, w: Writer) -> None:
        count, length = units(self.loops, self.lanes), self.threads * self.steps
        with w.blocks(ceil_div(count, length)) as block:
            first = w.integer(f"{block} * {length} + threadIdx.x")
            if self.steps == 1:
                with w.only_if(f"{first} < {w.size(count)}" if count % length != 0 else None):
                    for vector in unit_vectors(Point(w), self.loops, first, self.lanes):
                        vector.store(*w.kernel.stores)
            else:
                self._store_steps(w, first)

    def _store_steps(self, w: Writer, first: str) -> None:
        """All loads come first, so that they overlap. One past the end repeats the last, and is not stored."""
        stores, count, computed = w.kernel.stores, w.size(units(self.loops)), []
        for step in range(self.steps):
            unit = w.integer(f"{first} + {step * self.threads}")
            is_inside = w.let("bool", f"{unit} < {count}", "inside")
            point = Point(w).at(unit_indices(w, self.loops, w.integer(f"{is_inside} ? {unit} : {count} - 1")))
            computed.append((is_inside, point.computed([store.value for store in stores])))
        for is_inside, point in computed:
            with w.only_if(is_inside):
                point.vector().store(*stores)


@dataclass(frozen=True)
class TransposeSchedule:
    """A block reads a tile of each `transposed` load along its first loop, and runs the kernel along its second."""

    tiling: Tiling
    transposed: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.threads} threads, transposing {self.tiling}"

    @property
    def threads(self) -> int:
        return self.tiling.threads

    def generate(self, w: Writer) -> None:
        kernel, tiling, types = w.kernel, self.tiling, {id: w.type_of(id) for id in self.transposed}
        # A tile's rows lie along its shorter side. An odd pitch puts each of its columns in different banks.
        shorter, longer = sorted(tiling.loops, key=tiling.side.__getitem__)
        pitch = tiling.side[shorter] | 1
        tiles = {
            id: w.shared(type, kernel.values[id].dtype.widened.itemsize, tiling.side[longer] * pitch, "tile")
            for id, type in types.items()
        }
        with tiling.blocks(w) as corner:
            w.barrier_between_shares()
            with tiling.points(corner, tiling.loops[::-1]) as (point, at):
                for id, tile in tiles.items():
                    w.line(f"{tile}[{at[longer]} * {pitch} + {at[shorter]}] = {point.value(id)};")
            w.barrier()
            with tiling.points(corner, tiling.loops) as (point, at):
                place = f"{at[longer]} * {pitch} + {at[shorter]}"
                transposed = {id: w.let(types[id], f"{tile}[{place}]") for id, tile in tiles.items()}
                point.given(transposed).vector().store(*kernel.stores)


def _transpose_schedules(kernel: Kernel) -> list[TransposeSchedule]:
    loops = [loop for loop in kernel.outer if typical(loop.extent) > 1]
    written = next((loop for loop in reversed(loops) if runs_along(kernel.stores[0].index, loop)), None)
    if written is None:
        return []
    strided = {
        id: load.index
        for id, load in kernel.loads.items()
        if written in kernel.varies_with[id] and not runs_along(load.index, written)
    }
    transposed = {loop: [id for id, index in strided.items() if runs_along(index, loop)] for loop in loops}
    read = max(transposed, key=lambda loop: (len(transposed[loop]), typical(loop.extent)))
    if (
        not (loads := tuple(transposed[read][:_MOST_TRANSPOSED]))
        or points((read, written)) < _LEAST_TILE_ELEMENTS
    ):
        return []
    longest = 2 * WARP if len(loads) == 1 else WARP
    shapes = [(_side(read, written, longest), _side(written, read, longest))]
    if longest > WARP and min(typical(loop.extent) for loop in (read, written)) >= longest:
        shapes.append((longest, longest))
    return [TransposeSchedule(Tiling((read, written), sides), loads) for sides in shapes]


def _side(loop: Symbol, other: Symbol, longest: int) -> int:
    """A short loop is taken whole, so that a tile's rows adjoin in memory. The other side makes up for it."""
    extent = typical(loop.extent)
    if extent < longest:
        return extent if isinstance(loop.extent, int) else power_of_two(extent, WARP)
    return min(WARP * WARP // power_of_two(typical(other.extent), WARP), round_up(extent, WARP))
