"""Lays out a block of tiled attention: the tile of each product, and each operand's place in shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from zyxc.compiler.backends.cuda.contraction.operand_loads import OperandLoader, common_half
from zyxc.compiler.backends.cuda.contraction.staging import staged_lanes
from zyxc.compiler.backends.cuda.contraction.tiles import (
    FRAGMENT,
    THREAD,
    Matrix,
    ScalarTile,
    TensorTile,
    Tile,
)
from zyxc.compiler.backends.cuda.emit.access import Access, runs_along
from zyxc.compiler.backends.cuda.emit.writer import WARP
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, ceil_div, fixed
from zyxc.compiler.kernel.description import Kernel, Load, Product

_K = TypeVar("_K")


@dataclass(frozen=True)
class Tiling:
    """The tiles' rows are the lines that a block keeps. A thread has the same ones in both, and a row has one warp."""

    score_tile: Tile
    result_tile: Tile
    """If it is narrower than the results, each block has one part of their features."""
    slab: int
    """If it holds the whole depth, the operands of the lines that are kept stay in shared memory."""
    loads_ahead: bool
    """Whether the two swept operands have a place each, so that one is loaded while the other is multiplied."""
    stages_masks: bool
    """Whether arrays with an element for each score pass through shared memory, so as to be read in whole sectors."""
    may_copy_ahead: bool
    """Whether the GPU has asynchronous copies."""


class StagedOperand(NamedTuple):
    """A tile of a value in shared memory, in the order in which it lies in global memory."""

    loader: OperandLoader
    matrix: Matrix


class SweepLayout:
    """For the blocks that keep some lines of the loop `kept`, and sweep along the other loop of the scores."""

    def __init__(self, kernel: Kernel, tiling: Tiling, kept: Symbol, memory: str = "") -> None:
        parts, self._kernel, self.tiling, self.memory = kernel.attention, kernel, tiling, memory
        self.swept_loop = swept = parts.columns if kept == parts.rows else parts.rows
        self.tiles = ceil_div(swept.extent, tiling.score_tile.columns)
        self.is_resident = tiling.slab >= fixed(parts.depth.extent)
        self.nbytes = 0
        # In this order a gradient's sweep is done with one operand before its last use of the other.
        self.scores = parts.scores[::-1]
        self.results = tuple(each for each in parts.results[::-1] if each.over == swept)

        lines, steps = tiling.score_tile.rows, tiling.score_tile.columns
        self.kept: dict[Product, StagedOperand] = {}
        self.swept: dict[Product, StagedOperand] = {}
        for product in self.scores:
            ids = {parts.rows: product.left, parts.columns: product.right}
            matrix = Matrix(self.dtype(product), lines, tiling.slab)
            self.kept[product] = self._operand(ids[kept], kept, parts.depth, matrix)
            self.swept[product] = self._operand(ids[swept], swept, parts.depth, replace(matrix, lines=steps))
        for product in self.results:
            matrix = Matrix(self.dtype(product), tiling.result_tile.columns, steps, is_transposed=True)
            self.swept[product] = self._operand(product.right, parts.features, swept, matrix)
        masks = {
            id: self._operand(id, kept, swept, Matrix(load.dtype, lines, steps))
            for id, load in (mask_loads(kernel) if tiling.stages_masks else {}).items()
        }
        self._share_loads()
        self.masks = self._placed(masks, take_turns=False)
        self.kept = self._placed(self.kept, take_turns=not self.is_resident)
        self.swept = self._placed(self.swept, take_turns=not tiling.loads_ahead)

        has_scalar_result = not all(self.dtype(each).is_half for each in self.results)
        weights = Matrix(sum_dtype_of(kernel), lines if has_scalar_result else 0, steps)
        self.weights = weights.placed(memory, self.nbytes)
        """Only tensor cores can take them from the registers in which they were computed."""
        self.nbytes += weights.nbytes

    def dtype(self, product: Product) -> DType:
        """Of a product's operands in shared memory."""
        operands = (product.right,) if product in self.results else (product.left, product.right)
        half = common_half(self._kernel, operands) if isinstance(self.tiling.score_tile, TensorTile) else None
        return half or sum_dtype_of(self._kernel)

    def tile(self, product: Product) -> Tile:
        tile = self.tiling.result_tile if product in self.results else self.tiling.score_tile
        if isinstance(tile, TensorTile) and not self.dtype(product).is_half:
            return _ScalarFragments(tile.rows, tile.columns, 8 * tile.down, 4, 1, runs=(1, 2))
        return tile

    def right(self, product: Product) -> Matrix:
        """A product's swept operand, which may have been loaded as that of another."""
        loader, matrix = self.swept[product]
        if loader.steps == product.over:
            return matrix
        return replace(matrix, lines=matrix.steps, steps=matrix.lines, is_transposed=not matrix.is_transposed)

    def _operand(self, id: int, lines: Symbol, steps: Symbol, matrix: Matrix) -> StagedOperand:
        loader = OperandLoader(self._kernel, id, lines, steps, self.tiling.may_copy_ahead)
        return StagedOperand(loader, replace(matrix, is_transposed=loader.is_transposed))

    def _share_loads(self) -> None:
        """A gradient's swept operands are those of its scores too. One load serves both, if it is of whole lines."""
        tiling = self.tiling
        is_whole = tiling.slab == tiling.result_tile.columns == self._kernel.attention.depth.extent
        if not (tiling.loads_ahead and is_whole):
            return
        loaded = {(each.right, self.dtype(each)): self.swept[each] for each in self.results}
        for product in self.scores:
            own = self.swept[product]
            self.swept[product] = loaded.get((own.loader.id, own.matrix.dtype), own)

    def _placed(self, operands: dict[_K, StagedOperand], take_turns: bool) -> dict[_K, StagedOperand]:
        start, placed = self.nbytes, {}
        for operand in distinct(operands.values()):
            offset = start if take_turns else self.nbytes
            placed[operand] = operand._replace(matrix=operand.matrix.placed(self.memory, offset))
            self.nbytes = max(self.nbytes, offset + operand.matrix.nbytes)
        return {key: placed[operand] for key, operand in operands.items()}


@dataclass(frozen=True)
class _ScalarFragments(ScalarTile):
    """For a product with a float32 operand beside others on the tensor cores. Its sums lie as theirs do."""

    def row(self, i: str) -> str:
        return f"{THREAD} / {WARP} * {FRAGMENT} + {i} * 8 + {THREAD} % {WARP} / 4"


def sum_dtype_of(kernel: Kernel) -> DType:
    """Attention does all its arithmetic in this."""
    return kernel.values[kernel.attention.scores[0].total].dtype


def mask_loads(kernel: Kernel) -> dict[int, Load]:
    """Those of masks and biases that vary along both loops of the scores, and are contiguous along one."""
    loops = (kernel.attention.rows, kernel.attention.columns)
    return {
        id: load
        for id, load in kernel.loads.items()
        if kernel.varies_with[id].issuperset(loops)
        and not kernel.needs[id]
        and any(runs_along(load.index, loop) for loop in loops)
    }


def vector_lanes(kernel: Kernel, id: int, loop: Symbol, length: int) -> int:
    """Of the longest vectors in which a value can be read along so much of a loop."""
    reads = [Access.reading(x) for each, x in kernel.loads_of(id).items() if loop in kernel.varies_with[each]]
    widest = max((each.dtype for each in reads), key=lambda dtype: dtype.itemsize, default=DType.BOOL)
    return staged_lanes(kernel, reads, loop, length, widest)


def distinct(operands: Iterable[StagedOperand]) -> list[StagedOperand]:
    return list(dict.fromkeys(operands))
