"""Multi-head attention."""

import math
from typing import Any

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor, apply
from zyxc.compiler.ir.errors import BadTypeError
from zyxc.nn import _initial
from zyxc.nn._basic import Dropout, Linear, linear
from zyxc.nn._module import Module
from zyxc.nn._settings import check_divides, check_range, check_sizes, shaped


class MultiheadAttention(Module):
    """Attention of queries to keys and values, each of (length, batch, width) unless `batch_first`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        self.embed_dim, self.num_heads, self.batch_first = embed_dim, num_heads, batch_first
        self.kdim, self.vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        check_divides(self, "num_heads", num_heads, embed_dim=embed_dim)
        check_sizes(self, kdim=self.kdim, vdim=self.vdim)
        check_range(self, most=1, dropout=dropout)
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = _initial.xavier(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = _initial.xavier(embed_dim, embed_dim)
            self.k_proj_weight = _initial.xavier(embed_dim, self.kdim)
            self.v_proj_weight = _initial.xavier(embed_dim, self.vdim)
        self.in_proj_bias = _initial.filled(0, 3 * embed_dim) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.out_proj.bias = _initial.filled(0, embed_dim) if bias else None
        self.dropout = Dropout(dropout)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result and, if needed, the weights.

        A boolean mask is true where a key is hidden, and any other is added to the scores. `is_causal` hides
        each query's future, with or without a mask.
        """
        q, k, v = self._heads(query, key, value)
        offsets = self._offsets(q, k, attn_mask, key_padding_mask)
        weights = None
        if need_weights or self.dropout._active:
            weights = self.dropout(apply("attention_weights", q, k, offsets, is_causal=is_causal))
            mixed = weights @ v
        else:
            mixed = xp.scaled_dot_product_attention(q, k, v, offsets, is_causal=is_causal)
        result = self.out_proj(apply("merge_heads", mixed, length_axis=self._length_axis(mixed.ndim - 1)))
        if weights is None or not need_weights:
            return result, None
        return result, xp.mean(weights, axis=-3) if average_attn_weights else weights

    def _length_axis(self, rank: int) -> int:
        return rank - 2 if self.batch_first else 0

    def _heads(self, query: Any, key: Any, value: Any) -> list[Tensor]:
        """The three projections, each of (batch, head, length, width). There may be no batch."""
        batched = ("batch", "length") if self.batch_first else ("length", "batch")
        query = shaped(self, "the query", query, (*batched, self.embed_dim), ("length", self.embed_dim))
        length_axis = self._length_axis(query.ndim)
        leading = ["length" if axis == length_axis else size for axis, size in enumerate(query.shape[:-1])]
        key = shaped(self, "the key", key, (*leading, self.kdim))
        value = shaped(self, "the value", value, (*key.shape[:-1], self.vdim))
        if self.kdim == self.vdim == self.embed_dim:
            weights = _thirds(self.in_proj_weight)
        else:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        biases = [None] * 3 if self.in_proj_bias is None else _thirds(self.in_proj_bias)
        return [
            apply("split_heads", linear(x, weight, bias), heads=self.num_heads, length_axis=length_axis)
            for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
        ]

    def _offsets(self, q: Tensor, k: Tensor, attn_mask: Any, key_padding_mask: Any) -> Tensor | None:
        """What the masks add to the scores."""
        batch, pairs = q.shape[:-3], (q.shape[-2], k.shape[-2])
        offsets = None
        if attn_mask is not None:
            mask = shaped(self, "'attn_mask'", attn_mask, pairs, (math.prod(q.shape[:-2]), *pairs))
            offsets = _additive(mask if mask.ndim == 2 else xp.reshape(mask, (*q.shape[:-2], *pairs)), q)
        if key_padding_mask is not None:
            mask = shaped(self, "'key_padding_mask'", key_padding_mask, (*batch, pairs[1]))
            padding = xp.broadcast_to(_additive(mask, q)[..., None, None, :], (*batch, 1, *pairs))
            offsets = padding if offsets is None else offsets + padding
        return offsets


def _thirds(x: Tensor) -> list[Tensor]:
    size = x.shape[0] // 3
    return [x[part * size : (part + 1) * size] for part in range(3)]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype.kind in "iu":
        raise BadTypeError(f"MultiheadAttention: a mask must be boolean or floating-point, not {mask.dtype}")
    if mask.dtype.kind == "b":
        return xp.where(mask, -math.inf, xp.zeros((), dtype=like.dtype))
    return xp.astype(mask, like.dtype)
