"""The fused ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` become in inference."""

from zyxc.compiler.ir.builder import Value
from zyxc.torch._ops.context import Call, Table

_KEY_PADDING = 1
"""The `mask_type` of a mask over a batch's keys. The other types broadcast as they are."""


def _multi_head_attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Value, Value | None]:
    def project(x: Value, start: int) -> Value:
        y = c("linear", x, in_weight.slice(0, start, width), in_bias.slice(0, start, width))
        return c("split_heads", y, heads=heads)

    queries, keys, values = (project(x, n * width) for n, x in enumerate((query, key, value)))
    if mask:
        # Even a mask of floats is not added: it hides wherever it is not 0.
        mask = mask.reshape((mask.shape[0], 1, 1, mask.shape[-1])) if mask_type == _KEY_PADDING else mask
        mask = mask.equals(0)
    weights = c("attention_weights", queries, keys, mask)
    mixed = c("merge_heads", c("matmul", weights, values))
    weights = c("mean", weights, axis=1) if average_weights else weights
    return c("linear", mixed, out_weight, out_bias), weights if need_weights else None


def _encoder_layer(
    c: Call,
    x: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Value,
    first_shift: Value,
    second_scale: Value,
    second_shift: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    mask: Value | None = None,
    mask_type: int | None = None,
) -> Value:
    def attend(x: Value) -> Value:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(c, x, x, x, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(x: Value) -> Value:
        hidden = c("gelu" if use_gelu else "relu", c("linear", x, up_weight, up_bias))
        return c("linear", hidden, down_weight, down_bias)

    for block, norm in ((attend, (first_scale, first_shift)), (feed_forward, (second_scale, second_shift))):
        if norm_first:
            x = x + block(c("layer_norm", x, *norm, eps=eps))
        else:
            x = c("layer_norm", x + block(x), *norm, eps=eps)
    return x


TRANSFORMERS: Table = {
    "aten._native_multi_head_attention": _multi_head_attention,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
}
