"""Works out from a score's expression where a mask hides it, without computing the score."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Primitive
from zyxc.compiler.kernel.description import Apply, Lookup, Reduce, arguments
from zyxc.compiler.kernel.values import Values


class Masks:
    """Each method gives a bool value that needs none of `products`, or None where that would be false."""

    def __init__(self, values: Values, products: Collection[int]) -> None:
        self._values = values
        self._unknown: set[int] = set(products)
        for id, value in enumerate(values.all):
            if isinstance(value, Apply | Lookup | Reduce) and not self._unknown.isdisjoint(arguments(value)):
                self._unknown.add(id)
        self.is_minus_infinity = cache(self._is_minus_infinity)
        self.is_zero = cache(self._is_zero)

    def all_zero(self, ids: Sequence[int]) -> int | None:
        found = [self.is_zero(id) for id in ids]
        while len(found) > 1:
            found.append(self._both(found.pop(), found.pop()))
        return found[0]

    def _is_minus_infinity(self, id: int) -> int | None:
        values = self._values
        if not values.all[id].dtype.is_float:
            return None
        if (number := values.number_of(id)) is not None:
            return self._truth(number == float("-inf"))
        if id not in self._unknown:
            lowest = values.number(float("-inf"), values.all[id].dtype)
            return values.add(Apply(DType.BOOL, prims.EQUAL, (id, lowest)))
        match self._operation(id):
            case prims.WHERE, (condition, x, y) if condition not in self._unknown:
                return self._choose(condition, self.is_minus_infinity(x), self.is_minus_infinity(y))
            case prims.ADD, (x, y):
                return self._either(self.is_minus_infinity(x), self.is_minus_infinity(y))
            case (prims.SUBTRACT, (x, _)) | (prims.ASTYPE, (x,)):
                return self.is_minus_infinity(x)
            case prims.MULTIPLY | prims.DIVIDE, (x, y) if (values.number_of(y) or 0) > 0:
                return self.is_minus_infinity(x)
            case prims.MULTIPLY | prims.DIVIDE, (x, y) if (
                y not in self._unknown and values.number_of(y) is None
            ):
                hidden = self.is_minus_infinity(x)
                return None if hidden is None else self._both(hidden, self._is_positive(y))
        return None

    def _is_positive(self, id: int) -> int:
        """And finite, so that an infinity keeps its sign."""
        values = self._values
        zero, infinity = (values.number(number, values.all[id].dtype) for number in (0, float("inf")))
        tests = (values.add(Apply(DType.BOOL, prims.LESS, pair)) for pair in ((zero, id), (id, infinity)))
        return values.apply(prims.BITWISE_AND, *tests)

    def _is_zero(self, id: int) -> int | None:
        if id not in self._unknown:
            return self._truth(self._values.number_of(id) == 0)
        match self._operation(id):
            case prims.WHERE, (condition, x, y) if condition not in self._unknown:
                return self._choose(condition, self.is_zero(x), self.is_zero(y))
            case prims.EXP, (x,):
                return self.is_minus_infinity(x)
            case prims.MULTIPLY, (x, y):
                return self._either(self.is_zero(x), self.is_zero(y))
            case prims.ADD | prims.SUBTRACT, (x, y):
                return self._both(self.is_zero(x), self.is_zero(y))
            case (prims.DIVIDE, (x, _)) | (prims.NEGATIVE | prims.ASTYPE, (x,)):
                return self.is_zero(x)
        return None

    def _operation(self, id: int) -> tuple[Primitive[Any] | None, tuple[int, ...]]:
        value = self._values.all[id]
        return (value.op, value.args) if isinstance(value, Apply) else (None, ())

    def _truth(self, is_true: bool) -> int | None:
        return self._values.number(True, DType.BOOL) if is_true else None

    def _choose(self, condition: int, x: int | None, y: int | None) -> int | None:
        if x is None and y is None:
            return None
        never = self._values.number(False, DType.BOOL)
        return self._values.apply(prims.WHERE, condition, *(never if id is None else id for id in (x, y)))

    def _either(self, x: int | None, y: int | None) -> int | None:
        if x is None or y is None:
            return y if x is None else x
        return self._values.apply(prims.BITWISE_OR, x, y)

    def _both(self, x: int | None, y: int | None) -> int | None:
        return None if x is None or y is None else self._values.apply(prims.BITWISE_AND, x, y)
