"""Generates a map that reads some operands across the way it stores, a block at a time.

Those operands are transposed in registers on their way to scratch memory, so each cache line is fetched once.
"""

from dataclasses import dataclass

from zyxc.compiler.backends.cpu.emit.blocks import Span, epilogue, pack
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.scratch import Scratch
from zyxc.compiler.backends.cpu.emit.tasks import Tasks, each_unit
from zyxc.compiler.ir.sizes import Symbol


@dataclass(frozen=True)
class TransposeSchedule:
    rows: Symbol
    columns: Symbol
    """Stores run along the columns, and the loads in `transposed` along the rows."""
    transposed: tuple[int, ...]
    block: tuple[int, int]
    """Its rows and its columns."""
    lanes: int
    tasks: Tasks

    def __str__(self) -> str:
        return f"{self.block[0]}x{self.block[1]} blocks of {self.rows} by {self.columns}, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        kernel, lanes = origin.kernel, self.lanes
        blocks = {id: scratch.matrix(*self.block, kernel.values[id].dtype.widened) for id in self.transposed}
        blocking = {self.rows: self.block[0], self.columns: self.block[1]}
        with each_unit(origin, blocking, self.tasks) as (point, [band, panel], _):
            rows = Span.of(point, self.rows, self.block[0], band)
            columns = Span.of(point, self.columns, self.block[1], panel)
            for id, block in blocks.items():
                pack(point, id, rows, columns, block, lanes)
            epilogue(point, rows, columns, blocks, lanes)
