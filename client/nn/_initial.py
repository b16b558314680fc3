"""Initial weights. NumPy makes them, since a kernel for each shape would cost far more than it saves."""

import math

import numpy as np

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor
from zyxc.random import default_generator


def filled(value: float, *shape: int) -> Tensor:
    return xp.asarray(np.full(shape, value, np.float32))


def uniform(bound: float, *shape: int) -> Tensor:
    return xp.asarray(default_generator.numpy().uniform(-bound, bound, shape).astype(np.float32))


def by_fan_in(fan_in: int, *shape: int) -> Tensor:
    """PyTorch's default for the weights and biases of linear, convolutional and recurrent layers."""
    return uniform(1 / math.sqrt(fan_in), *shape)


def xavier(rows: int, columns: int) -> Tensor:
    return uniform(math.sqrt(6 / (rows + columns)), rows, columns)
