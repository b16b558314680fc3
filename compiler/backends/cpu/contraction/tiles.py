"""A tile of sums that stays in vector registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.scratch import Matrix
from zyxc.compiler.backends.cpu.math.elementary import multiply_add


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def multiply_tile(
    tile: Tile,
    target: Matrix,
    steps: Reg,
    left: Callable[[int, Reg], Reg],
    right: Callable[[Reg, int], Reg],
    adds: Reg,
    each_step: Callable[[Reg], None] = lambda step: None,
    accumulate: Callable[[Reg, Reg, Reg], Reg] = multiply_add,
) -> None:
    """Stores the sums of `left(row, step) * right(step, vector)` at `target`, or adds them there if `adds`."""
    f = steps.function
    zero = f.literal(0, target.element).stretch(tile.lanes)
    with f.loop(0, steps, [zero] * (tile.rows * tile.vectors), is_hot=True) as step:
        vectors = [right(step.index, vector) for vector in range(tile.vectors)]
        sums, updated = iter(step.carried), []
        for row in range(tile.rows):
            factor = left(row, step.index)
            updated += [accumulate(factor, vector, next(sums)) for vector in vectors]
        each_step(step.index)
        step.carried = updated
    for position, total in enumerate(step.carried):
        row, column = divmod(position * tile.lanes, tile.columns)
        if adds.number != 0:
            total = adds.select(target.load(row, column, tile.lanes) + total, total)
        target.store(row, column, total)
