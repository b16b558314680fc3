"""Counts a model's nodes as its functions and loops are expanded, and refuses too many before they are built."""

from collections.abc import Callable

import onnx

from zyxc.compiler.ir.errors import TooLargeError

MOST_NODES = 200_000
"""After functions are expanded and loops unrolled, which lets a small file ask for any number."""
DEEPEST_NESTING = 32


class Expansion:
    def __init__(self, find_function: Callable[[onnx.NodeProto], onnx.FunctionProto | None]) -> None:
        self.count = 0
        self._find_function = find_function
        self._least: dict[int, int] = {}

    def add(self, nodes: int) -> None:
        self.count += nodes
        self.foresee(0)

    def foresee(self, nodes: int) -> None:
        if self.count + nodes > MOST_NODES:
            raise TooLargeError(f"with functions and loops expanded, the model passes {MOST_NODES:,} nodes")

    def least_of(self, function: onnx.FunctionProto, depth: int = 0) -> int:
        """The nodes of one of the model's functions and of those that it calls, without any subgraph's."""
        if id(function) not in self._least and depth <= DEEPEST_NESTING:
            self._least[id(function)] = 0  # A call of itself is another error.
            called = map(self._find_function, function.node)
            self._least[id(function)] = sum(1 + (self.least_of(f, depth + 1) if f else 0) for f in called)
        return self._least.get(id(function), 0)
