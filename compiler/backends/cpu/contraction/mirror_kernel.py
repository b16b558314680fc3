"""Generates a contraction as the transpose of its transpose, for a large right operand that is stored transposed.

That operand then has the place of the left one, and is read where it lies. Only the smaller left operand and the
results are turned.
"""

from __future__ import annotations

from math import lcm

from zyxc.compiler.backends.cpu.contraction.matmul_kernel import Block, TileGenerator, TileSchedule
from zyxc.compiler.backends.cpu.emit.blocks import Span, epilogue, transpose_square
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.prefetch import Prefetch
from zyxc.compiler.backends.cpu.emit.scratch import Matrix, Scratch
from zyxc.compiler.kernel.description import Contraction, Kernel


class MirrorSchedule(TileSchedule):
    """Its rows and left operand are the kernel's columns and right operand. A chunk has whole vectors of rows."""

    @staticmethod
    def parts(kernel: Kernel) -> Contraction:
        parts = kernel.contraction
        return parts._replace(rows=parts.columns, columns=parts.rows, left=parts.right, right=parts.left)

    def __str__(self) -> str:
        return f"mirrored {super().__str__()}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        _Generator(origin, scratch, self).run()


class _Generator(TileGenerator):
    def __init__(self, origin: Point, scratch: Scratch, schedule: TileSchedule) -> None:
        self._band_rows = lcm(schedule.tile.rows, schedule.tile.lanes)
        super().__init__(origin, scratch, schedule, self._band_rows)
        self._turned = scratch.matrix(self.tile.columns, self._band_rows, self.dtype)

    def panel(self, block: Block, following: Prefetch | None, panel: Reg, is_last: Reg) -> None:
        """The left operand is the one that comes from afar, so a tile fetches the rows of the next."""
        f, full = self.f, self.tile.rows
        self.pack_right(block)
        with f.loop(0, block.rows.count.ceil_div(self._band_rows)) as each:
            start = each.index * self._band_rows
            band, sums = block.rows.part(start, self._band_rows), self.sums_at(panel, start)
            with f.loop(0, band.count.ceil_div(full)) as tile:
                top = tile.index * full
                ahead = Prefetch.of(block.point, self.parts.left, block.depth, band.part(top + full, full))
                assert ahead
                count = band.part(top, full).count
                self.multiply(block, start + top, count, sums.shifted(top, 0), ahead.fetch)
            with f.only_if(is_last):
                self._turn(sums, band, block.columns)
                epilogue(block.point, block.columns, band, {self.parts.total: self._turned}, self.tile.lanes)

    def _turn(self, sums: Matrix, rows: Span, columns: Span) -> None:
        f, lanes = self.f, self.tile.lanes
        with f.loop(0, rows.vector_count(lanes)) as down, f.loop(0, columns.vector_count(lanes)) as across:
            top, side = down.index * lanes, across.index * lanes
            square = [sums.shifted(top, side).load(row, 0, lanes) for row in range(lanes)]
            for row, vector in enumerate(transpose_square(square)):
                self._turned.shifted(side, top).store(row, 0, vector)
