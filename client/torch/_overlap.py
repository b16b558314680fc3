"""Checks in each call that the inputs which a graph writes lie in memory as its trace assumes.

Dynamo guards on sizes and strides, but not on where a tensor lies, and so not on whether two of them overlap.
"""

import operator
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

MOST_WORK: Any = 10_000
"""For NumPy's exact test of overlap, whose worst case is exponential."""


class WrittenInputs:
    """The positions of the inputs that a graph writes, and what it assumes of them."""

    def __init__(
        self, captured: fx.Graph, examples: Sequence[Any], traced: fx.Graph, metadata: ViewAndMutationMeta
    ) -> None:
        """Takes Dynamo's graph and its inputs, and what AOTAutograd has made of them."""
        self._tensors = [n for n, x in enumerate(examples) if _has_address(x)]
        fakes = [node.meta.get("example_value") for node in captured.find_nodes(op="placeholder")]
        self._spans = [_span(examples[n]) for n in self._tensors]
        self._dynamic = [(at, n) for at, n in enumerate(self._tensors) if has_free_symbols(fakes[n])]
        written = {n for n, info in enumerate(metadata.input_info) if info.mutates_data}
        self._merged: list[list[int]] = []
        self._strided: Collection[int] = ()
        if written and len(metadata.input_info) != len(examples):
            # AOTAutograd has replaced inputs that overlap by their base, and views of it at the traced offsets.
            groups = groupby(sorted((_storage(examples[n]), n) for n in self._tensors), lambda x: x[0])
            self._merged = [group for _, pairs in groups if len(group := [n for _, n in pairs]) > 1]
            written = set(self._tensors)
        else:
            self._strided = written & _under_as_strided(traced)
        self.positions = written.intersection(self._tensors)
        # Of inputs that are no views of one base, it takes the storage to end where the last of them does.
        has_bases = all(any(examples[n]._base is not None for n in group) for group in self._merged)
        self._views = self._merged_views(examples) if has_bases else None

    def problem(self, args: Sequence[Any]) -> str | None:
        """Why the trace does not hold for these inputs, if it does not."""
        if self._merged and self._merged_views(args) != self._views:
            return "it writes to inputs that share memory in a way that its trace does not hold for"
        for n in self._strided:
            if args[n].nbytes != args[n].untyped_storage().nbytes():
                return "it writes to a part of a tensor, and takes `as_strided` of that"
        starts, spans = [args[n].data_ptr() for n in self._tensors], self._spans.copy()
        for at, n in self._dynamic:
            spans[at] = _span(args[n])
        ends = list(map(operator.add, starts, spans))
        if all(map(operator.le, sorted(ends), sorted(starts)[1:])):  # As in nearly every call, all lie apart.
            return None
        ranges = sorted(zip(starts, ends, self._tensors, strict=True))
        for at, (_, end, first) in enumerate(ranges):
            within = ranges[at + 1 : bisect_left(ranges, (end,))]
            if any(self._clash(args, first, second) for _, _, second in within):
                return "it writes to an input that overlaps another"
        return None

    def _clash(self, args: Sequence[Any], first: int, second: int) -> bool:
        if self.positions.isdisjoint((first, second)):
            return False
        is_merged = any(first in group and second in group for group in self._merged)
        return not is_merged and _overlap(args[first], args[second])

    def _merged_views(self, args: Sequence[Any]) -> list[object]:
        return [
            (_storage(x) == _storage(args[group[0]]), _layout(x), x._base is None or _layout(x._base))
            for group in self._merged
            for x in (args[n] for n in group)
        ]


def _has_address(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and not is_traceable_wrapper_subclass(x)
    return is_plain and x.layout is torch.strided and not x.is_nested


def _storage(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _layout(x: torch.Tensor) -> object:
    return x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()


def _under_as_strided(graph: fx.Graph) -> set[int]:
    """The positions of the inputs that `as_strided` may reach. It sees past a tensor, into all of its storage."""
    reached = set()
    for node in reversed(graph.nodes):
        if node in reached or "as_strided" in str(node.target):
            reached.update(node.all_input_nodes[:1])
    return {n for n, node in enumerate(graph.find_nodes(op="placeholder")) if node in reached}


def _span(x: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if x.is_contiguous() or x.numel() == 0:
        return x.nbytes
    return (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    try:
        return np.shares_memory(_addresses(x), _addresses(y), max_work=MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _addresses(x: torch.Tensor) -> Any:
    """An array at the tensor's address, which is never read and so may be a GPU's."""
    strides = tuple(step * x.itemsize for step in x.stride())
    layout = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
    return np.asarray(
        SimpleNamespace(__array_interface__={"data": (x.data_ptr(), True), "version": 3, **layout})
    )
