"""Programs in plain array code, as a researcher would first write them. Each does far more work than it must.

A program runs once on tracers, which write it down as a graph.json. Every runner is given that graph.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from bench.workloads.workload import RUNNERS, Call, Workload


def linear_attention(xp: Recorder) -> Array:
    q, k, v = (xp.input(8, 1024, 64) for _ in range(3))
    scores = xp.relu(q) @ xp.matrix_transpose(xp.relu(k))
    return (scores @ v) / (xp.sum(scores, axis=-1, keepdims=True) + 1e-6)


def trace_of_product(xp: Recorder) -> Array:
    a, b = xp.input(1024, 1024), xp.input(1024, 1024)
    return xp.sum(_diagonal(xp, a @ b, 1024))


def diagonal_of_product(xp: Recorder) -> Array:
    """The predictive variances of a Bayesian linear model."""
    x, covariance = xp.input(2048, 128), xp.weight(128, 128)
    return _diagonal(xp, x @ covariance @ xp.matrix_transpose(x), 2048)


def mean_of_projection(xp: Recorder) -> Array:
    tokens, w, bias = xp.input(8, 256, 512), xp.weight(512, 512), xp.weight(512)
    return xp.mean(tokens @ w + bias, axis=1)


def last_token_logits(xp: Recorder) -> Array:
    """The last feed-forward block and the head of a language model."""
    x = xp.input(4, 128, 256)
    x = x + xp.gelu(_normed(xp, x) @ xp.weight(256, 1024)) @ xp.weight(1024, 256)
    logits = _normed(xp, x) @ xp.weight(256, 8192)
    return xp.slice(logits, axis=1, start=-1)


def pairwise_dots(xp: Recorder) -> Array:
    x, y = xp.input(256, 256), xp.input(256, 256)
    return xp.sum(xp.expand_dims(x, axis=1) * xp.expand_dims(y, axis=0), axis=-1)


def weighted_pooling(xp: Recorder) -> Array:
    tokens, weights = xp.input(8, 256, 512), xp.input(8, 256, 1)
    return xp.sum((tokens @ xp.weight(512, 512)) * xp.softmax(weights, axis=1), axis=1)


def two_hop_propagation(xp: Recorder) -> Array:
    """A layer of a graph network that looks two edges away."""
    adjacency, features = xp.input(1024, 1024), xp.input(1024, 256)
    return xp.relu((adjacency @ adjacency * 0.01) @ features @ xp.weight(256, 16))


PROGRAMS = (
    linear_attention,
    trace_of_product,
    diagonal_of_product,
    mean_of_projection,
    last_token_logits,
    pairwise_dots,
    weighted_pooling,
    two_hop_propagation,
)


def _diagonal(xp: Recorder, x: Array, n: int) -> Array:
    """A view with a stride, which is what `diagonal` is in NumPy and PyTorch."""
    return xp.slice(xp.reshape(x, shape=[n * n]), axis=0, step=n + 1)


def _normed(xp: Recorder, x: Array) -> Array:
    return xp.layer_norm(x, xp.weight(256), xp.weight(256))


@dataclass(frozen=True)
class Array:
    recorder: Recorder
    name: str

    def __add__(self, other: Array | float) -> Array:
        return self.recorder.add(self, other)

    def __mul__(self, other: Array | float) -> Array:
        return self.recorder.multiply(self, other)

    def __truediv__(self, other: Array | float) -> Array:
        return self.recorder.divide(self, other)

    def __matmul__(self, other: Array) -> Array:
        return self.recorder.matmul(self, other)


class Recorder:
    """An array namespace, in which each function is the graph.json op of its name."""

    def __init__(self) -> None:
        self.inputs: list[dict[str, Any]] = []
        self.nodes: list[dict[str, Any]] = []

    def input(self, *shape: int, frozen: bool = False) -> Array:
        name = f"input_{len(self.inputs)}"
        self.inputs.append({"name": name, "dtype": "float32", "shape": list(shape), "frozen": frozen})
        return Array(self, name)

    def weight(self, *shape: int) -> Array:
        return self.input(*shape, frozen=True)

    def __getattr__(self, op: str) -> Callable[..., Array]:
        def record(*args: Array | float, **attrs: Any) -> Array:
            name = f"{op}_{len(self.nodes)}"
            operands = [arg.name if isinstance(arg, Array) else arg for arg in args]
            self.nodes.append({"name": name, "op": op, "args": operands, "attrs": attrs})
            return Array(self, name)

        return record


Program: TypeAlias = Callable[[Recorder], Array]


def document(program: Program) -> dict[str, Any]:
    xp = Recorder()
    result = program(xp)
    return {"version": 1, "inputs": xp.inputs, "nodes": xp.nodes, "outputs": [result.name]}


def workloads(graph_workload: Callable[[Path], Workload]) -> dict[str, Workload]:
    """The programs by name, given what makes a workload of a graph.json."""

    def set_up(program: Program, runner: str | None) -> Call:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{program.__name__}.json")
            path.write_text(json.dumps(document(program)))
            workload = graph_workload(path)
            if runner:
                return workload.runners[runner]()
            results = workload.expected()
            return lambda: results

    def workload(program: Program) -> Workload:
        runners = {runner: partial(set_up, program, runner) for runner in RUNNERS}
        return Workload(expected=lambda: set_up(program, None)(), runners=runners)

    return {program.__name__: workload(program) for program in PROGRAMS}
