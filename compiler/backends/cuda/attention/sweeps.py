"""Moves a block of tiled attention along one loop of the scores, and brings each tile's operands into shared memory.

A tile whose scores are all masked is passed over. Shared memory is free before a sweep, and again after it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from zyxc.compiler.backends.cuda.attention.layout import Layout, Operand, distinct, sum_dtype_of
from zyxc.compiler.backends.cuda.contraction.async_copies import await_copies, commit_copies
from zyxc.compiler.backends.cuda.contraction.staging import Span
from zyxc.compiler.backends.cuda.contraction.tiles import TensorTile
from zyxc.compiler.backends.cuda.emit.point import Point
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.kernel.description import Product


class Sweep(ABC):
    """For each tile, its user adds to all the layout's `results`, in their order."""

    def __init__(self, layout: Layout, point: Point, kept: Span, features: Span) -> None:
        self.layout, self.point, self.kept, self.features = layout, point, kept, features
        self.w, self.parts, self.tile = point.w, point.w.kernel.attention, layout.tiling.score_tile
        self.dtype = sum_dtype_of(self.w.kernel)

    @contextmanager
    def each_tile(self, first: str, end: str) -> Iterator[tuple[Span, dict[int, str]]]:
        """Of the tiles with these numbers. Gives the stretch that one covers, and the sums of the scores' products."""
        w, layout = self.w, self.layout
        if layout.is_resident:
            for operand in distinct(layout.kept.values()):
                self._copy(operand, self.kept)
        with self._tiles(first, end) as swept:
            scores = {product.total: self.tile.zeros(w, self.dtype) for product in layout.scores}
            for product in layout.scores:
                self._score(product, scores[product.total], swept)
            yield swept, scores
        self._arrive()

    def at_score(self, swept: Span, scores: dict[int, str], i: str, j: str) -> Point:
        w = self.w
        point = self.point.at(self.kept.clamped(w, self.tile.row(i)) | swept.clamped(w, self.tile.column(j)))
        return point.given({id: w.let(w.type_of(id), f"{sums}[{i}][{j}]") for id, sums in scores.items()})

    def add_product(self, product: Product, sums: str, weights: str, swept: Span) -> None:
        """The weights lie as the scores do, and are used up."""
        w, layout, tile = self.w, self.layout, self.layout.tile(product)
        self._bring(product, swept)
        if isinstance(tile, TensorTile):
            tile.multiply_weights(w, sums, weights, layout.right(product))
            return
        with self.tile.each_sum(w) as (i, j):
            w.line(
                f"*({layout.weights.address(self.tile.row(i), self.tile.column(j))}) = {weights}[{i}][{j}];"
            )
        w.line("__syncwarp();")
        tile.multiply(w, sums, layout.weights, layout.right(product))
        w.line("__syncwarp();")

    @abstractmethod
    def _tiles(self, first: str, end: str) -> AbstractContextManager[Span]: ...

    @abstractmethod
    def _bring(self, product: Product, swept: Span) -> None:
        """Makes a product's swept operand ready for all threads."""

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
                swept, hidden = self._span(number), w.variable("bool", "true", "hidden")
                with self.tile.each_sum(w) as (i, j):
                    w.line(f"{hidden} &= {self.at_score(swept, {}, i, j).value(self.parts.masked)};")
                w.line(f"if (!__syncthreads_and({hidden})) break;")
        return number

    def _spans(self, operand: Operand, along: Span, first_step: str = "0") -> tuple[Span, Span]:
        """An operand's lines and steps, of which one is `along` a loop of the scores."""
        if operand.loader.steps == along.loop:
            return self.features, along
        return along, Span(self.parts.depth, first_step, self.layout.tiling.slab)

    def _copy(self, operand: Operand, along: Span, first_step: str = "0") -> None:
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
            yield self._span(number)
            w.line(f"{number} = {self._next_tile(f'{number} + 1', end)};")

    def _bring(self, product: Product, swept: Span) -> None:
        self.w.barrier()
        self._copy(self.layout.swept[product], swept)
        self._arrive()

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

    The one that a tile uses last is loaded during its first product, and the next tile's other one during its last.
    """

    @staticmethod
    def suits(layout: Layout) -> bool:
        uses = list(layout.swept.values())
        return layout.is_resident and len(set(uses)) == 2 and uses[0] != uses[-1]

    @contextmanager
    def _tiles(self, first: str, end: str) -> Iterator[Span]:
        w, (self._early, self._late) = self.w, distinct(self.layout.swept.values())
        self._pending: list[Callable[[], None]] = []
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
        elif frees_early:
            self._start_loads(self._early, self._following)

    def _start_loads(self, operand: Operand, swept: Span) -> None:
        if operand.loader.copies_ahead(operand.matrix):
            self._copy(operand, swept)
            return
        spans = self._spans(operand, swept)
        self._pending = operand.loader.fetch(self.point, *spans, operand.matrix, self.tile.threads)

    def _finish_loads(self) -> None:
        while self._pending:
            self._pending.pop(0)()
