"""Chooses what a kernel is checked on: its named sizes, its inputs, and the elements that are compared."""

from __future__ import annotations

from enum import Enum, auto
from math import prod

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.graph import Graph, Role, TensorType
from zyxc.compiler.ir.sizes import Symbol, fixed, typical, value_of
from zyxc.compiler.verify.intervals import GRAIN
from zyxc.compiler.verify.sampling import Index

MOST_POINTS = 4096
"""Of each output. One with no more elements than this is compared whole."""
MOST_TERMS = 1 << 17
"""The sample shrinks where each of its points needs a long reduction."""
SMALL_SIZES = (1, 19)
"""Named sizes are checked near these too: a single element, and a vector or two with a tail."""

_PERIOD = 16411
"""Of a large input. A prime, so that no two rows are alike."""
_SHARING = 4
"""About how many sampled elements lie in one row."""


class Draw(Enum):
    """Kinds of input. The next is tried where one leaves most results unknown, as negatives do under a `log`."""

    SIGNED = auto()
    POSITIVE = auto()
    UNITS = auto()


def trial_sizes(group: Graph) -> list[dict[Symbol, int]]:
    """The values of named sizes at which to check a kernel, the typical first."""
    symbols = named_sizes(group)
    small = (tuple(min(max(size, s.low), fixed(s.high)) for s in symbols) for size in SMALL_SIZES)
    distinct = dict.fromkeys((tuple(typical(symbol.expr) for symbol in symbols), *small))
    choices = (dict(zip(symbols, values, strict=True)) for values in distinct)
    return [sizes for sizes in choices if all(value_of(node.type.elements, sizes) for node in group.nodes)]


def sample_outputs(group: Graph, random: np.random.Generator) -> list[Index]:
    """The elements to compare, of each output."""
    depth = _depth(group)
    return [_sample(type, depth, random) for type in group.output_types]


def _depth(group: Graph) -> int:
    """About the most terms that go into one element of any node."""
    terms: list[int] = []
    products: list[int] = []
    for node in group.nodes:
        shapes = [tuple(map(fixed, group.nodes[arg].type.shape)) for arg in node.args]
        own, before = 1, max((products[arg] for arg in node.args), default=1)
        match node.op.role:
            case Role.REDUCTION:
                own = prod(shapes[0][axis] for axis in node.axes)
            case Role.CONTRACTION:
                own = shapes[0][-1]
            case Role.SCATTER:
                own = prod(shapes[1])
        # The elements of a grid share rows, and so share what an earlier matmul makes for those.
        terms.append(own * max(before // _SHARING, 1))
        products.append(own * before if node.op is prims.MATMUL else before)
    return max(terms)


def _sample(type: TensorType, depth: int, random: np.random.Generator) -> Index:
    """A grid of elements. It has both ends of each axis, since tails are where kernels go wrong."""
    shape, points = tuple(map(fixed, type.shape)), float(min(MOST_POINTS, MOST_TERMS // depth))
    sides: dict[int, Array] = {}
    for axis in sorted(range(len(shape)), key=shape.__getitem__):
        extent = shape[axis]
        count = min(extent, max(2, int(points ** (1 / (len(shape) - len(sides))))))
        inner = 1 + random.choice(max(extent - 2, 0), max(count - 2, 0), replace=False)
        sides[axis] = np.unique(np.array([0, extent - 1, *inner], np.int64))
        points /= count
    return np.ix_(*(sides[axis] for axis in range(len(shape))))


def draw_inputs(group: Graph, draw: Draw, random: np.random.Generator) -> list[Array]:
    """Floats are on the grain that keeps sums exact, and are never zero, so that every term counts."""
    lengths = [
        fixed(group.nodes[node.args[0]].type.shape[node.axis])
        for node in group.nodes
        if node.op.takes_indices
    ]
    inputs = []
    for spec in group.inputs:
        dtype, elements = spec.type.dtype, fixed(spec.type.elements)
        count = min(elements, _PERIOD)
        values: Array
        if dtype.is_float:
            values = np.ones(count) if draw is Draw.UNITS else GRAIN * random.integers(1, 17, count)
            values *= 1 if draw is Draw.POSITIVE else 2 * random.integers(2, size=count) - 1
        elif dtype is DType.BOOL or draw is Draw.UNITS:
            values = random.integers(2, size=count)
        else:
            end = min(min(lengths, default=9), int(dtype.highest))
            values = random.integers(-end if draw is Draw.SIGNED and dtype.kind == "i" else 0, end, count)
        repeated = np.tile(values.astype(dtype.numpy), -(-elements // count))
        inputs.append(repeated[:elements].reshape(tuple(map(fixed, spec.type.shape))))
    return inputs
