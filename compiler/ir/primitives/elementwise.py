"""The primitives that work element by element, on operands of one type. Kinks follow PyTorch.

astype  x (dtype,)
where   condition x y
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType, convert
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.definition import Derivative, Primitive, Role, require, require_kind, wide
from zyxc.compiler.ir.symbolic import Symbolic

NEGATIVE_POWER = "integers to negative integer powers are not allowed"


def _elementwise(
    kinds: str, function: Callable[..., Any], *derivatives: Derivative | None, result: DType | None = None
) -> Primitive:
    def infer(x: TensorType, *others: TensorType) -> TensorType:
        require(all(other == x for other in others), "the operands differ", x, *others)
        require_kind(x, kinds)
        return TensorType(result or x.dtype, x.shape)

    def evaluate(*args: Array) -> Any:
        dtype = DType.of(args[0].dtype).widened
        return function(*(arg.astype(dtype.numpy, copy=False) for arg in args))

    return Primitive(Role.ELEMENTWISE, infer, evaluate, derivatives)


def _elementary(function: Callable[..., Any], *derivatives: Derivative) -> Primitive:
    """A function that libraries approximate. The reference rounds it from float64."""
    return _elementwise("f", lambda *args: function(*map(wide, args)), *derivatives)


def _where_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(x == y and condition == (DType.BOOL, x.shape), "the operands differ", condition, x, y)
    return x


def _unless(condition: Symbolic, g: Symbolic) -> Symbolic:
    return condition.select(g.like(0), g)


def _times_sign(g: Symbolic, x: Symbolic) -> Symbolic:
    return (x > 0).select(g, (x < 0).select(-g, 0))


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "i" and (y < 0).any():
        raise BadValueError(NEGATIVE_POWER)
    return np.power(wide(x), wide(y))


def _by_base(g: Symbolic, y: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
    return _unless(b.equals(0), g * b * a.apply("pow", b - 1))


def _by_exponent(g: Symbolic, y: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
    return _unless(a.equals(0).apply("bitwise_and", b >= 0), g * y * a.apply("log"))


def _share(g: Symbolic, loses: Symbolic, ties: Symbolic) -> Symbolic:
    return _unless(loses, ties.select(g * 0.5, g))


def _over_squares(g: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
    squares = a * a + b * b
    return _unless(squares.equals(0), g / squares)


def _one_less_square(x: Symbolic) -> Symbolic:
    """1 - x * x, without the cancellation near 1."""
    return (1 - x) * (1 + x)


ELEMENTWISE: dict[str, Primitive] = {
    "astype": Primitive(
        Role.ELEMENTWISE,
        lambda x, dtype: TensorType(dtype, x.shape),
        convert,
        (lambda g, y, x, dtype: g.astype(x.dtype),),
    ),
    "where": Primitive(
        Role.ELEMENTWISE,
        _where_type,
        np.where,
        (None, lambda g, y, c, a, b: c.select(g, 0), lambda g, y, c, a, b: _unless(c, g)),
    ),
    "negative": _elementwise("iuf", np.negative, lambda g, y, x: -g),
    "abs": _elementwise("if", np.abs, lambda g, y, x: _times_sign(g, x)),
    "add": _elementwise("iuf", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": _elementwise("iuf", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": _elementwise("iuf", np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": _elementwise("f", np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
    "floor_divide": _elementwise("iuf", np.floor_divide, None, None),
    "remainder": _elementwise(
        "iuf", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -(g * a.apply("floor_divide", b))
    ),
    "pow": _elementwise("iuf", _power, _by_base, _by_exponent),
    "maximum": _elementwise(
        "biuf",
        np.maximum,
        lambda g, y, a, b: _share(g, a < b, a.equals(b)),
        lambda g, y, a, b: _share(g, b < a, a.equals(b)),
    ),
    "minimum": _elementwise(
        "biuf",
        np.minimum,
        lambda g, y, a, b: _share(g, b < a, a.equals(b)),
        lambda g, y, a, b: _share(g, a < b, a.equals(b)),
    ),
    "bitwise_and": _elementwise("biu", np.bitwise_and, None, None),
    "bitwise_or": _elementwise("biu", np.bitwise_or, None, None),
    "bitwise_xor": _elementwise("biu", np.bitwise_xor, None, None),
    "bitwise_left_shift": _elementwise("iu", np.left_shift, None, None),
    "bitwise_right_shift": _elementwise("iu", np.right_shift, None, None),
    "less": _elementwise("biuf", np.less, None, None, result=DType.BOOL),
    "less_equal": _elementwise("biuf", np.less_equal, None, None, result=DType.BOOL),
    "equal": _elementwise("biuf", np.equal, None, None, result=DType.BOOL),
    "copysign": _elementwise("f", np.copysign, lambda g, y, a, b: _times_sign(_times_sign(g, a), y), None),
    "nextafter": Primitive(
        Role.ELEMENTWISE, _elementwise("f", np.nextafter).infer, np.nextafter, (lambda g, y, a, b: g, None)
    ),
    "floor": _elementwise("f", np.floor, None),
    "ceil": _elementwise("f", np.ceil, None),
    "trunc": _elementwise("f", np.trunc, None),
    "round": _elementwise("f", np.rint, None),
    "sqrt": _elementwise("f", np.sqrt, lambda g, y, x: g / (y + y)),
    "exp": _elementary(np.exp, lambda g, y, x: g * y),
    "expm1": _elementary(np.expm1, lambda g, y, x: g * x.apply("exp")),
    "log": _elementary(np.log, lambda g, y, x: g / x),
    "log1p": _elementary(np.log1p, lambda g, y, x: g / (x + 1)),
    "log2": _elementary(np.log2, lambda g, y, x: g / (x * math.log(2))),
    "log10": _elementary(np.log10, lambda g, y, x: g / (x * math.log(10))),
    "erf": _elementary(
        np.vectorize(math.erf, otypes=[np.float64]),
        lambda g, y, x: g * ((-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))),
    ),
    "sin": _elementary(np.sin, lambda g, y, x: g * x.apply("cos")),
    "cos": _elementary(np.cos, lambda g, y, x: -(g * x.apply("sin"))),
    "tan": _elementary(np.tan, lambda g, y, x: g * (y * y + 1)),
    "asin": _elementary(np.arcsin, lambda g, y, x: g / _one_less_square(x).apply("sqrt")),
    "acos": _elementary(np.arccos, lambda g, y, x: -g / _one_less_square(x).apply("sqrt")),
    "atan": _elementary(np.arctan, lambda g, y, x: g / (x * x + 1)),
    "atan2": _elementary(
        np.arctan2,
        lambda g, y, a, b: _over_squares(g, a, b) * b,
        lambda g, y, a, b: -(_over_squares(g, a, b) * a),
    ),
    "sinh": _elementary(np.sinh, lambda g, y, x: g * x.apply("cosh")),
    "cosh": _elementary(np.cosh, lambda g, y, x: g * x.apply("sinh")),
    "tanh": _elementary(np.tanh, lambda g, y, x: g * (1 - y * y)),
    "asinh": _elementary(np.arcsinh, lambda g, y, x: g / x.apply("hypot", 1)),
    "acosh": _elementary(np.arccosh, lambda g, y, x: g / ((x - 1) * (x + 1)).apply("sqrt")),
    "atanh": _elementary(np.arctanh, lambda g, y, x: g / _one_less_square(x)),
    "hypot": _elementary(np.hypot, lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
}
