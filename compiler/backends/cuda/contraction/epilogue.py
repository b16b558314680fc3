"""Makes the stores that follow from a tile of sums.

The sums pass through shared memory, a band of rows at a time. So the stores are coalesced whichever way they run,
their code is written once and not for each register, and the splits are added in a fixed order. A
swizzle suits both the threads that write their sums and those that read them in the order of the stores.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from zyxc.compiler.backends.cuda.contraction.staging import Span, staged_lanes
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, Tile, unrolled
from zyxc.compiler.backends.cuda.emit.access import Access, runs_along
from zyxc.compiler.backends.cuda.emit.expressions import memory_type
from zyxc.compiler.backends.cuda.emit.point import Point
from zyxc.compiler.backends.cuda.emit.swizzle import ROW_BYTES, swizzle_for
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, round_up
from zyxc.compiler.kernel.description import Kernel, Store


@dataclass(frozen=True)
class Epilogue:
    kernel: Kernel
    tile: Tile
    dtype: DType
    rows: Symbol
    columns: Symbol
    total: int
    """The value that the sums are."""
    stores: Sequence[Store]
    room: int
    """Bytes of shared memory. It takes more only if one row needs that."""

    @cached_property
    def is_transposed(self) -> bool:
        index = self.stores[0].index
        return runs_along(index, self.rows) and not runs_along(index, self.columns)

    @cached_property
    def band(self) -> int:
        """Its rows."""
        rows = self.tile.rows
        while rows > 1 and self._bytes(rows) > self.room:
            rows //= 2
        return rows

    @property
    def nbytes(self) -> int:
        return self._bytes(self.band)

    def run(
        self,
        point: Point,
        sums: str,
        rows: Span,
        columns: Span,
        memory: str,
        by_row: Mapping[int, str] | None = None,
    ) -> None:
        """The memory must be free, and is so again after it. `by_row` has shared arrays of further values."""
        w, tile, band, elements = point.w, self.tile, self.band, self.band * self.tile.columns
        loop, width = (self.rows, band) if self.is_transposed else (self.columns, tile.columns)
        writes = [Access.writing(self.kernel, store) for store in self.stores]
        lanes = staged_lanes(self.kernel, writes, loop, width, self.dtype)
        row_stride, column_stride = (1, band) if self.is_transposed else (tile.columns, 1)
        corners = ((n * tile.splits // tile.threads, *tile.corner(n)) for n in range(min(WARP, tile.threads)))
        written = (
            split * elements + i * row_stride + j * column_stride for split, i, j in corners if i < band
        )
        swizzle = swizzle_for(self.dtype.itemsize, tuple(written), tuple(range(0, WARP * lanes, lanes)))

        def element(split: str, number: str) -> str:
            place = swizzle.expression(w.let("int", f"{split} * {elements} + {number}"))
            return f"(({memory_type(self.dtype)}*){memory})[{place}]"

        with w.loop(tile.rows, step=band, unroll=1) as top:
            with unrolled(w, tile.share[0]) as i:
                row = w.let("int", f"{tile.row(i)} - {top}")
                with w.scope(f"if ((unsigned){row} < {band})"), unrolled(w, tile.share[1]) as j:
                    target = element(
                        tile.split, f"{row} * {row_stride} + ({tile.column(j)}) * {column_stride}"
                    )
                    w.line(f"{target} = {sums}[{i}][{j}];")
            w.barrier()
            with w.loop(elements, f"{THREAD} * {lanes}", tile.threads * lanes, unroll=1) as number:
                slow, fast = (w.let("int", f"{number} {op} {width}") for op in "/%")
                line, column = (fast, slow) if self.is_transposed else (slow, fast)
                row = w.integer(f"{top} + {line}")
                with w.only_if(rows.holds(w, row), columns.holds(w, column)):
                    known = {self.total: self._totals(w, element, number, lanes)}
                    for id, array in (by_row or {}).items():
                        known[id] = [
                            f"{array}[{row} + {n}]" for n in range(lanes if self.is_transposed else 1)
                        ]
                    place = {self.rows: f"{rows.start} + {row}", self.columns: f"{columns.start} + {column}"}
                    point.at(place).vector(loop, lanes).given(known).store(*self.stores)
            w.barrier()

    def _bytes(self, rows: int) -> int:
        return round_up(self.tile.splits * rows * self.tile.columns * self.dtype.itemsize, ROW_BYTES)

    def _totals(self, w: Writer, element: Callable[[str, str], str], first: str, lanes: int) -> list[str]:
        numbers, result = [f"{first} + {lane}" for lane in range(lanes)], w.type_of(self.total)
        totals = [w.variable(memory_type(self.dtype), element("0", number), "total") for number in numbers]
        if self.tile.splits > 1:
            with w.loop(self.tile.splits, 1, unroll=4) as split:
                for total, number in zip(totals, numbers, strict=True):
                    w.line(f"{total} += {element(split, number)};")
        return [w.let(result, f"({result}){total}") for total in totals]
