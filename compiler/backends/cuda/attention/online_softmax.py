"""A thread's share of a softmax's weighted sums, which takes in scores, and other such shares, a few at a time.

The sums of a row are relative to its highest score so far, and decay whenever that rises.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zyxc.compiler.backends.cuda.contraction.tiles import unrolled
from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Primitive


class OnlineSoftmax:
    """Each row of the array `sums` has those of its features, then the total of its weights and its highest score."""

    def __init__(self, w: Writer, dtype: DType, rows: int, features: int) -> None:
        self._w, self._dtype, self._rows, self._features = w, dtype, rows, features
        self.type, self.lowest = expressions.register_type(dtype), expressions.number(-math.inf, dtype)
        self.sums, self.slots = w.fresh("sums"), rows * (features + 2)
        w.wants_registers = True
        w.line(f"{self.type} {self.sums}[{rows}][{features + 2}];")
        self.clear()

    def total(self, i: str) -> str:
        return f"{self.sums}[{i}][{self._features}]"

    def highest(self, i: str) -> str:
        return f"{self.sums}[{i}][{self._features + 1}]"

    def clear(self) -> None:
        with self._each_slot() as (i, j):
            self._w.line(f"{self.sums}[{i}][{j}] = {j} > {self._features} ? {self.lowest} : 0;")

    def weigh(self, i: str, scores: str, count: int, lanes: int = 1) -> None:
        """Turns an array of a row's scores into weights, and adds them to its total. So many `lanes` share the row."""
        w = self._w
        rising = w.variable(self.type, self.highest(i), "rising")
        with unrolled(w, count) as j:
            w.line(f"{rising} = {_apply(prims.MAXIMUM, [rising, f'{scores}[{j}]'], self._dtype)};")
        shift = self._rise(i, across_lanes(w, prims.MAXIMUM, rising, self._dtype, lanes))
        with unrolled(w, count) as j:
            w.line(f"{scores}[{j}] = exp({scores}[{j}] - {shift});")
            w.line(f"{self.total(i)} += {scores}[{j}];")

    def store(self, place: Callable[[str], str]) -> None:
        """`place` names the memory of the slot with a given number."""
        with self._each_slot() as (i, j):
            self._w.line(f"{place(self._slot(i, j))} = {self.sums}[{i}][{j}];")

    def merge(self, read: Callable[[str], str]) -> None:
        """Takes in a share of other columns, whose slots were stored."""
        w = self._w
        with unrolled(w, self._rows) as i:
            other = w.variable(self.type, read(self._slot(i, str(self._features + 1))), "other")
            rising = w.variable(self.type, _apply(prims.MAXIMUM, [self.highest(i), other], self._dtype))
            factor = w.let(self.type, f"exp({other} - {self._rise(i, rising)})", "factor")
            with unrolled(w, self._features + 1) as j:
                w.line(f"{self.sums}[{i}][{j}] += {factor} * {read(self._slot(i, j))};")

    def final_total(self, i: str, lanes: int = 1) -> str:
        """A row whose scores are all minus infinity gets NaN, as it would from `exp(score - highest)`."""
        w = self._w
        total = across_lanes(w, prims.ADD, self.total(i), self._dtype, lanes)
        is_defined = f"{self.highest(i)} > {self.lowest} || {w.size(w.kernel.attention.columns.extent)} == 0"
        return w.variable(self.type, f"{is_defined} ? {total} : {expressions.number(math.nan, self._dtype)}")

    def _rise(self, i: str, highest: str) -> str:
        """Gives what to subtract from the row's scores. While all are masked, that makes their weights 0, not NaN."""
        w = self._w
        shift = w.variable(self.type, f"{highest} == {self.lowest} ? 0 : {highest}", "shift")
        decay = w.variable(self.type, f"exp({self.highest(i)} - {shift})", "decay")
        w.line(f"{self.highest(i)} = {highest};")
        with unrolled(w, self._features + 1) as j:
            w.line(f"{self.sums}[{i}][{j}] *= {decay};")
        return shift

    def _slot(self, i: str, j: str) -> str:
        return f"({i} * {self._features + 2} + {j})"

    @contextmanager
    def _each_slot(self) -> Iterator[tuple[str, str]]:
        with unrolled(self._w, self._rows) as i, unrolled(self._w, self._features + 2) as j:
            yield i, j


def across_lanes(w: Writer, op: Primitive[Any], value: str, dtype: DType, lanes: int) -> str:
    """Gives each of so many neighbouring lanes of a warp what `op` makes of all their values."""
    type = expressions.register_type(dtype)
    result = w.variable(type, value)
    for bit in range(lanes.bit_length() - 1):
        other = w.variable(type, f"__shfl_xor_sync(~0u, {result}, {1 << bit})", "other")
        w.line(f"{result} = {_apply(op, [result, other], dtype)};")
    return result


def _apply(op: Primitive[Any], args: Sequence[str], dtype: DType) -> str:
    return expressions.apply(op, args, dtype, dtype)
