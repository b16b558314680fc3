"""Makes one trace with named sizes from several that differ only in their sizes.

Shapes on a tape are plain ints, so how one size follows from the others is a guess. No guess is trusted: every op
is typed again over the whole ranges, and the general trace serves another only if it gives every one of its sizes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, TypeAlias

from zyxc._shapes.ranges import MOST_REVISIONS, SMALL_ARRAY, Revision, revise_for, usual_symbol
from zyxc._tensor.outline import map_sizes
from zyxc._tensor.signature import NumberType, Signature, lower_alone, symbols_in
from zyxc._tensor.trace import Trace
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Expr, Size, Symbol, constant_term, fixed, product, substitute, value_of

MOST_NAMES = 8
_DIVISORS = (2, 3, 4, 8)

History: TypeAlias = tuple[int, ...]
"""The values of one size in the traces so far. The present one is last."""


@dataclass(frozen=True)
class SizePattern:
    """The sizes of a general trace, in the order of an outline."""

    sizes: Sequence[Size]
    origins: Mapping[Symbol, int]
    """For each symbol, the position of a size that is a multiple of it plus a constant."""

    def solve(self, sizes: Sequence[int]) -> dict[Symbol, int] | None:
        """The values at which the general trace is the one with these sizes, if there are any."""
        values = {}
        for symbol, position in self.origins.items():
            own = self.sizes[position]
            assert isinstance(own, Expr)
            values[symbol] = (sizes[position] - constant_term(own)) // own.terms[0][1]
            if not symbol.low <= values[symbol] <= fixed(symbol.high):
                return None
        found = {size: value_of(size, values) for size in set(self.sizes)}
        return (
            values if all(found[own] == size for own, size in zip(self.sizes, sizes, strict=True)) else None
        )


def generalise(
    trace: Trace, seen: Sequence[Sequence[int]], patience: int
) -> tuple[Trace, SizePattern] | None:
    """`seen` are the sizes of outlines, the last being this trace's. A size is named at its `patience`th value."""
    guess = _Guess(list(zip(*seen, strict=True)), patience)
    try:
        guess.name_leaves(trace)
        for _ in range(MOST_REVISIONS):
            if not isinstance(steps := guess.retype(trace), Revision):
                pattern = SizePattern(guess.sizes, {s: at for at, s in guess.origins()})
                is_sound = pattern.origins and pattern.solve(seen[-1]) is not None
                return (replace(trace, steps=steps), pattern) if is_sound else None
            guess.revise(steps)
    except BadValueError:
        pass
    return None


class _Guess:
    """What the sizes of leaves and attributes are taken to be. Those of results follow from them."""

    def __init__(self, histories: Sequence[History], patience: int) -> None:
        self.sizes: list[Size] = []
        self._histories = histories
        self._patience = patience
        self._chosen: dict[int, Size] = {}
        self._values: dict[Symbol, int] = {}
        self._known: dict[History, Size] = {}
        self._origins: list[int] = []

    def name_leaves(self, trace: Trace) -> None:
        """Sizes that were equal and changed together share a name, and a product of two names needs none."""
        strides: dict[int, int] = {}
        position = 0
        for step in trace.steps:
            if isinstance(step, TensorType):
                for axis, size in enumerate(step.shape):
                    strides[position + axis] = fixed(step.elements) // max(fixed(size), 1)
                position += len(step.shape)
            else:
                counted: list[int] = []
                map_sizes(step[0].attrs, counted.append)
                position += len(counted) + len(step[0].type.shape)
        changed = [at for at in strides if self._has_changed(at)]
        count = len({self._histories[at] for at in changed})
        for at in sorted(changed, key=lambda at: (sum(self._histories[at]), -strides[at])):
            history = self._histories[at]
            same = next((size for known, size in self._products() if known == history), None)
            self._chosen[at] = self._known[history] = same or self._new_symbol(at, 1, count, strides[at])

    def retype(self, trace: Trace) -> list[tuple[Any, ...]] | Revision:
        """The general trace's steps, or what must change for its first op that fails."""
        self.sizes = []
        steps: list[tuple[Any, ...]] = []
        types: list[TensorType] = []
        numbers = iter(trace.numbers)
        for step in trace.steps:
            if isinstance(step, TensorType):
                types.append(TensorType(step.dtype, tuple(self._next_size(fixed(n)) for n in step.shape)))
                steps.append(types[-1])
                continue
            signature: Signature = step[0]
            attrs = map_sizes(signature.attrs, self._next_size)
            arrays = (types[position] for position in step[1:])
            operands = [
                next(arrays)
                if isinstance(x, TensorType)
                else next(numbers)
                if isinstance(x, NumberType)
                else x
                for x in signature.operands
            ]
            if signature.op == "gradient":
                type = types[steps[step[1]][2 + attrs["index"]]]
            elif isinstance(type := self._type(signature, operands, attrs), Revision):
                return type
            for size in type.shape:
                self._note(size)
            types.append(type)
            steps.append((replace(signature, attrs=attrs, type=type), *step[1:]))
        return steps

    def revise(self, revision: Revision) -> None:
        self._chosen = {at: substitute(size, revision.changes) for at, size in self._chosen.items()}
        self._known = {self._histories[at]: size for at, size in self._chosen.items()}
        values = {**self._values, **revision.values}
        self._values = {symbol: values[symbol] for _, symbol in self.origins()}

    def origins(self) -> Iterator[tuple[int, Symbol]]:
        return ((at, symbol) for at in self._origins for symbol in symbols_in(self._chosen[at]))

    def _type(
        self, signature: Signature, operands: list[Any], attrs: dict[str, Any]
    ) -> TensorType | Revision:
        if not (used := symbols_in((operands, attrs))):
            return signature.type
        type: TensorType = operands[0] if operands else signature.type
        if signature.op not in ("watch", "gradients"):
            try:
                type = lower_alone(signature.op, operands, attrs)[1].type
            except Exception:  # Code that needs a number may fail in any way on an expression.
                return revise_for(signature.op, operands, attrs, self._values)
        if len(type.shape) != len(signature.type.shape):  # A squeeze took away a named axis of size 1.
            return Revision({symbol: self._values[symbol] for symbol in used}, {})
        return type

    def _next_size(self, present: int) -> Size:
        at = len(self.sizes)
        if at not in self._chosen and self._has_changed(at):
            size = self._fit(self._histories[at])
            count = len(self._values) + 1
            self._chosen[at] = self._new_symbol(at, 0, count, SMALL_ARRAY) if size is None else size
        self._note(self._chosen.get(at, present))
        return self.sizes[-1]

    def _note(self, size: Size) -> None:
        if isinstance(size, Expr):
            self._known.setdefault(self._histories[len(self.sizes)], size)
        self.sizes.append(size)

    def _has_changed(self, at: int) -> bool:
        return len(set(self._histories[at])) >= self._patience

    def _new_symbol(self, at: int, low: int, count: int, stride: int) -> Size:
        if len(self._origins) == MOST_NAMES:
            raise BadValueError("too many sizes have changed")
        history = self._histories[at]
        symbol = usual_symbol(f"n{len(self._origins)}", low, max(map(abs, history)), count, stride)
        self._values[symbol] = abs(history[-1])
        self._origins.append(at)
        return symbol.expr if history[-1] >= 0 else -symbol.expr

    def _products(self) -> Iterator[tuple[History, Size]]:
        yield from list(self._known.items())
        names = [(self._histories[at], self._chosen[at]) for at in self._origins]
        for count in (2, 3):
            for factors in combinations_with_replacement(names, count):
                histories, sizes = zip(*factors, strict=True)
                yield tuple(map(math.prod, zip(*histories, strict=True))), product(sizes)

    def _fit(self, history: History) -> Size | None:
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
