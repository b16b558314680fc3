"""Makes up inputs for `zyxc run --random`."""

import math
from collections.abc import Set

import numpy as np

from zyxc._program import Program
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Graph, Input
from zyxc.compiler.ir.graph_json import parse_graph
from zyxc.compiler.ir.sizes import typical

SEED = 0
MAX_FLOAT_INDEX = 256
"""Every floating dtype holds the whole numbers up to this exactly."""
INDEXING_OPS = ("take", "scatter_add")
MOVING_OPS = ("astype", "broadcast_to", "concat", "pad", "permute_dims", "reshape", "slice", "take")
"""Each value of their result is one of their first arguments' values."""


def make_up_inputs(program: Program, given: Set[str]) -> dict[str, Array]:
    """Arrays for the inputs that are neither `given` nor bound. They are the same each time."""
    plan = program._plan
    limits = _index_limits(parse_graph(plan.graph.encode()).graph)
    positions = {name: program._positions[name] for name in program._unbound - given}
    return {name: _make_up(plan.inputs[n], limits.get(n), n) for name, n in positions.items()}


def _index_limits(graph: Graph) -> dict[int, int]:
    """By position, for each input that indices come from: a bound below which its values are valid."""
    limits: dict[int, int] = {}

    def require(id: int, limit: int) -> None:
        limits[id] = min(limit, limits.get(id, limit))

    for id, node in reversed(list(enumerate(graph.nodes))):
        sources = node.args
        if node.op in INDEXING_OPS:
            require(node.args[1], typical(graph.nodes[node.args[0]].type.shape[node.attrs[0]]))
            sources = node.args[:1]
        if id in limits:
            for source in sources:
                if node.op in MOVING_OPS:
                    require(source, limits[id])
                elif graph.nodes[source].type.dtype.is_integer:
                    require(source, 1)  # Arithmetic could carry anything but zero out of range.
    return {graph.nodes[id].attrs[0]: limit for id, limit in limits.items() if graph.nodes[id].op == "input"}


def _make_up(spec: Input, limit: int | None, position: int) -> Array:
    random = np.random.default_rng([SEED, position])
    dtype, shape = spec.type.dtype, tuple(map(typical, spec.type.shape))
    values: Array
    if limit is None and dtype.is_float:
        # Weights of this scale keep a deep model's values from growing with each layer.
        scale = 1 / math.sqrt(max(shape[-1], 1)) if spec.frozen and len(shape) > 1 else 1
        values = random.standard_normal(shape, np.float32) * np.float32(scale)
    else:
        # Integers that index nothing are most often masks.
        end = 2 if limit is None else min(limit, dtype.highest + 1 if dtype.is_integer else MAX_FLOAT_INDEX)
        values = random.integers(max(int(end), 1), size=shape)
    return np.asarray(values).astype(dtype.numpy, copy=False)
