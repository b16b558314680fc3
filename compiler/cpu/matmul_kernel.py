"""Generates a contraction around a tile of results that stays in vector registers.

A unit of work is a chunk of rows by one panel of columns. Its sums gather in scratch memory, a block of the
depth at a time, and the kernel's other values are then computed from there and stored.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from zyxc.compiler.cpu import numbers
from zyxc.compiler.cpu.emitter import Reg
from zyxc.compiler.cpu.point import Point
from zyxc.compiler.cpu.scratch import Scratch
from zyxc.compiler.cpu.tasks import Tasks, each_unit
from zyxc.compiler.cpu.tiles import Span, Tile, multiply_tile, pack
from zyxc.compiler.ir.sizes import Size, ceil_div, never_negative, round_up, typical
from zyxc.compiler.kernel.description import Kernel, Load
from zyxc.compiler.plan import ALIGNMENT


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

    def __str__(self) -> str:
        blocks = f"{self.chunk_rows}x{self.block_depth} blocks"
        return f"{self.tile} tiles in {blocks}, {self.left} by {self.right}, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        _Generator(origin, scratch, self).run()


def unit_grid(kernel: Kernel, chunk_rows: int, columns: int) -> list[Size]:
    parts = kernel.contraction
    chunks, panels = ceil_div(parts.rows.extent, chunk_rows), ceil_div(parts.columns.extent, columns)
    return [*(loop.extent for loop in parts.batch), chunks, panels]


class _Block(NamedTuple):
    point: Point
    rows: Span
    columns: Span
    depth: Span


class _Generator:
    def __init__(self, origin: Point, scratch: Scratch, schedule: TileSchedule) -> None:
        self.origin, self.f, self.kernel, self.schedule = origin, origin.f, origin.kernel, schedule
        self.parts, self.tile = self.kernel.contraction, schedule.tile
        dtype, lanes = self.kernel.values[self.parts.total].dtype, self.tile.lanes
        rows, depth = round_up(schedule.chunk_rows, lanes), typical(round_up(schedule.block_depth, lanes))
        self.sums = scratch.matrix(rows, self.tile.columns, dtype)
        self.left = scratch.matrix(rows * (schedule.left is Feed.PACKED), depth, dtype)
        self.right = scratch.matrix(depth * (schedule.right is Feed.PACKED), self.tile.columns, dtype)

    def run(self) -> None:
        f, parts, schedule, lanes = self.f, self.parts, self.schedule, self.tile.lanes
        grid = unit_grid(self.kernel, schedule.chunk_rows, self.tile.columns)
        is_one_block = never_negative(schedule.block_depth - parts.depth.extent)
        blocks = self.origin.index(1 if is_one_block else ceil_div(parts.depth.extent, schedule.block_depth))
        with each_unit(self.origin, grid, schedule.tasks) as unit:
            *batch, chunk, panel = unit.coordinates
            point = self.origin.at(dict(zip(parts.batch, batch, strict=True)))
            rows = Span.of(point, parts.rows, schedule.chunk_rows, chunk)
            columns = Span.of(point, parts.columns, self.tile.columns, panel)
            with f.loop(0, blocks.at_least(1)) as block:
                depth = Span.of(point, parts.depth, schedule.block_depth, block.index)
                if schedule.left is Feed.PACKED:
                    with f.only_if(unit.is_first | panel.equals(0) | (blocks > 1)):
                        pack(point, parts.left, rows, depth, self.left, lanes)
                if schedule.right is Feed.PACKED:
                    pack(point, parts.right, depth, columns, self.right, lanes)
                self._multiply(_Block(point, rows, columns, depth))
            self._finish(point, rows, columns)

    def _multiply(self, block: _Block) -> None:
        f, full, count = self.f, self.tile.rows, block.rows.count
        with f.loop(0, count // full) as tile:
            self._tile(block, tile.index * full, full, prefetching=tile.index)
        done, left_over = count // full * full, self.parts.rows.extent % full
        if isinstance(left_over, int):
            if left_over:
                with f.only_if(done < count):
                    self._tile(block, f.here(done), left_over)
            return
        # The rows are only known at run time, so there is a tile for each bit of what may be left over.
        for bit in reversed(range((full - 1).bit_length())):
            with f.only_if(((count - done) & 1 << bit) > 0):
                self._tile(block, f.here(done + ((count - done) & -2 << bit)), 1 << bit)

    def _tile(self, block: _Block, top: Reg, rows: int, prefetching: Reg | None = None) -> None:
        def left(row: int, step: Reg) -> Reg:
            if self.schedule.left is Feed.PACKED:
                return self.left.shifted(top, step).load(row, 0)
            return block.depth.step(block.rows.step(block.point, top + row), step).value(self.parts.left)

        def prefetch(step: Reg) -> None:
            if prefetching and self.schedule.right is Feed.PREPARED:
                self._prefetch(block, prefetching, step)

        tile, sums, steps = self.tile._replace(rows=rows), self.sums.shifted(top, 0), block.depth.count
        multiply_tile(
            tile, sums, steps, left, lambda *at: self._right(block, *at), block.depth.first > 0, prefetch
        )

    def _right(self, block: _Block, step: Reg, vector: int) -> Reg:
        lanes = self.tile.lanes
        if self.schedule.right is Feed.PACKED:
            return self.right.load(step, vector * lanes, lanes)
        if self.schedule.right is Feed.DIRECT:
            point = block.columns.vector_or_last(block.depth.step(block.point, step), vector, lanes)
            return point.value(self.parts.right).stretch(lanes)
        dtype = self.kernel.inputs[-1].dtype
        element = numbers.memory_element(dtype)
        pointer = self._prepared(block, step).offset(element, vector * lanes)
        return numbers.from_memory(self.f.load_input(pointer, element, lanes), dtype)

    def _prepared(self, block: _Block, step: Reg) -> Reg:
        """Where a step of this panel starts in the last input, which holds the prepared panels."""
        operand, width = len(self.kernel.inputs) - 1, self.tile.columns
        [load] = [v for v in self.kernel.values if isinstance(v, Load) and v.operand == operand]
        point = block.depth.step(block.point, self.f.literal(0))
        point = point.along(self.parts.columns, block.columns.first // width, width, masked=False)
        return point.address(operand, load.dtype, load.index)[0].offset(
            numbers.memory_element(load.dtype), step * width
        )

    def _prefetch(self, block: _Block, tile: Reg, step: Reg) -> None:
        """Fetches a little of the next block at each step, so that it has all arrived when this one is done."""
        step_bytes = self.tile.columns * self.kernel.inputs[-1].dtype.itemsize
        tiles = (block.rows.count // self.tile.rows).at_least(1)
        pace = self.f.literal(step_bytes).ceil_div(tiles).at_most(ALIGNMENT)
        following = self._prepared(block, block.depth.count)
        self.f.prefetch(following.offset("i8", tile * block.depth.count * pace).offset("i8", step * pace))

    def _finish(self, point: Point, rows: Span, columns: Span) -> None:
        lanes = self.tile.lanes
        with self.f.loop(0, rows.count) as row, self.f.loop(0, columns.vector_count(lanes)) as vector:
            point = columns.vector(rows.step(point, row.index), vector.index, lanes)
            point.values[self.parts.total] = self.sums.load(row.index, vector.index * lanes, lanes)
            point.store(self.kernel.stores)
