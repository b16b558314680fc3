"""Finds the values of named sizes from the shapes of a call's inputs, or says why there are none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Expr, Shape, Symbol, could_be, fixed, stride, value_of

Shapes = Sequence[tuple[int, ...] | None]
"""The shape of each input, or None for one that a call leaves out."""


class _Equation(NamedTuple):
    """An axis of an input whose declared size holds named sizes."""

    input: str
    shape: tuple[int, ...]
    axis: int
    size: Expr


def solve_sizes(
    declared: Mapping[str, Shape], shapes: Shapes, given: Mapping[Symbol, int], needed: Iterable[Symbol] = ()
) -> dict[Symbol, int]:
    """All the sizes that follow from `given` and from `shapes`, which must include the `needed` ones.

    The keys of `declared` name the inputs in messages. An axis settles a size if it is linear in that size,
    once the others in it are known. Any other axis is only checked.
    """
    solution = _Solution()
    for symbol, value in given.items():
        solution.add(symbol, value, "as given")
    waiting = _equations(declared, shapes)
    while len(rest := [equation for equation in waiting if not solution.use(equation)]) < len(waiting):
        waiting = rest
    for symbol in needed:
        if symbol not in solution.values:
            absent = (
                f"{name}, or "
                for (name, sizes), shape in zip(declared.items(), shapes, strict=True)
                if shape is None and any(isinstance(size, Expr) and symbol in size.symbols for size in sizes)
            )
            raise BadValueError(
                f"{_describe(symbol)} does not follow from the inputs' shapes: "
                f"give {next(absent, '')}its value in sizes= (--size on the command line)"
            )
    return solution.values


def spell_shape(shape: Sequence[object]) -> str:
    """As Python spells a tuple, but with no quotes around names."""
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def _equations(declared: Mapping[str, Shape], shapes: Shapes) -> list[_Equation]:
    """The simplest come first, so that a message blames a name before an expression that holds it."""
    equations = []
    for (name, sizes), shape in zip(declared.items(), shapes, strict=True):
        if shape is None:
            continue
        if not could_be(shape, sizes):
            raise BadValueError(f"{name}: expected shape {spell_shape(sizes)}, not {shape}")
        equations += [
            _Equation(name, shape, a, size) for a, size in enumerate(sizes) if isinstance(size, Expr)
        ]
    return sorted(equations, key=lambda equation: len(equation.size.terms))


class _Solution:
    """The values found so far, and where each came from."""

    def __init__(self) -> None:
        self.values: dict[Symbol, int] = {}
        self._origins: dict[Symbol, str] = {}

    def add(self, symbol: Symbol, value: int, origin: str) -> None:
        if self.values.setdefault(symbol, value) != value:
            raise BadValueError(f"{self._tell(symbol)}, but {value} {origin}")
        self._origins.setdefault(symbol, origin)
        if not symbol.low <= value <= fixed(symbol.high):
            raise BadValueError(f"{self._tell(symbol)}, which is out of range")

    def use(self, equation: _Equation) -> bool:
        """Solves an equation for its one unknown, or checks it. False if it must wait for other sizes."""
        name, shape, axis, size = equation
        unknown = size.symbols if len(size.symbols) == 1 else size.symbols - self.values.keys()
        if len(unknown) == 1:
            [symbol] = unknown
            step = stride(size, symbol)
            if step is not None and (scale := value_of(step, self.values)):
                value, rest = divmod(shape[axis] - value_of(size, self.values | {symbol: 0}), scale)
                if rest:
                    raise BadValueError(
                        f"{name}: axis {axis} has size {shape[axis]}, "
                        f"which {size} is for no value of {_describe(symbol)}"
                    )
                self.add(symbol, value, f"in {name} of shape {shape}")
        if not size.symbols <= self.values.keys():
            return False
        if (expected := value_of(size, self.values)) != shape[axis]:
            causes = ", and ".join(map(self._tell, sorted(size.symbols, key=str)))
            raise BadValueError(
                f"{name}: axis {axis} has size {shape[axis]}, but {size} is {expected}, since {causes}"
            )
        return True

    def _tell(self, symbol: Symbol) -> str:
        return f"{_describe(symbol)} is {self.values[symbol]} {self._origins[symbol]}"


def _describe(symbol: Symbol) -> str:
    return f"size {symbol.name!r} (from {symbol.low} to {symbol.high})"
