"""Generates attention and its gradient a tile of scores at a time, so that no more of them ever exist.

A block keeps some lines of one axis of the scores, and sweeps along the other. The forward kernel keeps rows, with each
one's highest score and total so far. The backward kernel has two kinds of block, which both compute the scores: one
keeps rows and the other columns. So it needs no atomic sums. If there are too few lines to fill a GPU, several blocks
share each sweep.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from zyxc.compiler.backends.cuda.attention.float16_range import SOFTMAX_SCALE, RunningScale, scale_row
from zyxc.compiler.backends.cuda.attention.layout import SweepLayout, Tiling, sum_dtype_of
from zyxc.compiler.backends.cuda.attention.online_softmax import OnlineSoftmax
from zyxc.compiler.backends.cuda.attention.sweeps import Sweep, SweepAhead, SweepInTurns
from zyxc.compiler.backends.cuda.contraction.epilogue import Epilogue
from zyxc.compiler.backends.cuda.contraction.staging import Span
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, unrolled
from zyxc.compiler.backends.cuda.emit.expressions import register_type
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices
from zyxc.compiler.backends.cuda.emit.split import BlockShare, GridSplit, Reader
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import ceil_div, index_symbol
from zyxc.compiler.kernel.description import Kernel, Loops, Product, Store


@dataclass(frozen=True)
class TiledSchedule:
    tiling: Tiling
    grid: GridSplit

    def __str__(self) -> str:
        tiling = self.tiling
        features = f"{tiling.result_tile.columns} features at a time"
        ahead = ", loaded ahead" if tiling.loads_ahead else ""
        return f"{tiling.score_tile} of scores in slabs of {tiling.slab}, {features}{ahead}{self.grid}"

    @property
    def threads(self) -> int:
        return self.tiling.score_tile.threads

    def generate(self, w: Writer) -> None:
        parts, tiling = w.kernel.attention, self.tiling
        length, width = tiling.score_tile.rows, tiling.result_tile.columns
        kinds = layouts(w.kernel, tiling)
        memory = w.shared("unsigned char", 1, max(each.nbytes for each in kinds))
        *_, line, part = loops = block_loops(w.kernel, tiling)
        bands = ceil_div(parts.rows.extent, length)
        with self.grid.blocks(w, sum(each.tiles for each in kinds)) as share:
            point = Point(w).at(unit_indices(w, loops, share.unit))
            number = point.names[line]
            features = Span(parts.features, w.integer(f"{point.names[part]} * {width}"), width)

            def keeping(kept: Span) -> Sweep:
                layout = SweepLayout(w.kernel, tiling, kept.loop, memory)
                return (SweepAhead if tiling.loads_ahead else SweepInTurns)(layout, point, kept, features)

            # Under a causal mask the last rows have the most to do, so they start first.
            rows = Span(parts.rows, w.integer(f"({w.size(bands - 1)} - {number}) * {length}"), length)
            if parts.softmax:
                _forward(keeping(rows), share)
                return
            with w.scope(f"if ({number} < {w.size(bands)})"):
                _backward(keeping(rows), share)
            with w.scope("else"):
                start = w.integer(f"({number} - {w.size(bands)}) * {length}")
                _backward(keeping(Span(parts.columns, start, length)), share)


def block_loops(kernel: Kernel, tiling: Tiling) -> Loops:
    """The batch, the lines that a block keeps, and its part of the features."""
    lines = sum(ceil_div(loop.extent, tiling.score_tile.rows) for loop in _kept_loops(kernel))
    parts = ceil_div(kernel.attention.features.extent, tiling.result_tile.columns)
    return (*kernel.outer, index_symbol("line", lines), index_symbol("part", parts))


def layouts(kernel: Kernel, tiling: Tiling) -> list[SweepLayout]:
    """One for each kind of block."""
    return [SweepLayout(kernel, tiling, loop) for loop in _kept_loops(kernel)]


def shared_bytes(kernel: Kernel, tiling: Tiling) -> int:
    totals = 2 * tiling.score_tile.rows * sum_dtype_of(kernel).itemsize if kernel.attention.softmax else 0
    return max(each.nbytes for each in layouts(kernel, tiling)) + totals


def _kept_loops(kernel: Kernel) -> Loops:
    parts = kernel.attention
    return (parts.rows,) if parts.softmax else (parts.rows, parts.columns)


def _forward(sweep: Sweep, share: BlockShare) -> None:
    w, parts, tile, [result] = sweep.w, sweep.parts, sweep.tile, sweep.layout.results
    assert parts.softmax
    result_tile, is_scaled = sweep.layout.tiling.result_tile, sweep.layout.dtype(result) is DType.FLOAT16
    softmax = OnlineSoftmax(w, sweep.dtype, *result_tile.share)
    with sweep.each_tile(share) as (columns, scores):
        weights = tile.zeros(w, sweep.dtype)
        with unrolled(w, tile.share[0]) as i:
            with unrolled(w, tile.share[1]) as j:
                score = sweep.at_score(columns, scores, i, j).value(parts.softmax.score)
                w.line(
                    f"{weights}[{i}][{j}] = {columns.holds(w, tile.column(j))} ? {score} : {softmax.lowest};"
                )
            softmax.weigh(i, f"{weights}[{i}]", tile.share[1], tile.lanes_in_row)
            if is_scaled:
                scale_row(w, tile, weights, i, str(SOFTMAX_SCALE))
        sweep.add_product(result, softmax.sums, weights, columns)
    if is_scaled:
        with unrolled(w, tile.share[0]) as i:
            scale_row(w, result_tile, softmax.sums, i, f"1.0f / {SOFTMAX_SCALE}")
    with _merged_across_blocks(share, softmax, tile.threads):
        _store_forward(sweep, softmax)


def _merged_across_blocks(
    share: BlockShare, softmax: OnlineSoftmax, threads: int
) -> AbstractContextManager[None]:
    """Each thread of the last block merges what the same thread of every block has."""

    def store(partials: str) -> None:
        softmax.store(lambda slot: f"{partials}[{slot} * {threads} + {THREAD}]")

    def combine(read: Reader) -> None:
        softmax.clear()
        with share.w.loop(share.parts, unroll=1) as part:
            softmax.merge(lambda slot: read(part, f"{slot} * {threads} + {THREAD}"))

    return share.combined(softmax.type, softmax.slots * threads, store, combine)


def _store_forward(sweep: Sweep, softmax: OnlineSoftmax) -> None:
    w, parts, tile, rows, [result] = sweep.w, sweep.parts, sweep.tile, sweep.kept, sweep.layout.results
    assert parts.softmax
    highest, totals = (w.shared(softmax.type, sweep.dtype.itemsize, rows.length) for _ in range(2))
    with unrolled(w, tile.share[0]) as i:
        total = softmax.final_total(i, tile.lanes_in_row)
        with w.scope(f"if ({THREAD} % {tile.lanes_in_row} == 0)"):
            w.line(f"{highest}[{tile.row(i)}] = {softmax.highest(i)};")
            w.line(f"{totals}[{tile.row(i)}] = {total};")
    by_row = {parts.softmax.highest: highest, parts.softmax.total: totals}
    along_features = [store for store in w.kernel.stores if parts.features in store.loops]
    _epilogue(sweep, result, softmax.sums, along_features, by_row)
    if stores := [store for store in w.kernel.stores if store not in along_features]:
        with w.only_if(f"{sweep.features.start} == 0", f"{THREAD} < {rows.length}", rows.holds(w, THREAD)):
            point = sweep.point.at({rows.loop: f"{rows.start} + {THREAD}"})
            point.given({id: f"{array}[{THREAD}]" for id, array in by_row.items()}).vector().store(*stores)


def _backward(sweep: Sweep, share: BlockShare) -> None:
    w, layout, tile, result_tile = sweep.w, sweep.layout, sweep.tile, sweep.layout.tiling.result_tile
    sums = {product: result_tile.zeros(w, sweep.dtype) for product in layout.results}
    scales = {
        product: RunningScale(w, tile, result_tile, sums[product])
        for product in layout.results
        if layout.dtype(product) is DType.FLOAT16
    }
    with sweep.each_tile(share) as (swept, scores):
        weights = {product: tile.zeros(w, sweep.dtype) for product in layout.results}
        with tile.each_sum(w) as (i, j):
            point, is_inside = sweep.at_score(swept, scores, i, j), swept.holds(w, tile.column(j))
            for product, array in weights.items():
                w.line(f"{array}[{i}][{j}] = {is_inside} ? {point.value(product.left)} : 0;")
        for product, array in weights.items():
            if product in scales:
                scales[product].apply(array)
            sweep.add_product(product, sums[product], array, swept)
    for scale in scales.values():
        scale.undo()
    with _summed_across_blocks(share, sweep, list(sums.values())):
        for product, array in sums.items():
            _epilogue(sweep, product, array, [x for x in w.kernel.stores if x.value == product.total])


def _summed_across_blocks(share: BlockShare, sweep: Sweep, arrays: list[str]) -> AbstractContextManager[None]:
    w, tile = sweep.w, sweep.layout.tiling.result_tile
    elements = tile.rows * tile.columns

    def each_sum() -> Iterator[tuple[str, str]]:
        """Gives a register, and its place among a block's partial results."""
        with tile.each_sum(w) as (i, j):
            place = f"({i} * {tile.share[1]} + {j}) * {tile.threads} + {THREAD}"
            yield from ((f"{array}[{i}][{j}]", f"{n * elements} + {place}") for n, array in enumerate(arrays))

    def store(partials: str) -> None:
        for total, place in each_sum():
            w.line(f"{partials}[{place}] = {total};")
            w.line(f"{total} = 0;")

    def combine(read: Reader) -> None:
        with w.loop(share.parts, unroll=1) as part:
            for total, place in each_sum():
                w.line(f"{total} += {read(part, place)};")

    return share.combined(register_type(sweep.dtype), len(arrays) * elements, store, combine)


def _epilogue(
    sweep: Sweep, product: Product, sums: str, stores: Sequence[Store], by_row: dict[int, str] | None = None
) -> None:
    layout, kept, features = sweep.layout, sweep.kept, sweep.features
    tile, kernel = layout.tiling.result_tile, sweep.w.kernel
    epilogue = Epilogue(
        kernel, tile, sweep.dtype, kept.loop, features.loop, product.total, stores, layout.nbytes
    )
    epilogue.run(sweep.point, sums, kept, features, layout.memory, by_row)
