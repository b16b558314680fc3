"""Defines the primitives that compute nothing: sources, which have no arguments, and markers."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array, from_bytes
from zyxc.compiler.ir.graph import A, Primitive, Role, TensorType
from zyxc.compiler.ir.primitives.checks import Reference, TypeRule
from zyxc.compiler.ir.sizes import fixed


def _first(first: Any, *rest: object) -> Any:
    return first


def source(
    name: str, attributes: type[A], evaluate: Reference, infer: TypeRule = _first, *, is_given: bool = False
) -> Primitive[A]:
    return Primitive(name, Role.SOURCE, "Source", 0, attributes, infer, evaluate, is_given=is_given)


def marker(name: str, arity: int, attributes: type[A]) -> Primitive[A]:
    """It is its first argument, and only steers differentiation. The compiler sees none."""
    return Primitive(name, Role.MARKER, None, arity, attributes, _first, _first)


def elements(type: TensorType, data: bytes, tag: Hashable = None) -> Array:
    return from_bytes(data, type.dtype).reshape(tuple(map(fixed, type.shape)))


def repeated(type: TensorType, data: bytes) -> Array:
    return np.broadcast_to(from_bytes(data, type.dtype)[0], tuple(map(fixed, type.shape)))
