"""Generates attention and its gradient a tile of scores at a time, so that no more of them ever exist.

A block keeps some lines of one axis of the scores, and sweeps along the other, past tiles that are wholly masked. The
forward kernel keeps rows, with each one's highest score and total so far. The backward kernel has two kinds of block,
which both compute the scores: one keeps rows and the other columns. So no result is shared between blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from zyxc.compiler.backends.cuda.contraction.epilogue import Epilogue
from zyxc.compiler.backends.cuda.contraction.operand_loads import OperandLoader
from zyxc.compiler.backends.cuda.contraction.staging import Span
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, Matrix, TensorTile, Tile, unrolled
from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Primitive
from zyxc.compiler.ir.sizes import ceil_div, fixed, index_symbol
from zyxc.compiler.kernel.description import Attention, Product, Store
from zyxc.compiler.kernel.work import volume

_FLOAT16_SCALE = 1 << 15
"""Weights are multiplied by this on their way into float16, whose range would lose the small ones."""


@dataclass(frozen=True)
class AttentionSchedule:
    """The tiles' rows are the lines that a block keeps, and each thread has the same ones in both."""

    score_tile: Tile
    result_tile: Tile
    """If it is narrower than the results, each block has one part of their features."""
    dtype: DType
    """Of operands in shared memory."""
    slab: int
    """If it holds the whole depth, the operands of the lines that are kept stay in shared memory."""

    def __str__(self) -> str:
        features = f"{self.result_tile.columns} features at a time"
        return f"{self.score_tile} of scores in slabs of {self.slab}, {features}"

    @property
    def threads(self) -> int:
        return self.score_tile.threads

    def matrices(self, parts: Attention) -> tuple[list[Matrix], Matrix, Matrix, Matrix]:
        """The kept operands, the swept operand of the scores and that of a result, and the weights."""
        kept, swept = self.score_tile.rows, self.score_tile.columns
        copies = len(parts.scores) if self.slab >= fixed(parts.depth.extent) else 1
        return (
            [Matrix(self.dtype, kept, self.slab)] * copies,
            Matrix(self.dtype, swept, self.slab),
            Matrix(self.dtype, self.result_tile.columns, swept, is_transposed=True),
            Matrix(self.dtype, 0 if self.dtype.is_half else kept, swept),
        )

    def shared_bytes(self, parts: Attention) -> int:
        """The swept operands take turns in one place."""
        kept, scored, weighted, weights = self.matrices(parts)
        return sum(matrix.nbytes for matrix in (*kept, weights)) + max(scored.nbytes, weighted.nbytes)

    def generate(self, w: Writer) -> None:
        parts, kept = w.kernel.attention, self.score_tile.rows
        memory = w.shared("unsigned char", 1, self.shared_bytes(parts))
        bands, panels = (ceil_div(loop.extent, kept) for loop in (parts.rows, parts.columns))
        line = index_symbol("line", bands if parts.softmax else bands + panels)
        part = index_symbol("part", ceil_div(parts.features.extent, self.result_tile.columns))
        grid = (*w.kernel.outer, line, part)
        with w.blocks(volume(grid)) as block:
            point = Point(w).at(unit_indices(w, grid, block))
            width, number = self.result_tile.columns, point.names[line]
            features = Span(parts.features, w.integer(f"{point.names[part]} * {width}"), width)
            # Under a causal mask the last rows have the most to do, so they start first.
            rows = Span(parts.rows, w.integer(f"({w.size(bands - 1)} - {number}) * {kept}"), kept)
            if parts.softmax:
                _AttentionForward(self, point, rows, features, memory).run()
                return
            with w.scope(f"if ({number} < {w.size(bands)})"):
                _AttentionBackward(self, point, rows, features, memory).run()
            with w.scope("else"):
                columns = Span(parts.columns, w.integer(f"({number} - {w.size(bands)}) * {kept}"), kept)
                _AttentionBackward(self, point, columns, features, memory).run()


class _AttentionGenerator:
    """What the two directions share. Shared memory is free before each step, and after it."""

    def __init__(
        self, schedule: AttentionSchedule, point: Point, kept: Span, features: Span, memory: str
    ) -> None:
        self.schedule, self.point, self.memory = schedule, point, memory
        self.kept, self.features = kept, features
        self.w, self.kernel, self.parts = point.w, point.w.kernel, point.w.kernel.attention
        self.tile, self.dtype = schedule.score_tile, schedule.dtype.widened
        self.type = expressions.register_type(self.dtype)
        self.keeps_rows = kept.loop == self.parts.rows
        self.swept = self.parts.columns if self.keeps_rows else self.parts.rows
        self.results = {
            p: schedule.result_tile.zeros(self.w, self.dtype)
            for p in self.parts.results
            if p.over == self.swept
        }
        self._is_resident = schedule.slab >= fixed(self.parts.depth.extent)
        resident, scored, weighted, weights = schedule.matrices(self.parts)
        self._kept = [matrix.placed(memory, number * matrix.nbytes) for number, matrix in enumerate(resident)]
        end = sum(matrix.nbytes for matrix in resident)
        self._weights = weights.placed(memory, end)
        end += weights.nbytes
        self._scored, self._weighted = scored.placed(memory, end), weighted.placed(memory, end)

    @contextmanager
    def each_tile(self) -> Iterator[tuple[Span, dict[int, str]]]:
        """Gives the stretch of the swept axis, and the sums of each product of the scores."""
        w, parts = self.w, self.parts
        if self._is_resident:
            for product, matrix in zip(parts.scores, self._kept, strict=True):
                whole_depth = Span(parts.depth, "0", matrix.steps)
                self._copy(self._operands(product)[0], self.kept, whole_depth, matrix)
        with w.loop(w.size(self.swept.extent), step=self.tile.columns, unroll=1) as start:
            swept = Span(self.swept, start, self.tile.columns)
            if parts.masked is not None:
                hidden = w.variable("bool", "true", "hidden")
                with self.tile.each_sum(w) as (i, j):
                    w.line(f"{hidden} &= {self.at_score(swept, {}, i, j).value(parts.masked)};")
                w.line(f"if (__syncthreads_and({hidden})) continue;")
            yield swept, {each.total: self._scores(number, swept) for number, each in enumerate(parts.scores)}
        w.barrier()

    def at_score(self, swept: Span, scores: dict[int, str], i: str, j: str) -> Point:
        place = self.kept.clamped(self.w, self.tile.row(i)) | swept.clamped(self.w, self.tile.column(j))
        point = self.point.at(place)
        return point.given({id: self.w.let(self.type, f"{sums}[{i}][{j}]") for id, sums in scores.items()})

    def add_product(self, product: Product, weights: str, swept: Span) -> None:
        w, tile, sums = self.w, self.schedule.result_tile, self.results[product]
        self._copy(product.right, self.features, swept, self._weighted)
        if isinstance(tile, TensorTile):
            w.barrier()
            tile.multiply_weights(w, sums, weights, self._weighted)
        else:
            with self.tile.each_sum(w) as (i, j):
                place = self._weights.address(self.tile.row(i), self.tile.column(j))
                w.line(f"*({place}) = {weights}[{i}][{j}];")
            w.barrier()
            tile.multiply(w, sums, self._weights, self._weighted)
        w.barrier()

    def epilogue(
        self, product: Product, stores: Sequence[Store], by_row: dict[int, str] | None = None
    ) -> None:
        tile, room = self.schedule.result_tile, self.schedule.shared_bytes(self.parts)
        epilogue = Epilogue(
            self.kernel, tile, self.dtype, self.kept.loop, self.features.loop, product.total, stores, room
        )
        epilogue.run(self.point, self.results[product], self.kept, self.features, self.memory, by_row)

    def _operands(self, product: Product) -> tuple[int, int]:
        """That of the kept lines, and that of the swept ones."""
        return (product.left, product.right) if self.keeps_rows else (product.right, product.left)

    def _scores(self, number: int, swept: Span) -> str:
        w, depth, slab = self.w, self.parts.depth, self.schedule.slab
        (kept, other), sums = self._operands(self.parts.scores[number]), self.tile.zeros(w, self.dtype)
        matrix = self._kept[number if self._is_resident else 0]
        with w.loop(fixed(depth.extent), step=slab, unroll=1) as start:
            if not self._is_resident:
                self._copy(kept, self.kept, Span(depth, start, slab), matrix)
            self._copy(other, swept, Span(depth, start, slab), self._scored)
            w.barrier()
            self.tile.multiply(w, sums, matrix, self._scored)
            w.barrier()
        return sums

    def _copy(self, id: int, lines: Span, steps: Span, matrix: Matrix) -> None:
        loader = OperandLoader(self.kernel, id, lines.loop, steps.loop)
        loader.copy(self.point, lines, steps, matrix, self.tile.threads)


class _AttentionForward(_AttentionGenerator):
    def run(self) -> None:
        w, count = self.w, self.tile.share[0]
        self.scale = _FLOAT16_SCALE if self.schedule.dtype is DType.FLOAT16 else 1
        self.highest, self.total = w.fresh("highest"), w.fresh("total")
        w.line(f"{self.type} {self.highest}[{count}], {self.total}[{count}] = {{}};")
        self.lowest = self._number(-math.inf)
        with unrolled(w, count) as i:
            w.line(f"{self.highest}[{i}] = {self.lowest};")
        [result] = self.results
        with self.each_tile() as (columns, scores):
            weights = self.tile.zeros(w, self.dtype)
            with unrolled(w, count) as i:
                self._weigh_row(columns, scores, weights, i)
            self.add_product(result, weights, columns)
        self._finish()

    def _weigh_row(self, columns: Span, scores: dict[int, str], weights: str, i: str) -> None:
        """Turns a row's sums into weights, and rescales what the row has so far if its highest score rose."""
        w, type, [results] = self.w, self.type, self.results.values()
        assert self.parts.softmax
        highest, total = f"{self.highest}[{i}]", f"{self.total}[{i}]"
        rising = w.variable(type, highest, "rising")
        with unrolled(w, self.tile.share[1]) as j:
            score = self.at_score(columns, scores, i, j).value(self.parts.softmax.score)
            is_inside = columns.holds(w, self.tile.column(j))
            w.line(f"{weights}[{i}][{j}] = {is_inside} ? {score} : {self.lowest};")
            self._combine(prims.MAXIMUM, rising, f"{weights}[{i}][{j}]")
        self._across_row(prims.MAXIMUM, rising)
        # While all of a row is masked, this makes its weights 0 and not NaN.
        shift = w.let(type, f"{rising} == {self.lowest} ? 0 : {rising}", "shift")
        decay = w.let(type, f"exp({highest} - {shift})", "decay")
        w.line(f"{highest} = {rising};")
        w.line(f"{total} *= {decay};")
        with unrolled(w, self.tile.share[1]) as j:
            weight = w.let(type, f"exp({weights}[{i}][{j}] - {shift})", "weight")
            w.line(f"{total} += {weight};")
            w.line(f"{weights}[{i}][{j}] = {weight} * {self.scale};")
        with unrolled(w, self.schedule.result_tile.share[1]) as j:
            w.line(f"{results}[{i}][{j}] *= {decay};")

    def _finish(self) -> None:
        w, softmax, rows, [(result, sums)] = self.w, self.parts.softmax, self.kept, self.results.items()
        assert softmax
        highest, totals = (w.shared(self.type, self.dtype.itemsize, rows.length) for _ in range(2))
        with unrolled(w, self.tile.share[0]) as i:
            total = w.variable(self.type, f"{self.total}[{i}]")
            self._across_row(prims.ADD, total)
            is_defined = f"{self.highest}[{i}] > {self.lowest} || {w.size(self.swept.extent)} == 0"
            with w.scope(f"if ({THREAD} % {self.tile.lanes_in_row} == 0)"):
                w.line(f"{highest}[{self.tile.row(i)}] = {self.highest}[{i}];")
                w.line(f"{totals}[{self.tile.row(i)}] = {is_defined} ? {total} : {self._number(math.nan)};")
        if self.scale != 1:
            with self.schedule.result_tile.each_sum(w) as (i, j):
                w.line(f"{sums}[{i}][{j}] *= {self._number(1 / self.scale)};")
        by_row = {softmax.highest: highest, softmax.total: totals}
        along_features = [store for store in self.kernel.stores if self.features.loop in store.loops]
        self.epilogue(result, along_features, by_row)
        if stores := [store for store in self.kernel.stores if store not in along_features]:
            with w.only_if(f"{self.features.start} == 0", f"{THREAD} < {rows.length}", rows.holds(w, THREAD)):
                point = self.point.at({rows.loop: f"{rows.start} + {THREAD}"})
                point = point.given({id: f"{array}[{THREAD}]" for id, array in by_row.items()})
                point.vector().store(*stores)

    def _across_row(self, op: Primitive[Any], variable: str) -> None:
        for bit in range(self.tile.lanes_in_row.bit_length() - 1):
            other = self.w.variable(self.type, f"__shfl_xor_sync(0xffffffff, {variable}, {1 << bit})")
            self._combine(op, variable, other)

    def _combine(self, op: Primitive[Any], variable: str, other: str) -> None:
        self.w.line(f"{variable} = {expressions.apply(op, [variable, other], self.dtype, self.dtype)};")

    def _number(self, number: float) -> str:
        return expressions.number(number, self.dtype)


class _AttentionBackward(_AttentionGenerator):
    def run(self) -> None:
        w = self.w
        with self.each_tile() as (swept, scores):
            weights = {product: self.tile.zeros(w, self.dtype) for product in self.results}
            with self.tile.each_sum(w) as (i, j):
                point, is_inside = self.at_score(swept, scores, i, j), swept.holds(w, self.tile.column(j))
                for product, array in weights.items():
                    w.line(f"{array}[{i}][{j}] = {is_inside} ? {point.value(product.left)} : 0;")
            for product, array in weights.items():
                self.add_product(product, array, swept)
        for product in self.results:
            self.epilogue(product, [store for store in self.kernel.stores if store.value == product.total])
