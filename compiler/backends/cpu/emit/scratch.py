"""Hands out a task's scratch memory, as rows of numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from zyxc.compiler.backends.cpu.emit import numbers
from zyxc.compiler.backends.cpu.emit.emitter import Reg, hoisting_order
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, ceil_div, round_up
from zyxc.compiler.plan import ALIGNMENT


@dataclass(frozen=True)
class Matrix:
    start: Reg
    element: str
    stride: int

    def at(self, row: Reg | int, column: Reg | int) -> Reg:
        zero = self.start.function.literal(0)
        steps = sorted([(zero + row) * self.stride, zero + column], key=hoisting_order)
        return self.start.offset(self.element, steps[0]).offset(self.element, steps[1])

    def load(self, row: Reg | int, column: Reg | int, lanes: int = 1) -> Reg:
        return self.start.function.load(self.at(row, column), self.element, lanes)

    def store(self, row: Reg | int, column: Reg | int, value: Reg) -> None:
        self.start.function.store(self.at(row, column), value)

    def shifted(self, row: Reg | int, column: Reg | int) -> Matrix:
        zero = self.start.function.literal(0)
        if (zero + row).number == (zero + column).number == 0:
            return self
        return replace(self, start=self.at(row, column))


class Scratch:
    def __init__(self, origin: Point) -> None:
        self._origin = origin
        self.nbytes: Size = 0

    def take(self, nbytes: Size) -> Reg:
        start = self._origin.f.scratch.offset("i8", self._origin.index(self.nbytes))
        self.nbytes += round_up(nbytes, ALIGNMENT)
        return start

    def row(self, length: Size, dtype: DType) -> Matrix:
        return Matrix(self.take(length * dtype.widened.itemsize), numbers.register_element(dtype), 0)

    def matrix(self, rows: Size, columns: int, dtype: DType) -> Matrix:
        """Rows of more than a few cache lines are an odd number of them apart, so that they share no cache sets."""
        lines = ceil_div(columns * dtype.itemsize, ALIGNMENT)
        row_bytes = (lines if lines <= 4 else lines | 1) * ALIGNMENT
        start = self.take(rows * row_bytes)
        return Matrix(start, numbers.register_element(dtype), row_bytes // dtype.itemsize)
