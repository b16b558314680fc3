"""Fills a matrix in shared memory with a tile of a product's operand.

A tile may hang over the end of its loops. Nothing is read there: a line repeats the last one, whose sums are never
stored, and a step is zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from zyxc.compiler.backends.cuda.contraction.async_copies import COPIED_BYTES, copy_pack
from zyxc.compiler.backends.cuda.contraction.staging import Span, place_in, staged_lanes
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, Matrix
from zyxc.compiler.backends.cuda.emit.access import Access, packing, runs_along
from zyxc.compiler.backends.cuda.emit.expressions import memory_type, pack_type, to_memory
from zyxc.compiler.backends.cuda.emit.point import Point, Vector
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, ceil_div, stride
from zyxc.compiler.kernel.description import Apply, Constant, Inside, Kernel, Load

_LOADS_IN_FLIGHT = 4


@dataclass(frozen=True)
class OperandLoader:
    """How a value, which is an operand of a product, fills a matrix."""

    kernel: Kernel
    id: int
    lines: Symbol
    steps: Symbol
    may_copy_ahead: bool = False
    """If so, its user must commit and await the asynchronous copies."""

    @cached_property
    def is_transposed(self) -> bool:
        """Whether more of what it reads is contiguous along its lines than along its steps."""
        loads = [load for id, load in self._loads.items() if self.steps in self.kernel.varies_with[id]]
        counts = [sum(runs_along(load.index, loop) for load in loads) for loop in (self.lines, self.steps)]
        return counts[0] > counts[1] or self.steps.extent == 1

    @property
    def is_plain(self) -> bool:
        """Whether it only reads an array that is contiguous along its lines or its steps, and perhaps casts that."""
        source, *rest = (self.kernel.values[id] for id in self.kernel.cone([self.id]))
        if not (
            isinstance(source, Load) and all(isinstance(v, Apply) and v.op is prims.ASTYPE for v in rest)
        ):
            return False
        return any(stride(source.index, loop) == 1 for loop in (self.lines, self.steps))

    def slots(self, matrix: Matrix, threads: int) -> int:
        """How many vectors each thread moves."""
        return ceil_div(matrix.lines * matrix.steps // self._lanes(matrix), threads)

    def copies_ahead(self, matrix: Matrix) -> bool:
        """Whether the matrix takes the bits of an array as they lie, in pieces that an asynchronous copy can move."""
        load, lanes = _padded_load(self.kernel, self.id, matrix.dtype), self._lanes(matrix)
        if not (self.may_copy_ahead and load and load.dtype is matrix.dtype):
            return False
        loop = self.lines if self.is_transposed else self.steps
        is_whole = lanes == 1 or packing(self.kernel, Access.reading(load), loop, lanes) is not None
        is_alike = self.is_transposed == matrix.is_transposed
        return is_whole and is_alike and lanes * matrix.dtype.itemsize in COPIED_BYTES

    def fetch(
        self, point: Point, lines: Span, steps: Span, matrix: Matrix, threads: int
    ) -> list[Callable[[], None]]:
        """Starts the loads. Each result finishes a vector's values and puts them in the matrix, if a copy does not."""
        slots = range(self.slots(matrix, threads))
        return [self._fetch(point, lines, steps, matrix, threads, str(slot)) for slot in slots]

    def copy(self, point: Point, lines: Span, steps: Span, matrix: Matrix, threads: int) -> None:
        with point.w.loop(self.slots(matrix, threads), unroll=_LOADS_IN_FLIGHT) as slot:
            self._fetch(point, lines, steps, matrix, threads, slot)()

    @cached_property
    def _loads(self) -> dict[int, Load]:
        return self.kernel.loads_of(self.id)

    def _lanes(self, matrix: Matrix) -> int:
        loop, length = (self.lines, matrix.lines) if self.is_transposed else (self.steps, matrix.steps)
        reads = [Access.reading(load) for load in self._loads.values()]
        return staged_lanes(self.kernel, reads, loop, length, matrix.dtype)

    def _fetch(
        self, point: Point, lines: Span, steps: Span, matrix: Matrix, threads: int, slot: str
    ) -> Callable[[], None]:
        w, lanes, type = point.w, self._lanes(matrix), memory_type(matrix.dtype)
        count = matrix.lines * matrix.steps // lanes
        number = w.let("int", f"{slot} * {threads} + {THREAD}")
        wrapped = w.let("int", f"{number} % {count}") if count % threads else number
        line, step = place_in(w, matrix, wrapped, lanes, self.is_transposed)
        wide_lines, wide_steps = (lanes, 1) if self.is_transposed else (1, lanes)
        point = point.at(lines.clamped(w, line, wide_lines) | steps.clamped(w, step, wide_steps))
        vector = point.vector(self.lines if self.is_transposed else self.steps, lanes)
        guard = f"if ({number} < {count}) " if count % threads else ""
        if self.copies_ahead(matrix):
            w.line(
                guard + self._copy(vector, matrix.pack(line, step, lanes), matrix.dtype, steps.holds(w, step))
            )
            return lambda: None
        copied = self._bits(vector, matrix.dtype)
        loaded = vector if copied else vector.computed(list(self._loads))

        def finish() -> None:
            whole, pack = pack_type(matrix.dtype, lanes), copied
            if not pack:
                elements = (f"({type}){to_memory(x, matrix.dtype)}" for x in loaded.value(self.id))
                pack = w.let(whole, f"{{{{{', '.join(elements)}}}}}", "pack")
            if not steps.is_whole:
                pack = w.let(whole, f"{steps.holds(w, step)} ? {pack} : {whole}()", "pack")
            if self.is_transposed == matrix.is_transposed:
                w.line(f"{guard}{matrix.pack(line, step, lanes)} = {pack};")
                return
            for lane in range(lanes):
                at = (f"{line} + {lane}", step) if self.is_transposed else (line, f"{step} + {lane}")
                w.line(f"{guard}*({matrix.address(*at)}) = {pack}.at[{lane}];")

        return finish

    def _copy(self, vector: Vector, target: str, dtype: DType, is_step: str) -> str:
        load, first = _padded_load(self.kernel, self.id, dtype), vector.points[0]
        assert load
        array = f"in{load.operand}"
        is_aligned = "aligned" if vector.packs(array, Access.reading(load)) else "true"
        is_inside = f"{is_step} && {first.inside(load.predicates)}"
        return copy_pack(vector.w, target, array, first.index(load.index), is_inside, is_aligned)

    def _bits(self, vector: Vector, dtype: DType) -> str | None:
        """A pack of halves or bytes as they lie in memory, if the value is just those, perhaps padded with zeros."""
        load = _padded_load(self.kernel, self.id, dtype) if dtype.itemsize < 4 else None
        if load is None:
            return None
        pointer, access = f"in{load.operand}", Access.reading(load)
        if len(vector.points) > 1 and not vector.packs(pointer, access):
            return None
        return vector.load_pack(pointer, access)


def common_half(kernel: Kernel, operands: Iterable[int]) -> DType | None:
    """The half-precision dtype, if there is one, that holds all these float32 values exactly."""

    def fits(id: int, half: DType) -> bool:
        match kernel.values[id]:
            case Apply(DType.FLOAT32, prims.ASTYPE, (x,)):
                return fits(x, half)
            case Apply(DType.FLOAT32, prims.WHERE, (_, x, y)):
                return fits(x, half) and fits(y, half)
            case Constant(_, data) if not any(data):
                return True
        return kernel.values[id].dtype is half

    operands = list(operands)
    if any(kernel.values[id].dtype is not DType.FLOAT32 for id in operands):
        return None
    halves = (DType.FLOAT16, DType.BFLOAT16)
    return next((half for half in halves if all(fits(id, half) for id in operands)), None)


def _padded_load(kernel: Kernel, id: int, narrow: DType) -> Load | None:
    """For a value that fits `narrow`: the load that it equals, if that is made zero outside its predicates."""
    predicates: set[Size] = set()
    while True:
        match value := kernel.values[id]:
            case Load():
                return value if predicates == set(value.predicates) else None
            case Apply(wide, prims.ASTYPE, (x,)) if wide is not narrow:
                id = x
            case Apply(_, prims.WHERE, (condition, x, border)):
                inside, fill = kernel.values[condition], kernel.values[border]
                if not (isinstance(inside, Inside) and isinstance(fill, Constant)) or any(fill.data):
                    return None
                predicates.update(inside.predicates)
                id = x
            case _:
                return None
