"""Generates a contraction as a tile of dot products, with lanes along the depth.

A tile with lanes along the columns must first turn a right operand that is stored transposed, which few rows do not
repay, and it wastes lanes on few columns. This one does neither.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from zyxc.compiler.backends.cpu.contraction.matmul_kernel import MOST_UNFETCHED_ROWS, Feed, unit_grid
from zyxc.compiler.backends.cpu.emit.blocks import Span, epilogue, pack
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.prefetch import Prefetch
from zyxc.compiler.backends.cpu.emit.scratch import Scratch
from zyxc.compiler.backends.cpu.emit.tasks import Tasks, each_unit
from zyxc.compiler.backends.cpu.math.elementary import multiply_add
from zyxc.compiler.ir.sizes import bounds, round_up, typical
from zyxc.compiler.kernel.shares import is_ragged


@dataclass(frozen=True)
class DotSchedule:
    """A unit of work is a chunk of rows by as many columns as a vector has lanes."""

    rows: int
    columns: int
    """A power of two, and no more than `lanes`."""
    lanes: int
    chunk_rows: int
    """A multiple of `rows`."""
    right: Feed
    """It may be packed only if one unit has all the columns."""
    tasks: Tasks

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.columns}"
        return f"{tile} dot products in {self.chunk_rows} rows, {self.right}, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        _Generator(origin, scratch, self).run()


class _Generator:
    def __init__(self, origin: Point, scratch: Scratch, schedule: DotSchedule) -> None:
        self.origin, self.f, self.schedule, self.lanes = origin, origin.f, schedule, schedule.lanes
        self.parts = origin.kernel.contraction
        dtype, depth = origin.kernel.values[self.parts.total].dtype, self.parts.depth
        longest = round_up(bounds(depth.extent)[1], self.lanes)
        self.depth = Span(depth, longest, self.f.literal(0), origin.index(depth.extent))
        self.sums = scratch.matrix(schedule.chunk_rows, self.lanes, dtype)
        self.right = scratch.matrix(self.lanes * (schedule.right is Feed.PACKED), longest, dtype)

    def run(self) -> None:
        f, parts, schedule = self.f, self.parts, self.schedule
        grid = unit_grid(parts, schedule.chunk_rows, self.lanes)
        with each_unit(self.origin, grid, schedule.tasks) as unit:
            *batch, chunk, group = unit.coordinates
            point = self.origin.at(dict(zip(parts.batch, batch, strict=True)))
            rows = Span.of(point, parts.rows, schedule.chunk_rows, chunk)
            columns = Span.of(point, parts.columns, self.lanes, group)
            if schedule.right is Feed.PACKED:
                with f.only_if(unit.is_first | chunk.equals(0)):
                    pack(point, parts.right, columns, self.depth, self.right, self.lanes)
            with (
                f.loop(0, columns.count.ceil_div(schedule.columns)) as across,
                f.loop(0, rows.count.ceil_div(schedule.rows)) as down,
            ):
                self._tile(point, rows, columns, down.index, across.index * schedule.columns)
            epilogue(point, rows, columns, {parts.total: self.sums}, self.lanes)

    def _tile(self, point: Point, rows: Span, columns: Span, tile: Reg, start: Reg) -> None:
        f, parts, schedule, lanes = self.f, self.parts, self.schedule, self.lanes
        top = tile * schedule.rows
        row_steps, column_steps = _steps(rows, top, schedule.rows), _steps(columns, start, schedule.columns)

        def added(sums: list[Reg], step: Reg, *, masked: bool) -> list[Reg]:
            at = point.along(parts.depth, step, lanes, masked=masked)
            lefts = [rows.step(at, row).value(parts.left) for row in row_steps]
            if schedule.right is Feed.PACKED:
                rights = [self.right.load(column, step * lanes, lanes) for column in column_steps]
            else:
                rights = [columns.step(at, column).value(parts.right) for column in column_steps]
            if at.mask:
                lefts, rights = ([at.mask.select(x, 0) for x in side] for side in (lefts, rights))
            return [multiply_add(*pair, old) for pair, old in zip(product(lefts, rights), sums, strict=True)]

        zeros = [f.literal(0, self.sums.element).stretch(lanes)] * (schedule.rows * schedule.columns)
        whole, steps = self.depth.count // lanes, max(typical(parts.depth.extent) // lanes, 1)
        following = columns.part(start + schedule.columns, schedule.columns)
        fetches = schedule.right is Feed.DIRECT and schedule.chunk_rows > MOST_UNFETCHED_ROWS
        ahead = Prefetch.of(point, parts.right, self.depth, following) if fetches else None
        with f.loop(0, whole, zeros, is_hot=True) as step:
            step.carried = added(step.carried, step.index, masked=False)
            if ahead:
                ahead.fetch(tile * steps + step.index, schedule.chunk_rows // schedule.rows * steps)
        if is_ragged(parts.depth, lanes):
            with f.loop(whole, self.depth.vector_count(lanes), step.carried) as step:
                step.carried = added(step.carried, step.index, masked=True)
        for row in range(schedule.rows):
            sums = step.carried[row * schedule.columns : (row + 1) * schedule.columns]
            self.sums.store(top + row, start, _totals(sums))


def _steps(span: Span, start: Reg, count: int) -> list[Reg]:
    """A tile that passes the end of a span repeats its last step, and nothing reads the sums that come of that."""
    steps = [start + step for step in range(count)]
    return [step.at_most(span.count - 1) for step in steps] if is_ragged(span.loop, count) else steps


def _totals(vectors: list[Reg]) -> Reg:
    """A vector of each one's sum. Adding neighbours halves the lanes that each takes, so two then fit in one."""
    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_add_neighbours(2 * first.lanes, first, second) for first, second in pairs]
    [totals] = vectors
    while totals.lanes > count:
        totals = _add_neighbours(totals.lanes, totals)
    return totals


def _add_neighbours(lanes: int, first: Reg, second: Reg | None = None) -> Reg:
    return first.shuffle(range(0, lanes, 2), second) + first.shuffle(range(1, lanes, 2), second)
