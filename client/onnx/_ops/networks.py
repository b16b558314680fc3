"""ONNX's products, normalisations and attention, in the forms that the search knows."""

import math
from collections.abc import Callable
from functools import wraps

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops.network.norms import trailing_norm_statistics
from zyxc.compiler.ir.ops.reductions import extreme
from zyxc.compiler.ir.ops.shapes import flatten_from
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.typecheck.extents import always_at_least, axis_of, stretch
from zyxc.onnx._ops.context import (
    Lowering,
    NodeContext,
    add,
    direct,
    divide,
    multiply,
    op,
    positions,
    subtract,
    where,
    widened,
)
from zyxc.onnx._ops.reductions import log_of_exponentials
from zyxc.onnx._values import Dequantized, dtype_of


def matmul(site: NodeContext, a: Value, b: Value) -> Value:
    site.env.match(a.shape[-1:], b.shape[-2:][:1])
    if b.ndim < 2 or (weights := _guarded_softmax(site, a)) is None:
        return op("matmul", site.softmaxes.get(a.id, a), b)
    # The guard moves behind the product, so that attention fuses. A softmax is NaN in whole rows, and they
    # are the product's only NaNs in each column where `b` is finite. In other columns, zeros give NaN too.
    # So every NaN of the product can give way to what a row of zeros would come to.
    y = op("matmul", weights, b)
    return where(op("isnan", y), op("sum", multiply(b, 0), axis=-2, keepdims=True), y)


def _guarded_softmax(site: NodeContext, x: Value) -> Value | None:
    """`p`, if `x` is `where(isnan(p), 0, p)` for a softmax over rows, as in PyTorch's exported attention."""
    if x.node.op is not prims.WHERE or x.ndim < 2:
        return None
    condition, fill, weights = map(x.builder.value, x.node.args)
    while fill.node.op.keeps_order:
        fill = x.builder.value(fill.node.args[0])
    if (
        fill.node.op not in (prims.CONSTANT, prims.PRIVATE)
        or any(fill.node.data)
        or weights.id not in site.softmaxes
    ):
        return None
    # Equal nodes are one, so building the pattern again finds it.
    return site.softmaxes[weights.id] if op("isnan", weights).id == condition.id else None


def gemm(
    site: NodeContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left = op("matrix_transpose", a) if transA and a.ndim > 1 else a
    y = _scaled(op("matmul", left, op("matrix_transpose", b) if transB else b), alpha)
    if c is not None and beta != 0:
        y = add(y, stretch(_scaled(c, beta), y.shape))
    return y.astype(a.dtype)


def _on_unrounded(lowering: Callable[..., Value]) -> Lowering:
    """A product takes a weight in blocks before it rounds to half precision, just as `MatMulNBits` does."""

    @wraps(lowering)
    def product(site: NodeContext, *inputs: Value | None, **attributes: object) -> Value:
        unrounded = [x.unrounded if isinstance(x, Dequantized) else None for x in inputs]
        if not any(unrounded) or inputs[0] is None:
            return lowering(site, *inputs, **attributes)
        wide = (weight or (x and widened(x)) for weight, x in zip(unrounded, inputs, strict=True))
        return lowering(site, *wide, **attributes).astype(inputs[0].dtype)

    return product


def einsum(site: NodeContext, *inputs: Value, equation: str) -> Value:
    return op("einsum", *inputs, subscripts=equation).astype(inputs[0].dtype)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else multiply(x, int(factor) if factor.is_integer() else factor)


def _along_an_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lowering(site: NodeContext, x: Value, *, axis: int | None = None) -> Value:
        if site.version >= 13:
            return function(x, axis_of(-1 if axis is None else axis, x.ndim))
        # Before opset 13, the axis and all that follow it count as one.
        rows = flatten_from(x, axis_of(1 if axis is None else axis, x.ndim))
        return function(rows, rows.ndim - 1).reshape(x.shape)

    return lowering


def softmax(site: NodeContext, x: Value, *, axis: int | None = None) -> Value:
    def over(x: Value, axis: int) -> Value:
        fusable = op("softmax", x, axis=axis)
        y = fusable if x.dtype is x.dtype.widened or x.shape[axis] == 0 else _stepwise_softmax(x, axis)
        if axis == x.ndim - 1:
            site.softmaxes[y.id] = fusable
        return y

    return _along_an_axis(over)(site, x, axis=axis)


def _stepwise_softmax(x: Value, axis: int) -> Value:
    """ONNX defines a softmax by steps in the input's dtype, which in half precision shows in the result."""

    def rounded(y: Value) -> Value:
        return widened(y.astype(x.dtype))

    powers = rounded(op("exp", rounded(_less_maximum(x, axis))))
    total = op("sum", powers, axis=axis, keepdims=True)
    # The total of a long row may overflow where no result does.
    return divide(powers, where(op("isinf", rounded(total)), total, rounded(total))).astype(x.dtype)


def _less_maximum(x: Value, axis: int) -> Value:
    return subtract(widened(x), extreme(prims.MAX, widened(x), (axis,)))


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = _less_maximum(x, axis)
    return subtract(shifted, log_of_exponentials(shifted, (axis,))).astype(x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    # An empty axis has no argmax. Padding at its end wins no tie.
    padded = x if always_at_least(x.shape[axis], 1) else x.pad(axis, 0, 1, -math.inf)
    return op("equal", op("argmax", padded, axis=axis, keepdims=True), positions(x, axis)).astype(x.dtype)


def layer_normalization(
    site: NodeContext,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    y = op("trailing_norm", x, scale, bias, axis=axis, eps=epsilon)
    statistics = trailing_norm_statistics(x, axis=axis, eps=epsilon) if site.outputs > 1 else ()
    return [y, *(statistic.astype(dtype_of(stash_type)) for statistic in statistics)]


def rms_normalization(
    site: NodeContext, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return op("trailing_norm", x, scale, axis=axis, eps=epsilon, centered=False).astype(scale.dtype)


def batch_normalization(
    site: NodeContext,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    running = []
    if training_mode:
        axes = [axis for axis in range(x.ndim) if axis != 1]
        current = [op(name, widened(x), axis=axes) for name in ("mean", "var")]
        for old, new in zip((mean, variance), current, strict=True):
            running.append(add(old * momentum, new * (1 - momentum)).astype(old.dtype))
        mean, variance = current
    return [op("batch_norm", x, mean, variance, scale, bias, eps=epsilon), *running]


def instance_normalization(
    site: NodeContext, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    return op("group_norm", x, scale, bias, group_size=1, eps=epsilon)


def lp_normalization(site: NodeContext, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise BadValueError(f"'p' must be 1 or 2, not {p}")
    norm = op("vector_norm", widened(x), axis=axis, keepdims=True, ord=p)
    return where(norm.equals(0), 0, divide(widened(x), norm)).astype(x.dtype)


def lrn(
    site: NodeContext, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    squares = op("pad", op("square", widened(x)), pad_width=widths)
    totals = op("sum", op("windows", squares, axis=1, size=size), axis=-1)
    return divide(widened(x), op("pow", totals * (alpha / size) + bias, beta)).astype(x.dtype)


def attention(
    site: NodeContext,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value] | None:
    has_window = (left_window_size, right_window_size) != (-1, -1)
    wants_scores, is_wide = site.outputs > 3, dtype_of(softmax_precision).bits > 32
    if softcap or has_window or lengths is not None or wants_scores or is_wide:
        return None
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    past: Size = 0
    if past_key is not None and past_value is not None:
        past, k, v = past_key.shape[2], op("concat", past_key, k, axis=2), op("concat", past_value, v, axis=2)
    if mask is not None and (mask.dtype.is_integer or mask.shape[-1:] != (k.shape[2],)):
        return None
    if is_causal and (past != 0 or mask is not None):
        visible = op("less_equal", k.iota(k.shape[2]), add(positions(q, 2), site.make("size", value=past)))
        hidden = False if mask is None or mask.dtype is DType.BOOL else -math.inf
        mask, is_causal = visible if mask is None else where(visible, mask, hidden), 0
    settings = {"is_causal": bool(is_causal), "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    y = op("scaled_dot_product_attention", q, k, v, mask, **settings)
    if mask is not None:
        # A query that may see no key gives zeros, where a softmax gives NaN.
        is_open = mask if mask.dtype is DType.BOOL else op("not_equal", mask, -math.inf)
        y = where(op("any", is_open, axis=-1, keepdims=True), y, 0)
    if query.ndim == 3:
        y = op("merge_heads", y)
    return [y.astype(query.dtype), k, v]


def _heads(x: Value, count: int) -> Value:
    """`x` as batch, heads, positions and width."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or count < 1:
        raise BadValueError("inputs must have rank 4, or rank 3 with 'q_num_heads' and 'kv_num_heads'")
    return op("split_heads", x, heads=count)


LOWERINGS: dict[str, Lowering] = {
    "Attention": attention,
    "BatchNormalization": batch_normalization,
    "Det": direct("det"),
    "Einsum": einsum,
    "Gemm": _on_unrounded(gemm),
    "Hardmax": _along_an_axis(_hardmax),
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
    "LogSoftmax": _along_an_axis(_log_softmax),
    "LpNormalization": lp_normalization,
    "LRN": lrn,
    "MatMul": _on_unrounded(matmul),
    "RMSNormalization": rms_normalization,
    "Softmax": softmax,
}
