"""Generates a contraction around a tile of results that stays in vector registers.

A unit of work is a chunk of rows by some panels of columns, each as wide as a tile. Its sums gather in scratch
memory, a layer of the depth at a time. As soon as a tile has all its terms, the kernel's other values are computed
from there and stored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar, NamedTuple, TypeAlias

from zyxc.compiler.backends.cpu.contraction.tiles import Tile, multiply_tile
from zyxc.compiler.backends.cpu.emit import numbers
from zyxc.compiler.backends.cpu.emit.access import plain_stride, run_length
from zyxc.compiler.backends.cpu.emit.blocks import Span, epilogue, pack
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.prefetch import Prefetch
from zyxc.compiler.backends.cpu.emit.scratch import Matrix, Scratch
from zyxc.compiler.backends.cpu.emit.tasks import Tasks, each_unit
from zyxc.compiler.ir.sizes import Size, ceil_div, never_negative, round_up, typical
from zyxc.compiler.kernel.description import Contraction, Kernel

Fetch: TypeAlias = Callable[[Reg, int], None]
"""Called at each step of a tile, with the step and the number of steps in a whole block."""
MOST_UNFETCHED_ROWS = 2
"""So few leave nothing to hide a wait behind, and the hardware's own prefetching is then the quicker."""


class Feed(StrEnum):
    """How an operand reaches the tile."""

    DIRECT = "direct"
    """It is computed where the tile uses it."""
    PACKED = "packed"
    """It is computed into scratch memory first."""
    PREPARED = "prepared"
    """The prepare stage has laid it out in whole panels."""


@dataclass(frozen=True)
class TileSchedule:
    tile: Tile
    chunk_rows: int
    """A multiple of the tile's rows."""
    block_depth: int
    """A multiple of the tile's lanes, or the whole depth."""
    left: Feed
    right: Feed
    tasks: Tasks
    panels: int = 1
    """In a unit of work. They share each block of the left operand."""
    steps_at_once: ClassVar[int] = 1
    """Of the depth. A prepared panel has them side by side."""

    @staticmethod
    def parts(kernel: Kernel) -> Contraction:
        return kernel.contraction

    def __str__(self) -> str:
        blocks = f"{self.chunk_rows}x{self.block_depth}x{self.panels * self.tile.columns} blocks"
        return f"{self.tile} tiles in {blocks}, {self.left} by {self.right}, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        TileGenerator(origin, scratch, self, self.tile.rows).run()


def unit_grid(parts: Contraction, chunk_rows: int, columns: int) -> list[Size]:
    chunks, groups = ceil_div(parts.rows.extent, chunk_rows), ceil_div(parts.columns.extent, columns)
    return [*(loop.extent for loop in parts.batch), chunks, groups]


class Block(NamedTuple):
    point: Point
    rows: Span
    columns: Span
    depth: Span


class TileGenerator:
    def __init__(self, origin: Point, scratch: Scratch, schedule: TileSchedule, band_rows: int) -> None:
        """The sums of `band_rows` rows are finished together."""
        self.origin, self.f, self.kernel, self.schedule = origin, origin.f, origin.kernel, schedule
        self.parts, self.tile = schedule.parts(self.kernel), schedule.tile
        self.dtype = self.kernel.values[self.parts.total].dtype
        self.is_one_layer = never_negative(schedule.block_depth - self.parts.depth.extent)
        depth = self.parts.depth.extent
        layers = 1 if self.is_one_layer else ceil_div(depth, schedule.block_depth)
        self.layers = origin.index(layers).at_least(1)
        self.panels = origin.index(ceil_div(self.parts.columns.extent, self.tile.columns))
        kept_rows = band_rows if self.is_one_layer else schedule.chunk_rows * schedule.panels
        self.sums = scratch.matrix(kept_rows, self.tile.columns, self.dtype)
        rows, depth = (round_up(n, self.tile.lanes) for n in (schedule.chunk_rows, schedule.block_depth))
        self.left, self.right = self.room_for_operands(scratch, rows, typical(depth))

    def room_for_operands(self, scratch: Scratch, rows: Size, depth: int) -> tuple[Matrix, Matrix]:
        return (
            scratch.matrix(rows * (self.schedule.left is Feed.PACKED), depth, self.dtype),
            scratch.matrix(depth * (self.schedule.right is Feed.PACKED), self.tile.columns, self.dtype),
        )

    def run(self) -> None:
        f, parts, schedule = self.f, self.parts, self.schedule
        grid = unit_grid(parts, schedule.chunk_rows, schedule.panels * self.tile.columns)
        with each_unit(self.origin, grid, schedule.tasks) as unit, f.loop(0, self.layers) as layer:
            *batch, chunk, group = unit.coordinates
            point = self.origin.at(dict(zip(parts.batch, batch, strict=True)))
            rows = Span.of(point, parts.rows, schedule.chunk_rows, chunk)
            depth = Span.of(point, parts.depth, schedule.block_depth, layer.index)
            self.pack_left(point, rows, depth)
            first = group * schedule.panels
            count = (self.panels - first).at_most(schedule.panels) if schedule.panels > 1 else f.literal(1)
            with f.loop(0, count) as panel:
                columns = Span.of(point, parts.columns, self.tile.columns, first + panel.index)
                block = Block(point, rows, columns, depth)
                following = self._following(block, layer.index, first, count, panel.index)
                self.panel(block, following, panel.index, is_last=layer.index + 2 > self.layers)

    def pack_left(self, point: Point, rows: Span, depth: Span) -> None:
        if self.schedule.left is Feed.PACKED:
            pack(point, self.parts.left, rows, depth, self.left, self.tile.lanes)

    def pack_right(self, block: Block) -> None:
        if self.schedule.right is Feed.PACKED:
            pack(block.point, self.parts.right, block.depth, block.columns, self.right, self.tile.lanes)

    def _following(self, block: Block, layer: Reg, first: Reg, count: Reg, panel: Reg) -> Prefetch | None:
        """The right operand's next block: in the next panel, else the next layer, else the next unit."""
        ends_layer = panel + 2 > count
        goes_deeper = ends_layer & (layer + 1 < self.layers)
        layer = ends_layer.select(goes_deeper.select(layer + 1, 0), layer)
        panel = goes_deeper.select(first, (first + panel + 1 < self.panels).select(first + panel + 1, 0))
        depth = Span.of(block.point, self.parts.depth, block.depth.length, layer)
        columns = Span.of(block.point, self.parts.columns, self.tile.columns, panel)
        if self.schedule.right is Feed.PREPARED:
            nbytes = depth.length * columns.length * self.kernel.inputs[-1].dtype.itemsize
            return Prefetch(self.prepared(block._replace(columns=columns, depth=depth)), nbytes)
        return Prefetch.of(block.point, self.parts.right, columns, depth)

    def _deeper(self, block: Block) -> Prefetch | None:
        """The next layer of a left operand that is stored transposed. The hardware can follow any other."""
        if self.is_one_layer or plain_stride(self.kernel, self.parts.left, self.parts.rows) != 1:
            return None
        depth = replace(block.depth, first=block.depth.first + block.depth.length)
        return Prefetch.of(block.point, self.parts.left, block.rows, depth)

    def panel(self, block: Block, following: Prefetch | None, panel: Reg, is_last: Reg) -> None:
        f, full = self.f, self.tile.rows
        tiles = max(min(block.rows.length, typical(self.parts.rows.extent)) // full, 1)
        deeper = self._deeper(block)
        self.pack_right(block)
        with f.loop(0, block.rows.count.ceil_div(full)) as tile:

            def fetch(step: Reg, steps: int) -> None:
                if following and block.rows.length > MOST_UNFETCHED_ROWS:
                    following.fetch(tile.index * steps + step, tiles * steps)
                if deeper:
                    turn = (panel * tiles + tile.index) * steps + step
                    deeper.fetch(turn, self.schedule.panels * tiles * steps)

            top = tile.index * full
            rows, sums = block.rows.part(top, full), self.sums_at(panel, top)
            self.multiply(block, top, rows.count, sums, fetch)
            with f.only_if(is_last):
                epilogue(block.point, rows, block.columns, {self.parts.total: sums}, self.tile.lanes)

    def sums_at(self, panel: Reg, top: Reg) -> Matrix:
        """With just one layer, each band of rows takes the place of the last."""
        if self.is_one_layer:
            return self.sums
        return self.sums.shifted(panel * self.schedule.chunk_rows + top, 0)

    def multiply(self, block: Block, top: Reg, count: Reg, sums: Matrix, fetch: Fetch) -> None:
        """Adds a block's terms to the sums of `count` rows, which are a tile's or the last of all."""
        f, full, left_over = self.f, self.tile.rows, self.parts.rows.extent % self.tile.rows
        with f.only_if(count > full - 1):
            self.multiply_rows(block, f.here(top), full, sums, fetch)
        if left_over == 0:
            return
        with f.only_if(count < full):
            if isinstance(left_over, int):
                self.multiply_rows(block, f.here(top), left_over, sums, None)
                return
            # The rows are only known at run time, so there is a tile for each bit of what may be left over.
            for bit in reversed(range((full - 1).bit_length())):
                with f.only_if((count & 1 << bit) > 0):
                    done = f.here(count) & -2 << bit
                    self.multiply_rows(block, top + done, 1 << bit, sums.shifted(done, 0), None)

    def multiply_rows(self, block: Block, top: Reg, rows: int, sums: Matrix, fetch: Fetch | None) -> None:
        def left(row: int, step: Reg) -> Reg:
            if self.schedule.left is Feed.PACKED:
                return self.left.shifted(top, step).load(row, 0)
            point, depth = block.rows.step(block.point, top + row), block.depth
            if run_length(self.kernel, self.parts.left, depth.loop) == depth.length:
                point = point.within(depth.loop, depth.length, depth.first // depth.length, step)
            else:
                point = depth.step(point, step)
            return point.value(self.parts.left)

        multiply_tile(
            self.tile._replace(rows=rows),
            sums,
            block.depth.count,
            left,
            lambda step, vector: self._right(block, step, vector),
            block.depth.first > 0,
            lambda step: fetch(step, block.depth.length) if fetch else None,
        )

    def _right(self, block: Block, step: Reg, vector: int) -> Reg:
        lanes = self.tile.lanes
        if self.schedule.right is Feed.PACKED:
            return self.right.load(step, vector * lanes, lanes)
        if self.schedule.right is Feed.DIRECT:
            point = block.columns.vector_or_last(block.depth.step(block.point, step), vector, lanes)
            return point.value(self.parts.right).stretch(lanes)
        dtype = self.kernel.inputs[-1].dtype
        element = numbers.memory_element(dtype)
        row = self.prepared(block).offset(element, step * self.tile.columns)
        stored = self.f.load_input(row.offset(element, vector * lanes), element, lanes)
        return numbers.from_memory(stored, dtype)

    def prepared(self, block: Block) -> Reg:
        """Where a block starts in the last input, which holds the prepared panels."""
        operand = len(self.kernel.inputs) - 1
        [load] = [each for each in self.kernel.loads.values() if each.operand == operand]
        point = block.depth.step(block.point, self.f.literal(0))
        point = point.at({self.parts.columns: block.columns.first})
        return point.address(operand, load.dtype, load.index)[0]
