"""Holds a graph's gradient to finite differences. Both come from the reference, in float64."""

import json
import re

import numpy as np

from hunt.case import Case
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.gradient import gradients
from zyxc.compiler.ir.reference import evaluate

STEP = 1e-6
TOLERANCE = 1e-4
STAIRS = ("floor", "ceil", "trunc", "round", "floor_divide", "astype")


def check_derivatives(case, seed):
    """Along a random direction, from a point near the first call's. Returns whether the graph is smooth there."""
    text = re.sub(r'"b?float(16|32)"', '"float64"', json.dumps(case.document))
    random, call = np.random.default_rng(seed), case.calls[0]
    try:
        wide = Case(json.loads(text), ())
        graph = wide.graph_of(call)
    except BadInputError:
        return False  # It has a constant by its bits.
    floats = [n for n, spec in enumerate(graph.inputs) if spec.type.dtype.is_float]
    is_narrow = any(node.type.dtype.is_float and node.type.dtype != "float64" for node in graph.nodes)
    if is_narrow or not floats or any(node.op == "stop_gradient" for node in graph.nodes):
        return False
    point = [call.inputs[name] for name in wide.named.input_names]
    for n in floats:
        point[n] = np.nan_to_num(point[n].astype(np.float64)).clip(-4, 4) + random.uniform(
            0, 0.1, point[n].shape
        )
    direction = {n: random.normal(size=point[n].shape) for n in floats}

    builder = Builder()
    builder.inputs += graph.inputs
    builder.nodes += graph.nodes
    values = [builder.value(id) for id in range(len(graph.nodes))]
    outputs = [values[id] for id in graph.outputs if values[id].dtype.is_float]
    weights = [np.asarray(random.normal(size=y.shape)) for y in outputs]
    sources = {node.attrs[0]: values[id] for id, node in enumerate(graph.nodes) if node.op == "input"}
    slopes = gradients(outputs, [builder.constant(w) for w in weights], [sources[n] for n in floats])

    def at(step, values):
        moved = [x + step * direction[n] if n in direction else x for n, x in enumerate(point)]
        return evaluate(builder.finish(values), moved)

    def terms(step):
        results = at(step, outputs)
        return np.concatenate([[0], *(w * y for w, y in zip(weights, results, strict=True))], axis=None)

    with np.errstate(all="ignore"):
        try:
            here, ahead, behind, further = (terms(step * STEP) for step in (0, 1, -1, 3))
            found = at(0, slopes)
            # Many small steps would look like a slope.
            stairs = [
                x for x in values if x.node.op in STAIRS and (x.node.op != "astype" or not x.dtype.is_float)
            ]
            if not all(map(np.array_equal, at(-STEP, stairs), at(STEP, stairs))):
                return False
        except BadInputError:
            return False
        slope = (ahead - behind) / (2 * STEP)
        products = np.concatenate([g * direction[n] for g, n in zip(found, floats, strict=True)], axis=None)
        allowance = (
            TOLERANCE * (np.linalg.norm(slope) + np.linalg.norm(products) + 1e-2 * np.linalg.norm(here))
            + 1e-7
        )
        kinks = sum(
            np.abs((y - here) / (step * STEP) - slope).sum() for y, step in ((ahead, 1), (further, 3))
        )
    if not (np.isfinite(allowance) and kinks < 10 * allowance):
        return False
    difference = abs(products.sum() - slope.sum())
    assert difference <= allowance + kinks, (
        f"the gradient gives {products.sum()}, and differences {slope.sum()}"
    )
    return True
