"""The fused ops that ONNX Runtime's optimiser gives transformers, and the forms that its quantiser makes of them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops.network.norms import trailing_norm_statistics
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.typecheck.extents import axis_of, stretch
from zyxc.onnx._ops.context import (
    NodeContext,
    add,
    along,
    known,
    multiply,
    never_from_the_end,
    op,
    unsupported,
    where,
    widened,
)
from zyxc.onnx._ops.microsoft.qlinear import matmul_integer_to_float
from zyxc.onnx._ops.microsoft.signatures import ContribOp
from zyxc.onnx._ops.networks import matmul
from zyxc.onnx._ops.quantization import dequantize_linear
from zyxc.onnx._ops.scaling import shaped, single
from zyxc.onnx._values import Dequantized, dtype_of, label

_EPSILON = 1e-12


def attention(
    site: NodeContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    **settings: Any,
) -> list[Value]:
    projected = op("matmul", x, weights)
    projected = projected if bias is None else add(projected, shaped(bias, weights.shape[-1:]))
    return _attend(site, projected, mask, past, score_bias, **settings)


def quantized_attention(
    site: NodeContext,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **settings: Any,
) -> list[Value]:
    x_zero = x_zero and single(x_zero)
    projected = matmul_integer_to_float(site, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _attend(site, projected, mask, past, None, **settings)


def _attend(
    site: NodeContext,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    """`projected` holds the queries, keys and values side by side."""
    if do_rotary or past_present_share_buffer:
        raise unsupported(f"the attribute {'do_rotary' if do_rotary else 'past_present_share_buffer'!r}")
    if projected.ndim != 3:
        raise BadValueError("its input must have 3 axes, and its weights 2")
    total = known(projected.shape[2])
    widths = list(qkv_hidden_sizes) or [total // 3] * 3
    if (
        len(widths) != 3
        or sum(widths) != total
        or num_heads < 1
        or any(n < 1 or n % num_heads for n in widths)
    ):
        raise BadValueError(
            f"the weights' {total} columns are not queries, keys and values of {num_heads} heads"
        )
    parts = zip(accumulate(widths, initial=0), widths, strict=False)
    q, k, v = (op("split_heads", projected.slice(2, *part), heads=num_heads) for part in parts)
    if past is not None:
        if past.ndim != 5 or past.shape[0] != 2:
            raise BadValueError(f"{label(past)} must hold keys and values, each with 4 axes")
        k, v = (op("concat", op("unstack", past, index=n), new, axis=2) for n, new in enumerate((k, v)))
    earlier = k.shape[2] - q.shape[2] if unidirectional else None
    y = _attend_heads(site, q, k, v, mask, score_bias, earlier, scale, mask_filter_value)
    return [y, *([op("stack", k, v)] if site.outputs > 1 else [])]


def multi_head_attention(
    site: NodeContext,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *others: Value | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    """Keys and values with 4 axes are in heads already, and have their bias."""
    if any(others):
        raise unsupported("a cache that the past shares with the present")
    if key is None or value is None or query.ndim != 3 or (key.ndim, value.ndim) not in ((3, 3), (4, 4)):
        raise unsupported("a form other than queries with 3 axes, and keys and values with 3 or 4")
    if (past_key is None) != (past_value is None):
        raise BadValueError("it must have both past keys and past values, or neither")
    widths = [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in (query, key, value)]
    bias = bias and shaped(bias, (sum(widths),))
    q, k, v = (
        x
        if x.ndim == 4
        else op("split_heads", _biased(x, bias and bias.slice(0, start, width)), heads=num_heads)
        for x, start, width in zip((query, key, value), accumulate(widths, initial=0), widths, strict=False)
    )
    if past_key is not None and past_value is not None:
        k, v = op("concat", past_key, k, axis=2), op("concat", past_value, v, axis=2)
    earlier = (past_key.shape[2] if past_key else 0) if unidirectional else None
    if earlier is not None and earlier + q.shape[2] != k.shape[2]:
        raise unsupported("'unidirectional' with other new keys than one for each query")
    return [_attend_heads(site, q, k, v, mask, score_bias, earlier, scale, mask_filter_value), k, v]


def _attend_heads(
    site: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    addend: Value | None,
    earlier: Size | None,
    scale: float,
    mask_filter_value: float,
) -> Value:
    """If it is causal, `earlier` keys come before that of the first query."""
    (batch, _, length, _), keys = q.shape, k.shape[2]
    if mask is not None:
        penalty = where(_is_visible(site, mask, batch, length, keys), 0.0, mask_filter_value).astype(q.dtype)
        addend = penalty if addend is None else add(addend, penalty)
    is_causal = earlier == 0 and addend is None
    if earlier is not None and not is_causal:
        latest = add(along(q.iota(length), 0, 2), site.make("size", value=earlier))
        addend = where(op("less_equal", k.iota(keys), latest), addend or 0.0, -math.inf).astype(q.dtype)
    y = op("scaled_dot_product_attention", q, k, v, addend, is_causal=is_causal, scale=scale or None)
    return op("merge_heads", y)


def _is_visible(site: NodeContext, mask: Value, batch: Size, length: Size, keys: Size) -> Value:
    """By batch, head, query and key."""
    if mask.ndim in (2, 3):
        flags = op("expand_dims", mask, axis=[*range(1, 5 - mask.ndim)])
        site.env.match(flags.shape, (batch, 1, length, keys))
        return flags > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise unsupported(
            f"the mask {label(mask)}, with neither 2 or 3 axes nor 1 or 2 numbers for each sequence,"
        )
    before_end = op("less", mask.iota(keys), along(mask.slice(0, 0, batch), 0, 4))
    if mask.shape == (batch,):
        return before_end
    return op(
        "logical_and", before_end, op("less_equal", along(mask.slice(0, batch, batch), 0, 4), mask.iota(keys))
    )


def embed_layer_normalization(
    site: NodeContext,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gain: Value,
    bias: Value,
    mask: Value | None = None,
    place_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    def rows(table: Value, indices: Value) -> Value:
        indices = never_from_the_end(indices)
        return widened(
            table.take(indices, 0) if isinstance(table, Dequantized) else op("take", table, indices, axis=0)
        )

    if any(
        x is not None and x.ndim != 2 for x in (ids, segment_ids, words, places, segments, mask, place_ids)
    ):
        raise BadValueError("its ids, embeddings and mask must have 2 axes")
    if (segment_ids is None) != (segments is None):
        raise BadValueError("it must have both segment ids and their embedding, or neither")
    site.env.match(*(x.shape for x in (ids, segment_ids, mask, place_ids) if x is not None))
    if place_ids is None:
        site.env.prefer(places.shape[0], ids.shape[1])
    total = add(rows(words, ids), rows(places, place_ids or ids.iota(ids.shape[1])))
    if segments is not None and segment_ids is not None:
        total = add(total, rows(segments, segment_ids))
    y = op("trailing_norm", total, widened(gain), widened(bias), axis=-1, eps=epsilon)
    counted = op("zeros_like", ids) if mask is None else mask.equals(1)
    return [y.astype(words.dtype), op("sum", counted, axis=1).astype(DType.INT32), total.astype(words.dtype)]


def quantized_embed_layer_normalization(
    site: NodeContext, ids: Value, segment_ids: Value | None, *inputs: Any, **settings: Any
) -> list[Value]:
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    if codes[2] is not None and scales[2] is None:
        raise BadValueError("its input 'segment_embedding_scale' is missing")
    weights = (
        x and dequantize_linear(site, x, s, z and single(z))
        for x, s, z in zip(codes, scales, zeros, strict=True)
    )
    words, places, segments, gain, bias = weights
    return embed_layer_normalization(
        site, ids, segment_ids, words, places, segments, gain, bias, mask, **settings
    )[:2]


def skip_layer_normalization(
    site: NodeContext,
    x: Value,
    skip: Value,
    gain: Value,
    bias: Value | None = None,
    input_bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Value]:
    site.env.match(x.shape, skip.shape)
    total = _biased(add(widened(x), stretch(skip, x.shape)), input_bias)
    y = op("trailing_norm", total, widened(gain), bias and widened(bias), axis=-1, eps=epsilon)
    return [y.astype(x.dtype), *trailing_norm_statistics(total, axis=-1, eps=epsilon), total.astype(x.dtype)]


def skip_simplified_layer_normalization(
    site: NodeContext,
    x: Value,
    skip: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Value]:
    """Its bias comes before the norm."""
    site.env.match(x.shape, skip.shape)
    total = _biased(add(widened(x), stretch(skip, x.shape)), bias)
    y, factor = simplified_layer_normalization(site, total, widened(gain), epsilon=epsilon)
    return [y.astype(x.dtype), op("zeros_like", factor), factor, total.astype(x.dtype)]


def simplified_layer_normalization(
    site: NodeContext, x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y = op("trailing_norm", x, gain, axis=axis, eps=epsilon, centered=False)
    squares = op(
        "mean", op("square", widened(x)), axis=[*range(axis_of(axis, x.ndim), x.ndim)], keepdims=True
    )
    return [y.astype(gain.dtype), op("rsqrt", squares + epsilon).astype(dtype_of(stash_type))]


def _biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else add(x, shaped(bias, x.shape[-1:]))


def fused_matmul(
    site: NodeContext,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def operand(x: Value, is_transposed: int, has_rows_first: int) -> Value:
        x = op("moveaxis", x, source=0, destination=-2) if has_rows_first else x
        return x.transposed() if is_transposed and x.ndim > 1 else x

    y = matmul(site, operand(a, transA, transBatchA), operand(b, transB, transBatchB))
    return y if alpha == 1 else multiply(y, alpha)


_ATTENTION = (
    "num_heads:int unidirectional?:int scale?:float mask_filter_value?:float do_rotary?:int "
    "past_present_share_buffer?:int"
)

OPS = {
    "Attention": ContribOp(
        attention,
        "input:H weights:H bias?:H mask_index?:int32 past?:H attention_bias?:H past_sequence_length?:int32",
        f"{_ATTENTION} qkv_hidden_sizes?:ints rotary_embedding_dim?:int",
    ),
    "BiasGelu": ContribOp(lambda site, x, bias: op("gelu", _biased(x, bias)), "A:F B:F"),
    "EmbedLayerNormalization": ContribOp(
        embed_layer_normalization,
        "input_ids:int32 segment_ids?:int32 word_embedding:H position_embedding:H segment_embedding?:H "
        "gamma:H beta:H mask?:int32 position_ids?:int32",
        "epsilon?:float mask_index_type?:int",
    ),
    "FastGelu": ContribOp(
        lambda site, x, bias=None: op("gelu", _biased(x, bias), approximate="tanh"), "X:F bias?:F"
    ),
    "FusedMatMul": ContribOp(
        fused_matmul, "A:F B:F", "alpha?:float transA?:int transB?:int transBatchA?:int transBatchB?:int"
    ),
    "Gelu": ContribOp(lambda site, x: op("gelu", x), "X:F"),
    "MultiHeadAttention": ContribOp(
        multi_head_attention,
        "query:H key?:H value?:H bias?:H key_padding_mask?:int32 attention_bias?:H past_key?:H past_value?:H "
        "past_sequence_length?:int32 cache_indirection?:int32",
        "num_heads:int unidirectional?:int scale?:float mask_filter_value?:float",
    ),
    "QAttention": ContribOp(
        quantized_attention,
        "input:Q1 weight:Q2 bias:H input_scale:H weight_scale:H mask_index?:int32 "
        "input_zero_point?:Q1 weight_zero_point?:Q2 past?:H",
        _ATTENTION,
    ),
    "QEmbedLayerNormalization": ContribOp(
        quantized_embed_layer_normalization,
        "input_ids:int32 segment_ids?:int32 word_embedding_quant:Q position_embedding_quant:Q "
        "segment_embedding?:Q gamma_quant:Q beta_quant:Q mask?:int32 "
        "word_embedding_scale:float position_embedding_scale:float segment_embedding_scale?:float "
        "gamma_scale:float beta_scale:float word_embedding_zero_point:Q position_embedding_zero_point:Q "
        "segment_embedding_zero_point?:Q gamma_zero_point:Q beta_zero_point:Q",
        "epsilon?:float mask_index_type?:int",
    ),
    "QuickGelu": ContribOp(lambda site, x, alpha=1.702: x * op("sigmoid", x * alpha), "X:F", "alpha?:float"),
    "SimplifiedLayerNormalization": ContribOp(
        simplified_layer_normalization, "X:F1 scale:F2", "axis?:int epsilon?:float stash_type?:int"
    ),
    "SkipSimplifiedLayerNormalization": ContribOp(
        skip_simplified_layer_normalization, "input:H skip:H gamma:H bias?:H", "epsilon?:float"
    ),
    "SkipLayerNormalization": ContribOp(
        skip_layer_normalization, "input:H skip:H gamma:H beta?:H bias?:H", "epsilon?:float"
    ),
}
