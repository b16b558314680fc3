"""ATen's products, convolutions, pools, norms and attention, kept whole so that the search knows their forms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import Scalar
from zyxc.compiler.ir.ops.attention import scores_and_values
from zyxc.compiler.ir.ops.derivatives import with_derivatives
from zyxc.compiler.ir.ops.nn import softmax_gradient
from zyxc.compiler.ir.sizes import Size, product
from zyxc.torch._ops.context import Call, Lowering, Table, aten, cropped, require, same_name, with_an_axis
from zyxc.torch._ops.pointwise import scaled


def _add_product(c: Call, bias: Value, x: Value, y: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    total = c("matmul", c.wide(x), c.wide(y))
    total = total if alpha == 1 else c("multiply", total, c.wide(alpha))
    # With a factor of 0, not even a NaN of the bias gets through.
    return total if beta == 0 else c("add", total, scaled(c, bias, beta))


def _softmax(op: str) -> Lowering:
    return lambda c, x, dim, half_to_float: c(op, c.cast(with_an_axis(x)), axis=dim).reshape(x.shape)


def _layer_norm(
    c: Call, x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    width = product(shape)
    rows = x.reshape((*x.shape[: x.ndim - len(shape)], width))
    y = c("layer_norm", rows, weight and weight.reshape((width,)), bias and bias.reshape((width,)), eps=eps)
    statistics = c("mean", c.wide(rows), axis=-1), c("rsqrt", c("var", c.wide(rows), axis=-1) + eps)
    kept = (*rows.shape[:-1], *(1,) * len(shape))
    return [c.cast(y).reshape(x.shape), *(statistic.reshape(kept) for statistic in statistics)]


def _fixed_batch_norm(
    c: Call, x: Value, weight: Value | None, bias: Value | None, mean: Value, var: Value, _: float, eps: float
) -> list[Value]:
    """With one scale for each channel, where PyTorch's decomposition multiplies by two. It saves no statistics."""

    def by_channel(vector: Value) -> Value:
        return c.wide(vector).reshape((*vector.shape, *(1,) * (x.ndim - 2)))

    scale = c("rsqrt", by_channel(var) + eps)
    scale = c("multiply", scale, by_channel(weight)) if weight else scale
    y = c("multiply", c("subtract", c.wide(x), by_channel(mean)), scale)
    return [c("add", y, by_channel(bias)) if bias else y, *[mean.slice(0, 0, 0)] * 2]


def _convolution(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        return c(
            f"conv_transpose{weight.ndim - 2}d", x, weight, bias, output_padding=output_padding, **settings
        )
    return c(f"conv{weight.ndim - 2}d", x, weight, bias, **settings)


def _convolution_backward(
    c: Call, g: Value, x: Value, weight: Value, bias_sizes: object, *settings: Any
) -> list[Value]:
    def forward(c: Call, x: Value, weight: Value) -> Value:
        return _convolution(c, x, weight, None, *settings[:-1])

    return [*c.pull_back(forward, g, x, weight), c("sum", g, axis=(0, *range(2, g.ndim)))]


def _max_pool(
    rank: int,
    c: Call,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    stride = stride or kernel
    settings = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    y = c(f"max_pool{rank}d", x, ceil_mode=ceil_mode, **settings)

    def windows(z: Value, fill: Scalar) -> Value:
        """For each result, the elements of its window along one last axis."""
        for n in range(-rank, 0):
            size, step, width, gap = (numbers[n % len(numbers)] for numbers in settings.values())
            axis = y.ndim + n
            # One more step leaves room for the window that `ceil_mode` may add.
            padded = z.pad(axis, width, width + step, fill)
            z = c("windows", padded, axis=axis, size=size, step=step, dilation=gap).slice(
                axis, 0, y.shape[axis]
            )
        return z.reshape((*y.shape, product(z.shape[y.ndim :])))

    # The same windows over the positions of a plane say where each maximum came from.
    plane = x.iota(product(x.shape[-rank:])).reshape(x.shape[-rank:])
    values, places = windows(x, x.dtype.lowest), windows(plane.broadcast_to(x.shape), -1)
    is_maximum = c("logical_and", c("equal", values, c("expand_dims", y, axis=-1)), places >= 0)
    # PyTorch picks the first maximum, but the last NaN. With a NaN's place inverted, either is the least.
    ranks = c("where", is_maximum, places, places.dtype.highest)
    least = c("min", c("where", c("isnan", values), c("bitwise_invert", places), ranks), axis=-1)
    return [y, c("where", least < 0, c("bitwise_invert", least), least)]


def _max_pool_backward(rank: int, c: Call, g: Value, x: Value, *settings: Any) -> Value:
    planes, indices = product(x.shape[:-rank]), settings[-1]
    starts = c("multiply", x.iota(planes), c("size", value=product(x.shape[-rank:])))
    places = c("add", indices, starts.reshape((*x.shape[:-rank], *(1,) * rank)))
    return c("scatter_add", x.like(0).reshape((product(x.shape),)), places, g).reshape(x.shape)


def _average_pool(
    rank: int,
    c: Call,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    require(x.dtype.is_float, "integers")
    settings = {"kernel_size": kernel, "stride": stride or kernel, "padding": padding, "ceil_mode": ceil_mode}
    if divisor is None:
        return c(f"avg_pool{rank}d", x, count_include_pad=count_include_pad, **settings)
    # With all the padding written out, each window has the same count, whatever the rounding.
    for axis in range(-rank, 0):
        width, step = padding[axis % len(padding)], (stride or kernel)[axis % len(stride or kernel)]
        x = x.pad(x.ndim + axis, width, width + step)
    y = c(f"avg_pool{rank}d", c.wide(x), kernel_size=kernel, stride=stride or kernel)
    area = math.prod(kernel[axis % len(kernel)] for axis in range(rank))
    return cropped(y, c.shape) * (area / divisor)


def _adaptive_pool(rank: int, c: Call, x: Value, *output_size: object) -> Value:
    return c(f"adaptive_avg_pool{rank}d", x, output_size=c.shape[-rank:])


def _backward_of(pool: Lowering) -> Lowering:
    return lambda c, g, x, *settings: c.pull_back(lambda c, x: pool(c, x, *settings), g, x)[0]


def _highest(scores: Value) -> Value:
    return scores.apply("max", attrs=((scores.ndim - 1,),)).apply("maximum", -math.inf)


def _safe_softmax(c: Call, scores: Value) -> Value:
    """PyTorch's attention gives 0 and not NaN for a row that is all minus infinity, by a mask or by overflow."""
    weights = c("where", _highest(scores).equals(-math.inf), 0, c("softmax", scores))
    return with_derivatives(weights, (scores, softmax_gradient), attrs=(scores.ndim - 1,))


def _attend(
    c: Call, query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool, scale: float | None
) -> tuple[Value, Value]:
    """The result, and the scores."""
    is_grouped = query.shape[-3] != key.shape[-3]
    scores, values = scores_and_values(query, key, value, mask, is_causal, scale, is_grouped)
    return c("matmul", _safe_softmax(c, scores), values).astype(query.dtype), scores


def _attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    """The second result is the logarithm of each softmax's divisor."""
    require(dropout == 0, "dropout")
    y, scores = _attend(c, query, key, value, attn_mask, is_causal, scale)
    # From the softmax's own maximum and sum, which the fused kernel gives without storing the scores.
    highest = _highest(scores)
    total = c("sum", c("exp", c("subtract", scores, highest)), axis=-1, keepdims=True)
    logarithms = c("where", highest.equals(-math.inf), 0, highest + c("log", total))
    return [y, logarithms.reshape(scores.shape[:-1])]


def _attention_backward(
    c: Call,
    g: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    def forward(c: Call, query: Value, key: Value, value: Value, mask: Value | None = None) -> Value:
        return _attend(c, query, key, value, mask, is_causal, scale)[0]

    require(dropout == 0, "dropout")
    return c.pull_back(forward, g, query, key, value, *filter(None, [attn_mask]))[:3]


def _pools(rank: int) -> Table:
    return {
        f"aten._adaptive_avg_pool{rank}d": partial(_adaptive_pool, rank),
        f"aten._adaptive_avg_pool{rank}d_backward": _backward_of(partial(_adaptive_pool, rank)),
        f"aten.avg_pool{rank}d": partial(_average_pool, rank),
        f"aten.avg_pool{rank}d_backward": _backward_of(partial(_average_pool, rank)),
        f"aten.max_pool{rank}d_with_indices": partial(_max_pool, rank),
        f"aten.max_pool{rank}d_with_indices_backward": partial(_max_pool_backward, rank),
        f"aten.adaptive_max_pool{rank}d_backward": partial(_max_pool_backward, rank),
    }


NETWORKS: Table = {
    **aten("mm.default bmm.default mv dot", lambda c, x, y: c("matmul", x, y)),
    **aten("addmm.default addmv baddbmm.default", _add_product),
    **same_name("_softmax:softmax _log_softmax:log_softmax", _softmax),
    **_pools(2),
    **_pools(3),
    "aten._native_batch_norm_legit_no_training": _fixed_batch_norm,
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
    "aten.native_layer_norm": _layer_norm,
}
