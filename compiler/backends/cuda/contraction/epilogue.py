"""Makes the stores that follow from a tile of sums.

The sums pass through shared memory, a band of rows at a time. So the stores are coalesced whichever way they run,
their code is written once and not for each register, and the splits are added in a fixed order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from zyxc.compiler.backends.cuda.contraction.staging import Span, place_in, staged_lanes
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, Matrix, Tile, unrolled
from zyxc.compiler.backends.cuda.emit.access import Access, runs_along
from zyxc.compiler.backends.cuda.emit.expressions import pack_type
from zyxc.compiler.backends.cuda.emit.point import Point
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol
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
    def band(self) -> Matrix:
        index = self.stores[0].index
        is_transposed = runs_along(index, self.rows) and not runs_along(index, self.columns)
        band = Matrix(self.dtype, self.tile.rows, self.tile.columns, is_transposed)
        while band.lines > 1 and band.nbytes * self.tile.splits > self.room:
            band = replace(band, lines=band.lines // 2)
        return band

    @property
    def nbytes(self) -> int:
        return self.band.nbytes * self.tile.splits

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
        w, tile, band = point.w, self.tile, self.band
        loop, length = (self.rows, band.lines) if band.is_transposed else (self.columns, band.steps)
        writes = [Access.writing(self.kernel, store) for store in self.stores]
        lanes = staged_lanes(self.kernel, writes, loop, length, self.dtype)
        with w.loop(tile.rows, step=band.lines, unroll=1) as top:
            mine = band.placed(memory, f"{tile.split} * {band.nbytes}")
            with unrolled(w, tile.share[0]) as i:
                row = w.let("int", f"{tile.row(i)} - {top}")
                with w.scope(f"if ((unsigned){row} < {band.lines})"), unrolled(w, tile.share[1]) as j:
                    w.line(f"*({mine.address(row, tile.column(j))}) = {sums}[{i}][{j}];")
            w.barrier()
            with w.loop(band.lines * band.steps // lanes, THREAD, tile.threads, unroll=1) as number:
                line, column = place_in(w, band, number, lanes)
                row = w.integer(f"{top} + {line}")
                with w.only_if(rows.holds(w, row), columns.holds(w, column)):
                    known = {self.total: self._totals(w, memory, line, column, lanes)}
                    for id, array in (by_row or {}).items():
                        known[id] = [
                            f"{array}[{row} + {n}]" for n in range(lanes if band.is_transposed else 1)
                        ]
                    place = {self.rows: f"{rows.start} + {row}", self.columns: f"{columns.start} + {column}"}
                    point.at(place).vector(loop, lanes).given(known).store(*self.stores)
            w.barrier()

    def _totals(self, w: Writer, memory: str, line: str, column: str, lanes: int) -> list[str]:
        band, type = self.band, pack_type(self.dtype, lanes)
        total = w.variable(type, band.placed(memory).pack(line, column, lanes), "total")
        if self.tile.splits > 1:
            with w.loop(self.tile.splits, 1) as split:
                more = w.let(type, band.placed(memory, f"{split} * {band.nbytes}").pack(line, column, lanes))
                for lane in range(lanes):
                    w.line(f"{total}.at[{lane}] += {more}.at[{lane}];")
        result = w.type_of(self.total)
        return [w.let(result, f"({result}){total}.at[{lane}]") for lane in range(lanes)]
