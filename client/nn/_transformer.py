"""The layers of a transformer's encoder and decoder."""

from collections.abc import Callable
from typing import Any

from zyxc._tensor.tensor import Tensor
from zyxc.nn._activations import GELU, ReLU
from zyxc.nn._attention import MultiheadAttention
from zyxc.nn._basic import Dropout, Linear
from zyxc.nn._module import Module
from zyxc.nn._norms import LayerNorm
from zyxc.nn._settings import check_choice, check_divides, check_range, check_sizes, shaped

ACTIVATIONS: dict[str, Callable[[], Module]] = {"relu": ReLU, "gelu": GELU}


class _Layer(Module):
    _attends_to_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        check_divides(self, "nhead", nhead, d_model=d_model)
        check_sizes(self, dim_feedforward=dim_feedforward)
        check_range(self, most=1, dropout=dropout)
        if not callable(activation):
            check_choice(self, "activation", activation, ACTIVATIONS)
            activation = ACTIVATIONS[activation]()
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        if self._attends_to_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        if self._attends_to_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.activation, self.dropout, self.norm_first = activation, Dropout(dropout), norm_first

    def _residual(self, x: Tensor, norm: LayerNorm, block: Callable[[Tensor], Tensor]) -> Tensor:
        y: Tensor = x + self.dropout(block(norm(x))) if self.norm_first else norm(x + self.dropout(block(x)))
        return y

    def _attend_to_self(self, x: Any, mask: Any, padding: Any, is_causal: bool) -> Tensor:
        x = shaped(self, "the input", x, ("...", self.self_attn.embed_dim))
        return self._residual(
            x, self.norm1, lambda y: _attend(self.self_attn, y, y, mask, padding, is_causal)
        )

    def _feed_forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return y


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block. Masks are as `MultiheadAttention` takes them."""

    def forward(
        self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Tensor:
        x = self._attend_to_self(src, src_mask, src_key_padding_mask, is_causal)
        return self._residual(x, self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's result, then a feed-forward block."""

    _attends_to_memory = True

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._residual(x, self.norm2, lambda y: _attend(self.multihead_attn, y, memory, *masks))
        return self._residual(x, self.norm3, self._feed_forward)


def _attend(layer: Module, x: Tensor, memory: Any, mask: Any, padding: Any, is_causal: bool) -> Tensor:
    y: Tensor = layer(x, memory, memory, padding, need_weights=False, attn_mask=mask, is_causal=is_causal)[0]
    return y
