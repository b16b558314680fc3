"""Moves a block of tiled attention along one loop of the scores, and brings each tile's operands into shared memory.

A tile whose scores are all masked is passed over. Shared memory is free before a sweep, and again after it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from zyxc.compiler.backends.cuda.attention.layout import (
    StagedOperand,
    SweepLayout,
    distinct,
    sum_dtype_of,
    vector_lanes,
)
from zyxc.compiler.backends.cuda.contraction.async_copies import await_copies, commit_copies
from zyxc.compiler.backends.cuda.contraction.operand_loads import OperandLoader
from zyxc.compiler.backends.cuda.contraction.staging import Span, place_in
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, Matrix, TensorTile
from zyxc.compiler.backends.cuda.emit.expressions import from_memory
from zyxc.compiler.backends.cuda.emit.point import Point
from zyxc.compiler.backends.cuda.emit.split import BlockShare
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.kernel.description import Product


class Sweep(ABC):
    """For each tile, its user adds to all the layout's `results`, in their order."""

    def __init__(self, layout: SweepLayout, point: Point, kept: Span, features: Span) -> None:
        self.layout, self.point, self.kept, self.features = layout, point, kept, features
        self.w, self.parts, self.tile = point.w, point.w.kernel.attention, layout.tiling.score_tile
        self.dtype = sum_dtype_of(self.w.kernel)

    @contextmanager
    def each_tile(self, share: BlockShare) -> Iterator[tuple[Span, dict[int, str]]]:
        """Of this block's share. Gives the stretch that a tile covers, and the sums of the scores' products."""
        w, layout = self.w, self.layout
        if layout.is_resident:
            for operand in distinct(layout.kept.values()):
                self._copy(operand, self.kept)
        with self._tiles(*share.steps(layout.tiles)) as swept:
            scores = {product.total: self.tile.zeros(w, self.dtype) for product in layout.scores}
            for product in layout.scores:
                self._score(product, scores[product.total], swept)
            self._await_masks()
            yield swept, scores
        self._arrive()

    def at_score(self, swept: Span, scores: dict[int, str], i: str, j: str) -> Point:
        w, line, step = self.w, self.tile.row(i), self.tile.column(j)
        known = {id: f"{sums}[{i}][{j}]" for id, sums in scores.items()}
        for id, (_, matrix) in self.layout.masks.items():
            known[id] = from_memory(f"*({matrix.address(line, step)})", matrix.dtype)
        point = self.point.at(self.kept.clamped(w, line) | swept.clamped(w, step))
        return point.given({id: w.let(w.type_of(id), value) for id, value in known.items()})

    def add_product(self, product: Product, sums: str, weights: str, swept: Span) -> None:
        """The weights lie as the scores do, and are used up."""
        w, layout, tile = self.w, self.layout, self.layout.tile(product)
        self._bring(product, swept)
        if isinstance(tile, TensorTile):
            tile.multiply_weights(w, sums, weights, layout.right(product))
            return
        with self.tile.each_sum(w) as (i, j):
            place = layout.weights.address(self.tile.row(i), self.tile.column(j))
            w.line(f"*({place}) = {weights}[{i}][{j}];")
        w.line("__syncwarp();")  # No other warp has these rows.
        tile.multiply(w, sums, layout.weights, layout.right(product))
        w.line("__syncwarp();")

    @abstractmethod
    def _tiles(self, first: str, end: str) -> AbstractContextManager[Span]:
        """The loop over the tiles with these numbers."""

    @abstractmethod
    def _bring(self, product: Product, swept: Span) -> None:
        """Makes a product's swept operand ready for all threads."""

    @abstractmethod
    def _await_masks(self) -> None:
        """Makes a tile's masks ready for all threads, once its scores' products are done."""

    def _score(self, product: Product, sums: str, swept: Span) -> None:
        self._bring(product, swept)
        self._multiply(product, sums)

    def _multiply(self, product: Product, sums: str) -> None:
        layout = self.layout
        layout.tile(product).multiply(self.w, sums, layout.kept[product].matrix, layout.right(product))

    def _span(self, number: str) -> Span:
        length = self.tile.columns
        return Span(self.layout.swept_loop, self.w.integer(f"{number} * {length}"), length)

    def _next_tile(self, first: str, end: str) -> str:
        """A variable with the number of the first of these tiles that is not wholly masked, or else with `end`."""
        w = self.w
        number = w.variable(w.index_type, first, "tile")
        if self.parts.masked is not None:
            with w.scope(f"for (; {number} < {end}; ++{number})"):
                hidden = self._is_hidden(self._span(number), self.parts.masked)
                w.line(f"if (!__syncthreads_and({hidden})) break;")
        return number

    def _is_hidden(self, swept: Span, masked: int) -> str:
        """Whether this thread's share of a tile is masked. The shares follow the masks' memory, not the scores."""
        w, kernel, threads = self.w, self.w.kernel, self.tile.threads
        is_transposed = OperandLoader(kernel, masked, self.kept.loop, swept.loop).is_transposed
        order = Matrix(DType.BOOL, self.kept.length, swept.length, is_transposed)
        along = self.kept if is_transposed else swept
        lanes = vector_lanes(kernel, masked, along.loop, along.length)
        hidden = w.variable("bool", "true", "hidden")
        # If this were unrolled, each element's place would hold registers all through the sweep.
        with w.loop(order.lines * order.steps // lanes, THREAD, threads, unroll=1) as number:
            line, step = place_in(w, order, number, lanes, is_transposed)
            wide_lines, wide_steps = (lanes, 1) if is_transposed else (1, lanes)
            point = self.point.at(self.kept.clamped(w, line, wide_lines) | swept.clamped(w, step, wide_steps))
            w.line(f"{hidden} = {' & '.join(point.vector(along.loop, lanes).value(masked))};")
            w.line(f"if (!{hidden}) break;")
        return hidden

    def _copy_masks(self, swept: Span) -> None:
        for loader, matrix in self.layout.masks.values():
            loader.copy(self.point, self.kept, swept, matrix, self.tile.threads)

    def _spans(self, operand: StagedOperand, along: Span, first_step: str = "0") -> tuple[Span, Span]:
        """An operand's lines and steps, of which one is `along` a loop of the scores."""
        if operand.loader.steps == along.loop:
            return self.features, along
        return along, Span(self.parts.depth, first_step, self.layout.tiling.slab)

    def _copy(self, operand: StagedOperand, along: Span, first_step: str = "0") -> None:
        spans = self._spans(operand, along, first_step)
        operand.loader.copy(self.point, *spans, operand.matrix, self.tile.threads)

    def _arrive(self) -> None:
        """After this, all threads see what each has copied, and are done with what they read before."""
        if self.layout.tiling.may_copy_ahead:
            commit_copies(self.w)
            await_copies(self.w)
        self.w.barrier()


class SweepInTurns(Sweep):
    """The swept operands take turns in one place, and the depth may take several slabs."""

    @contextmanager
    def _tiles(self, first: str, end: str) -> Iterator[Span]:
        w = self.w
        number = self._next_tile(first, end)
        with w.scope(f"while ({number} < {end})"):
            self._copy_masks(self._span(number))
            yield self._span(number)
            w.line(f"{number} = {self._next_tile(f'{number} + 1', end)};")

    def _bring(self, product: Product, swept: Span) -> None:
        self.w.barrier()
        self._copy(self.layout.swept[product], swept)
        self._arrive()

    def _await_masks(self) -> None:
        """They came with the first operand."""

    def _score(self, product: Product, sums: str, swept: Span) -> None:
        w, layout = self.w, self.layout
        if layout.is_resident:
            super()._score(product, sums, swept)
            return
        with w.loop(fixed(self.parts.depth.extent), step=layout.tiling.slab, unroll=1) as first_step:
            w.barrier()
            self._copy(layout.kept[product], self.kept, first_step)
            self._copy(layout.swept[product], swept, first_step)
            self._arrive()
            self._multiply(product, sums)


class SweepAhead(Sweep):
    """Each of two swept operands is loaded while the other is multiplied, as in FlashAttention-2.

    A tile needs one early and one late. The late one is loaded during the tile's first product, and the next tile's
    early one during its last.
    """

    def __init__(self, layout: SweepLayout, point: Point, kept: Span, features: Span) -> None:
        super().__init__(layout, point, kept, features)
        self._early, self._late = distinct(layout.swept.values())
        self._pending: list[Callable[[], None]] = []

    @staticmethod
    def suits(layout: SweepLayout) -> bool:
        uses = list(layout.swept.values())
        return layout.is_resident and len(set(uses)) == 2 and uses[0] != uses[-1]

    @contextmanager
    def _tiles(self, first: str, end: str) -> Iterator[Span]:
        w = self.w
        number = self._next_tile(first, end)
        with w.scope(f"if ({number} < {end})"):
            self._copy(self._early, self._span(number))
        with w.scope(f"while ({number} < {end})"):
            following = self._next_tile(f"{number} + 1", end)
            # The last tile loads itself again, since a branch would part the loads from the stores that finish them.
            self._following = self._span(f"({following} < {end} ? {following} : {number})")
            yield self._span(number)
            self._finish_loads()
            w.line(f"{number} = {following};")

    def _bring(self, product: Product, swept: Span) -> None:
        uses, place = list(self.layout.swept.values()), list(self.layout.swept).index(product)
        frees_early = self._early not in uses[place:] and uses[place - 1] == self._early
        if place in (0, uses.index(self._late)) or frees_early:
            self._finish_loads()
            self._arrive()
        if place == 0:
            self._start_loads(self._late, swept)
            self._copy_masks(swept)
        elif frees_early:
            self._start_loads(self._early, self._following)

    def _await_masks(self) -> None:
        """They come with the late operand, which is here already if the scores need it."""
        layout = self.layout
        if layout.masks and all(layout.swept[product] != self._late for product in layout.scores):
            self._arrive()

    def _start_loads(self, operand: StagedOperand, swept: Span) -> None:
        if operand.loader.copies_ahead(operand.matrix):
            self._copy(operand, swept)
            return
        spans = self._spans(operand, swept)
        self._pending = operand.loader.fetch(self.point, *spans, operand.matrix, self.tile.threads)

    def _finish_loads(self) -> None:
        while self._pending:
            self._pending.pop(0)()
