"""The activations and normalisations of neural networks. Half precision is computed in float32."""

import math
from typing import Literal

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops.attributes import Operand
from zyxc.compiler.ir.ops.elementwise import widen
from zyxc.compiler.ir.ops.extents import axis_of, broadcast_shapes, mismatch
from zyxc.compiler.ir.ops.promotion import as_array, float_type
from zyxc.compiler.ir.ops.reductions import average, center, reduce

GELU_CUBIC = 0.044715
"""From Hendrycks and Gimpel's approximation."""


def _as_float(x: Value) -> tuple[Value, DType]:
    dtype = float_type(x)
    return widen(x, dtype), dtype


def relu(x: Value, /) -> Value:
    return x.apply("maximum", 0) if x.dtype.kind in "if" else x


def sigmoid(x: Value, /) -> Value:
    x, dtype = _as_float(x)
    return (1 / (1 + (-x).apply("exp"))).astype(dtype)


def silu(x: Value, /) -> Value:
    x, dtype = _as_float(x)
    return (x / (1 + (-x).apply("exp"))).astype(dtype)


def rsqrt(x: Value, /) -> Value:
    x, dtype = _as_float(x)
    return (1 / x.apply("sqrt")).astype(dtype)


def gelu(x: Value, /, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    x, dtype = _as_float(x)
    if approximate == "tanh":
        gate = ((x + x * x * x * GELU_CUBIC) * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        gate = (x * math.sqrt(0.5)).apply("erf")
    return (x * 0.5 * (gate + 1)).astype(dtype)


def _less_maximum(x: Value, axis: int) -> Value:
    """`x` shifted so that `exp` cannot overflow."""
    return x if x.shape[axis] == 0 else x - reduce("max", x, (axis,)).broadcast_to(x.shape)


def softmax(x: Value, /, *, axis: int = -1) -> Value:
    x, dtype = _as_float(x)
    axis = axis_of(axis, x.ndim)
    powers = _less_maximum(x, axis).apply("exp")
    return (powers / reduce("sum", powers, (axis,)).broadcast_to(x.shape)).astype(dtype)


def log_softmax(x: Value, /, *, axis: int = -1) -> Value:
    x, dtype = _as_float(x)
    axis = axis_of(axis, x.ndim)
    shifted = _less_maximum(x, axis)
    total = reduce("sum", shifted.apply("exp"), (axis,))
    return (shifted - total.apply("log").broadcast_to(x.shape)).astype(dtype)


def layer_norm(
    x: Value, weight: Operand | None = None, bias: Operand | None = None, /, *, eps: float = 1e-5
) -> Value:
    return _normalize(x, weight, bias, eps, centered=True)


def rms_norm(x: Value, weight: Operand | None = None, /, *, eps: float = 1e-5) -> Value:
    return _normalize(x, weight, None, eps, centered=False)


def _normalize(x: Value, weight: Operand | None, bias: Operand | None, eps: float, centered: bool) -> Value:
    if not eps >= 0:
        raise BadValueError(f"'eps' must be 0 or more, not {eps}")
    steps = {name: operand for name, operand in (("multiply", weight), ("add", bias)) if operand is not None}
    dtype, axes = float_type(x, *steps.values()), (axis_of(-1, x.ndim),)
    y = center(widen(x, dtype), axes) if centered else widen(x, dtype)
    y *= (1 / (average(y * y, axes) + eps).apply("sqrt")).broadcast_to(y.shape)
    for primitive, operand in steps.items():
        if isinstance(operand, Value) and broadcast_shapes(x.shape, operand.shape) != x.shape:
            raise mismatch("the second does not broadcast to the first", x, operand)
        y = y.apply(primitive, as_array(x.builder, operand, y.dtype).broadcast_to(y.shape))
    return y.astype(dtype)
