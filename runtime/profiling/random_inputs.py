"""Makes up inputs for a graph, to try it or to time it."""

import math
from collections.abc import Iterable

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Graph, Input, Role, TensorType
from zyxc.compiler.ir.sizes import typical
from zyxc.runtime.memory import aligned_array

SEED = 0
DRAWS_AT_ONCE = 1 << 20
"""Draws are wider than most dtypes, so a whole array of them would take several times its memory."""
MAX_FLOAT_INDEX = 256
"""Every floating dtype holds the whole numbers up to this exactly."""


def make_up_inputs(graph: Graph, positions: Iterable[int], most_draws: int | None = None) -> list[Array]:
    """Arrays for the inputs at `positions`, the same each time. Past `most_draws` elements, each repeats."""
    limits = _index_limits(graph)
    return [_make_up(graph.inputs[n], limits.get(n), n, most_draws) for n in positions]


def _index_limits(graph: Graph) -> dict[int, int]:
    """By position, for each input that indices come from: a bound below which its values are valid."""
    limits: dict[int, int] = {}

    def require(id: int, limit: int) -> None:
        limits[id] = min(limit, limits.get(id, limit))

    for id, node in reversed(list(enumerate(graph.nodes))):
        sources = node.args
        if node.op.takes_indices:
            require(node.args[1], typical(graph.nodes[node.args[0]].type.shape[node.axis]))
            sources = node.args[:1]
        if id in limits:
            for source in sources:
                if node.op.role in (Role.VIEW, Role.GATHER) or node.op is prims.ASTYPE:
                    require(source, limits[id])
                elif graph.nodes[source].type.dtype.is_integer:
                    require(source, 1)  # Arithmetic could carry anything but zero out of range.
    return {
        graph.nodes[id].position: limit for id, limit in limits.items() if graph.nodes[id].op is prims.INPUT
    }


def _make_up(spec: Input, limit: int | None, position: int, most_draws: int | None) -> Array:
    random = np.random.default_rng([SEED, position])
    dtype, shape = spec.type.dtype, tuple(map(typical, spec.type.shape))

    def draw(count: int) -> Array:
        if limit is None and dtype.is_float:
            # Weights of this scale keep a deep model's values from growing with each layer.
            scale = 1 / math.sqrt(max(shape[-1], 1)) if spec.frozen and len(shape) > 1 else 1
            return random.standard_normal(count, np.float32) * np.float32(scale)
        # Integers that index nothing are most often masks.
        end = 2 if limit is None else min(limit, dtype.highest + 1 if dtype.is_integer else MAX_FLOAT_INDEX)
        return random.integers(max(int(end), 1), size=count)

    array = aligned_array(TensorType(dtype, shape))
    flat = array.reshape(-1)
    drawn = flat[:most_draws]
    for start in range(0, drawn.size, DRAWS_AT_ONCE):
        piece = drawn[start : start + DRAWS_AT_ONCE]
        piece[:] = draw(piece.size).astype(dtype.numpy, copy=False)
    if drawn.size < flat.size:
        whole = flat.size - flat.size % drawn.size
        flat[drawn.size : whole].reshape(-1, drawn.size)[:] = drawn
        flat[whole:] = drawn[: flat.size - whole]
    return array
