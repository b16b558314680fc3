"""Reads a graph.json, makes inputs for it and interprets it, sharing no code with zyxc."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = Mapping[str, NDArray[Any]]
Ops: TypeAlias = Mapping[str, Callable[..., Any]]
"""A function for each op, which takes a node's arguments by position and its attributes by keyword."""

NUMPY_OPS = (
    *("add", "subtract", "multiply", "divide", "exp", "sqrt", "matmul", "max", "mean", "sum"),
    *("expand_dims", "matrix_transpose", "permute_dims", "reshape", "take"),
)
"""Those that are the function of their name in NumPy, and in libraries that follow it."""

WEIGHT_SCALE = 0.05
"""The standard deviation of a made-up weight: about that of a trained transformer's."""


class Input(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    frozen: bool


class Node(NamedTuple):
    name: str
    op: str
    args: tuple[str | float, ...]
    attrs: Mapping[str, Any]

    @property
    def operands(self) -> list[str]:
        return [arg for arg in self.args if isinstance(arg, str)]


@dataclass(frozen=True)
class Graph:
    path: Path
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    """Each after its operands."""
    outputs: tuple[str, ...]

    @staticmethod
    def load(path: Path) -> Graph:
        file = json.loads(path.read_text())
        inputs = [
            Input(entry["name"], entry["dtype"], tuple(entry["shape"]), entry.get("frozen", False))
            for entry in file["inputs"]
        ]
        nodes = [
            Node(entry["name"], entry["op"], tuple(entry.get("args", ())), entry.get("attrs", {}))
            for entry in file["nodes"]
        ]
        return Graph(path, tuple(inputs), _in_order(nodes), tuple(file["outputs"]))

    def sample_inputs(self) -> Arrays:
        """Seeded values for every input, but for those that NAME_tokens.npz holds beside NAME.json."""
        rng = np.random.default_rng(0)
        gains = {node.args[1] for node in self.nodes if node.op == "layer_norm"}
        arrays = {}
        for name, dtype, shape, frozen in self.inputs:
            values: NDArray[Any] = rng.standard_normal(shape, np.float32)
            if np.dtype(dtype).kind != "f":
                values = values > 0
            elif frozen:
                values = values * WEIGHT_SCALE + (name in gains)
            arrays[name] = np.asarray(values, dtype)
        tokens = self.path.with_name(f"{self.path.stem}_tokens.npz")
        if tokens.exists():
            with np.load(tokens) as given:
                arrays.update(given)
        return arrays

    def split(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """The frozen inputs, and the others."""
        weights = {entry.name: arrays[entry.name] for entry in self.inputs if entry.frozen}
        data = {entry.name: arrays[entry.name] for entry in self.inputs if not entry.frozen}
        return weights, data

    def interpret(self, ops: Ops, inputs: Mapping[str, Any]) -> list[Any]:
        values = dict(inputs)
        for (name, op, args, attrs), finished in zip(self.nodes, self._last_uses, strict=True):
            values[name] = ops[op](*[values[arg] if isinstance(arg, str) else arg for arg in args], **attrs)
            # An eager library can then reuse the memory while it is still in the cache.
            for operand in finished:
                del values[operand]
        return [values[name] for name in self.outputs]

    def with_linear_layers(self) -> Graph:
        """The graph with `linear(x, w, b)` for each `x @ w + b` whose matrix and bias are weights."""
        uses = Counter([*self.outputs, *(operand for node in self.nodes for operand in node.operands)])
        weight_ranks: dict[str | float, int] = {i.name: len(i.shape) for i in self.inputs if i.frozen}
        nodes: dict[str | float, Node] = {}
        for node in self.nodes:
            if node.op == "matrix_transpose" and node.args[0] in weight_ranks:
                weight_ranks[node.name] = weight_ranks[node.args[0]]
            if node.op == "add" and weight_ranks.get(node.args[1]) == 1:
                product = nodes.get(node.args[0])
                is_layer = product and product.op == "matmul" and weight_ranks.get(product.args[1]) == 2
                if product and is_layer and uses[product.name] == 1:
                    del nodes[product.name]
                    node = Node(node.name, "linear", (*product.args, node.args[1]), {})
            nodes[node.name] = node
        return replace(self, nodes=tuple(nodes.values()))

    @cached_property
    def _last_uses(self) -> list[set[str]]:
        """For each node, the operands that nothing needs after it."""
        needed = set(self.outputs)
        last_uses = []
        for node in reversed(self.nodes):
            last_uses.append(set(node.operands) - needed)
            needed.update(node.operands)
        return last_uses[::-1]


def slice_axis(
    x: Any, axis: int, start: int | None = None, stop: int | None = None, step: int | None = None
) -> Any:
    """The op `slice`, for any library that indexes as NumPy does."""
    whole, part = slice(None), slice(start, stop, step)
    return x[..., part, *[whole] * (-1 - axis)] if axis < 0 else x[*[whole] * axis, part]


def _in_order(nodes: list[Node]) -> tuple[Node, ...]:
    """Each node after its operands, and otherwise as the file has them: the order its author would run."""
    positions = {node.name: position for position, node in enumerate(nodes)}
    sorter = TopologicalSorter(
        {positions[node.name]: [positions[o] for o in node.operands if o in positions] for node in nodes}
    )
    sorter.prepare()
    ready: set[int] = set()
    ordered = []
    while sorter.is_active():
        ready.update(sorter.get_ready())
        first = min(ready)
        ready.remove(first)
        sorter.done(first)
        ordered.append(nodes[first])
    return tuple(ordered)
