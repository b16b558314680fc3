"""Mutable arrays over immutable Tensors: a write through any view gives the memory a new Tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import zyxc as xp
from zyxc import Tensor
from zyxc._jit.refusal import refuse_here
from zyxc.compiler.ir.dtypes import Array


@dataclass(frozen=True)
class Index:
    """Integers, slices, None and an Ellipsis: the indices that give a view."""

    index: tuple[Any, ...]

    def __call__(self, parent: Any) -> Any:
        return parent[self.index]

    def undo(self, parent: Tensor, value: Tensor) -> Tensor:
        return parent.at[self.index].set(value)


@dataclass(frozen=True)
class Transpose:
    axes: tuple[int, ...]

    def __call__(self, parent: Any) -> Any:
        return np.transpose(parent, self.axes)

    def undo(self, parent: Tensor, value: Tensor) -> Tensor:
        return xp.permute_dims(value, tuple(np.argsort(self.axes).tolist()))


@dataclass(frozen=True)
class Reshape:
    shape: tuple[int, ...]

    def __call__(self, parent: Any) -> Any:
        return np.reshape(parent, self.shape)

    def undo(self, parent: Tensor, value: Tensor) -> Tensor:
        return xp.reshape(value, parent.shape)


Step: TypeAlias = Index | Transpose | Reshape
"""One step from an array to a view of it. It applies to NumPy's arrays and to Tensors alike."""


def follow(steps: Sequence[Step], root: Any) -> Any:
    for step in steps:
        root = step(root)
    return root


class Memory:
    """What an array and all its views hold.

    It is a NumPy array for as long as it depends on no input, so that any NumPy code can work on it.
    """

    def __init__(
        self, content: Tensor | Array, sources: Sequence[Memory] = (), slot: int | None = None
    ) -> None:
        """NumPy may or may not have made this a view of `sources`. That matters only after a write."""
        self._content = content
        self._sources = [(source, source.writes) for source in sources]
        self._sources += [inherited for source in sources for inherited in source._sources]
        self.slot = slot
        """Where the caller's array is, if this stands for one."""
        self.writes = 0
        self.has_escaped = False
        """Whether code that is not traced holds the NumPy array, and so would miss a traced write."""

    @property
    def is_known(self) -> bool:
        return type(self._content) is np.ndarray

    @property
    def content(self) -> Any:
        if any(source.writes != writes for source, writes in self._sources):
            raise refuse_here("it reads what may be a view of an array that was written since")
        return self._content

    def read(self, steps: Sequence[Step]) -> Tensor:
        return xp.asarray(follow(steps, self.content))

    def write(self, steps: Sequence[Step], value: Tensor) -> None:
        """`value` has the view's shape and dtype."""
        if self._sources:
            raise refuse_here("it writes to an array that may be a view of another")
        if self.has_escaped:
            raise refuse_here("it writes to an array that untraced code holds too")
        parents = [self.read(())] if steps else []
        for step in steps[:-1]:
            parents.append(step(parents[-1]))
        for step, parent in zip(reversed(steps), reversed(parents), strict=True):
            value = step.undo(parent, value)
        self._content = value
        self.writes += 1
