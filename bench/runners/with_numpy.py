"""Runs a graph in NumPy, with SciPy's special functions: as a peer, and in float64 as the oracle."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bench.workloads.graph import NUMPY_OPS, Arrays, Graph, Ops, slice_axis
from bench.workloads.workload import Call

Array: TypeAlias = NDArray[Any]


def eager(graph: Graph, inputs: Arrays) -> Call:
    return lambda: graph.interpret(OPS, inputs)


def in_float64(graph: Graph, inputs: Arrays) -> Call:
    def widen(x: Array) -> Array:
        return x.astype(np.float64) if x.dtype.kind == "f" else x

    ops = {**OPS, "astype": lambda x, dtype: widen(x.astype(dtype))}
    return lambda: graph.interpret(ops, {name: widen(x) for name, x in inputs.items()})


def _gelu(x: Array) -> Any:
    return 0.5 * x * (1 + special.erf(x * 0.5**0.5))


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float = 1e-5) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / np.sqrt(variance + eps) * weight + bias


OPS: Ops = {
    **{name: getattr(np, name) for name in NUMPY_OPS},
    "astype": lambda x, dtype: x.astype(dtype),
    "gelu": _gelu,
    "layer_norm": _layer_norm,
    "relu": lambda x: np.maximum(x, 0),
    "slice": slice_axis,
    "softmax": lambda x, axis=-1: special.softmax(x, axis),
}
