"""Holds a graph's gradient to finite differences. Both come from the reference, in float64."""

import json
import re

import numpy as np
from numpy.linalg import norm

from fuzzer.case import Case
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.reference import evaluate
from zyxc.compiler.transforms.gradient import gradients

STEP = 1e-6
TOLERANCE = 1e-4
STAIRS = (prims.FLOOR, prims.CEIL, prims.TRUNC, prims.ROUND, prims.FLOOR_DIVIDE)


def check_derivatives(case, seed):
    """Along a random direction, from a point near the first call's. Returns whether the graph is smooth there."""
    random, call = np.random.default_rng(seed), case.calls[0]
    try:
        graph = _in_float64(case, call)
        point = [_near(call.inputs[name], random) for name in case.named.input_names]
        with np.errstate(all="ignore"):
            return _can_be_checked(graph) and _check(graph, point, random)
    except BadInputError:
        return False  # A constant is given by its bits, or an index is out of range.


def _in_float64(case, call):
    text = re.sub(r'"b?float(16|32)"', '"float64"', json.dumps(case.document))
    return Case(json.loads(text), ()).graph_of(call)


def _near(x, random):
    """Off the whole numbers, where ops have their kinks."""
    if not DType.of(x.dtype).is_float:
        return x
    return np.asarray(np.nan_to_num(x.astype(np.float64)).clip(-4, 4) + random.uniform(0, 0.1, x.shape))


def _can_be_checked(graph):
    floats = {node.type.dtype for node in graph.nodes if node.type.dtype.is_float}
    has_source = any(spec.type.dtype.is_float for spec in graph.inputs)
    return (
        has_source
        and floats == {DType.FLOAT64}
        and all(node.op is not prims.STOP_GRADIENT for node in graph.nodes)
    )


def _check(graph, point, random):
    builder = Builder()
    builder.inputs += graph.inputs
    builder.nodes += graph.nodes
    values = [builder.value(id) for id in range(len(graph.nodes))]
    outputs = [values[id] for id in graph.outputs if values[id].dtype.is_float]
    sources = {x.node.position: x for x in values if x.node.op is prims.INPUT and x.dtype.is_float}
    weights = [np.asarray(random.normal(size=y.shape)) for y in outputs]
    direction = {position: random.normal(size=x.shape) for position, x in sources.items()}

    def at(steps, wanted):
        moved = [x + steps * STEP * direction[n] if n in direction else x for n, x in enumerate(point)]
        return evaluate(builder.finish(wanted), moved)

    # Many small stairs would look like a slope.
    stairs = [
        x for x in values if x.node.op in STAIRS or (x.node.op is prims.ASTYPE and not x.dtype.is_float)
    ]
    if not all(map(np.array_equal, at(-1, stairs), at(1, stairs))):
        return False
    # Floats start small, but an integer may be so large that adding it rounds the step away.
    casts = [
        x for x in values if x.node.op is prims.ASTYPE and x.dtype.is_float and not x.args[0].dtype.is_float
    ]
    if any((np.spacing(abs(x)) > STEP * TOLERANCE).any() for x in at(0, casts)):
        return False
    slopes = gradients(outputs, [*map(builder.constant, weights)], [*sources.values()])
    derived = _products(at(0, slopes), direction.values())
    behind, here, ahead, further = (_products(at(steps, outputs), weights) for steps in (-1, 0, 1, 3))
    slope = (ahead - behind) / (2 * STEP)
    kinks = sum(abs((y - here) / (steps * STEP) - slope).sum() for y, steps in ((ahead, 1), (further, 3)))
    allowance = TOLERANCE * (norm(slope) + norm(derived) + 1e-2 * norm(here) + 1e-3)
    if not (np.isfinite(allowance) and kinks < 10 * allowance):
        return False
    found, expected = derived.sum(), slope.sum()
    assert abs(found - expected) <= allowance + kinks, (
        f"the gradient gives {found}, and differences {expected}"
    )
    return True


def _products(arrays, weights):
    return np.concatenate([[0], *(x * w for x, w in zip(arrays, weights, strict=True))], axis=None)
