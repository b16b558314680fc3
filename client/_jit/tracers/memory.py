"""Mutable arrays over immutable Tensors: a write through any view gives the memory a new Tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from zyxc._array_api.creation import asarray
from zyxc._jit.fallback import fallback_here
from zyxc._jit.tracers.views import Step, follow
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.dtypes import Array


class Origin(NamedTuple):
    """A call of NumPy's whose result, or the one at `position` among several, may be a view of an operand."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int | None


class Memory:
    """What an array and all its views hold.

    It is a NumPy array for as long as it depends on no input, so that any NumPy code can work on it.

    NumPy may or may not have made it a view of `sources`. That shows only if one is written and the other then
    read, and such a trace falls back. `slot` is where the caller's array is, if this stands for one.
    """

    def __init__(
        self,
        content: Tensor | Array,
        sources: Sequence[Memory] = (),
        slot: int | None = None,
        is_writeable: bool = True,
        origin: Origin | None = None,
    ) -> None:
        self.slot = slot
        self.origin = origin
        self.writes: int = 0
        self.has_escaped = False
        """Whether code that is not traced holds the NumPy array, and so would miss a traced write."""
        self._content = content
        self._is_in_doubt = False
        self._is_writeable: bool = is_writeable and all(source._is_writeable for source in sources)
        self._sources: dict[Memory, int] = {
            each: each.writes for source in sources for each in (source, *source._sources)
        }

    @property
    def sources(self) -> list[Memory]:
        return list(self._sources)

    @property
    def is_known(self) -> bool:
        return type(self._content) is np.ndarray

    @property
    def content(self) -> Any:
        if self._is_in_doubt or any(source.writes != writes for source, writes in self._sources.items()):
            raise fallback_here("it reads an array after a write to another that may share its memory")
        return self._content

    def make_unknown(self) -> None:
        """Only a Tensor has views whose sizes are named."""
        if self.is_known:
            if self.has_escaped:
                raise fallback_here("it takes a named part of an array that untraced code holds too")
            self._content = asarray(self._content)

    def read(self, steps: Sequence[Step]) -> Tensor:
        view = follow(steps, self.content)
        return view if type(view) is Tensor else asarray(view)

    def write(self, steps: Sequence[Step], value: Tensor) -> None:
        """`value` has the view's shape and dtype."""
        if not self._is_writeable or any(source.slot is not None for source in self._sources):
            raise fallback_here("it writes to an array that may be a view of another")
        if any(memory.has_escaped for memory in (self, *self._sources)):
            raise fallback_here("it writes to an array that untraced code holds too")
        parents = [self.read(())]
        for step in steps[:-1]:
            parents.append(step(parents[-1]))
        for step, parent in zip(reversed(steps), reversed(parents), strict=False):
            value = step.undo(parent, value)
        self._content = value
        self.writes += 1
        for source in self._sources:
            source._is_in_doubt = True
            source.writes += 1
            self._sources[source] = source.writes
