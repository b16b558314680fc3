"""A graph to check, with inputs for it and NumPy's result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import zyxc

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int | str, ...]
Node: TypeAlias = tuple[str, str, list[Any], *tuple[Any, ...]]
"""A name, an op and its arguments. Attributes may follow, and then a device."""

INDICES = 50
HALF_TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7}
_DTYPES = {"indices": "int64", "key": "uint64", "unsigned": "uint8", "signed": "int8", "words": "uint32"}
"""Of the inputs with these names. Those of 64 bits are below `INDICES`. All other inputs are floats."""


@dataclass(frozen=True)
class Case:
    shapes: Mapping[str, Shape]
    """The input named `weights` is frozen."""
    graph: Sequence[Node] | Callable[..., Any]
    """Nodes, of which the last is the output, or a function to trace."""
    oracle: Callable[..., Any]
    """Takes the inputs in order, with floats in float64."""
    tolerance: float = 2e-6
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The value at which to run each named size, which is not the `typical` one that the plan is made for."""
    typical: int = 128
    floats: str = "float32"

    def document(self) -> dict[str, Any]:
        if callable(self.graph):
            return zyxc.jit(self.graph).trace(*self.inputs().values()).to_dict()
        return {
            "version": 2,
            "sizes": {
                name: {"min": 1, "max": 32 * self.typical, "typical": self.typical} for name in self.sizes
            },
            "inputs": [
                {"name": name, "dtype": self._dtype(name), "shape": list(shape), "frozen": name == "weights"}
                for name, shape in self.shapes.items()
            ],
            **_computing(self.graph),
        }

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        rng, arrays = np.random.default_rng(seed), {}
        for name, named_shape in self.shapes.items():
            shape = [self.sizes[size] if isinstance(size, str) else size for size in named_shape]
            arrays[name] = _draw(rng, np.dtype(self._dtype(name)), shape)
        return arrays

    def error(self, result: Array, seed: int = 0) -> float:
        """The 2-norm of the difference from NumPy's result, over that of NumPy's result."""
        inputs = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in self.inputs(seed).values())
        expected = np.asarray(self.oracle(*inputs), np.float64)
        if result.shape != expected.shape:
            return np.inf
        return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))

    def _dtype(self, name: str) -> str:
        return _DTYPES.get(name, self.floats)


def body(inputs: Sequence[str], nodes: Sequence[Node], outputs: Sequence[str] = ()) -> dict[str, Any]:
    """Of a loop or a branch. Unless they are named, its output is the last node."""
    return {"inputs": list(inputs), **_computing(nodes, outputs)}


def of_one_op(
    shape: Shape, op: str, oracle: Callable[..., Any], tolerance: float = 2e-6, **attrs: Any
) -> Case:
    return Case({"x": shape}, [("y", op, ["x"], attrs)], lambda x: oracle(x, **attrs), tolerance)


def in_half(dtype: str, case: Case) -> Case:
    """Converts inside the graph, since NumPy by itself has no bfloat16."""
    assert not callable(case.graph)
    shapes = {f"wide_{name}": shape for name, shape in case.shapes.items()}
    nodes: list[Node] = [(name, "astype", [f"wide_{name}"], {"dtype": dtype}) for name in case.shapes]
    nodes += [*case.graph, ("wide", "astype", [case.graph[-1][0]], {"dtype": "float32"})]
    return Case(shapes, nodes, case.oracle, HALF_TOLERANCES[dtype])


def _computing(nodes: Sequence[Node], outputs: Sequence[str] = ()) -> dict[str, Any]:
    keys = ("name", "op", "args", "attrs", "device")
    return {
        "nodes": [dict(zip(keys, node, strict=False)) for node in nodes],
        "outputs": list(outputs or [nodes[-1][0]]),
    }


def _draw(rng: np.random.Generator, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """Floats are multiples of 1/64 that bfloat16 holds exactly."""
    if dtype.kind == "f":
        return (rng.integers(-64, 66, shape) / 64).astype(dtype)
    return rng.integers(INDICES if dtype.itemsize == 8 else 1 << 32, size=shape).astype(dtype)
