"""Collects a kernel's values as they are made, and keeps equal ones as one."""

from typing import Any

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType, Scalar, from_bytes
from zyxc.compiler.ir.graph import Primitive
from zyxc.compiler.ir.sizes import Symbol
from zyxc.compiler.kernel.description import Apply, Constant, Reduce, Value


class Values:
    def __init__(self) -> None:
        self.all: list[Value] = []
        self._ids: dict[Value, int] = {}

    def add(self, value: Value) -> int:
        if value not in self._ids:
            self._ids[value] = len(self.all)
            self.all.append(value)
        return self._ids[value]

    def number(self, number: Scalar, dtype: DType) -> int:
        return self.add(Constant(dtype, np.array(number, dtype.numpy).tobytes()))

    def number_of(self, id: int) -> float | None:
        value = self.all[id]
        return float(from_bytes(value.data, value.dtype)[0]) if isinstance(value, Constant) else None

    def apply(self, op: Primitive[Any], *args: int) -> int:
        """For a primitive whose result has the dtype of its last argument."""
        return self.add(Apply(self.all[args[-1]].dtype, op, args))

    def power(self, base: int, exponent: int) -> int:
        """Two multiplies are well within what `pow` may be off by."""
        if (number := self.number_of(exponent)) not in (3, 4):
            return self.apply(prims.POW, base, exponent)
        wide = self.widen(base)
        square = self.apply(prims.MULTIPLY, wide, wide)
        power = self.apply(prims.MULTIPLY, square, wide if number == 3 else square)
        return self.cast(power, self.all[base].dtype)

    def cast(self, id: int, dtype: DType) -> int:
        return id if self.all[id].dtype is dtype else self.add(Apply(dtype, prims.ASTYPE, (id,)))

    def widen(self, id: int) -> int:
        return self.cast(id, self.all[id].dtype.widened)

    def sum_of_products(self, left: int, right: int, loop: Symbol) -> int:
        term = self.apply(prims.MULTIPLY, left, right)
        return self.add(Reduce(self.all[term].dtype, prims.SUM, term, (loop,)))
