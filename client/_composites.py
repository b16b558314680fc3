"""Operations that several front ends need, and that are no op of a graph.json.

Each is given `op`, its caller's way to apply one of zyxc's ops, and so serves Tensors and a builder's values alike.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from zyxc.compiler.ir.dtypes import DType

T = TypeVar("T")

SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}
"""A random fraction with no more bits than these is exact, and so never rounds to 1."""


def truncated_quotient(op: Callable[..., T], x: T, y: T) -> T:
    """The quotient of integers, rounded toward zero."""
    floor = op("floor_divide", x, y)
    return op("where", _floor_differs(op, x, y), op("add", floor, 1), floor)


def truncated_remainder(op: Callable[..., T], x: T, y: T, dtype: DType) -> T:
    """C's `fmod` and `%`: the remainder with the sign of the dividend."""
    if dtype.is_float:
        return op("copysign", op("remainder", op("abs", x), op("abs", y)), x)
    remainder = op("remainder", x, y)
    return op("where", _floor_differs(op, x, y), op("subtract", remainder, y), remainder)


def _floor_differs(op: Callable[..., T], x: T, y: T) -> T:
    """Where a quotient of integers rounds down to another number than it truncates to."""
    is_negative = op("not_equal", op("less", x, 0), op("less", y, 0))
    return op("logical_and", op("not_equal", op("remainder", x, y), 0), is_negative)


def round_to_decimals(op: Callable[..., T], x: T, decimals: int) -> T:
    if decimals == 0:
        return op("round", x)
    # The scale is never a negative power, since no float holds one exactly.
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return op(back, op("round", op(there, x, scale)), scale)


def scatter_extremes(op: Callable[..., T], extreme: str, x: T, places: T, values: Any) -> T:
    """The vector `x`, with the `maximum` or the `minimum` of the values for each of `places` written there."""
    # The last write to a place wins, so the extreme goes last, and NaN after it.
    mirror = "negative" if values.dtype.is_float else "bitwise_invert"
    order = op("argsort", values if extreme == "maximum" else op(mirror, values))
    return op("scatter", x, op("take", places, order), op("take", values, order))
