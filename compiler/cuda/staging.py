"""Moves tiles between a kernel's values and shared memory, with neighbouring threads on neighbouring elements.

A tile may hang over the end of its loops. Nothing is read there: a line repeats the last one, whose sums are never
stored, and a step is zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from zyxc.compiler.cuda.access import PACK_BYTES, Access, packing, runs_along
from zyxc.compiler.cuda.expressions import memory_type, register_type, to_memory
from zyxc.compiler.cuda.point import Point, Vector
from zyxc.compiler.cuda.tiles import THREAD, Matrix, Tile, unrolled
from zyxc.compiler.cuda.writer import Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, stride
from zyxc.compiler.kernel.description import Apply, Constant, Inside, Kernel, Load, Store

_LOADS_IN_FLIGHT = 4


class Span(NamedTuple):
    """The stretch of a loop that a tile covers. It starts on a multiple of its length."""

    loop: Symbol
    start: str
    length: int

    @property
    def is_whole(self) -> bool:
        return self.loop.extent % self.length == 0

    def holds(self, w: Writer, offset: str) -> str:
        return "true" if self.is_whole else f"{self.start} + {offset} < {w.size(self.loop.extent)}"

    def clamped(self, w: Writer, offset: str, lanes: int = 1) -> dict[Symbol, str]:
        index = w.integer(f"{self.start} + {offset}")
        if self.is_whole:
            return {self.loop: index}
        last = w.size(self.loop.extent - lanes)
        return {self.loop: f"{index} < {last} ? {index} : {last}"}


@dataclass(frozen=True)
class Feed:
    """How a value, which is an operand of a product, fills a matrix."""

    kernel: Kernel
    id: int
    lines: Symbol
    steps: Symbol

    @cached_property
    def is_turned(self) -> bool:
        """Whether more of what it reads is contiguous along its lines than along its steps."""
        loads = [load for id, load in self._loads.items() if self.steps in self.kernel.varies_with[id]]
        counts = [sum(runs_along(load.index, loop) for load in loads) for loop in (self.lines, self.steps)]
        return counts[0] > counts[1] or self.steps.extent == 1

    @property
    def is_plain(self) -> bool:
        """Whether it only reads an array that is contiguous along its lines or its steps, and perhaps casts that."""
        source, *rest = (self.kernel.values[id] for id in self.kernel.cone([self.id]))
        if not (isinstance(source, Load) and all(isinstance(v, Apply) and v.op == "astype" for v in rest)):
            return False
        return any(stride(source.index, loop) == 1 for loop in (self.lines, self.steps))

    def slots(self, matrix: Matrix, threads: int) -> int:
        """How many vectors each thread moves."""
        return -(-matrix.lines * matrix.steps // self._lanes(matrix) // threads)

    def fetch(
        self, point: Point, lines: Span, steps: Span, matrix: Matrix, threads: int
    ) -> Callable[[], None]:
        """Starts loading into registers. The result finishes the values, and puts them in the matrix."""
        slots = range(self.slots(matrix, threads))
        pending = [self._fetch(point, lines, steps, matrix, threads, str(slot)) for slot in slots]

        def stash() -> None:
            for finish in pending:
                finish()

        return stash

    def copy(self, point: Point, lines: Span, steps: Span, matrix: Matrix, threads: int) -> None:
        with point.w.loop(self.slots(matrix, threads), unroll=_LOADS_IN_FLIGHT) as slot:
            self._fetch(point, lines, steps, matrix, threads, slot)()

    @cached_property
    def _loads(self) -> dict[int, Load]:
        values = self.kernel.values
        return {id: load for id in self.kernel.cone([self.id]) if isinstance(load := values[id], Load)}

    def _lanes(self, matrix: Matrix) -> int:
        loop, length = (self.lines, matrix.lines) if self.is_turned else (self.steps, matrix.steps)
        reads = [Access(load.dtype, load.index, load.margins) for load in self._loads.values()]
        return _lanes(self.kernel, reads, loop, length, matrix.dtype)

    def _fetch(
        self, point: Point, lines: Span, steps: Span, matrix: Matrix, threads: int, slot: str
    ) -> Callable[[], None]:
        w, lanes, type = point.w, self._lanes(matrix), memory_type(matrix.dtype)
        count = matrix.lines * matrix.steps // lanes
        number = w.let("int", f"{slot} * {threads} + {THREAD}")
        wrapped = w.let("int", f"{number} % {count}") if count % threads else number
        line, step = _place(w, replace(matrix, is_turned=self.is_turned), wrapped, lanes)
        wide_lines, wide_steps = (lanes, 1) if self.is_turned else (1, lanes)
        point = point.at(lines.clamped(w, line, wide_lines) | steps.clamped(w, step, wide_steps))
        vector = point.vector(self.lines if self.is_turned else self.steps, lanes)
        copied = self._bits(vector, matrix.dtype)
        loaded = vector if copied else vector.computed(list(self._loads))

        def finish() -> None:
            pack_type, pack = f"Pack<{type}, {lanes}>", copied
            if not pack:
                elements = (f"({type}){to_memory(x, matrix.dtype)}" for x in loaded.value(self.id))
                pack = w.let(pack_type, f"{{{{{', '.join(elements)}}}}}", "pack")
            if not steps.is_whole:
                pack = w.let(pack_type, f"{steps.holds(w, step)} ? {pack} : {pack_type}()", "pack")
            guard = f"if ({number} < {count}) " if count % threads else ""
            if self.is_turned == matrix.is_turned:
                w.line(f"{guard}{matrix.pack(line, step, lanes)} = {pack};")
                return
            for lane in range(lanes):
                at = (f"{line} + {lane}", step) if self.is_turned else (line, f"{step} + {lane}")
                w.line(f"{guard}*({matrix.address(*at)}) = {pack}.at[{lane}];")

        return finish

    def _bits(self, vector: Vector, dtype: DType) -> str | None:
        """A pack of halves as they lie in memory, if the value is just those, perhaps padded with zeros."""
        load = _padded_load(self.kernel, self.id) if dtype.is_half else None
        if load is None:
            return None
        first, lanes, pointer = vector.points[0], len(vector.points), f"in{load.operand}"
        if lanes > 1 and not vector.packs(pointer, dtype, load.index, load.margins):
            return None
        type = f"Pack<{memory_type(dtype)}, {lanes}>"
        pack = (
            f"load_pack<{lanes}>({pointer} + {first.index(load.index)}, {'aligned' if lanes > 1 else 'true'})"
        )
        return vector.w.let(
            type, f"{first.inside(load.margins)} ? {pack} : {type}()" if load.margins else pack, "pack"
        )


def common_half(kernel: Kernel, operands: Iterable[int]) -> DType | None:
    """The half-precision dtype, if there is one, that holds all these float32 values exactly."""

    def fits(id: int, half: DType) -> bool:
        match kernel.values[id]:
            case Apply(DType.FLOAT32, "astype", (x,)):
                return fits(x, half)
            case Apply(DType.FLOAT32, "where", (_, x, y)):
                return fits(x, half) and fits(y, half)
            case Constant(_, data) if not any(data):
                return True
        return kernel.values[id].dtype is half

    operands = list(operands)
    if any(kernel.values[id].dtype is not DType.FLOAT32 for id in operands):
        return None
    return next(
        (half for half in (DType.FLOAT16, DType.BFLOAT16) if all(fits(id, half) for id in operands)), None
    )


@dataclass(frozen=True)
class Drain:
    """Makes the stores that follow from a tile of sums, which are the value `total`.

    The sums pass through shared memory, a band of rows at a time. So the stores are coalesced whichever way they
    run, their code is written once and not for each register, and the splits are added in a fixed order.
    """

    kernel: Kernel
    tile: Tile
    dtype: DType
    rows: Symbol
    columns: Symbol
    total: int
    stores: Sequence[Store]
    room: int
    """Bytes of shared memory. It takes more only if one row needs that."""

    @cached_property
    def band(self) -> Matrix:
        index = self.stores[0].index
        is_turned = runs_along(index, self.rows) and not runs_along(index, self.columns)
        band = Matrix(self.dtype, self.tile.rows, self.tile.columns, is_turned)
        while band.lines > 1 and band.nbytes * self.tile.splits > self.room:
            band = replace(band, lines=band.lines // 2)
        return band

    @property
    def nbytes(self) -> int:
        return self.band.nbytes * self.tile.splits

    def run(
        self,
        point: Point,
        sums: str,
        rows: Span,
        columns: Span,
        memory: str,
        by_row: Mapping[int, str] | None = None,
    ) -> None:
        """The memory must be free, and is so again after it. `by_row` has shared arrays of further values."""
        w, tile, band = point.w, self.tile, self.band
        loop, length = (self.rows, band.lines) if band.is_turned else (self.columns, band.steps)
        writes = [Access(self.kernel.outputs[store.output].dtype, store.index) for store in self.stores]
        lanes = _lanes(self.kernel, writes, loop, length, self.dtype)
        with w.loop(tile.rows, step=band.lines, unroll=1) as top:
            mine = band.placed(memory, f"{tile.split} * {band.nbytes}")
            with unrolled(w, tile.share[0]) as i:
                row = w.let("int", f"{tile.row(i)} - {top}")
                with w.scope(f"if ((unsigned){row} < {band.lines})"), unrolled(w, tile.share[1]) as j:
                    w.line(f"*({mine.address(row, tile.column(j))}) = {sums}[{i}][{j}];")
            w.barrier()
            with w.loop(band.lines * band.steps // lanes, THREAD, tile.threads, unroll=1) as number:
                line, column = _place(w, band, number, lanes)
                row = w.integer(f"{top} + {line}")
                with w.scope(f"if ({rows.holds(w, row)} && {columns.holds(w, column)})"):
                    known = {self.total: self._totals(w, memory, line, column, lanes)}
                    for id, array in (by_row or {}).items():
                        known[id] = [
                            f"{array}[{row} + {lane}]" for lane in range(lanes if band.is_turned else 1)
                        ]
                    at = point.at(
                        {self.rows: f"{rows.start} + {row}", self.columns: f"{columns.start} + {column}"}
                    )
                    at.vector(loop, lanes).given(known).store(*self.stores)
            w.barrier()

    def _totals(self, w: Writer, memory: str, line: str, column: str, lanes: int) -> list[str]:
        band, type = self.band, f"Pack<{memory_type(self.dtype)}, {lanes}>"
        total = w.variable(type, band.placed(memory).pack(line, column, lanes), "total")
        if self.tile.splits > 1:
            with w.loop(self.tile.splits, 1) as split:
                more = w.let(type, band.placed(memory, f"{split} * {band.nbytes}").pack(line, column, lanes))
                for lane in range(lanes):
                    w.line(f"{total}.at[{lane}] += {more}.at[{lane}];")
        result = register_type(self.kernel.values[self.total].dtype)
        return [w.let(result, f"({result}){total}.at[{lane}]") for lane in range(lanes)]


def _lanes(kernel: Kernel, accesses: Sequence[Access], loop: Symbol, length: int, dtype: DType) -> int:
    """The longest vector that divides a loop and a tile's length of it, and with which some access is packed."""
    for lanes in (8, 4, 2):
        fits = lanes * dtype.itemsize <= PACK_BYTES and length % lanes == 0 and loop.extent % lanes == 0
        if fits and any(packing(kernel, a.index, a.margins, loop, lanes) is not None for a in accesses):
            return lanes
    return 1


def _place(w: Writer, matrix: Matrix, number: str, lanes: int) -> tuple[str, str]:
    """The line and the step of the vector with that number, counted in the matrix's own order."""
    width, height = (matrix.lines, matrix.steps) if matrix.is_turned else (matrix.steps, matrix.lines)
    slow, fast = (
        w.let("int", f"{number} / {width // lanes}"),
        w.let("int", f"{number} % {width // lanes} * {lanes}"),
    )
    if width == 4 * lanes and lanes * matrix.dtype.itemsize == PACK_BYTES and height % 8 == 0:
        # Eight threads cover two rows. With a pitch of five packs, only rows four apart share no bank.
        slow = w.let("int", f"{slow} / 8 * 8 + {slow} % 2 * 4 + {slow} % 8 / 2")
    return (fast, slow) if matrix.is_turned else (slow, fast)


def _padded_load(kernel: Kernel, id: int) -> Load | None:
    """For a value that fits a half: the load that it equals, if that is made zero outside its margins."""
    margins: set[Size] = set()
    while True:
        match value := kernel.values[id]:
            case Load():
                return value if margins == set(value.margins) else None
            case Apply(DType.FLOAT32, "astype", (x,)):
                id = x
            case Apply(_, "where", (condition, x, border)):
                inside, fill = kernel.values[condition], kernel.values[border]
                if not (isinstance(inside, Inside) and isinstance(fill, Constant)) or any(fill.data):
                    return None
                margins.update(inside.margins)
                id = x
            case _:
                return None
