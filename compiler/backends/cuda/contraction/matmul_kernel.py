"""Generates a contraction: each block sums a tile of results, a slab of the depth at a time.

Shared memory holds a ring of slabs of both operands. While one is multiplied, the loads of the next are in flight, so a
slab takes one barrier. If there are too few tiles to fill a GPU, several blocks share the depth of each.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from zyxc.compiler.backends.cuda.contraction.async_copies import await_copies, commit_copies
from zyxc.compiler.backends.cuda.contraction.epilogue import Epilogue
from zyxc.compiler.backends.cuda.contraction.operand_loads import OperandLoader
from zyxc.compiler.backends.cuda.contraction.staging import Span
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, Matrix, Tile, sum_dtype
from zyxc.compiler.backends.cuda.emit.expressions import memory_type
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices
from zyxc.compiler.backends.cuda.emit.split import BlockShare, GridSplit, Reader
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import ceil_div, index_symbol, never_negative
from zyxc.compiler.kernel.description import Kernel, Loops

_READS_IN_FLIGHT = 32
_LAYER = 512
"""Steps that a thread sums before it adds them to its totals, in a deep product."""


@dataclass(frozen=True)
class MatmulSchedule:
    tile: Tile
    left: Matrix
    right: Matrix
    is_deep: bool
    """Whether float32 sums have two levels, since one would lose too much."""
    grid: GridSplit
    copies_ahead: bool = False
    """Whether operands that need no computing are copied asynchronously."""
    stages: int = 2
    """Slabs in the ring. There are more than two only if neither operand passes through registers."""

    def __str__(self) -> str:
        splits = f", split {self.tile.splits} ways" if self.tile.splits > 1 else ""
        ring = f", {self.stages - 1} copied ahead" if self.copies_ahead else ""
        return f"{self.tile} in slabs of {self.left.steps}{ring}{splits}{self.grid}"

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def slab_bytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    @property
    def partial_bytes(self) -> int:
        """Of shared memory, in which a block adds up its splits before it hands its sums to another."""
        tile = self.tile
        is_needed = tile.splits > 1 and self.grid.typical_parts > 1
        return is_needed * tile.splits * self._split_pitch * sum_dtype(self.left.dtype).itemsize

    @property
    def _split_pitch(self) -> int:
        """Between the sums of two splits. Those that share a warp then take different banks."""
        elements, team = self.tile.rows * self.tile.columns, self.tile.threads // self.tile.splits
        return elements + (team - elements) % WARP

    def generate(self, w: Writer) -> None:
        kernel, parts, tile = w.kernel, w.kernel.contraction, self.tile
        dtype, room = sum_dtype(self.left.dtype), max(self.stages * self.slab_bytes, self.partial_bytes)
        epilogue = Epilogue(kernel, tile, dtype, parts.rows, parts.columns, parts.total, kernel.stores, room)
        memory = w.shared("unsigned char", 1, max(room, epilogue.nbytes))
        *_, band, panel = grid = tile_loops(kernel, tile)
        slabs = ceil_div(parts.depth.extent, self.left.steps)
        with self.grid.blocks(w, slabs) as share:
            point = Point(w).at(unit_indices(w, grid, share.unit))
            rows = Span(parts.rows, w.integer(f"{point.names[band]} * {tile.rows}"), tile.rows)
            columns = Span(parts.columns, w.integer(f"{point.names[panel]} * {tile.columns}"), tile.columns)
            sums = tile.zeros(w, dtype)
            self._sum(point, rows, columns, share.steps(slabs), sums, memory)
            with self._across_blocks(share, sums, memory):
                epilogue.run(point, sums, rows, columns, memory)

    def _sum(
        self, point: Point, rows: Span, columns: Span, slabs: tuple[str, str], sums: str, memory: str
    ) -> None:
        w, tile, depth, steps = point.w, self.tile, point.w.kernel.contraction.depth, self.left.steps
        (first, end), ahead = slabs, self.stages - 1
        totals = tile.zeros(w, DType.FLOAT32) if self.is_deep else None

        def matrices(slab: str) -> tuple[Matrix, Matrix]:
            start = w.let("int", f"{slab} % {self.stages} * {self.slab_bytes}")
            return self.left.placed(memory, start), self.right.placed(memory, f"{start} + {self.left.nbytes}")

        @contextmanager
        def fetching(slab: str) -> Iterator[None]:
            span = Span(depth, w.integer(f"{slab} * {steps}"), steps)
            sides = zip(
                operand_loaders(w.kernel, self.copies_ahead), (rows, columns), matrices(slab), strict=True
            )
            fetched = [side.fetch(point, lines, span, matrix, tile.threads) for side, lines, matrix in sides]
            yield
            for finish in fetched[0] + fetched[1]:
                finish()

        def arrive() -> None:
            """Each round is one group of copies, even if it has none, so the oldest is always this slab's."""
            if self.copies_ahead:
                await_copies(w, later_groups=ahead - 1)
            w.barrier()

        def multiply(slab: str) -> None:
            tile.multiply(w, sums, *matrices(slab))
            if totals:
                period = max(1, _LAYER * tile.splits // steps)
                with w.scope(f"if ({slab} % {period} == {period - 1})"):
                    self._move(w, sums, totals)

        with w.loop(f"{first} + {ahead}", first, unroll=1) as slab:
            with w.scope(f"if ({slab} < {end})"), fetching(slab):
                pass
            if self.copies_ahead:
                commit_copies(w)
        last_fetching = w.integer(f"{end} - {ahead} > {first} ? {end} - {ahead} : {first}")
        for start, stop in ((first, last_fetching), (last_fetching, end)):
            if start == first and self.grid.parts == 1 and never_negative(ahead * steps - depth.extent):
                continue
            with w.loop(stop, start, unroll=1) as slab:
                arrive()
                with fetching(w.integer(f"{slab} + {ahead}")) if start == first else nullcontext():
                    if self.copies_ahead:
                        commit_copies(w)
                    multiply(slab)
        if totals:
            self._move(w, totals, sums)
        w.barrier()

    def _across_blocks(self, share: BlockShare, sums: str, memory: str) -> AbstractContextManager[None]:
        """Partial sums lie in the order of the threads of one split. In the last block, the splits share the parts."""
        w, tile, type = share.w, self.tile, memory_type(sum_dtype(self.left.dtype))
        elements, team = tile.rows * tile.columns, tile.threads // tile.splits

        def place(i: str, j: str) -> str:
            return f"({i} * {tile.share[1]} + {j}) * {team} + {THREAD} % {team}"

        def store(partials: str) -> None:
            target = (
                partials if tile.splits == 1 else f"(({type}*){memory} + {tile.split} * {self._split_pitch})"
            )
            with tile.each_sum(w) as (i, j):
                w.line(f"{target}[{place(i, j)}] = {sums}[{i}][{j}];")
                w.line(f"{sums}[{i}][{j}] = 0;")
            if tile.splits > 1:
                w.barrier()
                with w.loop(elements, THREAD, tile.threads) as number:
                    total = w.variable(type, "0", "total")
                    with w.loop(tile.splits) as split:
                        w.line(f"{total} += (({type}*){memory})[{split} * {self._split_pitch} + {number}];")
                    w.line(f"{partials}[{number}] = {total};")

        def combine(read: Reader) -> None:
            unroll = max(1, _READS_IN_FLIGHT * team // elements)
            with (
                w.loop(share.parts, tile.split, tile.splits, unroll=unroll) as part,
                tile.each_sum(w) as (i, j),
            ):
                w.line(f"{sums}[{i}][{j}] += {read(part, place(i, j))};")

        return share.combined(type, elements, store, combine)

    def _move(self, w: Writer, source: str, target: str) -> None:
        with self.tile.each_sum(w) as (i, j):
            w.line(f"{target}[{i}][{j}] += {source}[{i}][{j}];")
            w.line(f"{source}[{i}][{j}] = 0;")


def tile_loops(kernel: Kernel, tile: Tile) -> Loops:
    """Those over a product's tiles."""
    parts = kernel.contraction
    band = index_symbol("band", ceil_div(parts.rows.extent, tile.rows))
    return (*parts.batch, band, index_symbol("panel", ceil_div(parts.columns.extent, tile.columns)))


def operand_loaders(kernel: Kernel, may_copy_ahead: bool = False) -> tuple[OperandLoader, OperandLoader]:
    parts = kernel.contraction
    left = OperandLoader(kernel, parts.left, parts.rows, parts.depth, may_copy_ahead)
    return left, OperandLoader(kernel, parts.right, parts.columns, parts.depth, may_copy_ahead)
