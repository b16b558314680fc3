"""ONNX's linear quantisation. Products of quantised arrays are exact, in int32."""

from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.typecheck.extents import axis_of, stretch
from zyxc.onnx._model_file import dtype_of
from zyxc.onnx._ops.context import (
    Lowering,
    NodeContext,
    add,
    along,
    divide,
    multiply,
    op,
    reshaped,
    subtract,
    widened,
)
from zyxc.onnx._ops.windows import conv


def quantize_linear(
    site: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else DType.UINT8
    working = dtype_of(precision) if precision else scale.dtype
    steps = divide(x.astype(working), _spread(scale, x, axis, block_size).astype(working))
    return _saturated(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype)


def dequantize_linear(
    site: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    steps = _centered(x, None if zero is None else _spread(zero, x, axis, block_size)).astype(DType.FLOAT32)
    y = multiply(steps, _spread(scale, x, axis, block_size))
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point for the whole of `x`, for each place on an axis, or for blocks along it."""
    if parameter.type.elements == 1:
        return reshaped(parameter)
    axis = axis_of(axis, x.ndim)
    if not block_size:
        return stretch(along(parameter, axis, x.ndim), x.shape)
    repeated = op("repeat", parameter, repeats=block_size, axis=axis)
    return stretch(op("slice", repeated, axis=axis, stop=x.shape[axis]), x.shape)


def _centered(x: Value, zero: Value | None) -> Value:
    return (
        x.astype(DType.INT32) if zero is None else subtract(x.astype(DType.INT32), zero.astype(DType.INT32))
    )


def _saturated(steps: Value, zero: Value | None, dtype: DType) -> Value:
    whole = op("round", widened(steps))
    shifted = whole if zero is None else add(whole, zero.astype(whole.dtype))
    return op("clip", shifted, dtype.lowest, dtype.highest).astype(dtype)


def _for_rows(parameter: Value) -> Value:
    return along(parameter, 0, 2) if parameter.ndim == 1 and parameter.shape != (1,) else parameter


def matmul_integer(
    site: NodeContext, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return op("matmul", _centered(a, a_zero and _for_rows(a_zero)), _centered(b, b_zero))


def qlinear_matmul(
    site: NodeContext,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    totals = matmul_integer(site, a, b, a_zero, b_zero)
    return _requantized(totals, _for_rows(a_scale), b_scale, y_scale, y_zero)


def conv_integer(
    site: NodeContext,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **settings: Any,
) -> Value:
    return conv(site, _centered(x, x_zero), _centered(w, w_zero and along(w_zero, 0, w.ndim)), **settings)


def qlinear_conv(
    site: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **settings: Any,
) -> Value:
    totals = conv_integer(site, x, w, x_zero, w_zero, **settings)
    totals = totals if bias is None else add(totals, along(bias, 1, x.ndim))
    return _requantized(totals, x_scale, along(w_scale, 1, x.ndim), y_scale, y_zero)


def _requantized(totals: Value, a_scale: Value, b_scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = divide(multiply(widened(a_scale), widened(b_scale)), widened(y_scale))
    return _saturated(multiply(totals.astype(factor.dtype), factor), y_zero, y_zero.dtype)


LOWERINGS: dict[str, Lowering] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize_linear,
    "MatMulInteger": matmul_integer,
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": qlinear_matmul,
    "QuantizeLinear": quantize_linear,
}
