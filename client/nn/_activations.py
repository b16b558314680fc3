"""Activation functions as modules."""

from typing import Any, Literal

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor
from zyxc.nn._module import Module
from zyxc.nn._settings import check_choice


class ReLU(Module):
    def forward(self, x: Any) -> Tensor:
        return xp.relu(x)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Tensor:
        return xp.leaky_relu(x, self.negative_slope)


class ELU(Module):
    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: Any) -> Tensor:
        return xp.elu(x, self.alpha)


class GELU(Module):
    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        check_choice(self, "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, x: Any) -> Tensor:
        return xp.gelu(x, approximate=self.approximate)


class SiLU(Module):
    def forward(self, x: Any) -> Tensor:
        return xp.silu(x)


class Sigmoid(Module):
    def forward(self, x: Any) -> Tensor:
        return xp.sigmoid(x)


class Tanh(Module):
    def forward(self, x: Any) -> Tensor:
        return xp.tanh(x)


class Softplus(Module):
    def forward(self, x: Any) -> Tensor:
        return xp.softplus(x)


class Softmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return xp.softmax(x, axis=self.dim)


class LogSoftmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return xp.log_softmax(x, axis=self.dim)
