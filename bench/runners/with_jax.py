"""Runs a graph under `jax.jit` on the CPU, with the weights as closed-over constants."""

from typing import Any

import jax
import jax.numpy as jnp

from bench.workloads.graph import NUMPY_OPS, Arrays, Graph, Ops, slice_axis
from bench.workloads.workload import Call


def jitted(graph: Graph, inputs: Arrays) -> Call:
    weights, data = graph.split({name: jax.device_put(x) for name, x in inputs.items()})
    function = jax.jit(lambda data: graph.interpret(OPS, {**weights, **data}))
    return lambda: [result.block_until_ready() for result in function(data)]


def _layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float = 1e-5) -> Any:
    return jax.nn.standardize(x, epsilon=eps) * weight + bias


OPS: Ops = {
    **{name: getattr(jnp, name) for name in NUMPY_OPS},
    "astype": lambda x, dtype: x.astype(dtype),
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "layer_norm": _layer_norm,
    "relu": jax.nn.relu,
    "slice": slice_axis,
    "softmax": jax.nn.softmax,
}
