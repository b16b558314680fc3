"""Writes a choice of precisions into a graph, which is then searched, hashed and cached like any other."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zyxc._precision.forms import LossyForm, to_codes
from zyxc._precision.products import FrozenProduct, Operands
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.sizes import fixed


@dataclass(frozen=True, eq=False)
class Equalization:
    """x @ w = ((x - center) / scale) @ (scale * w) + center @ w, with a center and a scale for each channel."""

    scale: Array | None = None
    center: Array | None = None
    zero_point: Array | None = None
    """For calibrated codes, whose step is the `scale`."""
    smoothing: float = 0.0
    """How much of an outlier channel's scale has moved into the weight, from 0 to 1."""


class Conversion(NamedTuple):
    """All that it takes to write one product in a narrower form."""

    form: LossyForm
    equalization: Equalization
    bias: Array | None = None
    """`center @ w`."""


class Converter:
    """Adds conversions to one builder. Whatever was calibrated is a private constant, so no server learns it."""

    def __init__(self, builder: Builder, *, is_simulated: bool) -> None:
        """A graph that `is_simulated` rounds as it would with the rules, without them."""
        self._builder, self._is_simulated = builder, is_simulated
        self._constants: dict[int, tuple[Array, Value]] = {}

    def product(self, operands: Operands, conversion: Conversion) -> Value:
        form, equalization, bias = conversion
        x = self.equalized(operands.source.astype(DType.FLOAT32), equalization)
        if form.is_static:
            x = operands.viewed(self.rounded(x, form, equalization))
        else:
            x = self.rounded(operands.viewed(x), form, equalization)
        y = x.apply(prims.MATMUL, form.round_weights(self.scaled(operands.weight, equalization)))
        return (y if bias is None else y + self._private(bias).broadcast_to(y.shape)).astype(
            operands.weight.dtype
        )

    def equalized(self, x: Value, equalization: Equalization) -> Value:
        if equalization.center is not None:
            x -= self._private(equalization.center).broadcast_to(x.shape)
        if equalization.scale is not None:
            x *= (1 / self._private(equalization.scale)).broadcast_to(x.shape)
        return x

    def rounded(self, x: Value, form: LossyForm, equalization: Equalization) -> Value:
        if form.round_activations is None:
            assert equalization.zero_point is not None
            return to_codes(x, self._private(equalization.zero_point))
        return x if form.is_rounded_by_rule and not self._is_simulated else form.round_activations(x)

    def scaled(self, weight: Value, equalization: Equalization) -> Value:
        weight = weight.astype(DType.FLOAT32)
        if equalization.scale is None:
            return weight
        depth, scale = fixed(weight.shape[-2]), self._private(equalization.scale)
        by_step = scale.broadcast_to((depth // equalization.scale.size, *scale.shape)).reshape((depth, 1))
        return weight * by_step.broadcast_to(weight.shape)

    def _private(self, array: Array) -> Value:
        """One node for each array, so that products of one source share its conversion."""
        if id(array) not in self._constants:
            self._constants[id(array)] = array, self._builder.private(np.asarray(array))
        return self._constants[id(array)][1]


def with_conversions(
    named: NamedGraph, choice: Mapping[FrozenProduct, Conversion], *, is_simulated: bool = False
) -> NamedGraph:
    graph, by_node = named.graph, {product.node: product for product in choice}
    builder = Builder(graph.inputs)
    converter = Converter(builder, is_simulated=is_simulated)
    values: list[Value] = []
    places: dict[int, str] = {}
    for id, node in enumerate(graph.nodes):
        args, builder.device = [values[arg] for arg in node.args], node.device
        first = len(builder.nodes)
        if product := by_node.get(id):
            y = converter.product(product.operands(*args), choice[product])
            values.append(product.as_written(y, node.type.shape))
        else:
            values.append(builder.add(node._replace(args=tuple(arg.id for arg in args))))
        if id in named.places:
            places |= dict.fromkeys(range(first, len(builder.nodes)), named.places[id])
    return replace(named, graph=builder.finish([values[id] for id in graph.outputs]), places=places)
