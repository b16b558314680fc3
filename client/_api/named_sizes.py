"""The named sizes of a Program, under its user's names."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.sizes import Symbol, typical
from zyxc.compiler.ir.sizes_from_inputs import solve_sizes
from zyxc.compiler.ir.typecheck.messages import unknown
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Attachment
from zyxc.runtime.shapes.size_solver import SizeSolver


class SizeFinder:
    """Finds a plan's sizes from all the inputs that have them, also those that no output needs."""

    def __init__(self, plan: Plan, attachment: Attachment) -> None:
        self._symbols = {symbol.name: symbol for symbol in attachment.sizes}
        carriers = {x.name: x.type.shape for x in attachment.inputs if not x.type.is_fixed}
        self._carriers = list(carriers)
        self._declared = {f"input {name!r}": shape for name, shape in carriers.items()}
        self._solver = SizeSolver(attachment.sizes, self._declared, len(plan.sizes))

    def find(
        self, arrays: Mapping[str, Array], weights: Mapping[str, Array], given: Mapping[str, int] | None
    ) -> Sequence[int]:
        """The values of `Plan.sizes`. An input that is not among `arrays` may be among `weights`."""
        values = None if given is None else self._read(given)
        return self._solver.solve(self._shapes(arrays, weights), values)

    def check(self, arrays: Mapping[str, Array], weights: Mapping[str, Array]) -> None:
        """Raises if no call could have these inputs, whatever the others."""
        solve_sizes(self._declared, self._shapes(arrays, weights), {})

    def complete(
        self, arrays: Mapping[str, Array], weights: Mapping[str, Array], given: Mapping[str, int]
    ) -> dict[str, int]:
        """A value for every size, in the order of `Attachment.sizes`. One that nothing settles is typical."""
        shapes, chosen = self._shapes(arrays, weights), self._read(given)
        for symbol in self._symbols.values():
            if symbol not in solve_sizes(self._declared, shapes, chosen):
                chosen[symbol] = typical(symbol.expr)
        values = solve_sizes(self._declared, shapes, chosen)
        return {name: values[symbol] for name, symbol in self._symbols.items()}

    def _shapes(
        self, arrays: Mapping[str, Array], weights: Mapping[str, Array]
    ) -> list[tuple[int, ...] | None]:
        return [
            arrays[name].shape if name in arrays else weights[name].shape if name in weights else None
            for name in self._carriers
        ]

    def _read(self, given: Mapping[str, int]) -> dict[Symbol, int]:
        if not isinstance(given, Mapping):
            raise BadTypeError(f"sizes must be a mapping from names to integers, not {type(given).__name__}")
        for name, value in given.items():
            if name not in self._symbols:
                raise BadValueError(
                    unknown("size", name, self._symbols) if self._symbols else "the graph has no named sizes"
                )
            if not isinstance(value, Integral) or isinstance(value, bool):
                raise BadTypeError(f"size {name!r} must be an integer, not {type(value).__name__}")
        return {self._symbols[name]: int(value) for name, value in given.items()}
