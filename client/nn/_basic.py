"""The plain layers: linear maps, embeddings, dropout and flattening."""

import math
from typing import Any

import numpy as np

import zyxc._array_api as xp
from zyxc._tensor.autodiff.grad import stop_gradient
from zyxc._tensor.tensor import Tensor, apply
from zyxc.compiler.ir.errors import BadAxisError, BadValueError
from zyxc.nn import _initial
from zyxc.nn._module import Module
from zyxc.nn._settings import check_range, check_sizes, shaped
from zyxc.random import default_generator


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return apply("linear", x, weight, bias)


class Identity(Module):
    def forward(self, x: Any) -> Any:
        return x


class Linear(Module):
    """`x @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        check_sizes(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = _initial.by_fan_in(in_features, out_features, in_features)
        self.bias = _initial.by_fan_in(in_features, out_features) if bias else None

    def forward(self, x: Any) -> Tensor:
        return linear(shaped(self, "the input", x, ("...", self.weight.shape[1])), self.weight, self.bias)


class Embedding(Module):
    """Looks rows of `weight` up. The row at `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        check_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        rows = default_generator.numpy().standard_normal((num_embeddings, embedding_dim), np.float32)
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise BadValueError(f"Embedding: 'padding_idx' {padding_idx} is not among {len(rows)} rows")
            padding_idx %= num_embeddings
            rows[padding_idx] = 0
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = xp.asarray(rows)

    def forward(self, indices: Any) -> Tensor:
        indices = xp.asarray(indices)
        if indices.dtype.kind == "i":
            # `take` would count a negative index from the end, so it is moved out of that range.
            indices = xp.astype(indices, "int64")
            indices = xp.where(indices < 0, indices - self.weight.shape[0], indices)
        rows = xp.take(self.weight, indices, axis=0)
        if self.padding_idx is None:
            return rows
        return xp.where((indices == self.padding_idx)[..., None], stop_gradient(rows), rows)


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and scales the rest to keep the mean."""

    def __init__(self, p: float = 0.5) -> None:
        check_range(self, most=1, p=p)
        self.p = float(p)

    @property
    def _active(self) -> bool:
        return self.training and self.p > 0

    def forward(self, x: Any) -> Tensor:
        tensor = xp.asarray(x)
        if not self._active:
            return tensor
        kept = default_generator.bernoulli(1 - self.p, tensor.shape)
        return xp.where(kept, tensor * (1 / (1 - self.p) if self.p < 1 else 0), 0)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Tensor:
        x = xp.asarray(x)
        start, end = (axis + x.ndim if axis < 0 else axis for axis in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < x.ndim:
            raise BadAxisError(f"Flatten: the shape {x.shape} has no axes {self.start_dim} to {self.end_dim}")
        return xp.reshape(x, (*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))
