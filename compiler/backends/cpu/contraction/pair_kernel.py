"""Generates a contraction of bfloat16 operands around x86's instruction that takes two steps of the depth at once.

That instruction treats subnormal operands and sums as zero, which no result may show. So each block's smallest
exponents are looked at first, and a block that could meet a subnormal is multiplied in float32.
"""

from __future__ import annotations

from collections.abc import Callable

from zyxc.compiler.backends.cpu.contraction.matmul_kernel import (
    Block,
    Feed,
    Fetch,
    TileGenerator,
    TileSchedule,
)
from zyxc.compiler.backends.cpu.contraction.tiles import multiply_tile
from zyxc.compiler.backends.cpu.emit.blocks import Span, pack
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.scratch import Matrix, Scratch
from zyxc.compiler.backends.cpu.math.elementary import multiply_add
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size

LEAST_EXPONENT_SUM = 2 * (127 + 7) - 126
"""A number whose exponent field is at least e is a multiple of 2**(e - 127 - 7). If the operands' least fields add up
to this, then every product, and so every sum of them however rounded, is a multiple of the least normal number."""


class PairSchedule(TileSchedule):
    """The depth is even, the left operand is packed, and the right is packed or prepared."""

    steps_at_once = 2

    def __str__(self) -> str:
        return f"paired {super().__str__()}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        _Generator(origin, scratch, self, self.tile.rows).run()


class _Halves(Matrix):
    """Keeps the upper half of each float that it is given, which is all there is to a bfloat16."""

    def store(self, row: Reg | int, column: Reg | int, value: Reg) -> None:
        super().store(row, column, (value.cast("bitcast", "i32") >> 16).cast("trunc", "i16"))


class _Generator(TileGenerator):
    _pairs: Matrix
    """The right operand's block. A row holds two steps of the depth, side by side for each column."""
    _is_safe: Reg

    def room_for_operands(self, scratch: Scratch, rows: Size, depth: int) -> tuple[Matrix, Matrix]:
        packed_depth, width = depth * (self.schedule.right is Feed.PACKED), self.tile.columns
        self._left_exponent = scratch.matrix(1, 1, DType.INT16)
        self._pairs = scratch.matrix(packed_depth // 2, 2 * width, DType.INT16)
        left = scratch.matrix(rows, depth, DType.INT16)
        right = scratch.matrix(packed_depth, width, DType.INT16)
        return _Halves(left.start, "i16", left.stride), _Halves(right.start, "i16", right.stride)

    def pack_left(self, point: Point, rows: Span, depth: Span) -> None:
        super().pack_left(point, rows, depth)
        lanes = self.tile.lanes
        least = _least_exponent(self.left, rows.count, depth.vector_count(lanes), lanes)
        self._left_exponent.store(0, 0, least)

    def pack_right(self, block: Block) -> None:
        f, tile, steps = self.f, self.tile, block.depth.count // 2
        if self.schedule.right is Feed.PREPARED:
            self._pairs = Matrix(self.prepared(block), "i16", 2 * tile.columns)
        else:
            pack(block.point, self.parts.right, block.depth, block.columns, self.right, tile.lanes)
            picks = [lane + half for lane in range(tile.lanes) for half in (0, tile.lanes)]
            with f.loop(0, steps) as step, f.loop(0, block.columns.vector_count(tile.lanes)) as vector:
                column = vector.index * tile.lanes
                even, odd = (self.right.load(step.index * 2 + half, column, tile.lanes) for half in (0, 1))
                self._pairs.store(step.index, column * 2, even.shuffle(picks, odd))
        left = self._left_exponent.load(0, 0)
        right = _least_exponent(self._pairs, steps, block.columns.vector_count(tile.lanes), 2 * tile.lanes)
        self._is_safe = (left > 0) & (right > 0) & (left + right > LEAST_EXPONENT_SUM - 1)

    def multiply(self, block: Block, top: Reg, count: Reg, sums: Matrix, fetch: Fetch) -> None:
        with self.f.only_if(self._is_safe):
            super().multiply(block, top, count, sums, fetch)
        with self.f.only_if(~self._is_safe), self.f.loop(0, count) as row:
            self._multiply_pairs(block, top + row.index, 1, sums.shifted(row.index, 0), None, _add_widened)

    def multiply_rows(self, block: Block, top: Reg, rows: int, sums: Matrix, fetch: Fetch | None) -> None:
        self._multiply_pairs(block, top, rows, sums, fetch, _add_pairs)

    def _multiply_pairs(
        self,
        block: Block,
        top: Reg,
        rows: int,
        sums: Matrix,
        fetch: Fetch | None,
        accumulate: Callable[[Reg, Reg, Reg], Reg],
    ) -> None:
        f, lanes = self.f, self.tile.lanes
        multiply_tile(
            self.tile._replace(rows=rows),
            sums,
            block.depth.count // 2,
            lambda row, step: f.load(self.left.shifted(top, step * 2).at(row, 0), "i32").stretch(lanes),
            lambda step, vector: f.load(self._pairs.at(step, 2 * vector * lanes), "i32", lanes),
            block.depth.first > 0,
            lambda step: fetch(step, block.depth.length // 2) if fetch else None,
            accumulate,
        )


def _least_exponent(halves: Matrix, rows: Reg, vectors: Reg, lanes: int) -> Reg:
    """The least exponent field among the numbers that are not zero, or one less."""
    f = rows.function
    with f.loop(0, rows, [f.literal(-1, "i16").stretch(lanes)]) as row:
        with f.loop(0, vectors, row.carried) as vector:
            # The shift drops the sign, and the subtraction makes zero the largest.
            size = (halves.load(row.index, vector.index * lanes, lanes) << 1) - 1
            vector.carried = [vector.carried[0].intrinsic("umin", size)]
        row.carried = vector.carried
    [least] = row.carried
    return f.call(f"llvm.vector.reduce.umin.{least.mangled}", [least], "i16", 1).binary("lshr", 8)


def _add_pairs(left: Reg, right: Reg, sums: Reg) -> Reg:
    f, lanes = sums.function, 2 * sums.lanes
    pairs = [f.pure(f"bitcast {x} to <{lanes} x bfloat>", "bfloat", lanes, [x]) for x in (right, left)]
    return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{16 * lanes}", [sums, *pairs], "float", sums.lanes)


def _add_widened(left: Reg, right: Reg, sums: Reg) -> Reg:
    for x, y in ((left & -0x10000, right & -0x10000), (left << 16, right << 16)):
        sums = multiply_add(x.cast("bitcast", "float"), y.cast("bitcast", "float"), sums)
    return sums
