"""The elementwise primitives as LLVM instructions, with NumPy's results in every corner and no traps."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from zyxc.compiler.backends.cpu.emit import numbers
from zyxc.compiler.backends.cpu.emit.emitter import Reg, aligned
from zyxc.compiler.backends.cpu.math import elementary, hyperbolic, trigonometry
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Accuracy, Primitive


def apply(op: Primitive[Any], args: Sequence[Reg], source: DType, result: DType) -> Reg:
    """`source` is the dtype of the last argument."""
    if op is prims.ASTYPE:
        return numbers.convert(args[0], source, result)
    if op is prims.NEXTAFTER:
        return _next_after(args[0], args[1], source)
    table = _FLOAT if source.is_float else _SIGNED if source.kind == "i" else _UNSIGNED
    value = table[op](*args)
    return value if op.accuracy is Accuracy.EXACT else numbers.round_to(value, result)


def _float_extreme(beaten: Reg, x: Reg, y: Reg) -> Reg:
    return y.is_nan().select(y, beaten.select(y, x))


def _float_divmod(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    rest = elementary.fmod(x, y)
    wraps = rest.compare("une", 0.0) & ((y < 0.0) ^ (rest < 0.0))
    exact = (x - rest) / y
    exact = wraps.select(exact - 1.0, exact)
    floor = exact.intrinsic("floor")
    quotient = (exact - floor > 0.5).select(floor + 1.0, floor)
    quotient = exact.equals(0.0).select(x.like(0.0).intrinsic("copysign", x / y), quotient)
    remainder = rest.equals(0.0).select(x.like(0.0).intrinsic("copysign", y), wraps.select(rest + y, rest))
    return y.equals(0.0).select(x / y, quotient), remainder


def _signed_divmod(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    traps = y.equals(0) | y.equals(-1)
    # LLVM turns a division into a multiplication only if it sees the constant.
    divisor = y if y.number not in (None, 0, -1) else (~traps).select(y, 1)
    quotient = _truncated_quotient(x, divisor, signed=True)
    rest = x - quotient * divisor
    wraps = rest.compare("ne", 0) & (rest ^ divisor < 0)
    return traps.select(x * y, wraps.select(quotient - 1, quotient)), wraps.select(rest + divisor, rest)


def _unsigned_divmod(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    divisor = y if y.number else y.intrinsic("umax", 1)
    quotient = _truncated_quotient(x, divisor, signed=False)
    return y.compare("ne", 0).select(quotient, 0), x - quotient * divisor


def _truncated_quotient(x: Reg, y: Reg, *, signed: bool) -> Reg:
    """Vector units divide only floats. With bits to spare, their quotient never rounds up to a whole number."""
    if _bits(x) > 32:
        return x.binary("sdiv" if signed else "udiv", y)
    sign, element = "s" if signed else "u", "double" if _bits(x) == 32 else "float"
    return (x.cast(f"{sign}itofp", element) / y.cast(f"{sign}itofp", element)).cast(f"fpto{sign}i", x.element)


def _integer_power(x: Reg, y: Reg) -> Reg:
    with x.function.loop(0, _bits(x), aligned(x.like(1), x, y)) as squaring:
        result, base, exponent = squaring.carried
        result = (exponent & 1).equals(1).select(result * base, result)
        squaring.carried = [result, base * base, exponent.binary("lshr", 1)]
    return squaring.carried[0]


def _shift(opcode: str, x: Reg, y: Reg) -> Reg:
    """A count that is negative or too large shifts every bit out."""
    if opcode == "ashr":
        return x >> y.intrinsic("umin", _bits(x) - 1)
    return y.compare("ult", _bits(x)).select(x.binary(opcode, y), 0)


def _next_after(x: Reg, y: Reg, dtype: DType) -> Reg:
    integer = f"i{dtype.bits}"
    bits, toward = (numbers.to_memory(value, dtype).cast("bitcast", integer) for value in (x, y))
    smallest = (toward & 1 << dtype.bits - 1) | 1
    stepped = x.equals(0.0).select(smallest, ((x < y) ^ (x < 0.0)).select(bits + 1, bits - 1))
    result = numbers.from_memory(stepped.cast("bitcast", numbers.memory_element(dtype)), dtype)
    # NumPy returns the first of two equal float16 values, and the second for the other dtypes.
    equal = x if dtype is DType.FLOAT16 else y
    return x.compare("uno", y).select(x + y, x.equals(y).select(equal, result))


def _bits(x: Reg) -> int:
    return int(x.element[1:])


_Table = dict[Primitive[Any], Callable[..., Reg]]


def _of_the_same_name(module: ModuleType, *ops: Primitive[Any]) -> _Table:
    return {op: getattr(module, op.name) for op in ops}


_COMMON: _Table = {
    prims.WHERE: Reg.select,
    prims.NEGATIVE: Reg.__neg__,
    prims.ADD: Reg.__add__,
    prims.SUBTRACT: Reg.__sub__,
    prims.MULTIPLY: Reg.__mul__,
    prims.EQUAL: Reg.equals,
}
_FLOAT: _Table = {
    **_COMMON,
    **_of_the_same_name(elementary, prims.EXP, prims.EXPM1, prims.TANH, prims.ERF, prims.HYPOT),
    **_of_the_same_name(elementary, prims.LOG, prims.LOG1P, prims.LOG2, prims.LOG10),
    **_of_the_same_name(
        trigonometry, prims.SIN, prims.COS, prims.TAN, prims.ASIN, prims.ACOS, prims.ATAN, prims.ATAN2
    ),
    **_of_the_same_name(hyperbolic, prims.SINH, prims.COSH, prims.ASINH, prims.ACOSH, prims.ATANH),
    prims.POW: elementary.power,
    prims.DIVIDE: Reg.__truediv__,
    prims.FLOOR_DIVIDE: lambda x, y: _float_divmod(x, y)[0],
    prims.REMAINDER: lambda x, y: _float_divmod(x, y)[1],
    prims.MAXIMUM: lambda x, y: _float_extreme(x < y, x, y),
    prims.MINIMUM: lambda x, y: _float_extreme(y < x, x, y),
    prims.LESS: Reg.__lt__,
    prims.LESS_EQUAL: lambda x, y: x.compare("ole", y),
    prims.ABS: lambda x: x.intrinsic("fabs"),
    prims.COPYSIGN: lambda x, y: x.intrinsic("copysign", y),
    prims.FLOOR: lambda x: x.intrinsic("floor"),
    prims.CEIL: lambda x: x.intrinsic("ceil"),
    prims.TRUNC: lambda x: x.intrinsic("trunc"),
    prims.ROUND: lambda x: x.intrinsic("rint"),
    prims.SQRT: lambda x: x.intrinsic("sqrt"),
}
_INTEGER: _Table = {
    **_COMMON,
    prims.POW: _integer_power,
    prims.BITWISE_AND: Reg.__and__,
    prims.BITWISE_OR: Reg.__or__,
    prims.BITWISE_XOR: Reg.__xor__,
    prims.BITWISE_LEFT_SHIFT: partial(_shift, "shl"),
}
_SIGNED: _Table = {
    **_INTEGER,
    prims.ABS: lambda x: (x < 0).select(-x, x),
    prims.FLOOR_DIVIDE: lambda x, y: _signed_divmod(x, y)[0],
    prims.REMAINDER: lambda x, y: _signed_divmod(x, y)[1],
    prims.MAXIMUM: lambda x, y: x.intrinsic("smax", y),
    prims.MINIMUM: lambda x, y: x.intrinsic("smin", y),
    prims.LESS: Reg.__lt__,
    prims.LESS_EQUAL: lambda x, y: x.compare("sle", y),
    prims.BITWISE_RIGHT_SHIFT: partial(_shift, "ashr"),
}
_UNSIGNED: _Table = {
    **_INTEGER,
    prims.FLOOR_DIVIDE: lambda x, y: _unsigned_divmod(x, y)[0],
    prims.REMAINDER: lambda x, y: _unsigned_divmod(x, y)[1],
    prims.MAXIMUM: lambda x, y: x | y if x.element == "i1" else x.intrinsic("umax", y),
    prims.MINIMUM: lambda x, y: x & y if x.element == "i1" else x.intrinsic("umin", y),
    prims.LESS: lambda x, y: x.compare("ult", y),
    prims.LESS_EQUAL: lambda x, y: x.compare("ule", y),
    prims.BITWISE_RIGHT_SHIFT: partial(_shift, "lshr"),
}
