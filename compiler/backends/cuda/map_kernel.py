"""Maps, gathers among them: a vector for each thread, or tiles that are transposed in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from zyxc.compiler.backends.cuda.emit.access import in_memory_order, runs_along, widest_lanes
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices, unit_vectors, units
from zyxc.compiler.backends.cuda.emit.writer import WARP, Schedule, Writer
from zyxc.compiler.ir.sizes import Symbol, ceil_div, index_symbol, typical
from zyxc.compiler.kernel.description import Kernel, Loops
from zyxc.compiler.kernel.shares import is_ragged

_LEAST_TRANSPOSED = 8
"""Along a shorter loop than this, a tile would be mostly empty."""
_MOST_TRANSPOSED = 4


def map_schedules(kernel: Kernel) -> list[Schedule]:
    loops = in_memory_order(kernel, kernel.outer)
    lanes = widest_lanes(kernel, loops[-1]) if loops else 1
    return [
        *_transpose_schedules(kernel),
        MapSchedule(loops, lanes, 256),
        MapSchedule(loops, lanes, 128),
        MapSchedule(loops, 1, 256),
    ]


@dataclass(frozen=True)
class MapSchedule:
    loops: Loops
    lanes: int
    threads: int

    def __str__(self) -> str:
        return f"{self.threads} threads, vectors of {self.lanes}"

    def generate(self, w: Writer) -> None:
        count = units(self.loops, self.lanes)
        with w.blocks(ceil_div(count, self.threads)) as block:
            unit = w.integer(f"{block} * {self.threads} + threadIdx.x")
            with w.only_if(f"{unit} < {w.size(count)}" if count % self.threads != 0 else None):
                for vector in unit_vectors(Point(w), self.loops, unit, self.lanes):
                    vector.store(*w.kernel.stores)


@dataclass(frozen=True)
class TransposeSchedule:
    """A block reads a square of each `transposed` load along `read`, and then runs the kernel along `written`."""

    read: Symbol
    written: Symbol
    transposed: tuple[int, ...]
    side: int
    threads: int = 256

    def __str__(self) -> str:
        return f"{self.threads} threads, transposing {self.side} x {self.side} tiles"

    def generate(self, w: Writer) -> None:
        kernel, pitch = w.kernel, self.side + 1  # An odd pitch puts a tile's column in different banks.
        types = {id: w.type_of(id) for id in self.transposed}
        tiles = {
            id: w.shared(type, kernel.values[id].dtype.widened.itemsize, self.side * pitch, "tile")
            for id, type in types.items()
        }
        both = (self.read, self.written)
        grid = tuple(index_symbol(loop.name, ceil_div(loop.extent, self.side)) for loop in both)
        others = tuple(loop for loop in kernel.outer if loop not in both)
        with w.blocks(units(others + grid)) as block:
            indices = unit_indices(w, others + grid, block)
            corner = {
                loop: w.integer(f"({indices[tile]}) * {self.side}")
                for loop, tile in zip(both, grid, strict=True)
            }
            origin = Point(w).at({loop: indices[loop] for loop in others})
            w.barrier_between_shares()
            for point, fast, slow in self._square(origin, corner, self.read, self.written):
                for id, tile in tiles.items():
                    w.line(f"{tile}[{slow} * {pitch} + {fast}] = {point.value(id)};")
            w.barrier()
            for point, fast, slow in self._square(origin, corner, self.written, self.read):
                transposed = {
                    id: w.let(types[id], f"{tile}[{fast} * {pitch} + {slow}]") for id, tile in tiles.items()
                }
                point.given(transposed).vector().store(*kernel.stores)

    def _square(
        self, origin: Point, corner: dict[Symbol, str], fast: Symbol, slow: Symbol
    ) -> Iterator[tuple[Point, str, str]]:
        """A thread's points of the tile, and their places in it. Neighbouring threads lie along `fast`."""
        w, rows = origin.w, self.threads // self.side
        with w.loop(self.side, step=rows, unroll=self.side // rows) as row:
            x, y = w.integer(f"threadIdx.x % {self.side}"), w.integer(f"{row} + threadIdx.x / {self.side}")
            point = origin.at({fast: f"{corner[fast]} + {x}", slow: f"{corner[slow]} + {y}"})
            ragged = (loop for loop in (fast, slow) if is_ragged(loop, self.side))
            with w.only_if(*(f"{point.names[loop]} < {w.size(loop.extent)}" for loop in ragged)):
                yield point, x, y


def _transpose_schedules(kernel: Kernel) -> list[TransposeSchedule]:
    long = [loop for loop in kernel.outer if typical(loop.extent) >= _LEAST_TRANSPOSED]
    written = next((loop for loop in reversed(long) if runs_along(kernel.stores[0].index, loop)), None)
    if written is None:
        return []
    strided = {
        id: load.index
        for id, load in kernel.loads.items()
        if written in kernel.varies_with[id] and not runs_along(load.index, written)
    }
    transposed = {loop: [id for id, index in strided.items() if runs_along(index, loop)] for loop in long}
    read = max(transposed, key=lambda loop: len(transposed[loop]))
    if not (loads := transposed[read]):
        return []
    is_large = len(loads) == 1 and min(typical(loop.extent) for loop in (read, written)) >= 2 * WARP
    sides = (WARP, 2 * WARP) if is_large else (WARP,)
    return [TransposeSchedule(read, written, tuple(loads[:_MOST_TRANSPOSED]), side) for side in sides]
