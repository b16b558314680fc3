"""Works out what named sizes leave open until a call: their values, the outputs, and the checks' limits."""

from collections.abc import Callable, Mapping, Sequence

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes_from_inputs import solve_sizes
from zyxc.compiler.plan import Plan
from zyxc.runtime.check_results import Limits, refuse_empty_axes
from zyxc.runtime.memory import varying_allocator
from zyxc.runtime.shapes.formulas import Formulas, spans
from zyxc.runtime.shapes.size_solver import SizeSolver


class CallLayout:
    def __init__(
        self, plan: Plan, places: Mapping[int, str], elsewhere: Mapping[int, Callable[..., Array]]
    ) -> None:
        """`elsewhere` has the allocators of the outputs that do not lie in the CPU's memory."""
        self._plan, self._places = plan, places
        self._carriers = [n for n, spec in enumerate(plan.inputs) if not spec.type.is_fixed]
        shapes = {f"input {n}": plan.inputs[n].type.shape for n in self._carriers}
        self._solver = SizeSolver(plan.sizes, shapes, len(plan.sizes))

        groups = [
            tuple(axis.length for axis in plan.nonempty),
            *((check.length, check.count) for check in plan.checks),
            *(type.shape for type in plan.outputs),
        ]
        self._formulas = Formulas([size for group in groups for size in group], plan.sizes)
        self._nonempty, *others = spans([len(group) for group in groups])
        self._checks, shape_spans = others[: len(plan.checks)], others[len(plan.checks) :]
        allocators = (
            elsewhere.get(n) or varying_allocator(type.dtype) for n, type in enumerate(plan.outputs)
        )
        self._outputs = list(zip(allocators, shape_spans, strict=True))

    def lay_out(
        self, inputs: Sequence[Array], sizes: Sequence[int] | None, taken: Mapping[int | None, Array] | None
    ) -> tuple[Sequence[int], list[Array], Limits]:
        """`taken` has the arrays that become outputs. Raises for sizes at which no kernel may run."""
        if sizes is None:
            sizes = self._solver.solve([inputs[n].shape for n in self._carriers])
        elif len(sizes) != len(self._plan.sizes):
            raise BadValueError(f"the plan has {len(self._plan.sizes)} named sizes, not {len(sizes)}")
        elif not self._solver.in_range(sizes):
            solve_sizes({}, [], dict(zip(self._plan.sizes, sizes, strict=True)))  # It words the error.
        words = self._formulas.evaluate(sizes)
        limits = [words[span] for span in self._checks]
        if 0 in words[self._nonempty] or not all(length or not count for length, count in limits):
            refuse_empty_axes(self._plan, self._places, words[self._nonempty], limits)
        if taken:
            outputs = [
                taken[n] if n in taken else allocate(words[span])
                for n, (allocate, span) in enumerate(self._outputs)
            ]
        else:
            outputs = [allocate(words[span]) for allocate, span in self._outputs]
        return sizes, outputs, limits
