"""Rough prices of kernels, in plain vector instructions and in bytes, for estimates and for sizing tasks."""

from collections.abc import Iterable

from zyxc.compiler.ir.sizes import Size, product, typical
from zyxc.compiler.kernel.description import Apply, Kernel, Loops, Operand

COSTLY = 8
"""From this price up, keeping a value is cheaper than computing it again."""


def volume(loops: Loops) -> Size:
    return product(loop.extent for loop in loops)


def points(loops: Loops) -> int:
    return typical(volume(loops))


def body_cost(kernel: Kernel) -> int:
    """The price of computing each of a kernel's values, and making each of its stores, once."""
    return len(kernel.stores) + sum(v.op.cost if isinstance(v, Apply) else 1 for v in kernel.values)


def nbytes(operands: Iterable[Operand]) -> int:
    return sum(typical(operand.elements) * operand.dtype.itemsize for operand in operands)
