"""Indices, numbers and elementwise primitives as C++ expressions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType, Scalar, from_bytes, integer_between
from zyxc.compiler.ir.graph import Accuracy, Primitive
from zyxc.compiler.ir.sizes import Atom, Quotient, Size, Symbol, never_negative, terms

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_FUNCTIONS = (
    *(op for op in prims.PRIMITIVES.values() if op.accuracy is Accuracy.APPROXIMATE),
    *(prims.FLOOR, prims.CEIL, prims.TRUNC, prims.SQRT, prims.COPYSIGN, prims.NEXTAFTER),
)
"""The primitives that have the same name in C++."""
_COMMON = {
    prims.WHERE: "{0} ? {1} : {2}",
    prims.LESS: "{0} < {1}",
    prims.LESS_EQUAL: "{0} <= {1}",
    prims.EQUAL: "{0} == {1}",
    prims.MAXIMUM: "{0} < {1} ? {1} : {0}",
    prims.MINIMUM: "{1} < {0} ? {1} : {0}",
}
# The intrinsics are never fused into a multiply-add, so a value rounds alike in every kernel that computes it.
_FLOAT = {
    **_COMMON,
    **{op: f"{op}({{args}})" for op in _FUNCTIONS},
    prims.ADD: "__{prefix}add_rn({args})",
    prims.SUBTRACT: "__{prefix}sub_rn({args})",
    prims.MULTIPLY: "__{prefix}mul_rn({args})",
    prims.DIVIDE: "{0} / {1}",
    prims.NEGATIVE: "-{0}",
    prims.ABS: "fabs({0})",
    prims.ROUND: "rint({0})",
    prims.FLOOR_DIVIDE: "float_floor_divide({args})",
    prims.REMAINDER: "float_remainder({args})",
    prims.MAXIMUM: "{0} < {1} || {1} != {1} ? {1} : {0}",
    prims.MINIMUM: "{1} < {0} || {1} != {1} ? {1} : {0}",
}
# Arithmetic is unsigned, where C++ lets it wrap.
_UNSIGNED = {
    **_COMMON,
    prims.ADD: "({wrapping}){0} + {1}",
    prims.SUBTRACT: "({wrapping}){0} - {1}",
    prims.MULTIPLY: "({wrapping}){0} * {1}",
    prims.NEGATIVE: "0 - ({wrapping}){0}",
    prims.FLOOR_DIVIDE: "{1} ? {0} / {1} : 0",
    prims.REMAINDER: "{1} ? {0} % {1} : 0",
    prims.POW: "integer_power({args})",
    prims.BITWISE_AND: "{0} & {1}",
    prims.BITWISE_OR: "{0} | {1}",
    prims.BITWISE_XOR: "{0} ^ {1}",
    prims.BITWISE_LEFT_SHIFT: "({wrapping}){1} < {bits} ? ({wrapping}){0} << {1} : 0",
    prims.BITWISE_RIGHT_SHIFT: "({wrapping}){1} < {bits} ? {0} >> {1} : 0",
}
_SIGNED = {
    **_UNSIGNED,
    prims.ABS: "{0} < 0 ? 0 - ({wrapping}){0} : {0}",
    prims.FLOOR_DIVIDE: "signed_floor_divide({args})",
    prims.REMAINDER: "signed_remainder({args})",
    prims.BITWISE_RIGHT_SHIFT: "{0} >> (({wrapping}){1} < {bits} ? {1} : {bits} - 1)",
}


def register_type(dtype: DType) -> str:
    if dtype.is_float:
        return "double" if dtype is DType.FLOAT64 else "float"
    if dtype is DType.BOOL:
        return "bool"
    return {"u": "unsigned ", "i": "signed " * (dtype.bits == 8)}[dtype.kind] + _INTEGERS[dtype.bits]


def memory_type(dtype: DType) -> str:
    if dtype.is_half:
        return "unsigned short"
    return "unsigned char" if dtype is DType.BOOL else register_type(dtype)


def pack_type(dtype: DType, lanes: int) -> str:
    return f"Pack<{memory_type(dtype)}, {lanes}>"


def from_memory(x: str, dtype: DType) -> str:
    return f"from_{dtype}({x})" if dtype.is_half else x


def to_memory(x: str, dtype: DType) -> str:
    return f"to_{dtype}({x})" if dtype.is_half else x


def constant(data: bytes, dtype: DType) -> str:
    bits = int.from_bytes(from_bytes(data, dtype).astype(dtype.widened.numpy).tobytes(), "little")
    if dtype is DType.FLOAT64:
        return f"__longlong_as_double((long long){bits:#x}ULL)"
    return f"__uint_as_float({bits:#x}U)" if dtype.is_float else f"({register_type(dtype)}){bits:#x}ULL"


def number(value: Scalar, dtype: DType) -> str:
    return constant(np.array(value, dtype.numpy).tobytes(), dtype)


def divide(dividend: str, op: str, divisor: str, *, wide: bool) -> str:
    """For `/` or `%` of what is not negative. Unsigned division takes fewer instructions."""
    signed, unsigned = ("long long", "unsigned long long") if wide else ("int", "unsigned")
    return f"({signed})(({unsigned})({dividend}) {op} ({divisor}))"


def index(size: Size, name: Callable[[Symbol], str], *, wide: bool) -> str:
    """In `long long` if `wide`, and else in `int`."""
    suffix = "LL" * wide

    def atom(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        dividend, divisor = (index(part, name, wide=wide) for part in (atom.dividend, atom.divisor))
        is_quotient = isinstance(atom, Quotient)
        if never_negative(atom.dividend):
            return divide(dividend, "/" if is_quotient else "%", divisor, wide=wide)
        return f"signed_{'floor_divide' if is_quotient else 'remainder'}({dividend}, {divisor})"

    products = (
        " * ".join([*map(atom, monomial), *[f"{factor}{suffix}"] * (factor != 1 or not monomial)])
        for monomial, factor in terms(size)
    )
    return " + ".join(products) or f"0{suffix}"


def apply(op: Primitive[Any], args: Sequence[str], source: DType, result: DType) -> str:
    """`args` are names, and `source` is the dtype of the last."""
    if op is prims.ASTYPE:
        value = _convert(args[0], source, result)
    elif op is prims.NEXTAFTER and source.is_half:
        value = _next_half(args[0], args[1], source)
    else:
        table = _FLOAT if source.is_float else _SIGNED if source.kind == "i" else _UNSIGNED
        value = table[op].format(
            *args,
            args=", ".join(args),
            prefix="d" if source is DType.FLOAT64 else "f",
            wrapping="unsigned long long" if source.bits == 64 else "unsigned",
            bits=source.bits,
        )
    return from_memory(to_memory(value, result), result)


def _next_half(x: str, y: str, dtype: DType) -> str:
    stepped = from_memory(f"half_after({to_memory(x, dtype)}, {x}, {y})", dtype)
    # NumPy returns the first of two equal float16 values, and the second for the other dtypes.
    equal = x if dtype is DType.FLOAT16 else y
    return f"{x} != {x} || {y} != {y} ? {x} + {y} : {x} == {y} ? {equal} : {stepped}"


def _convert(x: str, source: DType, target: DType) -> str:
    if source.is_float and target is DType.UINT64:
        return f"{x} >= 0x1p63 && {x} < 0x1p64 ? (unsigned long long){x} : to_int64({x})"
    if source.is_float and target.is_integer:
        return f"to_{integer_between(target)}({x})"
    if source is DType.FLOAT64 and target.is_half:
        return f"narrow_to_odd({x})"
    return f"({register_type(target)}){x}"
