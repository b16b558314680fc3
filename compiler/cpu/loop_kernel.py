"""Generates a kernel as its loops are described, with one of them run in vectors.

If that is an inner loop, lanes share a row and are combined at its end. If it is an outer loop, each lane has
a row of its own, which suits maps and reductions down columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TypeAlias

from zyxc.compiler.cpu import numbers
from zyxc.compiler.cpu.access import is_ragged, plain_stride
from zyxc.compiler.cpu.accumulators import Accumulator
from zyxc.compiler.cpu.emitter import Reg
from zyxc.compiler.cpu.point import Point
from zyxc.compiler.cpu.scratch import Matrix, Scratch
from zyxc.compiler.cpu.tasks import Tasks, each_unit
from zyxc.compiler.cpu.turning import MOST_INTERLEAVED, TurnedRows, load_by_steps, short_step
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, ceil_div, fixed, round_up, typical
from zyxc.compiler.kernel.description import Apply, Kernel, Kind, Load, Loops, Pass, Reduce
from zyxc.compiler.kernel.pieces import pieces
from zyxc.compiler.kernel.work import COSTLY, op_cost, points, volume
from zyxc.compiler.plan import ALIGNMENT

MAX_RUN = 512
"""A float sum takes at most this many values in a row before it is added to a float64 total."""
MAP_UNIT_ELEMENTS = 4096
MOST_TAPS = 9
MAX_KEPT_ROW = 16384
MAX_FETCHED_ROW_BYTES = 256 << 10
FETCH_AHEAD_BYTES = 4096

State: TypeAlias = list[Reg]
Body: TypeAlias = Callable[[Point, State], State]


@dataclass(frozen=True)
class LoopSchedule:
    vector_loop: Symbol | None
    lanes: int
    tasks: Tasks
    streaming: int = 0
    """If not 0, outputs of this many bytes or more go past the cache. Stores must be whole, aligned cache lines."""
    turned: Symbol | None = None
    """A short loop that runs along memory. Each lane's stretch of it is transposed through scratch memory."""
    cut: Symbol | None = None
    """A map's loop that is cut at its borders. Each piece has code of its own."""
    prefetches: bool = False
    """Whether a later row is fetched during the slow passes over this one."""

    def __str__(self) -> str:
        along = f"{self.lanes} lanes along {self.vector_loop}" if self.vector_loop else "scalar"
        streaming = f", streaming from {self.streaming >> 20} MB" if self.streaming else ""
        turned = f", turning {self.turned}" if self.turned else ""
        pieces = f", {self.cut} in pieces" if self.cut else ""
        return f"{along}{pieces}{turned}, {self.tasks}{streaming}{', prefetching' * self.prefetches}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        kernel = with_inner(origin.kernel, self.turned)
        for piece, shorter in pieces(kernel, self.cut) if self.cut else [(kernel, None)]:
            schedule = replace(self, vector_loop=shorter) if self.cut == self.vector_loop else self
            _Generator(replace(origin, kernel=piece), scratch, schedule).run()


def with_inner(kernel: Kernel, loop: Symbol | None) -> Kernel:
    """The kernel with `loop` innermost, if that is one of a map's loops."""
    if loop is None or loop not in kernel.outer:
        return kernel
    stores = tuple(replace(store, loops=(loop,)) for store in kernel.stores)
    return replace(kernel, outer=tuple(each for each in kernel.outer if each != loop), stores=stores)


def leaves_memory_idle(kernel: Kernel, each: Pass, computed: Iterable[int]) -> bool:
    """Whether a pass goes over a row that is in cache by then, and takes long to compute these values."""
    values = (kernel.values[id] for id in computed)
    is_slow = any(isinstance(value, Apply) and op_cost(value.op) >= op_cost("exp") for value in values)
    return is_slow and bool(each.loops) and each != kernel.passes[0]


def unit_grid(kernel: Kernel, vector_loop: Symbol | None, lanes: int) -> list[Size]:
    """The units of work: one for each point of the other outer loops, and each stretch of the vector loop."""
    grid = [loop.extent for loop in kernel.outer if loop != vector_loop]
    if vector_loop in kernel.outer:
        grid.append(ceil_div(vector_loop.extent, lanes * _unit_blocks(kernel, lanes)))
    return grid


def _unit_blocks(kernel: Kernel, lanes: int) -> int:
    steps = max(points(each.loops) for each in kernel.passes)
    is_short = kernel.kind is Kind.MAP or (kernel.kind is Kind.ROW and steps <= MOST_TAPS)
    return max(1, MAP_UNIT_ELEMENTS // lanes // max(steps, 1)) if is_short else 1


class _Generator:
    def __init__(self, origin: Point, scratch: Scratch, schedule: LoopSchedule) -> None:
        self.origin, self.f, self.kernel = origin, origin.f, origin.kernel
        self.scratch, self.schedule = scratch, schedule
        self._kept: dict[int, Matrix] = {}
        """Where costly values wait in scratch memory for a later pass over the same row."""

    def run(self) -> None:
        kernel, vector_loop, lanes = self.kernel, self.schedule.vector_loop, self.schedule.lanes
        with each_unit(self.origin, unit_grid(kernel, vector_loop, lanes), self.schedule.tasks) as unit:
            others = [loop for loop in kernel.outer if loop != vector_loop]
            point = self.origin.at(dict(zip(others, unit.coordinates, strict=False)))
            if vector_loop in kernel.outer:
                self._outer_vectors(point, vector_loop, unit.coordinates[-1])
            else:
                self._passes(point)
        if self.schedule.streaming:
            self.f.fence()

    def _outer_vectors(self, point: Point, loop: Symbol, stretch: Reg) -> None:
        f, lanes = self.f, self.schedule.lanes
        whole, blocks = self._whole_steps(loop), _unit_blocks(self.kernel, lanes)
        if whole.number != 0:
            with f.loop(stretch * blocks, (stretch * blocks + blocks).at_most(whole)) as block:
                rows, along = point.along(loop, block.index, lanes, masked=False), self.schedule.turned
                if along:
                    turned = TurnedRows(self.kernel, self.scratch, loop, along, lanes)
                    turned.read(rows)
                    self._passes(rows, turned)
                    turned.write(rows)
                else:
                    self._passes(rows)
        if is_ragged(loop, lanes):
            with f.only_if(stretch.equals(whole // blocks) & (whole * lanes < point.index(loop.extent))):
                self._passes(point.along(loop, f.here(whole), lanes, masked=True))

    def _passes(self, point: Point, turned: TurnedRows | None = None) -> None:
        self._kept = {}
        for position, each in enumerate(self.kernel.passes):
            with self._unless_in_place(each):
                self._pass(point, each, self.kernel.passes[position + 1 :], turned if each.loops else None)

    def _unless_in_place(self, each: Pass) -> AbstractContextManager[None]:
        """A scatter starts by copying its operand, unless that was donated and is the output already."""
        kernel = self.kernel
        if kernel.kind is Kind.SCATTER and not (store := each.stores[0]).scatter:
            value = kernel.values[store.value]
            if isinstance(value, Load) and value.index == store.index:
                source, target = self.origin.argument(value.operand), self.origin.argument(len(kernel.inputs))
                return self.f.only_if(source.compare("ne", target))
        return nullcontext()

    def _pass(self, point: Point, each: Pass, later: Sequence[Pass], turned: TurnedRows | None) -> None:
        kernel = self.kernel
        across_lanes = self.schedule.vector_loop in each.loops
        lanes = self.schedule.lanes if across_lanes else point.lanes
        reductions = [value for id in each.reductions if isinstance(value := kernel.values[id], Reduce)]
        counter = DType.INT32 if bounds(volume(each.loops))[1] < 2**30 else DType.INT64
        accumulators = [Accumulator(r.op, kernel.values[r.arg].dtype, lanes, counter) for r in reductions]
        reused = self._kept | (turned.loads if turned else {}) if each.loops else {}
        computed = self._computed(each, set(reused))
        kept = self._reserve(each, later, lanes) if lanes > 1 else {}
        deferred = {store: turned.stores[store] for store in each.stores if turned and store in turned.stores}
        fetches = self.schedule.prefetches and leaves_memory_idle(kernel, each, computed)

        def body(point: Point, state: State) -> State:
            # A step of the row is one element of these rooms if lanes share the row, or else a vector.
            place = point.first(each.loops[0]) * (1 if across_lanes else lanes) if each.loops else 0
            for id, room in reused.items():
                point.values[id] = room.load(0, place, lanes)
            self._load_by_steps(point, computed)
            if fetches:
                self._fetch_later_row(point, each.loops[-1])
            for id, room in kept.items():
                room.store(0, place, point.value(id).stretch(lanes))
            mask = point.mask if across_lanes else None
            updated: State = []
            for id, accumulator, own in zip(each.reductions, accumulators, split(state), strict=True):
                value = point.value(kernel.needs[id][0])
                updated += accumulator.take(own, value, mask, lambda: point.first(each.loops[-1]))
                if kernel.kind is Kind.SCAN:
                    point.values[id] = updated[-1]
            for store, room in deferred.items():
                room.store(0, place, point.value(store.value).stretch(lanes))
            point.store([s for s in each.stores if s not in deferred], streaming=self.schedule.streaming)
            return updated

        def split(state: State) -> list[State]:
            rest = iter(state)
            return [[next(rest) for _ in accumulator.start(self.f)] for accumulator in accumulators]

        start = [reg for accumulator in accumulators for reg in accumulator.start(self.f)]
        sums = [accumulator.is_float_sum for accumulator in accumulators for _ in accumulator.start(self.f)]
        steps = bounds(volume(each.loops))[1] // (lanes if across_lanes else 1)
        if any(sums) and steps > MAX_RUN and kernel.kind is not Kind.SCAN:
            end = self._nest_in_runs(point, each.loops, start, sums, body)
        else:
            end = self._nest(point, each.loops, start, body)
        for id, accumulator, own in zip(each.reductions, accumulators, split(end), strict=True):
            result = accumulator.result(own, across_lanes=across_lanes)
            point.values[id] = result.cast("fptrunc", numbers.register_element(kernel.values[id].dtype))

    def _load_by_steps(self, point: Point, ids: set[int]) -> None:
        loop = self.schedule.vector_loop
        for id in sorted(ids - point.values.keys()):
            load = self.kernel.values[id]
            if (
                loop in point.spread
                and isinstance(load, Load)
                and (step := short_step(self.kernel, id, loop))
            ):
                point.values[id] = load_by_steps(point, load, loop, step)

    def _fetch_later_row(self, point: Point, along: Symbol) -> None:
        kernel = self.kernel
        for id, load in enumerate(kernel.values):
            if not (kernel.outer and isinstance(load, Load) and plain_stride(kernel, id, along) == 1):
                continue
            step = plain_stride(kernel, id, kernel.outer[-1]) or 0
            if 0 < (row_bytes := typical(step) * load.dtype.itemsize) <= MAX_FETCHED_ROW_BYTES:
                later = load.index + step * ceil_div(FETCH_AHEAD_BYTES, row_bytes)
                start, lanes = point.address(load.operand, load.dtype, later)
                for offset in range(0, lanes * load.dtype.itemsize, ALIGNMENT):
                    self.f.prefetch(start.offset("i8", offset))

    def _nest(self, point: Point, loops: Loops, state: State, body: Body) -> State:
        if not loops:
            return body(point, state)

        def inner(point: Point, state: State) -> State:
            return self._nest(point, loops[1:], state, body)

        state = self._steps(point, loops[0], 0, self._whole_steps(loops[0]), state, inner)
        return self._last_step(point, loops[0], state, inner)

    def _nest_in_runs(self, point: Point, loops: Loops, start: State, sums: list[bool], body: Body) -> State:
        """As `_nest`, but the registers marked in `sums` restart every `MAX_RUN` steps, and their totals are wide."""
        innermost, whole = loops[-1], self._whole_steps(loops[-1])

        def run(totals: State, steps: Callable[[State], State]) -> State:
            ends = steps(
                [zero if is_sum else total for zero, total, is_sum in zip(start, totals, sums, strict=True)]
            )
            parts = zip(totals, ends, sums, strict=True)
            return [total + end.cast("fpext", "double") if is_sum else end for total, end, is_sum in parts]

        def runs(point: Point, totals: State) -> State:
            with self.f.loop(0, whole.ceil_div(MAX_RUN), totals) as outer:
                first = outer.index * MAX_RUN
                stop = (first + MAX_RUN).at_most(whole)
                outer.carried = run(
                    outer.carried, lambda s: self._steps(point, innermost, first, stop, s, body)
                )
            return run(outer.carried, lambda state: self._last_step(point, innermost, state, body))

        zero = numbers.number(self.f, 0, DType.FLOAT64)
        totals = [zero.stretch(reg.lanes) if is_sum else reg for reg, is_sum in zip(start, sums, strict=True)]
        return self._nest(point, loops[:-1], totals, runs)

    def _lanes(self, loop: Symbol) -> int:
        return self.schedule.lanes if loop == self.schedule.vector_loop else 1

    def _whole_steps(self, loop: Symbol) -> Reg:
        return self.origin.index(loop.extent // self._lanes(loop))

    def _steps(
        self, point: Point, loop: Symbol, start: Reg | int, stop: Reg | int, state: State, body: Body
    ) -> State:
        if self._whole_steps(loop).number == 0:
            return state
        if self._is_written_out(loop):
            for number in range(fixed(loop.extent)):
                state = body(point.at({loop: self.f.literal(number)}), state)
            return state
        with self.f.loop(start, stop, state) as step:
            step.carried = body(point.along(loop, step.index, self._lanes(loop), masked=False), step.carried)
        return step.carried

    def _is_written_out(self, loop: Symbol) -> bool:
        """Then each step of a stack computes only its own source, and the taps of a small window cost no branches."""
        if self.kernel.kind is Kind.MAP:
            return loop.extent in range(MOST_INTERLEAVED + 1)
        loops = self.kernel.passes[0].loops
        is_window = len(loops) > 1 and loop in loops and self.schedule.vector_loop not in loops
        steps = volume(loops[loops.index(loop) :]) if is_window else 0
        return steps in range(1, MOST_TAPS + 1) and volume(loops) in range(MAX_RUN)

    def _last_step(self, point: Point, loop: Symbol, state: State, body: Body) -> State:
        """The step that has too few points to fill the lanes, if there is one."""
        lanes = self._lanes(loop)
        if not is_ragged(loop, lanes):
            return state
        with self.f.loop(self._whole_steps(loop), point.index(ceil_div(loop.extent, lanes)), state) as step:
            step.carried = body(point.along(loop, step.index, lanes, masked=True), step.carried)
        return step.carried

    def _reserve(self, each: Pass, later: Sequence[Pass], lanes: int) -> dict[int, Matrix]:
        """Finds room for the costly values of this pass that a later one would compute again."""
        if self.kernel.kind is not Kind.ROW or len(each.loops) != 1:
            return {}
        kernel, [loop] = self.kernel, each.loops
        length = round_up(loop.extent, lanes) if loop == self.schedule.vector_loop else loop.extent * lanes
        if typical(length) > MAX_KEPT_ROW:
            return {}
        costly = {
            id
            for id in self._computed(each, set(self._kept))
            if isinstance(value := kernel.values[id], Apply)
            and value.dtype.is_float
            and op_cost(value.op) >= COSTLY
            and loop in kernel.varies_with[id]
        }
        needed = {need for other in later for need in self._computed(other, costly, with_known=True)}
        reserved = {id: self.scratch.row(length, kernel.values[id].dtype) for id in sorted(costly & needed)}
        self._kept |= reserved
        return reserved

    def _computed(self, each: Pass, known: set[int], *, with_known: bool = False) -> set[int]:
        kernel = self.kernel
        roots = [*(kernel.needs[id][0] for id in each.reductions), *(store.value for store in each.stores)]
        cone = kernel.cone(roots, lambda id: id in known or isinstance(kernel.values[id], Reduce))
        return (
            {*cone, *roots, *(need for id in cone for need in kernel.needs[id])} if with_known else set(cone)
        )
