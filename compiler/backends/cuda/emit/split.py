"""Shares one piece of work, such as a tile's depth, among several blocks of one launch.

Each block stores its partial results in a workspace and counts itself in. The last to arrive combines them in the order
of the parts, so the bits do not depend on which block that is. No block ever waits for another. The workspace is a
variable of the kernel's module, which is safe because all launches are on one stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir.sizes import Expr, Size, typical

Reader: TypeAlias = Callable[[str, str], str]
"""From a part's number and a place among its partial results, to an expression that reads that one."""

# `atomicInc` wraps to 0 with the last block, which leaves the count ready for the next launch.
ARRIVE = """
__device__ inline bool is_last_to_arrive(unsigned* count, unsigned blocks) {
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicInc(count, blocks - 1) == blocks - 1;
  if (is_last) __threadfence();
  return __syncthreads_or(is_last);
}
"""


@dataclass(frozen=True)
class GridSplit:
    """With named sizes, the more `units` of work a call has, the fewer parts each gets. So the workspace is bounded."""

    units: Size
    typical_parts: int = 1

    def __str__(self) -> str:
        """The end of a schedule's description."""
        return f", across {self.typical_parts} blocks" if self.typical_parts > 1 else ""

    @property
    def parts(self) -> Size:
        # Bounds cannot show that a product of named lengths is never negative, so 0 over it would not fold.
        return 1 if self.typical_parts == 1 else self._reach // (self.units + 1) + 1

    @property
    def typical_blocks(self) -> int:
        return typical(self.units) * self.typical_parts

    @property
    def most_shared(self) -> tuple[int, int]:
        """How many units have several parts at most, and how many parts those have in all."""
        return (
            (self.units, self.typical_blocks)
            if isinstance(self.units, int)
            else (self._reach, 2 * self._reach)
        )

    @contextmanager
    def blocks(self, w: Writer, steps: Size) -> Iterator[BlockShare]:
        """In the place of `w.blocks`. If a call gives a unit fewer `steps` than parts, the spare blocks do nothing."""
        if self.parts == 1:
            with w.blocks(self.units) as block:
                yield BlockShare(w, self, block, "0", "1")
            return
        with w.blocks(self.units * self.parts) as block:
            unit, part = (expressions.divide(block, op, w.size(self.parts), wide=w.is_wide) for op in "/%")
            unit, part, parts = w.integer(unit, "unit"), w.integer(part, "part"), w.size(self.parts)
            is_needed = None
            if isinstance(steps, Expr) or isinstance(self.parts, Expr):
                wanted = w.integer(f"{w.size(steps)} > 1 ? {w.size(steps)} : 1")
                parts = w.integer(f"{wanted} < {parts} ? {wanted} : {parts}", "parts")
                is_needed = f"{part} < {parts}"
            with w.only_if(is_needed):
                yield BlockShare(w, self, unit, part, parts)

    @property
    def _reach(self) -> int:
        """From this many units on, each has one part."""
        return (self.typical_parts - 1) * (typical(self.units) + 1)


@dataclass(frozen=True)
class BlockShare:
    w: Writer
    split: GridSplit
    unit: str
    part: str
    parts: str

    def steps(self, count: Size) -> tuple[str, str]:
        """The first of this block's share of `count` steps, and the end of them. The share may be empty."""
        w = self.w
        if self.split.parts == 1:
            return "0", w.size(count)
        first, end = (
            f"({w.index_type})(({self.part} + {n}LL) * {w.size(count)} / {self.parts})" for n in (0, 1)
        )
        return w.integer(first, "first"), w.integer(end, "end")

    @contextmanager
    def combined(
        self, type: str, elements: int, store: Callable[[str], None], combine: Callable[[Reader], None]
    ) -> Iterator[None]:
        """A scope that one block of each unit enters, with all its threads, once it has the unit's whole result.

        If the unit has several parts, `store` writes a block's `elements` partial results to the pointer that it is
        given, and `combine` reads those of all parts, its own too. A barrier of the block lies between the two.
        """
        w, (units, parts) = self.w, self.split.most_shared
        if self.split.parts == 1:
            yield
            return
        w.helpers["is_last_to_arrive"] = ARRIVE
        partials, counts = (
            w.workspace(type, parts * elements, "partials"),
            w.workspace("unsigned", units, "counts"),
        )
        is_last = w.variable("bool", "true", "is_last")
        with w.only_if(None if self.parts.isdigit() else f"{self.parts} > 1"):
            own = w.let(f"{type}*", f"{partials} + {self.unit} * {self.parts} * {elements}", "partials")
            store(f"({partials} + ({self.unit} * {self.parts} + {self.part}) * {elements})")
            w.line(f"{is_last} = is_last_to_arrive({counts} + {self.unit}, {self.parts});")
            with w.scope(f"if ({is_last})"):
                # Past this multiprocessor's own cache, which may hold what an earlier launch wrote.
                combine(lambda part, place: f"__ldcg({own} + ({part}) * {elements} + ({place}))")
        with w.scope(f"if ({is_last})"):
            yield
