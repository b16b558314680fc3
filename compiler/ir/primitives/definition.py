"""What defines a primitive, and the checks that the families' type rules share."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.symbolic import Symbolic

Derivative: TypeAlias = Callable[..., Symbolic]
"""Gives one argument's gradient from `(g, y, *args, *attrs)`, where `g` is the gradient of the result `y`."""


class Role(StrEnum):
    """How a primitive's result depends on its arguments."""

    SOURCE = "source"
    ELEMENTWISE = "elementwise"
    VIEW = "view"
    GATHER = "gather"
    SCATTER = "scatter"
    REDUCTION = "reduction"
    SCAN = "scan"
    SORT = "sort"
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    MARKER = "marker"


@dataclass(frozen=True)
class Primitive:
    """`infer` takes the arguments' types and `evaluate` their arrays; the attributes follow in both."""

    role: Role
    infer: Callable[..., TensorType]
    evaluate: Callable[..., Any]
    derivatives: tuple[Derivative | None, ...]
    """One for each argument. None says that a small change of that argument leaves the result as it is."""


def require(condition: bool, problem: str, *types: TensorType) -> None:
    if not condition:
        raise BadValueError(f"{problem}: {' and '.join(map(str, types))}")


def require_kind(x: TensorType, kinds: str) -> None:
    if x.dtype.kind not in kinds:
        raise BadTypeError(f"{x.dtype} is not supported")


def wide(x: Array) -> Array:
    """`x` in the precision that the reference computes in."""
    return x.astype(np.float64) if DType.of(x.dtype).is_float else x
