"""ONNX Runtime's ops for decoders: rotary embeddings, and attention in groups over a cache of keys and values."""

import math

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops.network.attention import scores_and_values
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.typecheck.extents import always_at_least, mismatch
from zyxc.onnx._ops.context import (
    NodeContext,
    add,
    along,
    known,
    multiply,
    never_from_the_end,
    op,
    reshaped,
    scalar,
    subtract,
    unsupported,
    where,
    widened,
)
from zyxc.onnx._ops.microsoft.signatures import ContribOp
from zyxc.onnx._values import label


def rotary_embedding(
    site: NodeContext,
    x: Value,
    places: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if is_packed_batching or scale != 1:
        raise unsupported(f"the attribute {'is_packed_batching' if is_packed_batching else 'scale'!r}")
    if x.ndim not in (3, 4) or cosines.ndim != 2:
        raise mismatch("its input must have 3 or 4 axes, and its tables 2", x, cosines)
    turned, heads = 2 * known(cosines.shape[1]), x
    if x.ndim == 3:
        count = num_heads if rotary_embedding_dim else known(x.shape[2]) // turned
        heads = op("split_heads", x, heads=count)
    if turned != (rotary_embedding_dim or heads.shape[3]):
        raise unsupported(f"a table {label(cosines)} that is not half as wide as what it turns")
    if places.shape in ((), (1,)):
        places = add(along(x.iota(heads.shape[2]), 1, 2), scalar(places))
    y = _rotated(site, heads, places, cosines, sines, interleaved)
    return op("merge_heads", y) if x.ndim == 3 else y


def _rotated(
    site: NodeContext, x: Value, places: Value, cosines: Value, sines: Value, interleaved: int
) -> Value:
    """`x` is by batch, head, position and width, and `places` by batch and position."""
    if places.ndim != 2 or cosines.ndim != 2 or cosines.shape != sines.shape:
        raise mismatch("the positions and two equal tables must have 2 axes", places, cosines, sines)
    site.env.match(places.shape, (x.shape[0], x.shape[2]))
    half, width = known(cosines.shape[1]), known(x.shape[3])
    if 2 * half > width:
        raise mismatch("the tables are more than half as wide as a head", x, cosines)
    places = never_from_the_end(places)
    cos, sin = (
        op("expand_dims", widened(op("take", table, places, axis=0)), axis=1) for table in (cosines, sines)
    )
    wide = widened(x)
    a, b = (wide.slice(3, n, half, 2) if interleaved else wide.slice(3, n * half, half) for n in (0, 1))
    pairs = subtract(multiply(a, cos), multiply(b, sin)), add(multiply(b, cos), multiply(a, sin))
    y = reshaped(op("stack", *pairs, axis=4 if interleaved else 3), *x.shape[:3], 2 * half)
    return op("concat", y.astype(x.dtype), x.slice(3, 2 * half, width - 2 * half), axis=3)


def group_query_attention(
    site: NodeContext,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    place_ids: Value | None = None,
    score_bias: Value | None = None,
    sinks: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[Value]:
    """Each sequence fills the cache from its start, and the new keys end at its last place."""
    if any(others):
        raise unsupported("a quantised cache, a norm of the keys, or queries of several lengths")
    if local_window_size == 0 or local_window_size < -1:
        raise BadValueError(f"'local_window_size' must be -1, or 1 or more, not {local_window_size}")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    past_key, past_value = (_past(site, *pair) for pair in ((past_key, k), (past_value, v)))
    (batch, _, length, _), room = q.shape, past_key.shape[2]
    site.env.equate(last_places.type.elements, batch)

    # A first prompt starts at 0, and is padded at its end.
    total, count = scalar(total).astype(DType.INT64), site.make("size", value=length)
    ends = reshaped(last_places, batch, 1).astype(DType.INT64) + 1
    starts = where(total.equals(count), 0, subtract(ends, count))
    # The look-up changes nothing, but fails a call whose start lies outside the cache.
    starts = op("take", q.iota(room + 1), never_from_the_end(starts))
    places = add(starts, q.iota(length))
    if do_rotary:
        if cosines is None or sines is None:
            raise BadValueError("'do_rotary' needs the tables of cosines and sines")
        q, k = (_rotated(site, x, place_ids or places, cosines, sines, rotary_interleaved) for x in (q, k))
    k, v = _appended(site, past_key, k, starts), _appended(site, past_value, v, starts)

    # A query in the padding sees what the last real one does.
    latest = op("minimum", places, op("maximum", ends - 1, 0))
    distances = subtract(reshaped(latest, batch, 1, length, 1), q.iota(room + length))
    is_visible = distances >= 0
    if local_window_size > 0:
        is_visible = op("logical_and", is_visible, distances < local_window_size)
    scores, values = scores_and_values(q, k, v, None, False, scale or None, num_heads != kv_num_heads)
    scores = op("tanh", scores / softcap) * softcap if softcap else scores
    if score_bias is not None:
        columns = op("minimum", q.iota(room + length), site.make("size", value=score_bias.shape[3] - 1))
        scores = add(scores, widened(op("take", score_bias, columns, axis=3)))
    sinks = sinks or (site.make("zeros", shape=[1], dtype=q.dtype) if smooth_softmax == 1 else None)
    y = op("matmul", _weights(where(is_visible, scores, -math.inf), sinks), values).astype(q.dtype)
    kept = room + _growth(site, total, room, length) if site.outputs > 1 else 0
    return [op("merge_heads", y), k.slice(2, 0, kept), v.slice(2, 0, kept)]


def _heads(query: Value, key: Value | None, value: Value | None, heads: int, groups: int) -> list[Value]:
    if any(x is not None and x.ndim != 3 for x in (query, key, value)) or (key is None) != (value is None):
        raise BadValueError("it needs queries, keys and values with 3 axes, apart or side by side")
    if key is not None and value is not None:
        return [op("split_heads", x, heads=n) for x, n in ((query, heads), (key, groups), (value, groups))]
    packed = op("split_heads", query, heads=heads + 2 * groups)
    return [packed.slice(1, *part) for part in ((0, heads), (heads, groups), (heads + groups, groups))]


def _past(site: NodeContext, past: Value | None, new: Value) -> Value:
    if past is None:
        return new.slice(2, 0, 0)
    if past.ndim != 4:
        raise BadValueError(f"the cache {label(past)} must have 4 axes")
    site.env.match((*past.shape[:2], 1, past.shape[3]), new.shape)
    return past


def _appended(site: NodeContext, past: Value, new: Value, starts: Value) -> Value:
    """Of each sequence, what `past` has before its start, then `new`, and then zeros."""
    both = op("concat", past, new, axis=2)
    room, length = (site.make("size", value=x.shape[2]) for x in (past, new))
    places = along(both.iota(both.shape[2]), 2, 4)
    offsets = subtract(places, reshaped(starts, starts.shape[0], 1, 1, 1))
    is_filled = op("less", offsets, length)
    sources = where(is_filled, where(offsets < 0, places, add(offsets, room)), 0)
    return where(is_filled, op("take_along_axis", both, sources, axis=2), 0)


def _weights(scores: Value, sinks: Value | None) -> Value:
    """A sink is the score of one more key, whose value is 0."""
    if sinks is None:
        return op("softmax", scores, axis=-1)
    column = along(widened(sinks), 1, 4).broadcast_to((*scores.shape[:3], 1))
    return op("softmax", op("concat", scores, column, axis=3), axis=-1).slice(3, 0, scores.shape[3])


def _growth(site: NodeContext, total: Value, room: Size, length: Size) -> Size:
    """A cache that has room for the total keeps its length."""
    if (folded := site.folder.peek(total)) is not None:
        if always_at_least(room, size := folded.item()):
            return 0
        if always_at_least(size, room) and always_at_least(room + length, size):
            growth: Size = size - room
            return growth
    return site.found.size(op("maximum", total - site.make("size", value=room), 0), length)


OPS = {
    "GroupQueryAttention": ContribOp(
        group_query_attention,
        "query:H key?:H value?:H past_key?:H past_value?:H seqlens_k:int32 total_sequence_length:int32 "
        "cos_cache?:H sin_cache?:H position_ids?:int64 attention_bias?:H head_sink?:H k_scale?:float "
        "v_scale?:float q_norm_weight?:H k_norm_weight?:H query_seqlens?:int32",
        "num_heads:int kv_num_heads:int scale?:float softcap?:float local_window_size?:int do_rotary?:int "
        "rotary_interleaved?:int smooth_softmax?:int",
    ),
    "RotaryEmbedding": ContribOp(
        rotary_embedding,
        "input:H position_ids:int64 cos_cache:H sin_cache:H",
        "interleaved?:int is_packed_batching?:int num_heads?:int rotary_embedding_dim?:int scale?:float",
    ),
}
