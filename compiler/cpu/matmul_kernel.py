"""Generates a contraction around a tile of results that stays in vector registers.

A unit of work is a chunk of rows by one panel of columns. Its sums gather in scratch memory, a block of the
depth at a time, and the kernel's other values are then computed from there and stored.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from zyxc.compiler.cpu import numbers
from zyxc.compiler.cpu.elementary import multiply_add
from zyxc.compiler.cpu.emitter import Function, Reg
from zyxc.compiler.cpu.point import Point
from zyxc.compiler.cpu.tasks import each_unit
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.kernel.description import Kernel, Load
from zyxc.compiler.plan import ALIGNMENT


class Feed(StrEnum):
    """How an operand reaches the tile."""

    DIRECT = "direct"
    """It is computed where the tile uses it."""
    PACKED = "packed"
    """It is computed into scratch memory first, in vectors along its last axis."""
    TURNED = "turned"
    """As `PACKED`, in vectors along its other axis, which are then transposed."""
    PREPARED = "prepared"
    """The prepare stage has laid it out in whole panels."""


@dataclass(frozen=True)
class TileSchedule:
    rows: int
    vectors: int
    lanes: int
    chunk_rows: int
    """A multiple of `rows`."""
    block_depth: int
    """A multiple of `lanes`, or the whole depth."""
    left: Feed
    right: Feed
    tasks: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.columns} tiles in {self.chunk_rows}x{self.block_depth} blocks, "
            f"{self.left} by {self.right}, {self.tasks} task{'s' * (self.tasks > 1)}"
        )


def unit_grid(kernel: Kernel, chunk_rows: int, columns: int) -> list[int]:
    parts = kernel.contraction
    chunks, panels = -(-fixed(parts.rows.extent) // chunk_rows), -(-fixed(parts.columns.extent) // columns)
    return [*(fixed(loop.extent) for loop in parts.batch), chunks, panels]


def generate(f: Function, kernel: Kernel, schedule: TileSchedule) -> int:
    """Writes the kernel into `f`, and returns the bytes of scratch memory that it needs."""
    generator = _Generator(f, kernel, schedule)
    generator.run()
    return generator.scratch_bytes


@dataclass(frozen=True)
class _Block:
    """The part of the matrices that is being worked on."""

    point: Point
    first_row: Reg
    row_count: Reg
    panel: Reg
    first_step: Reg
    step_count: Reg | int


class _Generator:
    def __init__(self, f: Function, kernel: Kernel, schedule: TileSchedule) -> None:
        self.f, self.kernel, self.schedule = f, kernel, schedule
        self.parts = parts = kernel.contraction
        self.m, self.n, self.k = (fixed(loop.extent) for loop in (parts.rows, parts.columns, parts.depth))
        self.dtype = kernel.values[parts.total].dtype
        self.element = numbers.register_element(self.dtype)
        self.scratch_bytes = 0
        self.blocks = -(-self.k // schedule.block_depth)
        depth = _round_up(schedule.block_depth, schedule.lanes)
        # One more vector keeps rows that are a power of two long from sharing cache sets.
        self.left_stride = depth + schedule.lanes
        self.sums = self._scratch(schedule.chunk_rows * schedule.columns)
        self.left = self._scratch(
            0 if schedule.left is Feed.DIRECT else schedule.chunk_rows * self.left_stride
        )
        self.right = self._scratch(
            depth * schedule.columns if schedule.right in (Feed.PACKED, Feed.TURNED) else 0
        )

    def run(self) -> None:
        f, schedule = self.f, self.schedule
        with each_unit(
            f, unit_grid(self.kernel, schedule.chunk_rows, schedule.columns), schedule.tasks
        ) as unit:
            *batch, chunk, panel = unit.coordinates
            point = Point(f, self.kernel).at(dict(zip(self.parts.batch, batch, strict=True)))
            first_row = chunk * schedule.chunk_rows
            row_count = (self.m - first_row).intrinsic("smin", schedule.chunk_rows)
            with f.loop(0, self.blocks) as depth:
                first_step = depth.index * schedule.block_depth
                steps: Reg | int = schedule.block_depth
                if self.k % schedule.block_depth:
                    steps = (self.k - first_step).intrinsic("smin", steps)
                block = _Block(point, first_row, row_count, panel, first_step, steps)
                if schedule.left is Feed.PACKED:
                    with f.only_if(unit.is_first | panel.equals(0) | (self.blocks > 1)):
                        self._pack_left(block)
                if schedule.right is Feed.PACKED:
                    self._pack_right(block)
                elif schedule.right is Feed.TURNED:
                    self._turn_right(block)
                with f.loop(0, (row_count + (schedule.rows - 1)) // schedule.rows) as tile:
                    self._tile(block, tile.index)
            self._finish(point, first_row, row_count, panel)

    def _tile(self, block: _Block, tile: Reg) -> None:
        f, schedule = self.f, self.schedule
        top = tile * schedule.rows
        zero = numbers.number(f, 0, self.dtype).stretch(schedule.lanes)
        with f.loop(0, block.step_count, [zero] * (schedule.rows * schedule.vectors)) as step:
            right = [self._right(block, step.index, vector) for vector in range(schedule.vectors)]
            sums, updated = iter(step.carried), []
            for row in range(schedule.rows):
                left = self._left(block, top, row, step.index)
                updated += [multiply_add(left, vector, next(sums)) for vector in right]
            if schedule.right is Feed.PREPARED:
                self._prefetch(block, tile, step.index)
            step.carried = updated
        corner = self.sums.offset(self.element, top * schedule.columns)
        for position, total in enumerate(step.carried):
            slot = corner.offset(self.element, position * schedule.lanes)
            if self.blocks > 1:
                total = (block.first_step > 0).select(
                    f.load(slot, self.element, schedule.lanes) + total, total
                )
            f.store(slot, total)

    def _left(self, block: _Block, top: Reg, row: int, step: Reg) -> Reg:
        if self.schedule.left is Feed.PACKED:
            corner = self.left.offset(self.element, top * self.left_stride).offset(self.element, step)
            return self.f.load(corner.offset(self.element, row * self.left_stride), self.element)
        indices = {
            self.parts.rows: self._row(block.first_row + top + row),
            self.parts.depth: block.first_step + step,
        }
        return block.point.at(indices).value(self.parts.left)

    def _row(self, row: Reg) -> Reg:
        """A tile that hangs over the last row repeats it, and what it computes there is not stored."""
        return row.intrinsic("smin", self.m - 1) if self.m % self.schedule.rows else row

    def _right(self, block: _Block, step: Reg, vector: int) -> Reg:
        schedule = self.schedule
        if schedule.right in (Feed.PACKED, Feed.TURNED):
            return self.f.load(self._right_slot(step, vector), self.element, schedule.lanes)
        if schedule.right is Feed.DIRECT:
            return self._right_in_place(block, step, vector)
        dtype = self.kernel.inputs[-1].dtype
        pointer = self._prepared(block, step).offset(numbers.memory_element(dtype), vector * schedule.lanes)
        return numbers.from_memory(
            self.f.load_input(pointer, numbers.memory_element(dtype), schedule.lanes), dtype
        )

    def _right_in_place(self, block: _Block, step: Reg, vector: int) -> Reg:
        schedule = self.schedule
        column_block = block.panel * schedule.vectors + vector
        if self.n % schedule.columns and vector:
            column_block = column_block.intrinsic("smin", (self.n - 1) // schedule.lanes)
        point = block.point.at({self.parts.depth: block.first_step + step})
        point = point.along(
            self.parts.columns, column_block, schedule.lanes, masked=self.n % schedule.lanes > 0
        )
        return point.value(self.parts.right).stretch(schedule.lanes)

    def _right_slot(self, step: Reg, vector: Reg | int) -> Reg:
        row = self.right.offset(self.element, step * self.schedule.columns)
        return row.offset(self.element, vector * self.schedule.lanes)

    def _prepared(self, block: _Block, step: Reg) -> Reg:
        """Where a step of this panel starts in the last input, which holds the prepared panels."""
        operand = len(self.kernel.inputs) - 1
        [load] = [v for v in self.kernel.values if isinstance(v, Load) and v.operand == operand]
        point = block.point.at({self.parts.depth: block.first_step})
        point = point.along(self.parts.columns, block.panel, self.schedule.columns, masked=False)
        corner = point.address(operand, load.dtype, load.index)[0]
        return corner.offset(numbers.memory_element(load.dtype), step * self.schedule.columns)

    def _prefetch(self, block: _Block, tile: Reg, step: Reg) -> None:
        """Fetches a little of the next block at each step, so that it has all arrived when this one is done."""
        schedule = self.schedule
        step_bytes = schedule.columns * self.kernel.inputs[-1].dtype.itemsize
        pace = -(-step_bytes // (schedule.chunk_rows // schedule.rows))
        if pace <= ALIGNMENT:
            following = self._prepared(block, self.f.literal(0) + block.step_count)
            self.f.prefetch(following.offset("i8", tile * block.step_count * pace).offset("i8", step * pace))

    def _pack_left(self, block: _Block) -> None:
        schedule = self.schedule
        rows = (block.row_count + (schedule.rows - 1)) // schedule.rows * schedule.rows
        with self.f.loop(0, rows) as row:
            point = block.point.at({self.parts.rows: self._row(block.first_row + row.index)})
            start = self.left.offset(self.element, row.index * self.left_stride)

            def pack(point: Point, step: Reg) -> None:
                self.f.store(
                    start.offset(self.element, step), point.value(self.parts.left).stretch(schedule.lanes)
                )

            self._along_depth(block, point, pack)

    def _pack_right(self, block: _Block) -> None:
        with self.f.loop(0, block.step_count) as step:
            for vector in range(self.schedule.vectors):
                self.f.store(
                    self._right_slot(step.index, vector), self._right_in_place(block, step.index, vector)
                )

    def _turn_right(self, block: _Block) -> None:
        f, schedule, lanes = self.f, self.schedule, self.schedule.lanes
        with f.loop(0, schedule.vectors) as vector:
            first_column = block.panel * schedule.columns + vector.index * lanes
            columns = [first_column + lane for lane in range(lanes)]
            if self.n % schedule.columns:
                columns = [column.intrinsic("smin", self.n - 1) for column in columns]

            def turn(point: Point, step: Reg) -> None:
                square = [
                    point.at({self.parts.columns: c}).value(self.parts.right).stretch(lanes) for c in columns
                ]
                corner = self._right_slot(step, vector.index)
                for lane, row in enumerate(_transposed(square)):
                    f.store(corner.offset(self.element, lane * schedule.columns), row)

            self._along_depth(block, block.point, turn)

    def _along_depth(self, block: _Block, point: Point, body: Callable[[Point, Reg], None]) -> None:
        """Calls `body` for each vector of this block's steps, with where that vector starts in the block."""
        lanes = self.schedule.lanes
        with self.f.loop(0, (block.step_count + (lanes - 1)) // lanes) as vector:
            position = block.first_step // lanes + vector.index
            body(
                point.along(self.parts.depth, position, lanes, masked=self.k % lanes > 0),
                vector.index * lanes,
            )

    def _finish(self, point: Point, first_row: Reg, row_count: Reg, panel: Reg) -> None:
        f, schedule = self.f, self.schedule
        first = panel * schedule.vectors
        vectors: Reg | int = schedule.vectors
        if self.n % schedule.columns:
            vectors = (-(-self.n // schedule.lanes) - first).intrinsic("smin", vectors)
        with f.loop(0, row_count) as row, f.loop(0, vectors) as vector:
            point = point.at({self.parts.rows: first_row + row.index})
            masked = self.n % schedule.lanes > 0
            point = point.along(self.parts.columns, first + vector.index, schedule.lanes, masked=masked)
            slot = self.sums.offset(self.element, row.index * schedule.columns)
            slot = slot.offset(self.element, vector.index * schedule.lanes)
            point.values[self.parts.total] = f.load(slot, self.element, schedule.lanes)
            point.store(self.kernel.stores)

    def _scratch(self, elements: int) -> Reg:
        start = self.f.scratch.offset("i8", self.scratch_bytes)
        self.scratch_bytes += _round_up(elements * self.dtype.itemsize, ALIGNMENT)
        return start


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Interleaving the upper half of a square's rows with the lower, log2(size) times, transposes it."""
    size, half = len(rows), len(rows) // 2
    picks = [lane for pair in zip(range(size), range(size, 2 * size), strict=True) for lane in pair]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [upper.shuffle(part, lower) for upper, lower in pairs for part in (picks[:size], picks[size:])]
    return rows


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
