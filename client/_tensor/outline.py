"""Splits a trace into its sizes and all the rest, so that traces which differ only in sizes can be told."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from zyxc._tensor.node import LazyNode
from zyxc._tensor.signature import SIZE_ATTRIBUTES, NumberType, Signature, attribute_key
from zyxc._tensor.trace import Trace
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import fixed


class Outline(NamedTuple):
    form: Hashable
    sizes: tuple[int, ...]
    """Step by step: a leaf's shape, or the sizes among an op's attributes and then the shape of its result."""


def outline(trace: Trace, outputs: Sequence[LazyNode]) -> Outline:
    forms: list[Hashable] = []
    sizes: list[Any] = []
    for step in trace.steps:
        if isinstance(step, TensorType):
            forms.append((step.dtype, len(step.shape)))
            sizes += step.shape
        else:
            own = outline_of(step[0])
            forms.append((own.form, *step[1:]))
            sizes += own.sizes
    return Outline((tuple(forms), tuple(trace.positions[output] for output in outputs)), tuple(sizes))


def map_sizes(attrs: Mapping[str, Any], change: Callable[[int], object]) -> dict[str, Any]:
    """The attributes, with each int that could be a named size changed, in the order of an outline."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return change(int(value)) if type(value) is int or isinstance(value, np.integer) else value

    return {name: changed(value) if name in SIZE_ATTRIBUTES else value for name, value in attrs.items()}


@lru_cache(maxsize=1 << 12)
def outline_of(signature: Signature) -> Outline:
    sizes: list[Any] = []

    def take(size: int) -> type:
        sizes.append(size)
        return int

    attrs = map_sizes(signature.attrs, take)
    operands = tuple(
        TensorType if isinstance(x, TensorType) else x if isinstance(x, NumberType) else attribute_key(x)
        for x in signature.operands
    )
    dtype, shape = signature.type
    form = signature.op, operands, tuple(attrs), attribute_key(tuple(attrs.values())), dtype, len(shape)
    return Outline(form, (*sizes, *map(fixed, shape)))
