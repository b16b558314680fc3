"""Rough prices of elementwise primitives, in plain vector instructions, for estimates and for sizing tasks."""

from collections.abc import Iterable

from zyxc.compiler.ir.sizes import Size, product, typical
from zyxc.compiler.kernel.description import Apply, Kernel, Loops, Operand

COSTLY = 8
"""From this price up, keeping a value is cheaper than computing it again."""

_PRICES = {
    "pad": 6,
    "divide": 8,
    "sqrt": 10,
    "nextafter": 10,
    "exp": 16,
    "expm1": 24,
    "tanh": 26,
    "erf": 30,
    "pow": 140,
    "log": 26,
    "log2": 26,
    "log1p": 38,
    "log10": 70,
    "sin": 34,
    "cos": 34,
    "tan": 44,
    "hypot": 40,
    **dict.fromkeys(("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"), 60),
    **dict.fromkeys(("floor_divide", "remainder"), 400),
}


def op_cost(op: str) -> int:
    return _PRICES.get(op, 1)


def volume(loops: Loops) -> Size:
    return product(loop.extent for loop in loops)


def points(loops: Loops) -> int:
    return typical(volume(loops))


def body_cost(kernel: Kernel) -> int:
    """The price of computing each of a kernel's values, and making each of its stores, once."""
    return len(kernel.stores) + sum(op_cost(v.op) if isinstance(v, Apply) else 1 for v in kernel.values)


def nbytes(operands: Iterable[Operand]) -> int:
    return sum(typical(operand.elements) * operand.dtype.itemsize for operand in operands)
