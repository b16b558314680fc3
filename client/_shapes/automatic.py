"""Automatic dynamic shapes: which symbols the next trace gets, once a call has failed every guard.

A front end remembers the sizes of such calls, and all follows from those histories. A size that has changed gets a
symbol. Sizes with one history share it, so a call in which they differ splits it. Its range grows with the largest
value, so a call past its end widens it. An empty axis is specialised.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Generic, NamedTuple, TypeAlias

from zyxc._shapes.env import K, ShapeEnv
from zyxc._shapes.ranges import ATTRIBUTE, AXIS, POSITION, SizeRequest
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Expr, Size, Symbol, product

MOST_REMEMBERED = 16
"""How many calls the histories hold, where nothing else limits the number of programs."""
MOST_GUESSED_SYMBOLS = 8
_DIVISORS = (2, 3, 4, 8)

History: TypeAlias = tuple[int, ...]
"""The values of one size in the calls so far. The present one is last."""


@dataclass(frozen=True)
class NamingPolicy:
    patience: int = 2
    """A size is named once it has taken so many values."""
    specialises_ones: bool = False
    """A size of 1 beside others that change is likely to stay 1, and to gain from a plan of its own."""
    guesses: bool = False
    """Whether the program saw its sizes as plain ints, so that only histories tell how one follows from others."""

    def has_changed(self, history: Collection[object]) -> bool:
        return len(set(history)) >= self.patience


JIT = NamingPolicy(specialises_ones=True)
TAPE = NamingPolicy(guesses=True)
EAGER = replace(TAPE, patience=6)
"""A network's layers share kernels but not widths."""


class ObservedAxis(NamedTuple, Generic[K]):
    source: K
    history: History
    stride: int
    """The elements that one more of this size adds to its array."""
    name: str | None = None


class Generaliser(Generic[K]):
    """Fills `env` with the symbols for one call."""

    def __init__(self, policy: NamingPolicy) -> None:
        self.env: ShapeEnv[K] = ShapeEnv()
        self._policy = policy
        self._histories: dict[K, History] = {}
        self._known: dict[History, Size] = {}
        self._origins: list[K] = []
        """A source of each symbol that was made for a history."""

    def name_axes(
        self, axes: Sequence[ObservedAxis[K]], declared: Mapping[SizeRequest, Sequence[K]] = {}
    ) -> list[Symbol]:
        """Names the `declared` sizes, whose symbols it returns, and then the `axes` that have changed."""
        groups: dict[History, list[ObservedAxis[K]]] = defaultdict(list)
        for axis in axes:
            if axis.history[-1] and self._policy.has_changed(axis.history):
                groups[axis.history].append(axis)
        if self._policy.specialises_ones:
            longer = {history: group for history, group in groups.items() if history[-1] > 1}
            self.env.is_provisional = not (longer or declared)
            groups = groups if self.env.is_provisional else longer

        count = len(declared) + len(groups)
        made = [self.env.create_symbol(sources, request, count) for request, sources in declared.items()]
        for history, group in groups.items():
            size = next((size for known, size in self._products() if known == history), None)
            if size is None:
                stride = max(axis.stride for axis in group)
                request = SizeRequest(group[0].name or self._next_name(), AXIS, seen=history, stride=stride)
                size = self._create(group[0].source, request, count)
            for axis in group:
                self._assign(axis.source, history, size)
        return made

    def size_of(self, source: K, history: History) -> Size:
        """What an axis was named, or what an int among an op's attributes is taken to be."""
        if source not in self.env.sizes and self._policy.has_changed(history):
            if (size := self._guess(history)) is None:
                request = SizeRequest(self._next_name(), ATTRIBUTE, seen=tuple(map(abs, history)))
                size = self._create(source, request) * (1 if history[-1] >= 0 else -1)
            self._assign(source, history, size)
        return self.env.sizes.get(source, history[-1])

    def note(self, history: History, size: Size) -> None:
        """Takes in a size that the trace has met, since later attributes may follow from it."""
        if isinstance(size, Expr):
            self._known.setdefault(history, size)

    def restart(self, env: ShapeEnv[K]) -> None:
        """Goes on in a revised environment, in which what was noted no longer holds."""
        self.env = env
        self._known = {self._histories[source]: size for source, size in env.sizes.items()}

    def _next_name(self) -> str:
        if len(self._origins) == MOST_GUESSED_SYMBOLS:
            raise BadValueError("too many sizes have changed")
        return f"n{len(self._origins)}"

    def _create(self, source: K, request: SizeRequest, count: int | None = None) -> Size:
        self._origins.append(source)
        return self.env.create_symbol([source], request, count).expr

    def _assign(self, source: K, history: History, size: Size) -> None:
        self.env.sizes[source], self._histories[source] = size, history
        self.note(history, size)

    def _products(self) -> Iterator[tuple[History, Size]]:
        """The sizes so far, and the products of two or three symbols, each with its history."""
        if not self._policy.guesses:
            return
        yield from list(self._known.items())
        named = [(self._histories[source], self.env.sizes[source]) for source in self._origins]
        for count in (2, 3):
            for factors in combinations_with_replacement(named, count):
                histories, sizes = zip(*factors, strict=True)
                yield tuple(map(math.prod, zip(*histories, strict=True))), product(sizes)

    def _guess(self, history: History) -> Size | None:
        """The simplest expression over the sizes so far that has always had this one's value."""
        if history in self._known:
            return self._known[history]
        for known, size in self._products():
            scale = history[-1] // (known[-1] or 1)
            if history == tuple(scale * n for n in known):
                return scale * size
        for known, size in self._known.items():
            if len({a - b for a, b in zip(history, known, strict=True)}) == 1:
                return size + (history[-1] - known[-1])
            for divisor in _DIVISORS:
                if history == tuple(n // divisor for n in known):
                    return size // divisor
        return None


def with_position(env: ShapeEnv[K], source: K, name: str, value: int, axes: Collection[K]) -> ShapeEnv[K]:
    """Names a latent int that is now used as a size. `axes` are the sources that are not ints.

    A position of 0 beside a named axis is specialised: that is a prompt, say, which goes at the start.
    """
    env = replace(env, latent=env.latent - {source})
    if value < 0:
        return env
    env = replace(env.specialised(None if env.is_provisional else ()), is_provisional=False)
    if value == 0 and any(isinstance(env.sizes[axis], Expr) for axis in axes):
        env.sizes[source] = 0
    else:
        env.create_symbol([source], SizeRequest(name, POSITION, seen=(value,)))
    return env
